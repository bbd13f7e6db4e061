"""Assignment on a GPU, with a thread for each particle."""

import math
from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np

from fastphys._core.arrays import Array, Real, largest, real_of
from fastphys._core.cuda import atomic_add, each
from fastphys._core.device import cupy
from fastphys._core.memory import Pointer, pointer, stack
from fastphys._core.simd import fma, like
from fastphys.mesh._grid import CROWD, Grid, cell_and_fraction, in_three_axes, next_point, sizes
from fastphys.mesh.schemes import GRADIENT_REACH, difference, neighbours, slopes_of, weights_of


@cache
def _stencil(ndim: int, order: int, real: Real, axis: int) -> Callable[..., None]:
    """``lay(positions, particle, frame, offsets, weights)``, for one of the kernels' three axes."""
    column = in_three_axes(range(ndim), -1)[axis]
    points = order if column >= 0 else 1
    weight_of = weights_of(points, real).of_many

    def lay(positions: Array, particle: int, frame: Array, cells: Pointer, shares: Pointer) -> None:
        x = positions[particle, max(column, 0)]
        cell, fraction = cell_and_fraction(x if column >= 0 else like(x, 0), frame, axis)
        for point in range(points):
            cells[point], shares[point] = cell, weight_of(real(fraction), point)
            cell = next_point(cell, sizes(frame)[axis])

    return lay


@cache
def _assignment_kernels(ndim: int, order: int, real: Real) -> tuple[Callable[..., None], ...]:
    lay_x, lay_y, lay_z = (_stencil(ndim, order, real, axis) for axis in range(3))
    _, order_y, order_z = in_three_axes([order] * ndim, 1)

    def lay(positions: Array, particle: int, frame: Array, cells: Pointer, shares: Pointer) -> None:
        lay_x(positions, particle, frame, cells, shares)
        lay_y(positions, particle, frame, pointer(cells, 4), pointer(shares, 4))
        lay_z(positions, particle, frame, pointer(cells, 8), pointer(shares, 8))

    def add_particle(i: int, positions: Array, frame: Array, weights: Array, mesh: Array) -> None:
        cells, shares = stack(np.int32, 12), stack(real, 12)
        lay(positions, i, frame, cells, shares)
        weight = weights[i if len(weights) > 1 else 0]
        for a in range(order):
            for b in range(order_y):
                for c in range(order_z):
                    share = weight * shares[a] * shares[4 + b] * shares[8 + c]
                    atomic_add(mesh, (cells[a], cells[4 + b], cells[8 + c]), share)

    def read_value(i: int, positions: Array, frame: Array, mesh: Array, out: Array) -> None:
        cells, shares, total = stack(np.int32, 12), stack(real, 12), real(0)
        lay(positions, i, frame, cells, shares)
        for a in range(order):
            for b in range(order_y):
                for c in range(order_z):
                    share = shares[a] * shares[4 + b] * shares[8 + c]
                    total = fma(mesh[cells[a], cells[4 + b], cells[8 + c]], share, total)
        out[i] = total

    return each(add_particle), each(read_value)


def _scaled(values: Array, scale: Any, out: Array) -> Array:
    """In float64, because a scale need not fit the values' dtype."""
    return np.multiply(values, scale, out=out, dtype=np.float64, casting="same_kind")


def _sums(positions: Array, grid: Grid, weights: Array, scale: float, mesh: Array) -> None:
    add = _assignment_kernels(len(grid.shape), grid.order, real_of(mesh))[0]
    scaled = _scaled(weights, scale, cupy().empty(len(weights), mesh.dtype))
    add(len(positions), positions, grid.frame(), scaled, mesh.reshape(in_three_axes(grid.shape, 1)))


