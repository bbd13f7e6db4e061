"""Which engine takes a layer, and the units in which it works.

The engine depends on the layer alone, so that a new size of input compiles nothing.
"""

import math

from fastphys._core.arrays import Real
from fastphys._core.target import lanes
from fastphys.nn._direct import DENSE, DEPTHWISE, PLANAR
from fastphys.nn._geometry import Problem, Runs
from fastphys.nn._transforms import POINTS

WINOGRAD, SPECTRAL = "winograd", "fft"
METHODS = "auto", "direct", WINOGRAD, SPECTRAL


def _refusal(problem: Problem, method: str) -> str | None:
    """What a method needs, if the layer lacks it."""
    axes = problem.axes
    if method == SPECTRAL and (len(axes) > 1 or axes[0].stride > 1):
        return "a 1-D layer of stride 1"
    is_plain = all(a.stride == 1 and a.span == a.taps < POINTS for a in axes)
    if method == WINOGRAD and not (is_plain and axes[-1].taps > 1):
        return "stride 1, dilation 1, and up to 5 taps an axis, with 2 or more along the last"
    return None


def require_method(problem: Problem, method: str) -> None:
    if need := _refusal(problem, method):
        raise ValueError(f"method is {method!r}, which needs {need}; expected 'auto' or 'direct'")


def choose_engine(problem: Problem, method: str, real: Real) -> str:
    if method in (WINOGRAD, SPECTRAL):
        return method
    width, channels, filters, taps = lanes(real), problem.channels, problem.filters, problem.taps
    vectors_in, vectors_out = -(-channels // width), -(-filters // width)
    may_transform = method == "auto" and not _refusal(problem, SPECTRAL)
    may_transform &= problem.axes[0].span < 8 * taps
    if channels == filters == 1 and problem.groups >= width:
        return SPECTRAL if may_transform and taps > 40 else DEPTHWISE
    # Cycles for a pixel of a group.
    costs = {PLANAR: (channels * filters * taps * 0.8 + (channels + filters) * 2) / width}
    moves = 2 * (vectors_in + vectors_out)
    costs[DENSE] = channels * taps * vectors_out * 0.55 + moves
    if method == "auto" and not _refusal(problem, WINOGRAD):
        growth = math.prod(POINTS / (POINTS + 1 - a.taps) for a in problem.axes if a.taps > 1)
        transforms = (vectors_in + vectors_out) * 1.3 * len(problem.axes)
        costs[WINOGRAD] = growth * ((channels + 2) * vectors_out * 0.55 + transforms) + moves
    if may_transform:
        costs[SPECTRAL] = (channels * filters * 1.7 + (channels + filters) * 12) / width
    return min(costs, key=costs.__getitem__)


def unit_of(problem: Problem, engine: str, real: Real) -> tuple[int, ...]:
    """The positions along z, y and x in the smallest box."""
    if engine == WINOGRAD:
        return tuple(POINTS + 1 - axis.taps if axis.taps > 1 else 1 for axis in problem.axes)
    return 1, 1, 2 * lanes(real) if engine == PLANAR else 1


def runs_of(problem: Problem, engine: str) -> list[Runs]:
    """Vectors of channels come from whole stretches of a row, whatever the stride."""
    *outer, x = problem.axes
    return [*(Runs(axis, axis.pace) for axis in outer), Runs(x, x.pace if engine == PLANAR else 1)]
