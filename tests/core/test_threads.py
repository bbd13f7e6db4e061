import os
import signal
import threading

import numba
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import fastphys as fp
from fastphys._core import threads


@threads.parallel
def mark_runs(start, stop, visits, firsts):
    for i in range(start, stop):
        visits[i] += 1
        firsts[i] = start


@pytest.mark.parametrize("count", [1, 2, 7])
@pytest.mark.parametrize(("items", "seconds"), [(0, 1.0), (3, 1.0), (1000, 1e-3), (1000, 50.0)])
def test_launchers_cover_a_range_once(count, items, seconds):
    visits, firsts = np.zeros(items, int), np.zeros(items, int)

    def visit(share, start, stop):
        visits[start:stop] += 1

    with fp.threads(count):
        mark_runs(items, seconds, visits, firsts)
        threads.parallel_python(visit, items, seconds)
    assert_array_equal(visits, 2)
    assert len(set(firsts)) >= min(count, items)


def test_the_limit_holds_and_is_lifted():
    def workers():
        seen = set()
        threads.parallel_python(lambda *_: seen.add(threading.get_native_id()), 100, 0.01)
        return len(seen)

    with fp.threads(1):
        assert workers() == 1
    assert threads.thread_count() == numba.config.NUMBA_NUM_THREADS
    assert workers() > 1 or threads.thread_count() == 1


def test_an_error_on_any_thread_reaches_the_caller():
    with fp.threads(2), pytest.raises(ZeroDivisionError):
        threads.parallel_python(lambda share, *_: 1 / (share - 1), 10, 0.01)


def test_numba_keeps_its_own_thread_count():
    before = numba.get_num_threads()
    numba.set_num_threads(1)
    try:
        mark_runs(100, 0.01, np.zeros(100, int), np.zeros(100, int))
        assert numba.get_num_threads() == 1
    finally:
        numba.set_num_threads(before)


@pytest.mark.skipif(os.name != "posix", reason="needs signals")
def test_ctrl_c_stops_a_sum_that_would_take_hours(rng):
    solver, x = fp.gravity.Direct(), rng.random((5_000_000, 3))
    expected = solver.acceleration(x[:500], 1.0)
    threading.Timer(0.7, os.kill, (os.getpid(), signal.SIGINT)).start()
    with pytest.raises(KeyboardInterrupt):
        solver.acceleration(x, 1.0)
    assert_array_equal(solver.acceleration(x[:500], 1.0), expected)
