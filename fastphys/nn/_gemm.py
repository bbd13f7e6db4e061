"""The register-tiled product of every engine but the FFT.

``c[places[i]] = Σ a[rows[i] + terms[k]] b[k]``, where each b and c is one vector or two. The tables
carry strides, dilations and phases. With the two of them exchanged, and the result's gradient as b,
the same product is the weights' gradient.
"""

from collections.abc import Callable
from functools import cache
from typing import NamedTuple

import numpy as np

from fastphys._core.arrays import Real
from fastphys._core.jit import jitable, subroutine
from fastphys._core.memory import Pointer, load, pointer, stack, store
from fastphys._core.simd import fma, like
from fastphys._core.target import lanes

_CACHED_BYTES = 2**14  # of b, which then stays in the nearest cache from tile to tile


class Matrix(NamedTuple):
    start: Pointer
    gap: int  #: from an entry's first vector to its second
    next: int  #: to the next matrix of a stack


class Indices(NamedTuple):
    rows: Pointer
    places: Pointer
    height: int
    terms: Pointer
    depth: int


def _tile(
    real: Real, height: int, vectors: int, step: int, elementwise: bool
) -> Callable[..., None]:
    width = lanes(real)
    count, room = height * vectors, height * vectors * width

    @jitable
    def tile(a: Matrix, b: Matrix, c: Matrix, at: Indices, first: int, adds: bool) -> None:
        """Rows past the last one repeat it."""
        sums, rows, places = stack(real, room), stack(np.intp, height), stack(np.intp, height)
        for i in range(height):
            rows[i] = at.rows[min(first + i, at.height - 1)]
        for i in range(count):
            store(sums, i * width, like(load(sums, 0, width), 0))
        for k in range(at.depth):
            column = pointer(a.start, at.terms[k])
            for i in range(height):
                for v in range(vectors):
                    factor = load(b.start, k * step + v * b.gap, width)
                    held = (i * vectors + v) * width
                    if elementwise:
                        value = load(pointer(column, v * a.gap), rows[i], width)
                    else:
                        value = like(factor, column[rows[i]])
                    store(sums, held, fma(value, factor, load(sums, held, width)))
        for i in range(height):
            places[i] = at.places[min(first + i, at.height - 1)]
        if adds:
            for i in range(count):
                old = load(c.start, places[i // vectors] + i % vectors * c.gap, width)
                store(sums, i * width, load(sums, i * width, width) + old)
        for i in range(count):
            store(c.start, places[i // vectors] + i % vectors * c.gap, load(sums, i * width, width))

    return tile


@jitable
def _moved(matrix: Matrix, number: int, offset: int) -> Matrix:
    return Matrix(pointer(matrix.start, number * matrix.next + offset), matrix.gap, matrix.next)


@cache
def multiplier(real: Real, step: int, elementwise: bool) -> Callable[..., None]:
    """``multiply(a, b, c, indices, matrices, is_wide, adds)``, with b's entries `step` apart.

    An entry of `a` is a number, or if `elementwise` is like those of b. Unless `is_wide`, only
    first vectors are wanted.
    """
    tall, short, narrow = (
        _tile(real, *size, step, elementwise) for size in ((6, 2), (4, 2), (8, 1))
    )
    stretch = _CACHED_BYTES // (2 * lanes(real) * np.dtype(real).itemsize)

    @jitable
    def sweep(a: Matrix, b: Matrix, c: Matrix, at: Indices, is_wide: bool, adds: bool) -> None:
        first = 0
        while first < at.height:
            left = at.height - first
            if not is_wide:
                narrow(a, b, c, at, first, adds)
                first += 8
            elif left <= 4 or 6 < left <= 8:
                short(a, b, c, at, first, adds)
                first += 4
            else:
                tall(a, b, c, at, first, adds)
                first += 6

    @subroutine
    def multiply(
        a: Matrix, b: Matrix, c: Matrix, at: Indices, matrices: int, is_wide: bool, adds: bool
    ) -> None:
        for number in range(matrices):
            done = 0
            while True:
                depth = at.depth - done if 2 * (at.depth - done) < 3 * stretch else stretch
                part = Indices(at.rows, at.places, at.height, pointer(at.terms, done), depth)
                factors = _moved(b, number, done * step)
                sweep(
                    _moved(a, number, 0),
                    factors,
                    _moved(c, number, 0),
                    part,
                    is_wide,
                    adds or done > 0,
                )
                done += depth
                if done == at.depth:
                    break

    return multiply