def scatter(
    positions: Array, grid: Grid, weights: Array, scale: float, mesh: Array, blank: float | None
) -> None:
    """Add particles to a contiguous mesh, which a `blank` first replaces."""
    sums = cupy().empty_like(mesh) if blank is None else mesh
    sums.fill(0)
    _sums(positions, grid, weights, scale, sums)
    may_crowd = mesh.dtype == np.float32 and len(positions) > CROWD
    if may_crowd and largest(sums) > CROWD * scale * largest(weights):
        sums = cupy().zeros(mesh.shape)
        _sums(positions, grid, weights, scale, sums)
    if blank is None:
        np.add(mesh, sums, out=mesh, casting="same_kind")
    elif blank or sums is not mesh:
        np.add(sums, blank, out=mesh, casting="same_kind")


def gather_values(positions: Array, grid: Grid, mesh: Array, scale: float, out: Array) -> None:
    read = _assignment_kernels(len(grid.shape), grid.order, real_of(mesh))[1]
    values = cupy().empty(len(positions), mesh.dtype)
    read(len(values), positions, grid.frame(), mesh.reshape(in_three_axes(grid.shape, 1)), values)
    _scaled(values, scale, out)


@cache
def _gradient_kernel(order: int, real: Real) -> Callable[..., None]:
    weight_of, slope_of = weights_of(order, real).of_many, slopes_of(order, real).of_many
    points = order + 2 * GRADIENT_REACH
    room = 3 * points

    def slope_along(
        axis: int, mesh: Pointer, offsets: Pointer, weights: Pointer, slopes: Pointer
    ) -> float:
        ahead, left, right = axis * points, (axis + 1) % 3 * points, (axis + 2) % 3 * points
        total = real(0)
        for b in range(order):
            for c in range(order):
                line = offsets[left + GRADIENT_REACH + b] + offsets[right + GRADIENT_REACH + c]
                part = real(0)
                for a in range(points):
                    part = fma(mesh[line + offsets[ahead + a]], slopes[ahead + a], part)
                total = fma(part, weights[left + b] * weights[right + c], total)
        return total

    def read_gradient(i: int, positions: Array, frame: Array, mesh: Array, out: Array) -> None:
        offsets, weights, slopes = stack(np.intp, room), stack(real, room), stack(real, room)
        strides = mesh.shape[1] * mesh.shape[2], mesh.shape[2], np.intp(1)
        for axis in range(3):
            cell, fraction = cell_and_fraction(positions[i, axis], frame, axis)
            for point in range(points):
                offsets[axis * points + point] = cell * strides[axis]
                slopes[axis * points + point] = slope_of(real(fraction), point)
                cell = next_point(cell, mesh.shape[axis])
            for point in range(order):
                weights[axis * points + point] = weight_of(real(fraction), point)
        values = pointer(mesh, 0)
        out[i, 0] = slope_along(0, values, offsets, weights, slopes)
        out[i, 1] = slope_along(1, values, offsets, weights, slopes)
        out[i, 2] = slope_along(2, values, offsets, weights, slopes)

    return each(read_gradient)


def gather_gradients(
    positions: Array, grid: Grid, mesh: Array, scales: tuple[float, ...], out: Array
) -> None:
    slopes = out if out.dtype == mesh.dtype else cupy().empty(out.shape, mesh.dtype)
    read = _gradient_kernel(grid.order, real_of(mesh))
    read(len(positions), positions, grid.frame(GRADIENT_REACH), mesh, slopes)
    _scaled(slopes, cupy().asarray(scales), out)


@each
def _differentiate(item: int, mesh: Array, corner: Any, out: Array) -> None:
    (nx, ny, nz), (_, _, rows, length) = mesh.shape, out.shape
    i, j, k = item // (rows * length), item // length % rows, item % length
    x, y, z = (i + corner[0]) % nx, (j + corner[1]) % ny, (k + corner[1]) % nz
    point = pointer(mesh, (x * ny + y) * nz + z)
    out[0, i, j, k] = difference(neighbours(point, x, nx, ny * nz), 0)
    out[1, i, j, k] = difference(neighbours(point, y, ny, nz), 0)
    out[2, i, j, k] = difference(neighbours(point, z, nz, 1), 0)


def differentiate(mesh: Array, corner: tuple[int, int], out: Array) -> None:
    _differentiate(math.prod(out.shape[1:]), mesh, corner, out)
