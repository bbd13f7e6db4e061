"""A real transform of even length n, from a complex one of n / 2.

FFTW's estimated plans for real data take two to four times as long as those for half as many
complex numbers, and the pass here, which turns one result into the other, takes a fifth.
"""

from collections.abc import Callable
from functools import cache

import numpy as np

from fastphys._core.arrays import Array, Real
from fastphys._core.jit import jitable, kernel
from fastphys._core.memory import Pointer, load, pointer, store
from fastphys._core.simd import fma, reversed_pairs, swapped_pairs
from fastphys._core.target import lanes


def twiddles(size: int, real: Real, forward: bool) -> Array:
    """Rows for modes 0 to size / 4, as interleaved complex numbers: the factors of a difference
    and of its swapped parts, of a sum, and the signs that conjugate.
    """
    turn = -1j * np.exp(-2j * np.pi * np.arange(size // 4 + 1) / size)
    scale, turn = (0.5, turn / 2) if forward else (1.0, turn.conj())
    signs = np.tile([1, -1], len(turn))
    rows = turn.real.repeat(2), -signs * turn.imag.repeat(2), np.full(len(signs), scale), signs
    return np.array(rows, real)


def _butterfly(width: int) -> Callable[..., None]:
    @jitable
    def butterfly(line: Pointer, low: int, high: int, table: Pointer, pitch: int) -> None:
        signs, scale = load(table, 3 * pitch, width), load(table, 2 * pitch, width)
        a, b = load(line, low, width), reversed_pairs(load(line, high, width))
        total, gap = fma(b, signs, a), fma(b, -signs, a)
        turned = fma(
            gap, load(table, low, width), swapped_pairs(gap) * load(table, pitch + low, width)
        )
        store(line, high, reversed_pairs(fma(total, scale, -turned) * signs))
        store(line, low, fma(total, scale, turned))

    return butterfly


@cache
def untangler(real: Real) -> Callable[[Array, int, int, Array, bool], None]:
    """``untangle(lines, rows, size, twiddles, forward)``, in place on `rows` of each plane.

    Forwards, it turns the transform of the even samples plus i times the odd ones into modes 0 to
    size / 2. Backwards, it undoes that.
    """
    width = lanes(real)
    wide, single = _butterfly(width), _butterfly(2)

    def untangle(lines: Array, rows: int, size: int, table: Array, forward: bool) -> None:
        factors, pitch, (planes, height, length) = pointer(table, 0), table.shape[1], lines.shape
        for plane in range(planes):
            for y in range(rows):
                line, low = pointer(lines, (plane * height + y) * length), 0
                if forward:
                    line[size], line[size + 1] = line[0], line[1]
                while 2 * (low + width) <= size + 2:
                    wide(line, low, size + 2 - low - width, factors, pitch)
                    low += width
                while 2 * low <= size:
                    single(line, low, size - low, factors, pitch)
                    low += 2

    return kernel(untangle)
