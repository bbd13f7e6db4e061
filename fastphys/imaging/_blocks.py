"""A sparse matrix in blocks of rows that share one list of diagonals, and so need no indices.

A block's values are dense: a run for each diagonal. Blocks that would be mostly zeros, or would
read past the ends of the vector, keep their rows in CSR form.
"""

from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np

from fastphys._core.arrays import Array, Real, aligned_zeros
from fastphys._core.jit import jitable, kernel, subroutine
from fastphys._core.memory import load, pointer, prefetch, stack, store
from fastphys._core.pool import spread
from fastphys._core.simd import fma, lane_sum, like
from fastphys._core.threads import BATCH_SECONDS, parallel, thread_count, with_team

_BLOCK_BYTES = 128
_LEAST_FILL = 0.3
_SECONDS_A_RUN, _SECONDS_AN_INDEX, _WORTH_THREADS = 3e-9, 1e-9, 1e-5
_GROUP = 4  # CSR rows are padded to so many entries, which halves the mispredicted branches


@kernel
def _gather_diagonals(
    first: int, last: int, matrix: Any, slots: Array, starts: Array, blocks: Any, fills: bool
) -> None:
    """Count each block's diagonals into `starts`; or, once those are summed, fill `blocks`.

    `slots` is zero on entry and on return, and has room for a block more than a row.
    """
    (row_starts, columns, values), (firsts, runs) = matrix, blocks
    height, rows = runs.shape[1], len(row_starts) - 1
    for block in range(first, last):
        top, count, fits = block * height, 0, (block + 1) * height <= rows
        if not fits or (fills and starts[block] == starts[block + 1]):
            continue
        for row in range(height):
            for entry in range(row_starts[top + row], row_starts[top + row + 1]):
                column = columns[entry] - row
                fits &= 0 <= column <= len(slots) - 2 * height
                if not slots[column + height]:
                    count += 1
                    slots[column + height] = count
                if fills:
                    place = starts[block] + slots[column + height] - 1
                    firsts[place], runs[place, row] = column, values[entry]
        for row in range(height):
            for entry in range(row_starts[top + row], row_starts[top + row + 1]):
                slots[columns[entry] - row + height] = 0
        is_full = row_starts[top + height] - row_starts[top] >= _LEAST_FILL * count * height
        if fits and is_full and not fills:
            starts[block + 1] = count


@parallel
def _pad_rows(
    start: int, stop: int, matrix: Any, starts: Array, columns: Array, values: Array
) -> None:
    """Copy the rows that have room in `starts`. Their padding repeats the last column."""
    for row in range(start, stop):
        first, count = matrix[0][row], matrix[0][row + 1] - matrix[0][row]
        for i in range(starts[row + 1] - starts[row]):
            columns[starts[row] + i] = matrix[1][first + min(i, count - 1)]
            values[starts[row] + i] = matrix[2][first + i] if i < count else 0


