"""Direct sums on a GPU.

A thread takes a few targets and a run of sources. All threads of a warp read the same source, which
the cache hands to them at once, so there is no need for shared memory.
"""

from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from fastphys._core.arrays import Array, Real, largest, real_of
from fastphys._core.cuda import atomic_add, each, instead_of, rsqrt
from fastphys._core.device import cupy
from fastphys._core.memory import Pointer, pointer, stack
from fastphys._core.simd import maximum, select
from fastphys.gravity._encounters import add_encounter, rate_of, rate_units, resolution2_of
from fastphys.gravity._pairs import (
    Variant,
    add_pull,
    careful_pair,
    difference,
    divided_cube,
    padded_square,
    point,
)
from fastphys.gravity._summation import field_units
from fastphys.gravity._table import EPS2, MASS, VX, scale_for, scales_of, underflows

_TARGETS = 4  # of a thread, which share the cost of loading each source
_RUN = 512  # float32 sums longer than this lose accuracy
_SAFE_SOFTENING = 2.0**-16  # in a table's units: even the heaviest source's pull stays finite


@instead_of(divided_cube)
def _inverse_cube(r2: float, estimate: float) -> float:
    y = rsqrt(r2)
    return y * y * y


class _Table(NamedTuple):
    """Rows of (x, y, z, mass, eps²), and of any velocity, in units that suit float32."""

    sources: Array
    #: Each source's index among the targets, or -1.
    origin: Array
    targets: Array
    length_scale: float
    mass_scale: float


def _rows(points: Array, masses: Any, softening: Any, scale: float, columns: int) -> Array:
    rows = cupy().empty((len(points), columns), points.dtype)
    rows[:, :3] = points * np.float64(scale)
    rows[:, MASS], rows[:, EPS2] = masses, (softening * scale) ** 2
    return rows


def _pack(positions: Array, masses: Array, softening: Array, at: Array | None, columns: int) -> Any:
    xp, reach = cupy(), largest(positions) + largest(softening) + (0 if at is None else largest(at))
    length_scale, mass_scale = scales_of(reach, largest(masses))
    scaled = masses.astype(np.float64) * mass_scale
    rows = _rows(positions, scaled, xp.asarray(softening), length_scale, columns)
    origin = np.flatnonzero(np.broadcast_to(masses, len(positions)))
    if at is None:
        return _Table(rows[origin], origin, rows, length_scale, mass_scale)
    probes = _rows(at.astype(positions.dtype), 0, 0, length_scale, columns)
    return _Table(rows[origin], xp.full_like(origin, -1), probes, length_scale, mass_scale)


@cache
def _sum_kernel(variant: Variant, is_softened: bool) -> Callable[..., None]:
    """Where every pair `is_softened`, none need be left out of the accelerations."""
    real, law, each_softened, wants_acceleration, wants_potential = variant
    pair, room = careful_pair(law, wants_potential), _TARGETS * (EPS2 + 1)
    first, last, sums_size = 0 if wants_acceleration else 3, 3 + wants_potential, 4 * _TARGETS

    def add_source(source: Pointer, target: Pointer, is_other: bool, total: Pointer) -> None:
        eps2 = maximum(source[EPS2], target[EPS2]) if each_softened else source[EPS2]
        d = difference(point(source, 1, 0), point(target, 1, 0))
        inverse, w, counts = pair(d, eps2, is_other)
        inverse, w = select(counts, inverse, 0), w if is_softened else select(counts, w, 0)
        sums = total[0], total[1], total[2], total[3]
        total[0], total[1], total[2], total[3] = add_pull(sums, source[MASS], d, inverse, w)

    def sum_run(item: int, sources: Array, origin: Array, targets: Array, sums: Array) -> None:
        groups = (len(targets) + _TARGETS - 1) // _TARGETS
        start, group = item // groups * _RUN, item % groups
        own, totals = stack(real, room), stack(real, sums_size)
        for k in range(_TARGETS):
            target = min(group + k * groups, len(targets) - 1)
            for column in range(EPS2 + 1):
                own[k * (EPS2 + 1) + column] = targets[target, column]
            for row in range(4):
                totals[4 * k + row] = 0
        for j in range(start, min(start + _RUN, len(sources))):
            source = pointer(sources, j * (EPS2 + 1))
            for k in range(_TARGETS):
                is_other = origin[j] != group + k * groups
                add_source(source, pointer(own, k * (EPS2 + 1)), is_other, pointer(totals, 4 * k))
        for k in range(_TARGETS):
            if group + k * groups < len(targets):
                for row in range(first, last):
                    atomic_add(sums, (row, group + k * groups), totals[4 * k + row])

    return each(sum_run)


def direct_sum(
    variant: Variant, positions: Array, masses: Array, softening: Array, at: Array | None, G: float
) -> tuple[Array, Array] | None:
    """The field of valid input, or None if it doesn't fit the dtype."""
    table, real = _pack(positions, masses, softening, at, EPS2 + 1), variant.real
    count, lengths = len(table.targets), softening * table.length_scale
    if real is np.float32 and len(table.sources):
        lightest = float(table.sources[:, MASS].min())
        if underflows(lightest, lengths.min(where=lengths > 0, initial=1)):
            return None
    sums = cupy().zeros((4, count))
    run = _sum_kernel(variant, bool(lengths.min(initial=1) > _SAFE_SOFTENING))
    run(-(-count // _TARGETS) * -(-len(table.sources) // _RUN), *table[:3], sums)
    to_acceleration, to_potential = field_units(table, G)
    with np.errstate(over="ignore"):
        acceleration = sums[:3, : count * variant.wants_acceleration].T * to_acceleration
        potential = 0 - sums[3, : count * variant.wants_potential] * to_potential
        field = acceleration.astype(real, order="C"), potential.astype(real)
    return field if all(np.isfinite(part).all() for part in field) else None


@cache
def _rate_kernel(real: Real) -> Callable[..., None]:
    resolution2 = resolution2_of(real)

    def find_rate(i: int, table: Any, units: Any, rates: Array) -> None:
        sources, origin, targets = table
        own, zero = pointer(targets[i], 0), real(0)
        here, found = point(own, 1, 0), (zero, zero, zero)
        for j in range(len(sources)):
            source = pointer(sources[j], 0)
            eps2 = maximum(own[EPS2], source[EPS2])
            r2 = padded_square(difference(point(source, 1, 0), here), eps2)
            y = select(r2 > zero and origin[j] != i, rsqrt(r2), 0)
            passing = difference(point(source, 1, VX), point(own, 1, VX))
            found = add_encounter(found, y, source[MASS], passing)
        remoteness = found[2] * padded_square(here, zero)
        rates[i] = rate_of(found[0], found[1], remoteness * resolution2, units)

    return each(find_rate)


def encounter_rates(
    positions: Array, velocities: Array, masses: Array, softening: Array, G: float
) -> Array:
    table, rates = _pack(positions, masses, softening, None, VX + 3), cupy().zeros(len(positions))
    speed_scale = scale_for(largest(velocities), 0)
    table.targets[:, VX:] = velocities * np.float64(speed_scale)
    if len(table.sources):
        rows = table.targets[table.origin], table.origin, table.targets
        units = rate_units(table, speed_scale, G)
        _rate_kernel(real_of(positions))(len(rates), rows, units, rates)
    return rates
