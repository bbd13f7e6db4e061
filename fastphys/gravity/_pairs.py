"""The two loops over pairs: a quick one that can serve both particles, and a careful one."""

from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from fastphys._core.arrays import Real, round_up
from fastphys._core.jit import jitable, subroutine
from fastphys._core.memory import Pointer, load, pointer, stack, store
from fastphys._core.simd import (
    Lanes,
    absolute,
    convert,
    fma,
    has_rsqrt_estimate,
    lane_numbers,
    lane_sum,
    like,
    maximum,
    rsqrt_estimate,
    select,
    sqrt,
)
from fastphys._core.target import lanes
from fastphys.gravity._table import BLOCK, EPS2, MASS, POTENTIAL, REACTION, Table
from fastphys.gravity.softening import LAWS

_ROWS_A_FLUSH = 512  # float32 sums longer than this lose accuracy


class Variant(NamedTuple):
    """All that pair kernels are compiled for."""

    real: Real
    law: str
    each_softened: bool  #: whether softenings differ
    wants_acceleration: bool
    wants_potential: bool


@jitable
def point(values: Pointer, pitch: int, slot: int) -> tuple[float, float, float]:
    return values[slot], values[pitch + slot], values[2 * pitch + slot]


@jitable
def difference(p: Any, q: Any) -> tuple[Lanes, Lanes, Lanes]:
    return p[0] - q[0], p[1] - q[1], p[2] - q[2]


@jitable
def padded_square(d: tuple[Lanes, Lanes, Lanes], padding: Lanes) -> Lanes:
    return fma(d[2], d[2], fma(d[1], d[1], fma(d[0], d[0], padding)))


@jitable
def add_pull(total: Any, mass: Lanes, d: Any, inverse: Lanes, inverse_cube: Lanes) -> Any:
    """Add a pair to (ax, ay, az, -potential). LLVM drops the parts that nobody reads."""
    pull = mass * inverse_cube
    x, y, z = fma(pull, d[0], total[0]), fma(pull, d[1], total[1]), fma(pull, d[2], total[2])
    return x, y, z, fma(mass, inverse, total[3])


# r2^-1.5 is y^3 t^-1.5 for any estimate y of 1/r, with t = r2 y^2 within 8e-4 of one. Each Taylor
# series of t^-1.5 is divided by its leading coefficient, the "unit" in which results then count.
@jitable
def _linear_cube(r2: Lanes, y: Lanes) -> Lanes:
    return (y * y * y) * (5 / 3 - r2 * (y * y))


@jitable
def _quartic_cube(r2: Lanes, y: Lanes) -> Lanes:
    """Knuth's form of a quartic needs three multiplications where Horner's needs five."""
    u = fma(r2, y * y, _SHIFT - 1)
    z = fma(u, u, _B)
    return (y * y * y) * fma(z + (u + _C), z, _D)


@jitable
def divided_cube(r2: Lanes, y: Lanes) -> Lanes:
    return 1 / (r2 * sqrt(r2))


_QUARTIC = np.poly1d([315 / 128, -35 / 16, 15 / 8, -3 / 2, 1]) / (315 / 128)  # in t - 1
_SHIFT = float(_QUARTIC[3] - 1) / 4
_in_u = _QUARTIC(np.poly1d([1, -_SHIFT]))
_B = float(_in_u[1])
_C = float(_in_u[2]) - 2 * _B
_D = float(_in_u[0]) - _B * (_B + _C)


def inverse_cube_rule(real: Real) -> tuple[Callable[[Lanes, Lanes], Lanes], float]:
    """The quickest way from r2 and an estimate of 1/r to 1/r^3, and the unit of its result."""
    if not has_rsqrt_estimate(lanes(real)):
        return divided_cube, 1.0
    return (_linear_cube, 1.5) if real is np.float32 else (_quartic_cube, 315 / 128)


