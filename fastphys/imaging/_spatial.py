"""The engines that sum in pixel space: direct, and by a list of the kernel's non-zero taps."""

from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np

from fastphys._core.arrays import Real
from fastphys._core.jit import jitable, subroutine
from fastphys._core.memory import Pointer, load, pointer, stack, store
from fastphys._core.simd import fma, like
from fastphys._core.target import lanes
from fastphys.imaging._tiles import Work, rows_of, target_of, tile_storer, window_loader

#: The rows and vectors of sums that each engine keeps in registers. A loaded row of the window
#: serves every row of sums, so the direct engine needs a kernel of at least three rows.
PATCHES = {"direct": (4, 3), "sparse": (1, 8)}


def _direct_sums(real: Real) -> Callable[..., None]:
    width, (rows, vectors) = lanes(real), PATCHES["direct"]

    def adder(first: int, last: int) -> Callable[..., None]:
        @jitable
        def add(sums: Pointer, line: Pointer, taps: Pointer, columns: int) -> None:
            """A line of the window, to rows `first` to `last`. `taps` is for row 0."""
            for x in range(columns):
                for row in range(first, last + 1):
                    for v in range(vectors):
                        at, values = (row * vectors + v) * width, load(line, x + v * width, width)
                        store(sums, at, fma(values, taps[x - row * columns], load(sums, at, width)))

        return add

    into_1, into_2, into_3, into_all = (adder(0, last) for last in range(rows))
    from_2, from_3, from_4 = (adder(first, rows - 1) for first in range(1, rows))

    @jitable
    def direct_sums(sums: Pointer, window: Pointer, taps: Pointer, work: Work) -> None:
        tiling, pitch = work.tiling, work.tiling.pitch
        height, columns = max(tiling.taps[1], rows - 1), tiling.taps[2]
        for z in range(tiling.taps[0]):
            top, first = pointer(window, z * tiling.plane), pointer(taps, z * height * columns)
            into_1(sums, top, first, columns)
            into_2(sums, pointer(top, pitch), pointer(first, columns), columns)
            into_3(sums, pointer(top, 2 * pitch), pointer(first, 2 * columns), columns)
            for y in range(rows - 1, height):
                into_all(sums, pointer(top, y * pitch), pointer(first, y * columns), columns)
            top, first = pointer(top, height * pitch), pointer(first, height * columns)
            from_2(sums, top, first, columns)
            from_3(sums, pointer(top, pitch), pointer(first, columns), columns)
            from_4(sums, pointer(top, 2 * pitch), pointer(first, 2 * columns), columns)

    return direct_sums


def _sparse_sums(real: Real) -> Callable[..., None]:
    width, vectors = lanes(real), PATCHES["sparse"][1]

    @jitable
    def sparse_sums(sums: Pointer, window: Pointer, taps: Pointer, work: Work) -> None:
        offsets = pointer(work.table, work.tiling.engine_table)
        for tap in range(work.kernels.shape[1]):
            line = pointer(window, offsets[tap])
            for at in range(0, vectors * width, width):
                store(sums, at, fma(load(line, at, width), taps[tap], load(sums, at, width)))

    return sparse_sums


@cache
def spatial_engine(real: Real, method: str) -> Callable[..., None]:
    """``run(work, job, scratch, found)``."""
    add_sums = (_direct_sums if method == "direct" else _sparse_sums)(real)
    width, (rows, vectors) = lanes(real), PATCHES[method]
    columns, room, goes_down = vectors * width, rows * vectors * width, method == "sparse"
    load_window, store_tile = window_loader(real, False), tile_storer(real)

    @jitable
    def patch(
        work: Work, window: Pointer, taps: Pointer, out: Pointer, pitch: int, scale: float
    ) -> None:
        sums = stack(real, room)
        for at in range(0, room, width):
            store(sums, at, like(load(window, 0, width), 0))
        add_sums(sums, window, taps, work)
        for row in range(rows):
            for at in range(0, columns, width):
                store(out, row * pitch + at, load(sums, row * columns + at, width) * scale)

    @subroutine
    def run(work: Work, job: Any, tile: Pointer, found: Pointer) -> None:
        tiling, taps = work.tiling, pointer(work.kernels[job.kernel], 0)
        height, length = rows_of(tiling, job), tiling.fold or job.count[2]
        # Straight into the target, a ragged last patch overlaps its neighbour.
        is_straight = not (tiling.adds or tiling.fold) and height >= rows and length >= columns
        down, across = (height + rows - 1) // rows, (length + columns - 1) // columns
        lines = down * rows + max(tiling.taps[1], rows - 1) - 1
        extent = (
            0,
            (job.count[0] + tiling.taps[0] - 1) * lines,
            lines,
            across * columns + tiling.taps[2] - 1,
        )
        load_window(work, job, tile, extent, found)
        result = pointer(tile, tiling.size[0] * tiling.plane)
        pitch, scale = (tiling.target[2], work.scale) if is_straight else (tiling.pitch, 1.0)
        for z in range(job.count[0]):
            out = target_of(work, job, z, job.start[1], job.start[2]) if is_straight else result
            out = pointer(out, 0 if is_straight else z * tiling.plane)
            # Scattered taps meet the same lines again sooner down a column than along a row.
            for outer in range(across if goes_down else down):
                for inner in range(down if goes_down else across):
                    y, x = (
                        (inner * rows, outer * columns)
                        if goes_down
                        else (outer * rows, inner * columns)
                    )
                    if is_straight:
                        y, x = min(y, height - rows), min(x, length - columns)
                    window = pointer(tile, z * tiling.plane + y * tiling.pitch + x)
                    patch(work, window, taps, pointer(out, y * pitch + x), pitch, scale)
        if not is_straight:
            store_tile(work, job, result, 0, job.count[0] * height, -np.inf)

    return run
