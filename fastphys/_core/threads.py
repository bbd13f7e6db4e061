"""The one launcher of threads, on Numba's own pool.

Work is cut into as many *shares* as `thread_count()` says, and that alone decides the rounding.
The *team* that runs the shares may be smaller: it is one thread in a forked child, where GNU
OpenMP would hang, and while another Python thread has the pool, which not every layer allows.
"""

import ctypes
import multiprocessing
import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from numba.np.ufunc import parallel as numba_pool

from fastphys._core.inputs import as_count
from fastphys._core.jit import jitable, kernel, subroutine
from fastphys._core.pool import call_address, spread
from fastphys._core.target import CORES

#: Seconds of work below which waking other threads costs more than it saves.
WORTH_THREADS = 6e-5
#: Seconds that compiled code aims to run before Python may answer Ctrl-C.
BATCH_SECONDS = 0.1
#: By which cost models turn cycles into such seconds.
CYCLES_A_SECOND = 3e9

_MOST_SHARES = max(CORES, 256)  # more would only cost time and scratch

_limit = ContextVar("fastphys_threads", default=0)
_default = CORES
_pool = threading.Lock()
_forked = numba_pool._is_initialized and multiprocessing.parent_process() is not None


def _after_fork() -> None:
    global _forked
    _forked = True


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)


@contextmanager
def threads(n: int) -> Iterator[None]:
    """Use at most `n` threads for everything inside the ``with`` block, FFTs too."""
    token = _limit.set(min(as_count(n, "n"), _MOST_SHARES))
    try:
        yield
    finally:
        _limit.reset(token)


def thread_count() -> int:
    """The number of threads that the caller allows."""
    return _limit.get() or _default


def usable_cores() -> set[int]:
    if hasattr(os, "sched_getaffinity"):
        return os.sched_getaffinity(0)
    return set(range(os.cpu_count() or 1))


def share_machine(cores: int) -> int:
    """Use at most `cores` from now on, unless the user has set a number. Return the default."""
    global _default
    if "NUMBA_NUM_THREADS" not in os.environ:
        _default = min(_default, cores)
    return _default


def share_count(seconds: float) -> int:
    """Into how many shares to cut work that takes one thread about `seconds`."""
    return (_limit.get() or _default) if seconds > WORTH_THREADS else 1


def with_team(function: Callable[..., Any], shares: int, *args: Any) -> Any:
    """Return ``function(team, shares, *args)``, where `team` threads are its to use."""
    if shares == 1 or _forked or not _pool.acquire(blocking=False):
        return function(1, shares, *args)
    try:
        return function(min(shares, CORES), shares, *args)
    finally:
        _pool.release()


def batches(items: int, seconds: float, shares: int) -> Iterator[tuple[int, int]]:
    """Cut `items`, which take one thread `seconds`, into runs short enough for Ctrl-C."""
    count = min(int(seconds / (min(shares, CORES) * BATCH_SECONDS)) + 1, max(items // shares, 1))
    return ((items * batch // count, items * (batch + 1) // count) for batch in range(count))


@jitable
def portion(share: int, shares: int, start: int, stop: int) -> tuple[int, int]:
    """The part of ``range(start, stop)`` that falls to one share."""
    items = stop - start
    return start + items * share // shares, start + items * (share + 1) // shares


def parallel(body: Callable[..., None]) -> Callable[..., None]:
    """Turn ``body(start, stop, *args)`` into ``launch(items, seconds, *args)``.

    The launch covers ``range(items)`` on all threads. `seconds` is a rough guess of the time that
    one thread would take: small jobs run inline, and long ones in batches.
    """
    subroutine(body)

    @jitable
    def run_share(share: int, shares: int, start: int, stop: int, args: Any) -> None:
        start, stop = portion(share, shares, start, stop)
        body(start, stop, *args)

    def run_batch(team: int, shares: int, start: int, stop: int, args: Any) -> None:
        spread(run_share, team, shares, (shares, start, stop, args))

    compiled = kernel(run_batch, owner=body)

    def launch(items: int, seconds: float, *args: Any) -> None:
        shares = share_count(seconds)
        for start, stop in batches(items, seconds, shares):
            with_team(compiled, shares, start, stop, args)

    return launch


@jitable
def _call_back(share: int, address: int) -> None:
    call_address(address, share)


@kernel
def _spread_callback(team: int, shares: int, address: int) -> None:
    spread(_call_back, team, shares, (address,))


_Callback = ctypes.CFUNCTYPE(None, ctypes.c_ssize_t)


def parallel_python(task: Callable[[int, int, int], None], items: int, seconds: float) -> None:
    """Cover ``range(items)`` with ``task(share, start, stop)``: Python that mostly frees the GIL.

    It runs on the kernels' own threads, because a second pool would fight them while they spin.
    """
    shares = share_count(seconds)
    for batch in batches(items, seconds, shares):
        if shares == 1:
            task(0, *batch)
        else:
            _run_python_batch(task, shares, *batch)


def _run_python_batch(
    task: Callable[[int, int, int], None], shares: int, start: int, stop: int
) -> None:
    # A share that never reports was hit by Ctrl-C before it reached its `try`.
    errors: list[BaseException | None] = [KeyboardInterrupt()] * shares

    def run_share(share: int) -> None:
        try:
            task(share, *portion(share, shares, start, stop))
            errors[share] = None
        except BaseException as error:
            errors[share] = error

    callback = _Callback(run_share)
    with_team(_spread_callback, shares, ctypes.c_void_p.from_buffer(callback).value)
    for error in errors:
        if error is not None:
            raise error