@cache
def mutual_loop(variant: Variant) -> Callable[[Table, int, int, int, int], None]:
    """``add(table, row_start, row_stop, column_start, column_stop)``, for pairs of sources.

    Each pair is visited once and added to the sums of both. Where rows and columns overlap, a row
    meets only the vectors after its own. A pair at zero distance leaves NaN in both sums. Rows may
    also be targets, which cause no reaction.
    """
    real, law, each_softened, wants_acceleration, wants_potential = variant
    padding, soften = LAWS[law]
    cube, unit = inverse_cube_rule(real)
    width = lanes(real)
    estimates = has_rsqrt_estimate(width)
    columns = 3072 // np.dtype(real).itemsize  # so that a tile fits a 32 kB cache
    pitch = columns + BLOCK
    reactions, squares, cubes = (row * pitch for row in (EPS2 + 1, EPS2 + 5, EPS2 + 6))
    tile_size = cubes + pitch
    first, last = 0 if wants_acceleration else POTENTIAL, POTENTIAL + wants_potential
    inverses, cubes = squares, cubes if wants_potential else squares

    @jitable
    def offsets(tile: Pointer, j: int, here: Any) -> Any:
        x, y = load(tile, j, width), load(tile, pitch + j, width)
        return difference((x, y, load(tile, 2 * pitch + j, width)), here)

    @jitable
    def pair_eps2(tile: Pointer, j: int, eps2: float) -> Lanes:
        theirs = load(tile, EPS2 * pitch + j, width)
        return maximum(theirs, eps2) if each_softened else like(theirs, eps2)

    @jitable
    def read_reaction(tile: Pointer, j: int) -> Any:
        at = pointer(tile, reactions + j)
        x, y = load(at, 0, width), load(at, pitch, width)
        return x, y, load(at, 2 * pitch, width), load(at, 3 * pitch, width)

    @jitable
    def sum_row(tile: Pointer, here: Any, mass: float, start: int, stop: int, reacts: bool) -> Any:
        zero = like(load(tile, 0, width), 0)
        action = (zero, zero, zero, zero)
        for j in range(start, stop, width):
            d = offsets(tile, j, here)
            inverse, w = load(tile, inverses + j, width), load(tile, cubes + j, width)
            action = add_pull(action, load(tile, MASS * pitch + j, width), d, inverse, w)
            if reacts:
                reaction = add_pull(read_reaction(tile, j), like(w, mass), d, inverse, w)
                for row in range(first, last):
                    store(tile, reactions + row * pitch + j, reaction[row])
        return action

    @jitable
    def add_row(table: Table, i: int, tile: Pointer, start: int, stop: int) -> None:
        """Three short loops keep more pairs in flight than one long one: 1.6x in float64."""
        guesses = stack(np.float32, pitch)
        here = point(table.values, table.pitch, i)
        mass = table.values[MASS * table.pitch + i]
        eps2 = table.values[EPS2 * table.pitch + (i if each_softened else 0)]  # a probe has none
        for j in range(start, stop, width):
            r2 = padded_square(offsets(tile, j, here), padding(pair_eps2(tile, j, eps2)))
            store(tile, squares + j, r2)
            if estimates:
                store(guesses, j, rsqrt_estimate(r2))
        for j in range(start, stop, width):
            r2 = load(tile, squares + j, width)
            w = cube(r2, convert(load(guesses, j, width), real))
            inverse, w = soften(r2, pair_eps2(tile, j, eps2), w * r2, w, unit)
            if wants_potential:
                store(tile, inverses + j, inverse)
            if wants_acceleration:
                store(tile, cubes + j, w)
        if i < table.sources:
            action = sum_row(tile, here, mass, start, stop, True)
        else:
            action = sum_row(tile, here, mass, start, stop, False)
        for row in range(first, last):
            table.sums[row * table.pitch + i] += lane_sum(action[row])

    @subroutine
    def add(table: Table, row_start: int, row_stop: int, start: int, stop: int) -> None:
        tile = stack(real, tile_size)
        overlap = start < row_stop and row_start < stop
        for left in range(start, stop, columns):
            count = round_up(min(columns, stop - left), width)
            for row in range(EPS2 + 1):
                given = pointer(table.values, row * table.pitch + left)
                for j in range(0, count, width):
                    store(tile, row * pitch + j, load(given, j, width))
            rows_end = min(row_stop, left + count - width) if overlap else row_stop
            for top in range(row_start, rows_end, _ROWS_A_FLUSH):
                for row in range(first, last):
                    for j in range(count):
                        tile[reactions + row * pitch + j] = 0
                for i in range(top, min(top + _ROWS_A_FLUSH, rows_end)):
                    after = max(round_up(i + 1, width) - left, 0) if overlap else 0
                    add_row(table, i, tile, after, count)
                for row in range(first, last if top < table.sources else first):
                    sums = pointer(table.sums, (REACTION + row) * table.pitch + left)
                    for j in range(0, count, width):
                        part = convert(load(tile, reactions + row * pitch + j, width), np.float64)
                        store(sums, j, load(sums, j, width) + part)

    return add


