"""Reading a mesh at particles: its value, or its gradient."""

from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np

from fastphys._core.arrays import Array, Real, real_of
from fastphys._core.device import on_gpu
from fastphys._core.jit import jitable
from fastphys._core.memory import Pointer, load, pointer, prefetch, stack
from fastphys._core.simd import Lanes, fma, lane_sum, like
from fastphys._core.threads import parallel
from fastphys.mesh import _cuda
from fastphys.mesh._cloud import Cloud, in_local_order, original_index
from fastphys.mesh._grid import (
    AXIS_ROWS,
    BLOCK,
    CACHED_CELLS,
    ROW,
    Grid,
    in_three_axes,
    locator,
    next_point,
    offset_tabulator,
    sizes,
    tabulator,
)
from fastphys.mesh._scatter import flat_view
from fastphys.mesh.schemes import (
    GRADIENT_REACH,
    SLOPE_FACTOR,
    SLOPE_LANES,
    run_lanes,
    slopes_of,
    weights_of,
)

_CACHE_BYTES = 2**21


@jitable
def emit(output: Any, origin: Array, index: int, values: Any) -> None:
    results, first, step, scales = output
    target = pointer(results, first + step * original_index(origin, index))
    for axis in range(len(values)):
        target[axis] = values[axis] * scales[axis]


@cache
def _value_kernel(ndim: int, order: int, real: Real) -> Callable[..., None]:
    locate = locator(ndim)
    _, order_y, order_z = in_three_axes([order] * ndim, 1)
    tabulate_x, tabulate_y = (tabulator(o, weights_of(o, real), real) for o in (order, order_y))
    weights_z, run = weights_of(order_z, real).of_one, run_lanes(order_z)
    offsets_x, offsets_y = offset_tabulator(order), offset_tabulator(order_y)
    stencil_rows = order * ROW

    @jitable
    def load_run(row: Pointer, z: int, size: int) -> Lanes:
        if z + run <= size:
            return load(row, z, run)
        wrapped = stack(real, run)
        for c in range(run):
            wrapped[c] = row[z]
            z = next_point(z, size)
        return load(wrapped, 0, run)

    def gather_values(start: int, stop: int, cloud: Any, source: Any, output: Any) -> None:
        (positions, origin), (memory, strides, frame) = cloud, source
        nx, ny, nz = sizes(frame)
        cells, fractions = stack(np.int32, AXIS_ROWS), stack(real, AXIS_ROWS)
        xs, along_x = stack(np.intp, stencil_rows), stack(real, stencil_rows)
        ys, along_y = stack(np.intp, stencil_rows), stack(real, stencil_rows)
        for block in range(start, stop):
            count = locate(positions, block, frame, cells, fractions)
            tabulate_x(fractions, along_x)
            tabulate_y(pointer(fractions, ROW), along_y)
            offsets_x(cells, nx, strides[0], xs)
            offsets_y(pointer(cells, ROW), ny, strides[1], ys)
            for i in range(count):
                along_z = weights_z(fractions[2 * ROW + i])
                total = like(along_z, 0)
                for a in range(order):
                    sheet = like(along_z, 0)
                    for b in range(order_y):
                        row = pointer(memory, xs[a * ROW + i] + ys[b * ROW + i])
                        values = load_run(row, cells[2 * ROW + i], nz)
                        sheet = fma(values, along_y[b * ROW + i], sheet)
                    total = fma(sheet, along_x[a * ROW + i], total)
                emit(output, origin, block * BLOCK + i, (lane_sum(total * along_z),))

    return parallel(gather_values)


