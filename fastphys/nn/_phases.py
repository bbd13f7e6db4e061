"""A dilated layer as a plain one, so that Winograd's method serves it too.

Pixels that lie a dilation apart form a *phase*, which becomes an image of its own. Padding that is
left over after whole dilations becomes a *lead* of zeros before the pixels.
"""

import itertools
import math
from collections.abc import Iterator
from functools import lru_cache
from typing import Any

import numpy as np

from fastphys._core.arrays import Array, Real, Shape
from fastphys._core.threads import parallel_python
from fastphys.nn._choices import WINOGRAD, choose_engine
from fastphys.nn._geometry import Axis, Problem
from fastphys.nn._windows import ZEROS

#: Below these, the copies cost more than is saved: channels, products, and pixels along a phase.
_FEWEST_CHANNELS, _FEWEST_PRODUCTS, _FEWEST_PIXELS = 32, 2e7, 6
_MOST_PHASES = 512


def _lead(axis: Axis, of_result: bool) -> int:
    return axis.padding % axis.dilation if of_result == axis.transposed else 0


def _plain(axis: Axis) -> Axis:
    gap, sizes = axis.dilation, (axis.source + _lead(axis, False), axis.result + _lead(axis, True))
    source, result = (-(-size // gap) for size in sizes)
    return Axis(source, result, axis.taps, 1, 1, axis.padding // gap, axis.transposed)


@lru_cache(maxsize=512)
def in_phases(problem: Problem, real: Real) -> Problem | None:
    """The plain layer, if it is the quicker."""
    axes, phases = problem.axes, math.prod(axis.dilation for axis in problem.axes)
    is_wide = min(problem.channels, problem.filters) >= _FEWEST_CHANNELS and problem.taps >= 9
    is_large = math.prod(problem.result_shape) * problem.channels * problem.taps > _FEWEST_PRODUCTS
    if not (is_wide and is_large and 1 < phases <= _MOST_PHASES and problem.mode == ZEROS):
        return None
    for axis in axes:
        is_long = axis.dilation == 1 or axis.result >= _FEWEST_PIXELS * axis.dilation
        if axis.stride > 1 or not is_long:
            return None
    plain = problem._replace(images=problem.images * phases, axes=tuple(map(_plain, axes)))
    return plain if choose_engine(plain, "auto", real) == WINOGRAD else None


def _places(problem: Problem, shape: Shape, of_result: bool) -> Iterator[tuple[Any, Any]]:
    """For each phase: its pixels in the layer's own array, and in its room."""
    by_axis = []
    for axis, size in zip(problem.axes, shape[2:]):
        gap, lead = axis.dilation, _lead(axis, of_result)
        runs = [(range((phase - lead) % gap, size, gap), int(phase < lead)) for phase in range(gap)]
        by_axis.append([(slice(r.start, None, gap), slice(at, at + len(r))) for r, at in runs])
    for pairs in itertools.product(*by_axis):
        far, near = zip(*pairs)
        yield (..., *far), (..., *near)


def _move(problem: Problem, whole: Array, phases: Array, of_result: bool, splits: bool) -> None:
    rooms = phases.reshape(-1, len(whole), *phases.shape[1:])
    places = list(_places(problem, whole.shape, of_result))

    def task(share: int, start: int, stop: int) -> None:
        for room, (far, near) in zip(rooms[:, :, start:stop], places):
            part = whole[:, start:stop][far]
            if splits and part.shape != room.shape:
                room.fill(0)
            np.copyto(*((room[near], part) if splits else (part, room[near])))

    parallel_python(task, whole.shape[1], 1e-9 * whole.size)


def split(problem: Problem, whole: Array, phases: Array, of_result: bool = False) -> Array:
    """Fill the `phases` of the source or of the result, with zeros around those that are short."""
    _move(problem, whole, phases, of_result, True)
    return phases


def join(problem: Problem, phases: Array, whole: Array) -> None:
    """The result, from its `phases`."""
    _move(problem, whole, phases, True, False)
