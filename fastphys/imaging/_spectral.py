"""The engine that correlates a tile by FFT.

The top half of each plane is the real part and the bottom half the imaginary one. Columns are
transformed where they lie, a vector of them at a time. For the rows, a strip is transposed,
transformed, multiplied and brought back while it is in the nearest cache.
"""

from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np

from fastphys._core.arrays import Real
from fastphys._core.fft.lanewise import PLAN, times, transformer
from fastphys._core.jit import jitable, subroutine
from fastphys._core.memory import Pointer, load, pointer, prefetch, store, transpose
from fastphys._core.target import lanes
from fastphys._core.threads import portion
from fastphys.imaging._tiles import DEPTH, Work, rows_of, tile_storer, window_loader

#: The stages of a tile. Threads that share one must wait for each other between them.
LOAD, ALONG_Y, ALONG_Z, ROWS, BACK_Z, BACK_Y, STORE, STAGES = range(8)
#: Numbers in a thread's findings.
FINDINGS = 8


@jitable
def _plan(work: Work, axis: int) -> tuple[Pointer, Pointer]:
    numbers = pointer(work.table, work.tiling.engine_table + axis * PLAN)
    return numbers, pointer(work.factors, work.tiling.twiddles[axis])


@cache
def spectral_engine(real: Real) -> Callable[..., None]:
    """``run(work, job, stage, (share, shares), (tile, strip), found, captures)``.

    `found` is the findings of the first thread that has a share. With `captures`, the tile's modes
    become its kernel's row of `work.kernels`, and the stages after `ROWS` must be left out.
    """
    width, forward, inverse = lanes(real), transformer(real, True), transformer(real, False)
    load_window, store_tile = window_loader(real, True), tile_storer(real)

    @jitable
    def along_columns(work: Work, job: Any, stage: int, team: Any, tile: Pointer) -> None:
        """Along y or z. Those that are still zero are left out, as are those that nobody wants."""
        tiling, is_forward, is_y = work.tiling, stage < ROWS, stage in (ALONG_Y, BACK_Y)
        plan, twiddles = _plan(work, 1 if is_y else 0)
        half, margin = tiling.size[1] // 2, tiling.taps[2] - 1 if is_forward else 0
        length = min((tiling.fold or job.count[2]) + margin, tiling.size[2])
        vectors = (length + width - 1) // width
        planes = min(job.count[0] + (tiling.taps[0] - 1 if is_forward else 0), tiling.size[0])
        count, gap, step = (
            (planes, tiling.plane, tiling.pitch) if is_y else (half, tiling.pitch, tiling.plane)
        )
        start, stop = portion(team[0], team[1], 0, count * vectors if plan[1] else 0)
        outer, vector = divmod(start, vectors)
        for _ in range(start, stop):
            re = pointer(tile, outer * gap + vector * width)
            if is_forward:
                forward(re, pointer(re, half * tiling.pitch), step, plan, twiddles)
            else:
                inverse(re, pointer(re, half * tiling.pitch), step, plan, twiddles)
            outer, vector = (outer, vector + 1) if vector + 1 < vectors else (outer + 1, 0)

    @jitable
    def along_rows(work: Work, job: Any, team: Any, room: Any, captures: bool) -> None:
        tiling, (tile, strip), (plan, twiddles) = work.tiling, room, _plan(work, 2)
        half, columns, pitch = tiling.size[1] // 2, tiling.size[2], tiling.pitch
        wanted, step = tiling.fold or job.count[2], 2 * width
        start, stop = portion(team[0], team[1], 0, tiling.size[0] * (half // width))
        for number in range(start, stop):
            z, row = divmod(number * width, half)
            top = pointer(tile, z * tiling.plane + row * pitch)
            modes = pointer(work.kernels[job.kernel], number * columns * step)
            for x in range(0, columns, width):
                for part in range(2):
                    square = pointer(strip, x * step + part * width)
                    transpose(pointer(top, part * half * pitch + x), pitch, square, step, width)
                for i in range(0, width * step, 8):
                    prefetch(modes, x * step + i)
            forward(strip, pointer(strip, width), step, plan, twiddles)
            if captures:
                for i in range(0, columns * step, step):
                    store(modes, i, load(strip, i, width) * work.scale)
                    store(modes, i + width, load(strip, i + width, width) * -work.scale)
                continue
            for i in range(0, columns * step, step):
                z_i = load(strip, i, width), load(strip, i + width, width)
                re, im = times(z_i, load(modes, i, width), load(modes, i + width, width))
                store(strip, i, re)
                store(strip, i + width, im)
            inverse(strip, pointer(strip, width), step, plan, twiddles)
            for x in range(0, wanted, width):
                for part in range(2):
                    square = pointer(strip, x * step + part * width)
                    transpose(square, step, pointer(top, part * half * pitch + x), pitch, width)

    @subroutine
    def run(
        work: Work, job: Any, stage: int, team: Any, room: Any, found: Pointer, captures: bool
    ) -> None:
        size, tile = work.tiling.size, room[0]
        if stage == LOAD:
            start, stop = portion(team[0], team[1], 0, size[0] * size[1])
            load_window(
                work, job, tile, (start, stop, size[1], size[2]), pointer(found, team[0] * FINDINGS)
            )
        elif stage == ROWS:
            along_rows(work, job, team, room, captures)
        elif stage == STORE:
            is_positive = work.is_positive
            for share in range(team[1]):
                is_positive &= found[share * FINDINGS + DEPTH] <= 0
            start, stop = portion(team[0], team[1], 0, job.count[0] * rows_of(work.tiling, job))
            store_tile(work, job, tile, start, stop, 0.0 if is_positive else -np.inf)
        else:
            along_columns(work, job, stage, team, tile)

    return run
