"""A dilated layer as a plain one, so that Winograd's method serves it too.

Pixels that lie a dilation apart form a *phase*, which becomes an image of its own.
"""

import itertools
import math
from collections.abc import Iterator
from functools import lru_cache
from typing import Any

import numpy as np

from fastphys._core.arrays import Array, Real, aligned_empty
from fastphys._core.threads import parallel_python
from fastphys.nn._choices import WINOGRAD, choose_engine
from fastphys.nn._geometry import Axis, Problem
from fastphys.nn._windows import ZEROS

#: Below these, the copies cost more than is saved: channels, products, and pixels along a phase.
_FEWEST_CHANNELS, _FEWEST_PRODUCTS, _FEWEST_PIXELS = 24, 2e7, 6
_MOST_PHASES = 512


def _plain(axis: Axis) -> Axis:
    gap = axis.dilation
    sizes = -(-axis.source // gap), -(-axis.result // gap)
    return Axis(*sizes, axis.taps, 1, 1, axis.padding // gap, axis.transposed)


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
        if axis.stride > 1 or axis.padding % axis.dilation or not is_long:
            return None
    plain = problem._replace(images=problem.images * phases, axes=tuple(map(_plain, axes)))
    return plain if choose_engine(plain, "auto", real) == WINOGRAD else None


def _pairs(problem: Problem, whole: Array, phases: Array) -> Iterator[tuple[Array, Array]]:
    """A view of each phase in the layer's own array, and its room."""
    gaps = [axis.dilation for axis in problem.axes]
    for room, firsts in zip(phases, itertools.product(*map(range, gaps))):
        pixels: Any = (slice(first, None, gap) for first, gap in zip(firsts, gaps))
        yield whole[..., *pixels], room


def _each_channel(move: Any, problem: Problem, whole: Array, phases: Array) -> None:
    rooms = phases.reshape(-1, len(whole), *phases.shape[1:])

    def task(share: int, start: int, stop: int) -> None:
        for part, room in _pairs(problem, whole[:, start:stop], rooms[:, :, start:stop]):
            move(part, room, (..., *map(slice, part.shape[2:])))

    parallel_python(task, whole.shape[1], 1e-9 * whole.size)


def split(problem: Problem, whole: Array, shape: tuple[int, ...]) -> Array:
    """The phases of an array, with zeros after those that are short."""

    def move(part: Array, room: Array, corner: Any) -> None:
        if part.shape != room.shape:
            room.fill(0)
        room[corner] = part

    _each_channel(move, problem, whole, phases := aligned_empty(shape, whole.dtype))
    return phases


def join(problem: Problem, phases: Array, whole: Array) -> None:
    """The inverse of `split`."""
    _each_channel(lambda part, room, corner: np.copyto(part, room[corner]), problem, whole, phases)