@cache
def _gradient_kernel(order: int, real: Real) -> Callable[..., None]:
    locate, weights, slopes = locator(3), weights_of(order, real), slopes_of(order, real)
    run, points = run_lanes(order), order + 2 * GRADIENT_REACH
    tabulate_weights = tabulator(order, weights, real)
    tabulate_slopes = tabulator(points, slopes, real)
    weights_z, slopes_z = weights.of_one, slopes.of_one
    tabulate_offsets, stencil_rows = offset_tabulator(points), points * ROW

    @jitable
    def tabulate(cells: Pointer, fractions: Pointer, size: int, stride: int, axis: Any) -> None:
        tabulate_offsets(cells, size, stride, axis[0])
        tabulate_weights(fractions, axis[1])
        tabulate_slopes(fractions, axis[2])

    @jitable
    def slope_along(mesh: Pointer, i: int, ahead: Any, aside: Any) -> Lanes:
        """The slope along x or y, weighted along the other, for each point of the run along z."""
        total = zero = like(load(mesh, 0, run), 0)
        for b in range(order):
            line, part = pointer(mesh, aside[0][(GRADIENT_REACH + b) * ROW + i]), zero
            for a in range(points):
                part = fma(load(line, ahead[0][a * ROW + i], run), ahead[2][a * ROW + i], part)
            total = fma(part, aside[1][b * ROW + i], total)
        return total

    @jitable
    def gradient(mesh: Pointer, i: int, fraction_z: float, xs: Any, ys: Any) -> Any:
        along_z, slope_z = weights_z(fraction_z), slopes_z(fraction_z)
        column = like(slope_z, 0)
        for a in range(order):
            line, sheet = pointer(mesh, xs[0][(GRADIENT_REACH + a) * ROW + i]), like(slope_z, 0)
            for b in range(order):
                values = load(line, ys[0][(GRADIENT_REACH + b) * ROW + i], SLOPE_LANES)
                sheet = fma(values, ys[1][b * ROW + i], sheet)
            column = fma(sheet, xs[1][a * ROW + i], column)
        centre = pointer(mesh, GRADIENT_REACH)
        return (
            lane_sum(slope_along(centre, i, xs, ys) * along_z),
            lane_sum(slope_along(centre, i, ys, xs) * along_z),
            lane_sum(column * slope_z),
        )

    def gather_gradients(start: int, stop: int, cloud: Any, source: Any, output: Any) -> None:
        (positions, origin), (memory, strides, frame) = cloud, source
        nx, ny, _ = sizes(frame)
        cells, fractions = stack(np.int32, AXIS_ROWS), stack(real, AXIS_ROWS)
        xs = stack(np.intp, stencil_rows), stack(real, stencil_rows), stack(real, stencil_rows)
        ys = stack(np.intp, stencil_rows), stack(real, stencil_rows), stack(real, stencil_rows)
        for block in range(start, stop):
            count = locate(positions, block, frame, cells, fractions)
            tabulate(cells, fractions, nx, strides[0], xs)
            tabulate(pointer(cells, ROW), pointer(fractions, ROW), ny, strides[1], ys)
            for i in range(count):
                mesh = pointer(memory, cells[2 * ROW + i])
                if memory.size > CACHED_CELLS:  # rows that particles in lattice order need next
                    for a in range(points):
                        prefetch(
                            mesh,
                            xs[0][a * ROW + i] + ys[0][(points - 1) * ROW + i] + 2 * strides[1],
                        )
                values = gradient(mesh, i, fractions[2 * ROW + i], xs, ys)
                emit(output, origin, block * BLOCK + i, values)

    return parallel(gather_gradients)


def ready_to_gather(cloud: Cloud, grid: Grid) -> Cloud:
    """The cloud in an order that suits the functions below."""
    return in_local_order(cloud, grid, _CACHE_BYTES)


def gather(run: Callable[..., None], cloud: Cloud, grid: Grid, source: Any, output: Any) -> None:
    seconds = 5e-9 * grid.order * len(cloud.positions)
    run(len(cloud.survey), seconds, (cloud.positions, cloud.origin), source, output)


def gather_values(
    cloud: Cloud, grid: Grid, mesh: Array, scale: float, out: Array, component: int = 0
) -> None:
    """Write `scale` times the mesh's value at each particle into a column of `out`, (N, C)."""
    if on_gpu(mesh):
        return _cuda.gather_values(cloud.positions, grid, mesh, scale, out[:, component])
    run = _value_kernel(len(grid.shape), grid.order, real_of(mesh))
    gather(
        run, cloud, grid, (*flat_view(mesh), grid.frame()), (out, component, out.shape[1], (scale,))
    )


def gather_gradients(
    cloud: Cloud, grid: Grid, mesh: Array, scales: tuple[float, ...], out: Array
) -> None:
    """Write the gradient per cell at each particle, times a scale for each axis, into `out`.

    Each row of the 3-D `mesh` must go on periodically for `SLOPE_LANES` points past its end.
    """
    scales = tuple(scale / SLOPE_FACTOR for scale in scales)
    if on_gpu(mesh):
        return _cuda.gather_gradients(cloud.positions, grid, mesh, scales, out)
    run = _gradient_kernel(grid.order, real_of(mesh))
    gather(run, cloud, grid, (*flat_view(mesh), grid.frame(GRADIENT_REACH)), (out, 0, 3, scales))
