"""Winograd's transforms at six points: 0, ±2/3, ±3/2 and infinity (Lavin and Gray 2016).

A tile of 7 - r results of r taps is the `MOMENTS` of a product: the source, `INTERPOLATED`, times
the weights, `EVALUATED`. For the gradient, the weights and the results change places. These points
have under half the rounding error of 0, ±1 and ±2.
"""

from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

from fastphys._core.arrays import Real
from fastphys._core.jit import jitable, subroutine
from fastphys._core.memory import Pointer, load, pointer, store
from fastphys._core.simd import fma
from fastphys._core.target import lanes
from fastphys.nn._work import LINES, PLANES, Work, room

POINTS = 6
INTERPOLATED, EVALUATED, MOMENTS = range(3)
_A, _B = 2 / 3, 3 / 2  # their product is one


class Grid(NamedTuple):
    """Lines of vectors, in an inner loop and an outer one."""

    start: Pointer
    gap: int
    inner: int
    outer: int


class Tiles(NamedTuple):
    """Tiles in a box of vectors [image, z, y, x]."""

    start: Pointer
    pitch: tuple[int, int, int]
    counts: tuple[int, int, int, int]
    size: tuple[int, int, int]
    advance: tuple[int, int, int]


def _line_transforms(width: int) -> tuple[Callable[..., None], ...]:
    """Each is ``transform(source, gap, target, step, size)``, where `size` counts the pixels."""

    @jitable
    def interpolate(source: Pointer, gap: int, target: Pointer, step: int, size: int) -> None:
        d0, d1, d2 = load(source, 0, width), load(source, gap, width), load(source, 2 * gap, width)
        d3 = load(source, 3 * gap, width)
        d4 = load(source, 4 * gap, width)
        d5 = load(source, 5 * gap, width)
        store(target, 0, fma(d2, -(_A**2 + _B**2), d0 + d4))
        for place, p, q in (1, _A, _B), (3, _B, _A):
            scale = 0.5 / (p * p * (p * p - q * q))
            even, odd = fma(d2, -q * q, d4) * scale, fma(d1, -q * q, d3)
            store(target, place * step, fma(odd, p * scale, even))
            store(target, (place + 1) * step, fma(odd, -p * scale, even))
        store(target, 5 * step, fma(d3, -(_A**2 + _B**2), d1 + d5))

    @jitable
    def evaluate(source: Pointer, gap: int, target: Pointer, step: int, size: int) -> None:
        c0 = load(source, 0, width)
        c1 = load(source, gap, width)
        top = load(source, (size - 1) * gap, width)
        even_a, even_b, odd_a, odd_b = c0, c0, c1, c1
        if size > 2:
            c2 = load(source, 2 * gap, width)
            even_a, even_b = fma(c2, _A**2, c0), fma(c2, _B**2, c0)
            if size > 3:
                c3 = load(source, 3 * gap, width)
                odd_a, odd_b = fma(c3, _A**2, c1), fma(c3, _B**2, c1)
                if size > 4:
                    even_a, even_b = fma(top, _A**4, even_a), fma(top, _B**4, even_b)
        store(target, 0, c0)
        store(target, step, fma(odd_a, _A, even_a))
        store(target, 2 * step, fma(odd_a, -_A, even_a))
        store(target, 3 * step, fma(odd_b, _B, even_b))
        store(target, 4 * step, fma(odd_b, -_B, even_b))
        store(target, 5 * step, top)

    @jitable
    def moments(source: Pointer, gap: int, target: Pointer, step: int, size: int) -> None:
        m1, m2 = load(source, gap, width), load(source, 2 * gap, width)
        m3 = load(source, 3 * gap, width)
        m4 = load(source, 4 * gap, width)
        top = load(source, 5 * gap, width)
        even_a, odd_a, even_b, odd_b = m1 + m2, m1 - m2, m3 + m4, m3 - m4
        store(target, 0, load(source, 0, width) + even_a + even_b)
        last = fma(odd_a, _A, odd_b * _B)
        if size > 2:
            store(target, step, last)
            last = fma(even_a, _A**2, even_b * _B**2)
            if size > 3:
                store(target, 2 * step, last)
                last = fma(odd_a, _A**3, odd_b * _B**3)
                if size > 4:
                    store(target, 3 * step, last)
                    last = fma(even_a, _A**4, even_b * _B**4)
        store(target, (size - 1) * step, last + top)

    return interpolate, evaluate, moments