@cache
def _multiplier(real: Real) -> Callable[..., bool]:
    height = _BLOCK_BYTES // np.dtype(real).itemsize

    @jitable
    def dense_block(block: int, blocks: Any, x: Any, out: Any, scale: float) -> float:
        starts, firsts, runs = pointer(blocks[0], 0), pointer(blocks[1], 0), pointer(blocks[2], 0)
        even = odd = like(load(runs, 0, height), 0)
        for run in range(starts[block], starts[block + 1]):
            for ahead in 16 * height, 16 * height + height // 2:
                prefetch(runs, run * height + ahead)
            even, odd = (
                odd,
                fma(load(runs, run * height, height), load(x, firsts[run], height), even),
            )
        total = (even + odd) * scale
        store(out, block * height, total)
        return lane_sum(total * 0)

    @jitable
    def sparse_row(row: int, rest: Any, x: Any) -> float:
        starts, columns, values = pointer(rest[0], 0), pointer(rest[1], 0), pointer(rest[2], 0)
        even = odd = real(0)
        for first in range(starts[row], starts[row + 1], _GROUP):
            for entry in range(0, _GROUP, 2):
                even = fma(values[first + entry], x[columns[first + entry]], even)
                odd = fma(values[first + entry + 1], x[columns[first + entry + 1]], odd)
        return even + odd

    @subroutine
    def multiply_part(part: int, cuts: Array, blocks: Any, rest: Any, ends: Any) -> None:
        source, target, scale, spoilt = ends
        x, out, poison = pointer(source, 0), pointer(target, 0), 0.0
        for block in range(cuts[part], cuts[part + 1]):
            if blocks[0][block] < blocks[0][block + 1]:
                poison += dense_block(block, blocks, x, out, scale)
                continue
            for row in range(block * height, min((block + 1) * height, len(target))):
                out[row] = sparse_row(row, rest, x) * scale
                poison += out[row] * 0
        if poison != 0:
            spoilt[0] = 1

    def multiply(
        team: int, shares: int, cuts: Array, matrix: Any, source: Array, target: Array, scale: float
    ) -> bool:
        spoilt = stack(np.intp, 1)
        spoilt[0] = 0
        spread(
            multiply_part,
            team,
            shares,
            (cuts, matrix[:3], matrix[3:], (source, target, scale, spoilt)),
        )
        return spoilt[0] == 0

    return kernel(multiply)


class Blocks:
    """A canonical CSR matrix, made ready for vectors of one dtype."""

    def __init__(self, matrix: Any, real: Real) -> None:
        height, (rows, columns) = _BLOCK_BYTES // np.dtype(real).itemsize, matrix.shape
        count, arrays = -(-rows // height), (matrix.indptr, matrix.indices, matrix.data)
        slots, starts = np.zeros(columns + height, np.int32), np.zeros(count + 1, np.intp)
        step = max(int(BATCH_SECONDS * count / (5e-9 * matrix.nnz + 1e-3)), 1)
        for fills in False, True:
            runs = aligned_zeros((starts[-1] + 1, height), real)
            blocks = np.zeros(len(runs), matrix.indices.dtype), runs
            for first in range(0, count, step):
                _gather_diagonals(
                    first, min(first + step, count), arrays, slots, starts, blocks, fills
                )
            if not fills:
                np.cumsum(starts, out=starts)
        lengths, is_left = np.diff(matrix.indptr), (np.diff(starts) == 0).repeat(height)[:rows]
        row_starts = np.r_[0, (-(-lengths // _GROUP) * _GROUP * is_left).cumsum()]
        rest = np.zeros(row_starts[-1], matrix.indices.dtype), np.zeros(row_starts[-1], real)
        _pad_rows(rows, _SECONDS_AN_INDEX * len(rest[0]), arrays, row_starts, *rest)
        self._arrays = starts, *blocks, row_starts, *rest
        left = row_starts[np.minimum(np.arange(count + 1) * height, rows)]
        self._times = (
            _SECONDS_A_RUN * (starts + 4 * np.arange(count + 1)) + _SECONDS_AN_INDEX * left
        )
        self._cuts: dict[int, list[Array]] = {}
        self._multiply = _multiplier(real)

    def _waves(self, threads: int) -> list[Array]:
        """For each batch, the blocks at which its equal shares start and end."""
        seconds = self._times[-1]
        shares = threads if seconds > _WORTH_THREADS else 1
        parts = shares * (int(seconds / shares / BATCH_SECONDS) + 1)
        cuts = np.searchsorted(self._times, np.linspace(0, seconds, parts + 1))
        self._cuts[threads] = [
            cuts[first : first + shares + 1] for first in range(0, parts, shares)
        ]
        return self._cuts[threads]

    def multiply(self, source: Array, target: Array, scale: float) -> bool:
        """False if a result is not finite."""
        for cuts in self._cuts.get(thread_count()) or self._waves(thread_count()):
            if not with_team(
                self._multiply, len(cuts) - 1, cuts, self._arrays, source, target, scale
            ):
                return False
        return True
