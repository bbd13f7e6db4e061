"""Where particles fall on a periodic grid.

Kernels see every grid as 3-D: two axes are x and z, one is x alone, and the others have size 1.
They take particles in blocks, so that finding cells is a simple loop that vectorises.
"""

from collections.abc import Callable, Sequence
from functools import cache
from typing import NamedTuple, TypeVar

import numpy as np

from fastphys._core.arrays import Array, Real, Shape
from fastphys._core.jit import jitable
from fastphys._core.memory import Index, Pointer, load, pointer, prefetch, store
from fastphys._core.simd import floor, fma, like, minimum
from fastphys._core.target import FEATURES, lanes
from fastphys.mesh.schemes import Polynomials

BLOCK = 128
#: A block's scratch has a row for each quantity. This pitch spreads the rows over the cache's sets.
ROW = BLOCK + 16
#: Room for a row for each axis.
AXIS_ROWS = 3 * ROW
#: On a larger mesh, kernels ask for cells before they need them, which gains up to 1.4x.
CACHED_CELLS = 2**22
#: A float32 sum of more particles than this may be off by over 1e-4.
CROWD = 2**14
#: For each number of dimensions, the kernels' axis of each coordinate.
AXES = {1: (0,), 2: (0, 2), 3: (0, 1, 2)}
#: Rows of a grid's `frame`.
_PER_LENGTH, _SHIFT, SIZE = range(3)
_FUSES = bool(FEATURES & {"fma", "neon"})  # whether `fma` rounds only once

T = TypeVar("T")


def in_three_axes(values: Sequence[T], filler: T) -> tuple[T, ...]:
    """One value for each of a grid's axes, spread over the kernels' three."""
    by_axis = dict(zip(AXES[len(values)], values))
    return tuple(by_axis.get(axis, filler) for axis in range(3))


class Grid(NamedTuple):
    """Point i sits at ``(i + offset) * box / shape``, and a particle touches `order` an axis."""

    shape: Shape
    box: tuple[float, ...]
    offset: tuple[float, ...]
    order: int

    @property
    def orders(self) -> tuple[int, ...]:
        return in_three_axes([self.order] * len(self.shape), 1)

    def frame(self, lead: int = 0) -> Array:
        """The numbers from which `locator`s find the point `lead` before a particle's first."""
        per_length = [size / length for size, length in zip(self.shape, self.box)]
        shift = [1 - self.order / 2 - lead - o % n for o, n in zip(self.offset, self.shape)]
        rows = zip((per_length, shift, self.shape), (0, 0, 1))
        return np.array([in_three_axes(row, filler) for row, filler in rows], np.float64)


@jitable
def cell_and_fraction(x: float, frame: Array, axis: int) -> tuple[Index, float]:
    """The first point of a coordinate's stencil, and how far the particle is towards the next.

    The fraction keeps the full precision of x's dtype, because the product is taken in two parts.
    It is the cell that wraps, never x: in float32, ``-1e-9 % box`` is `box` itself.
    """
    per_length, size = like(x, frame[_PER_LENGTH, axis]), like(x, frame[SIZE, axis])
    whole_shift = floor(frame[_SHIFT, axis])
    rest = fma(x, frame[_PER_LENGTH, axis] - per_length, frame[_SHIFT, axis] - whole_shift)
    whole = floor(x * per_length)
    beyond = fma(x, per_length, -whole) if _FUSES else like(x, np.float64(x) * per_length - whole)
    fraction = beyond + rest
    carry = floor(fraction)
    cell = whole + like(x, whole_shift) + carry
    laps = floor(fma(cell, like(x, 1) / size, like(x, 0.5) / size))
    return np.int32(fma(laps, -size, cell)), fraction - carry


@jitable
def rough_cell(x: float, frame: Array, axis: int) -> Index:
    """The cell of `cell_and_fraction` or one next to it, at a third of the cost."""
    size = frame[SIZE, axis]
    laps = fma(x, frame[_PER_LENGTH, axis] / size, frame[_SHIFT, axis] / size)
    return np.int32(minimum((laps - floor(laps)) * like(x, size), size - 1))


@jitable
def next_point(index: Index, size: int) -> Index:
    following = np.int32(index + 1)
    return following if following < np.int32(size) else np.int32(0)


@jitable
def offset_of(index: Index, stride: int) -> Index:
    """A product of 32-bit numbers into 64 bits, which vector units can do."""
    return np.intp(np.int32(index)) * np.intp(np.int32(stride))


@jitable
def sizes(frame: Array) -> tuple[int, int, int]:
    return int(frame[SIZE, 0]), int(frame[SIZE, 1]), int(frame[SIZE, 2])


@cache
def locator(ndim: int) -> Callable[[Array, int, Array, Pointer, Pointer], int]:
    """``locate(positions, block, frame, cells, fractions)``, which returns the block's length."""
    axes = in_three_axes(range(ndim), -1)

    @jitable
    def locate(
        positions: Array, block: int, frame: Array, cells: Pointer, fractions: Pointer
    ) -> int:
        count = min(BLOCK, len(positions) - block * BLOCK)
        points = pointer(positions, ndim * block * BLOCK)
        for i in range(0, ndim * BLOCK, 8):
            prefetch(points, ndim * BLOCK + i)
        for i in range(count):
            for axis in range(3):
                x = points[ndim * i + axes[axis]] if axes[axis] >= 0 else like(points[0], 0)
                cell, fraction = cell_and_fraction(x, frame, axis)
                cells[axis * ROW + i], fractions[axis * ROW + i] = cell, fraction
        for i in range(count, BLOCK):  # so that later loops can have a constant length
            for axis in range(3):
                cells[axis * ROW + i], fractions[axis * ROW + i] = 0, 0
        return count

    return locate


@cache
def tabulator(points: int, curves: Polynomials, real: Real) -> Callable[..., None]:
    """``tabulate(fractions, rows)`` fills a row of weights for each point of a block's stencils."""
    width, of_many = lanes(real), curves.of_many

    @jitable
    def tabulate(fractions: Pointer, rows: Pointer) -> None:
        for i in range(0, BLOCK, width):
            fraction = load(fractions, i, width)
            for point in range(points):
                store(rows, point * ROW + i, of_many(fraction, point))

    return tabulate


@cache
def offset_tabulator(points: int) -> Callable[[Pointer, int, int, Pointer], None]:
    """``tabulate(cells, size, stride, rows)`` fills a row of offsets in memory for each point."""

    @jitable
    def tabulate(cells: Pointer, size: int, stride: int, rows: Pointer) -> None:
        for i in range(BLOCK):
            index = cells[i]
            for point in range(points):
                rows[point * ROW + i] = offset_of(index, stride)
                index = next_point(index, size)

    return tabulate