@cache
def careful_pair(law: str, wants_potential: bool) -> Callable[[Any, Lanes, Lanes], Any]:
    """``pair(separation, eps2, is_other)``: the law's two results, and whether the pair counts."""
    padding, soften = LAWS[law]

    @jitable
    def pair(d: Any, eps2: Lanes, is_other: Lanes) -> tuple[Lanes, Lanes, Lanes]:
        r2 = padded_square(d, padding(eps2))
        w = divided_cube(r2, r2)
        inverse, w = soften(r2, eps2, w * r2, w, 1.0)
        # Not r2 > 0: a distance whose square underflows must fail, not vanish.
        gap = absolute(d[0]) + absolute(d[1]) + absolute(d[2])
        # A softened pair has a potential even at zero distance.
        zero = like(gap, 0)
        return inverse, w, (gap + eps2 > zero) & is_other if wants_potential else gap > zero

    return pair


@cache
def one_sided_loop(variant: Variant) -> Callable[[Table, int, int, int], Any]:
    """``pull(table, slot, start, stop)``: float64 (ax, ay, az, -potential) for the vector of
    targets at `slot`, from a range of sources. It skips oneself and unsoftened coincident pairs.
    """
    real, law, each_softened, _, wants_potential = variant
    pair, width = careful_pair(law, wants_potential), lanes(real)

    @jitable
    def pull(table: Table, slot: int, start: int, stop: int) -> Any:
        values, pitch = table.values, table.pitch
        x, y = load(values, slot, width), load(values, pitch + slot, width)
        here = (x, y, load(values, 2 * pitch + slot, width))
        own_eps2 = load(values, EPS2 * pitch + slot, width)
        zero, wide_zero = like(x, 0), convert(like(x, 0), np.float64)
        total = (wide_zero, wide_zero, wide_zero, wide_zero)
        for top in range(start, stop, _ROWS_A_FLUSH):
            part = (zero, zero, zero, zero)
            for j in range(top, min(top + _ROWS_A_FLUSH, stop)):
                eps2 = like(x, values[EPS2 * pitch + j])
                if each_softened:
                    eps2 = maximum(own_eps2, eps2)
                d = difference(point(values, pitch, j), here)
                inverse, w, counts = pair(d, eps2, lane_numbers(x) != j - slot)
                inverse, w = select(counts, inverse, 0), select(counts, w, 0)
                part = add_pull(part, like(x, values[MASS * pitch + j]), d, inverse, w)
            total = (
                total[0] + convert(part[0], np.float64),
                total[1] + convert(part[1], np.float64),
                total[2] + convert(part[2], np.float64),
                total[3] + convert(part[3], np.float64),
            )
        return total

    return pull
