"""Sums of the modes of a 1-D field, where a shell is a run of them."""

import math
from collections.abc import Iterable

import numpy as np

from fastphys._core.arrays import Array, Real
from fastphys._core.fft import rfftn
from fastphys._core.inputs import as_input
from fastphys._core.jit import jitable
from fastphys._core.memory import pointer
from fastphys._core.threads import parallel
from fastphys.mesh._binning import ON_AN_EDGE, Request, cross_power, half_cell_turns


@jitable
def _first_beyond(edges: Array, number: int, size: int) -> int:
    """A shell holds its lower edge, and the last its upper one too."""
    edge = edges[number] * (1 + ON_AN_EDGE if number == len(edges) - 1 else 1 - ON_AN_EDGE)
    return math.ceil(min(max(edge, 0.5), size // 2 + 1.0))


@parallel
def _sum_runs(
    start: int, stop: int, a: Array, b: Array, edges: Array, size: int, order: int, sums: Array
) -> None:
    high = _first_beyond(edges, start - 1, size) if start else 0
    for shell in range(start, stop):
        low, high = high, _first_beyond(edges, shell, size)
        modes = k = power = 0.0
        for mode in range(low, high):
            copies, angle = 2.0 if 0 < 2 * mode < size else 1.0, math.pi * mode / size
            gain = (angle / math.sin(angle)) ** (2 * order) if order and mode else 1.0
            modes, k = modes + copies, k + copies * mode
            power += copies * gain * cross_power(pointer(a, 0), pointer(b, 0), mode)
        sums[0, shell], sums[1, shell], sums[2, shell] = modes, k, power


@np.errstate(invalid="ignore", over="ignore")
def sum_line(fields: Iterable[Array], request: Request, edges: Array, real: Real) -> Array:
    """[shell, (modes, k, power)], of which the first has the modes below the `edges`."""
    (size,), sums = request.shape, np.empty((3, len(edges)))
    transforms = [rfftn(as_input(field, real)) for field in fields]
    if request.shifts > 1:
        turns = half_cell_turns(request.shape, real)[0][: size // 2 + 1]
        transforms = [a + b * turns for a, b in zip(transforms[::2], transforms[1::2])]
    pair = transforms[0].view(real), transforms[-1].view(real)
    _sum_runs(len(edges), 2e-9 * size, *pair, edges, size, request.order, sums)
    return sums.T
