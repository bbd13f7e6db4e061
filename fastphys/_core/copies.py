"""Copies of large arrays between any layouts, on all threads."""

import math
from typing import Any

import numpy as np

from fastphys._core.arrays import Array, Shape, spanned
from fastphys._core.device import on_gpu
from fastphys._core.memory import pointer
from fastphys._core.threads import parallel, parallel_python

_ROWS, _COLUMNS = 32, 8  # of a tile; more columns would outnumber the ways of a cache's set
_FEWEST_TO_TILE = 2**16


@parallel
def _copy_tiles(start: int, stop: int, target: Any, source: Any) -> None:
    """An array is its memory, and the offsets there of its rows and of its columns."""
    rows, across = len(target[1]), len(target[2])
    written, read = pointer(target[2], 0), pointer(source[2], 0)
    for top in range(start * _ROWS, stop * _ROWS, _ROWS):
        for left in range(0, across, _COLUMNS):
            first = min(left, across - _COLUMNS)
            for row in range(top, min(top + _ROWS, rows)):
                to, origin = pointer(target[0], target[1][row]), pointer(source[0], source[1][row])
                for column in range(_COLUMNS):
                    to[written[first + column]] = origin[read[first + column]]


def _as_table(array: Array, cut: int) -> tuple[Array, Array, Array]:
    """Rows run over the axes before the `cut`, the first fastest, and columns over the others."""
    lines = [np.arange(n) * (step // array.itemsize) for n, step in zip(array.shape, array.strides)]
    rows, columns = (np.ravel(sum(np.ix_(*part))) for part in (lines[:cut][::-1], lines[cut:]))
    return spanned(array), rows, columns


def _even_cut(shape: Shape) -> int:
    """The axis that splits a shape into the most nearly square table."""
    sizes = np.log(shape).cumsum()
    return 1 + int(np.abs(sizes[:-1] - sizes[-1] / 2).argmin())


def is_turned(array: Array) -> bool:
    """Whether a large array is in Fortran's order, and long enough both ways for tiles."""
    if array.size < _FEWEST_TO_TILE or array.flags.c_contiguous or not array.flags.f_contiguous:
        return False
    rows = math.prod(array.shape[: _even_cut(array.shape)])
    return min(rows, array.size // rows) >= _ROWS


def copy_into(target: Array, source: Array) -> None:
    """``target[...] = source`` for equal shapes."""

    def task(share: int, start: int, stop: int) -> None:
        target[start:stop] = source[start:stop]

    if not on_gpu(target) and target.dtype in (np.float32, np.float64) and is_turned(source):
        # NumPy takes up to four times as long, where sizes are powers of two.
        source, cut = np.require(source, target.dtype, ["A", "F"]), _even_cut(source.shape)
        tables = _as_table(target, cut), _as_table(source, cut)
        _copy_tiles(-(-len(tables[0][1]) // _ROWS), 1e-9 * source.size, *tables)
    else:
        parallel_python(task, len(target), 0 if on_gpu(target) else 1e-10 * target.nbytes)
