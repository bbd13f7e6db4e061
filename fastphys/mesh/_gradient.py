"""A mesh of gradients, and its value at particles.

With over one particle to four cells, this is up to twice as quick as differences at each one.
"""

import math
from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np

from fastphys._core.arrays import Array, Real, aligned_empty, real_of
from fastphys._core.device import on_gpu
from fastphys._core.jit import jitable
from fastphys._core.memory import Pointer, load, pointer, prefetch, stack, store
from fastphys._core.simd import fma, like
from fastphys._core.threads import parallel
from fastphys.mesh import _cuda
from fastphys.mesh._cloud import Cloud
from fastphys.mesh._gather import emit, gather
from fastphys.mesh._grid import AXIS_ROWS, BLOCK, ROW, Grid, locator, offset_of, tabulator
from fastphys.mesh._scatter import flat_view
from fastphys.mesh.schemes import difference, neighbours, weights_of

#: Differences come out this many times too large.
DIFFERENCE_FACTOR = 12
_LEAD = 12  # particles by which requests to the cache run ahead, which gains a tenth


@cache
def _difference_kernel(interleaved: bool) -> Callable[..., None]:
    @jitable
    def write(out: Pointer, plane: int, k: int, z: int, lines: Any) -> None:
        for axis in range(3):
            out[4 * k + axis if interleaved else axis * plane + k] = difference(lines[axis], z)
        if interleaved:
            out[4 * k + 3] = 0

    def differentiate(
        start: int, stop: int, mesh: Any, corner: Any, counts: Any, out: Array
    ) -> None:
        (memory, (x_step, y_step), (nx, ny, nz)), (first_plane, first) = mesh, corner
        plane, length = counts[0] * counts[1] * counts[2], counts[2]
        for line in range(start, stop):
            x, y = (line // counts[1] + first_plane) % nx, (line % counts[1] + first) % ny
            row = pointer(memory, x * x_step + y * y_step)
            along_z = pointer(row, -2), pointer(row, -1), pointer(row, 1), pointer(row, 2)
            lines = neighbours(row, x, nx, x_step), neighbours(row, y, ny, y_step), along_z
            result = pointer(out, line * length * (4 if interleaved else 1))
            for k in range(min(2, length)):
                write(result, plane, k, (k + first - 2) % nz + 2, lines)
            for k in range(2, length):
                write(result, plane, k, k + first, lines)

    return parallel(differentiate)


def differentiate(mesh: Array, corner: tuple[int, int], out: Array, interleaved: bool) -> None:
    """Four-point differences into [axis, x, y, z] or [x, y, z, 4].

    They start at the point whose x is the `corner`'s first number, and whose y and z its second.
    Each row of the periodic `mesh` must go on for two points past the last that `out` holds.
    """
    if on_gpu(mesh):
        return _cuda.differentiate(mesh, corner, out)
    counts = out.shape[:3] if interleaved else out.shape[1:]
    job = (*flat_view(mesh), mesh.shape), corner, counts, out
    _difference_kernel(interleaved)(math.prod(counts[:2]), 5e-10 * out.size, *job)


@cache
def _vector_kernel(order: int, real: Real) -> Callable[..., None]:
    locate, tabulate = locator(3), tabulator(order, weights_of(order, real), real)
    stencil_rows, pairs = order * ROW, (order + 1) // 2

    def gather_vectors(start: int, stop: int, cloud: Any, source: Any, output: Any) -> None:
        (positions, origin), (memory, (x_step, y_step), frame) = cloud, source
        cells, fractions = stack(np.int32, AXIS_ROWS), stack(real, AXIS_ROWS)
        along = stack(real, stencil_rows), stack(real, stencil_rows), stack(real, stencil_rows)
        offsets, column = stack(np.intp, BLOCK), stack(real, 16)
        memory_start = pointer(memory, 0)
        for block in range(start, stop):
            count = locate(positions, block, frame, cells, fractions)
            for axis in range(3):
                tabulate(pointer(fractions, axis * ROW), along[axis])
            for i in range(BLOCK):
                line = offset_of(cells[i], x_step) + offset_of(cells[ROW + i], y_step)
                offsets[i] = line + offset_of(cells[2 * ROW + i], 4)
            for i in range(count):
                soon = offsets[(i + _LEAD) % BLOCK] + 4
                for a in range(order):  # in lattice order, the rows past this stencil come next
                    prefetch(memory_start, offsets[i] + a * x_step + (order + 1) * y_step)
                    for b in range(order):
                        prefetch(memory_start, soon + a * x_step + b * y_step)
                for pair in range(pairs):  # of points along z, which share a vector
                    corner = pointer(memory, offsets[i] + 8 * pair)
                    total = zero = like(load(corner, 0, 8), 0)
                    for a in range(order):
                        sheet = zero
                        for b in range(order):
                            values = load(corner, a * x_step + b * y_step, 8)
                            sheet = fma(values, along[1][b * ROW + i], sheet)
                        total = fma(sheet, along[0][a * ROW + i], total)
                    store(column, 8 * pair, total)
                value = load(column, 0, 4) * along[2][i]
                for c in range(1, order):
                    value = fma(load(column, 4 * c, 4), along[2][c * ROW + i], value)
                emit(output, origin, block * BLOCK + i, (value[0], value[1], value[2]))

    return parallel(gather_vectors)


def new_gradient_mesh(grid: Grid, real: Real) -> Array:
    """Room for the gradients, and for those past each end that a stencil reaches."""
    return aligned_empty((*(size + grid.order for size in grid.shape), 4), real)


def gather_from_gradient_mesh(
    cloud: Cloud, grid: Grid, mesh: Array, scales: tuple[float, ...], out: Array, room: Array
) -> None:
    """As `gather_gradients`, by way of `room` from `new_gradient_mesh`."""
    differentiate(mesh, (0, 0), room, interleaved=True)
    source = *flat_view(room.reshape(*room.shape[:2], -1)), grid.frame()
    output = out, 0, 3, tuple(scale / DIFFERENCE_FACTOR for scale in scales)
    gather(_vector_kernel(grid.order, real_of(mesh)), cloud, grid, source, output)
