"""Passes over flat arrays, a vector at a time, with sums that don't depend on the threads."""

from collections.abc import Callable
from typing import Any

import numpy as np

from fastphys._core.arrays import Array
from fastphys._core.cuda import SUMMING_THREADS, each
from fastphys._core.device import cupy, on_gpu
from fastphys._core.jit import jitable
from fastphys._core.memory import load
from fastphys._core.simd import Lanes, lane_sum, like
from fastphys._core.threads import parallel

LANES = 16
_CHUNK = 256 * LANES  # float32 sums of this many are still accurate
_SECONDS_A_NUMBER = 2e-10


@jitable
def at(array: Array, i: int) -> Lanes:
    return load(array, i, LANES)


@jitable
def level_at(array: Array, i: int) -> Lanes:
    """As `at`, where an array of a single vector stands for a uniform one."""
    return load(array, i if len(array) > LANES else 0, LANES)


def elementwise(formula: Callable[..., Any]) -> Callable[..., tuple[float, float]]:
    """Turn ``formula(i, *arrays, *numbers)``, which returns two terms, into a pass that sums them.

    The pass takes the arrays and the numbers, and covers the first array.
    """
    jitable(formula)

    def run_chunks(start: int, stop: int, sums: Array, arguments: Any) -> None:
        size = len(arguments[0])
        for chunk in range(start, stop):
            first = second = like(load(arguments[0], 0, LANES), 0)
            for i in range(chunk * _CHUNK, min((chunk + 1) * _CHUNK, size), LANES):
                terms = formula(i, *arguments)
                first, second = first + terms[0], second + terms[1]
            sums[0, chunk], sums[1, chunk] = lane_sum(first), lane_sum(second)

    def run_thread(thread: int, sums: Array, arguments: Any) -> None:
        first = second = like(arguments[0][0], 0)
        for i in range(thread, len(arguments[0]), sums.shape[1]):
            terms = formula(i, *arguments)
            first, second = first + like(first, terms[0]), second + like(first, terms[1])
        sums[0, thread], sums[1, thread] = first, second

    launch, launch_on_gpu = parallel(run_chunks), each(run_thread)

    def run(*arguments: Any) -> tuple[float, float]:
        size = len(arguments[0])
        if on_gpu(arguments[0]):
            real = arguments[0].dtype.type
            sums = cupy().empty((2, min(size, SUMMING_THREADS)), real)
            launch_on_gpu(
                sums.shape[1], sums, tuple(x if on_gpu(x) else real(x) for x in arguments)
            )
        else:
            sums = np.empty((2, -(-size // _CHUNK)))
            launch(sums.shape[1], _SECONDS_A_NUMBER * size * 3, sums, arguments)
        first, second = sums.sum(axis=1, dtype=np.float64).tolist()
        return first, second

    return run


def dot(a: Array, b: Array) -> float:
    """The real part of the product of two contiguous arrays. BLAS's threads would fight ours."""
    x, y = (array.reshape(-1).view(array.real.dtype) for array in (a, b))
    whole = len(x) - len(x) % LANES
    return _dot(x[:whole], y[:whole])[0] + float((x[whole:] * y[whole:]).sum())


@elementwise
def _dot(i: int, a: Array, b: Array) -> Any:
    return at(a, i) * at(b, i), 0.0