@cache
def _sweeper(real: Real, kind: int) -> Callable[..., None]:
    width = lanes(real)
    transform, is_inverse = _line_transforms(width)[kind], kind == MOMENTS

    @subroutine
    def sweep(pixels: Grid, points: Grid, inner: int, outer: int, size: int) -> None:
        a, b = (points, pixels) if is_inverse else (pixels, points)
        for j in range(outer):
            for i in range(inner):
                source = pointer(a.start, j * a.outer + i * a.inner)
                transform(source, a.gap, pointer(b.start, j * b.outer + i * b.inner), b.gap, size)

    return sweep


@cache
def transformer(real: Real, kind: int) -> Callable[[Work, Tiles, Pointer, int], None]:
    """``transform(work, tiles, modes, step)``, where `modes` has the tiles of each point together.

    Axes along which a tile has one pixel are left as they are; x is never one of them. Whole
    planes and rows are transformed at once, so that overlapping tiles share the work.
    """
    width, sweep, is_inverse = lanes(real), _sweeper(real, kind), kind == MOMENTS

    @jitable
    def transform_plane(
        work: Work, tiles: Tiles, plane: Any, columns: int, modes: Pointer, step: int
    ) -> None:
        (start, pitch), has_y = plane, tiles.size[1] > 1
        lines = Grid(room(work, LINES), columns * width, width, 0)
        for y in range(tiles.counts[2]):
            band = Grid(pointer(start, y * tiles.advance[1] * pitch), pitch, width, 0)
            if has_y and not is_inverse:
                sweep(band, lines, columns, 1, tiles.size[1])
            pixels = Grid(
                lines.start if has_y else band.start, width, tiles.advance[2] * width, lines.gap
            )
            points = Grid(pointer(modes, y * tiles.counts[3] * width), step, width, POINTS * step)
            sweep(pixels, points, tiles.counts[3], POINTS if has_y else 1, tiles.size[2])
            if has_y and is_inverse:
                sweep(band, lines, columns, 1, tiles.size[1])

    @subroutine
    def transform(work: Work, tiles: Tiles, modes: Pointer, step: int) -> None:
        rows = (tiles.counts[2] - 1) * tiles.advance[1] + tiles.size[1]
        columns = (tiles.counts[3] - 1) * tiles.advance[2] + tiles.size[2]
        planes = Grid(room(work, PLANES), rows * columns * width, width, columns * width)
        has_z, plane_step = tiles.size[0] > 1, work.plan.points[1] * POINTS * step
        for image in range(tiles.counts[0]):
            for z in range(tiles.counts[1]):
                start = pointer(
                    tiles.start, image * tiles.pitch[0] + z * tiles.advance[0] * tiles.pitch[1]
                )
                slab = Grid(start, tiles.pitch[1], width, tiles.pitch[2])
                if has_z and not is_inverse:
                    sweep(slab, planes, columns, rows, tiles.size[0])
                held = planes if has_z else slab
                for point in range(POINTS if has_z else 1):
                    plane = pointer(held.start, point * held.gap), held.outer
                    transform_plane(
                        work, tiles, plane, columns, pointer(modes, point * plane_step), step
                    )
                if has_z and is_inverse:
                    sweep(slab, planes, columns, rows, tiles.size[0])
                modes = pointer(modes, tiles.counts[2] * tiles.counts[3] * width)

    return transform
