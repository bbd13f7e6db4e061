"""Large meshes of three axes, by the lane-wise FFT, at twice FFTW's speed or more.

A *point* is a vector of real parts and one of imaginary parts, and a *line* is a signal of points.
Along y, the lanes run along z, and two runs of real numbers share a line. Along z and x, the lanes
run along ky. Where a size is no multiple of the lanes, the last run overlaps the one before it.
"""

import math
from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np

from fastphys._core.arrays import Array, Real, Shape, aligned_zeros, round_up
from fastphys._core.fft import lanewise
from fastphys._core.fft.layout import Layout, copies, label_table
from fastphys._core.jit import jitable, kernel
from fastphys._core.memory import Pointer, load, pointer, prefetch, stack, store, transpose
from fastphys._core.simd import like
from fastphys._core.target import lanes

_FEWEST_POINTS = 2**18  # a smaller mesh would seldom win back the compilation


@cache
def _kernel(real: Real, forward: bool) -> Callable[..., None]:
    """One kernel serves planes and columns, so that the FFT is compiled once."""
    width, transform = lanes(real), lanewise.transformer(real, forward, any_size=True)
    point, square, half_width = 2 * width, width * width, width // 2
    four_squares = 4 * square

    @jitable
    def along(line: Pointer, axis: Any) -> None:
        transform(line, pointer(line, width), point, pointer(axis[0], 0), pointer(axis[1], 0))

    @jitable
    def move(near: Pointer, far: Pointer) -> None:
        """Copy a vector from the mesh's side, or in the inverse towards it."""
        source, target = (near, far) if forward else (far, near)
        store(target, 0, load(source, 0, width))

    @jitable
    def turn(block: Pointer, far: Pointer, step: int) -> None:
        if forward:
            transpose(block, width, far, step, width)
        else:
            transpose(far, step, block, width, width)

    @jitable
    def clear(line: Pointer, start: int, stop: int) -> None:
        for i in range(2 * start, 2 * stop if forward else 0):
            store(line, i * width, like(load(line, 0, width), 0))

    @jitable
    def untangle(up: Pointer, down: Pointer, parts: Pointer) -> None:
        """Between a line's modes k and -k, and mode k of each of its two real signals."""
        if forward:
            a, b = load(up, 0, width) * 0.5, load(up, width, width) * 0.5
            c, d = load(down, 0, width) * 0.5, load(down, width, width) * 0.5
            for i, value in enumerate((a + c, b - d, b + d, c - a)):
                store(parts, i * square, value)
        else:
            a, b = load(parts, 0, width), load(parts, square, width)
            c, d = load(parts, 2 * square, width), load(parts, 3 * square, width)
            store(down, 0, a + d)
            store(down, width, c - b)
            store(up, 0, a - d)
            store(up, width, b + c)

    @jitable
    def untangle_run(line: Pointer, first: int, places: Array, block: Pointer) -> None:
        size, place = len(places), pointer(places, 0)
        for i in range(width):
            k = min(first + i, size >> 1)
            up, down = place[k] * point, place[size - k if k else 0] * point
            untangle(pointer(line, up), pointer(line, down), pointer(block, i * width))

    @jitable
    def exchange(line: Pointer, z: int, nz: int, places: Array, plane: Pointer) -> None:
        """Between a line along y, for the two runs from `z` on, and the plane's lines along z."""
        block = stack(real, four_squares)
        for ky in range(0, len(places) // 2 + 1, width):
            if forward:
                untangle_run(line, ky, places, block)
            for i in range(4):
                start = min(z + i // 2 * width, nz - width) * point + i % 2 * width
                turn(pointer(block, i * square), pointer(plane, 2 * ky * nz + start), point)
            if not forward:
                untangle_run(line, ky, places, block)

    @jitable
    def move_values(plane: Pointer, lines: Array, rows: int, pitch: int, nz: int) -> None:
        for y in range(rows):
            for run in range(2 * len(lines)):
                held = pointer(lines, (run >> 1) * lines.shape[1] + y * point + (run & 1) * width)
                move(pointer(plane, y * pitch + min(run * width, nz - width)), held)

    @jitable
    def along_z(plane: Pointer, ny: int, axis: Any) -> None:
        for ky in range(0, ny // 2 + 1, width):
            along(pointer(plane, 2 * ky * len(axis[2])), axis)

    @jitable
    def transform_plane(plane: Pointer, lines: Array, axes: Any, rows: int, pitch: int) -> None:
        ny, nz = len(axes[1][2]), len(axes[2][2])
        if forward:
            move_values(plane, lines, rows, pitch, nz)
        else:
            along_z(plane, ny, axes[2])
        for number in range(len(lines)):
            line = pointer(lines, number * lines.shape[1])
            if forward:
                clear(line, rows, ny)
                along(line, axes[1])
            exchange(line, number * point, nz, axes[1][2], plane)
            if not forward:
                along(line, axes[1])
        if forward:
            along_z(plane, ny, axes[2])
        else:
            move_values(plane, lines, rows, pitch, nz)

    @jitable
    def move_column(planes: Array, column: int, line: Pointer) -> None:
        for x in range(len(planes)):
            held = pointer(planes, x * planes.shape[1] + 2 * column)
            prefetch(held, 2 * point)
            move(held, pointer(line, x * point))
            move(pointer(held, width), pointer(line, x * point + width))

    @jitable
    def move_modes(line: Pointer, places: Array, rows: Pointer, pitch: int) -> None:
        """Between a line along x, and a row for each lane with the modes in order."""
        block, place = stack(real, square), pointer(places, 0)
        for start in range(0, len(places), half_width):
            kx = min(start, len(places) - half_width)
            if not forward:
                turn(block, pointer(rows, 2 * kx), pitch)
            for i in range(width):
                held = pointer(line, place[kx + i // 2] * point + i % 2 * width)
                move(held, pointer(block, i * width))
            if forward:
                turn(block, pointer(rows, 2 * kx), pitch)

    def transform_mesh(
        planes: Array, lines: Array, axes: Any, sizes: Any, rows: Array, first: int
    ) -> None:
        """Transform `planes`, or with any `rows` the columns from `first` on."""
        for x in range(0 if len(rows) else len(planes)):
            transform_plane(pointer(planes, x * planes.shape[1]), lines, axes, *sizes)
        line, pitch, places = pointer(lines, 0), rows.shape[1], axes[0][2]
        for column in range(0, len(rows), width):
            if forward:
                move_column(planes, first + column, line)
                clear(line, len(planes), len(places))
                along(line, axes[0])
            move_modes(line, places, pointer(rows, column * pitch), pitch)
            if not forward:
                along(line, axes[0])
                move_column(planes, first + column, line)

    return kernel(transform_mesh)


class LaneEngine:
    """A plane's modes are [run of ky, kz in no order, part, lane], with ky up to half its size."""

    @staticmethod
    def suits(shape: Shape) -> bool:
        is_smooth = all(math.prod(lanewise.radices(size)) == size for size in shape)
        return is_smooth and min(shape) >= 32 and math.prod(shape) >= _FEWEST_POINTS

    @staticmethod
    def labels(shape: Shape, real: Real) -> Array:
        width, counts = lanes(real), copies(shape[1])
        ky = np.arange(round_up(len(counts), width)).reshape(-1, 1, width)
        kept = ky.clip(max=len(counts) - 1)
        kz = lanewise.frequencies(shape[2])[:, None]
        return label_table(kept, kz, counts[kept] * (ky == kept))

    def __init__(self, layout: Layout) -> None:
        (nx, ny, nz), real, point = layout.shape, layout.real, 2 * lanes(layout.real)
        lines = aligned_zeros((-(-nz // point), (max(nx, ny) | 1) * point), real)
        axes = tuple(
            (*lanewise.plan(size, real, cyclic=True), np.argsort(lanewise.frequencies(size)))
            for size in layout.shape
        )
        self._job = lines, axes, (layout.filled[1], layout.row)
        self._forward, self._inverse = _kernel(real, True), _kernel(real, False)
        self.rows = layout.new_rows()

    def forward_planes(self, planes: Array) -> None:
        self._forward(planes, *self._job, self.rows[0, :0], 0)

    def inverse_planes(self, planes: Array) -> None:
        self._inverse(planes, *self._job, self.rows[0, :0], 0)

    def forward_columns(self, planes: Array, first: int, count: int, mesh: int) -> None:
        self._forward(planes, *self._job, self.rows[mesh, :count], first)

    def inverse_columns(self, planes: Array, first: int, count: int) -> None:
        self._inverse(planes, *self._job, self.rows[0, :count], first)

    def release(self) -> None:
        """Kernels keep nothing."""
