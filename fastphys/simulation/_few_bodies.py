"""Stages of a few bodies, whose state stays in the order of the table's slots, a row an axis.

Turning (N, 3) arrays into vectors and back would take twice as long as their forces.
"""

from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np

from fastphys._core.arrays import Array, round_up
from fastphys._core.jit import jitable
from fastphys._core.memory import Pointer, load, pointer, store
from fastphys._core.simd import Lanes, absolute, any_lane, convert, lane_numbers, like, select
from fastphys._core.target import lanes
from fastphys.gravity._pairs import Variant, one_sided_loop
from fastphys.gravity._summation import FEW_VECTORS, field_units
from fastphys.gravity._table import BLOCK, FAR, LONGEST, Table
from fastphys.simulation.leapfrog import Factors, drifted, kicked

#: Slots in a row, for sources and tracers together.
PITCH = 128 + BLOCK


def slots_of(masses: Array, real: Any) -> Array | None:
    """Each particle's slot, or None if they are not few."""
    is_source = masses > 0
    sources = int(np.count_nonzero(is_source))
    tracers = round_up(sources, BLOCK) + np.cumsum(~is_source)
    if sources > FEW_VECTORS * lanes(real) or tracers[-1] > PITCH:
        return None
    return np.where(is_source, np.cumsum(is_source), tracers) - 1


@cache
def few_body_stages(variant: Variant) -> tuple[Callable[..., Any], ...]:
    """As `orbits._many_body_stages`."""
    real, pull, width = variant.real, one_sided_loop(variant), lanes(variant.real)

    @jitable
    def wide(rows: Pointer, at: int) -> Lanes:
        return convert(load(rows, at, width), np.float64)

    @jitable
    def following(table: Table, slot: int) -> int:
        """The next vector of slots that holds particles."""
        is_in_gap = table.sources <= slot + width < table.first_target
        return table.first_target if is_in_gap else slot + width

    @jitable
    def filled(table: Table, slot: int, sample: Lanes) -> Lanes:
        return lane_numbers(sample) < (table.sources if slot < table.sources else table.end) - slot

    @jitable
    def accelerate(threads: Any, table: Table, G: float, state: Any) -> bool:
        slot, unit = 0, field_units(table, G)[0]
        while slot < table.end:
            field = pull(table, slot, 0, table.sources)
            for axis in range(3):
                value = convert(field[axis] * unit, real)
                store(state[2], axis * PITCH + slot, select(filled(table, slot, value), value, 0))
            slot = following(table, slot)
        return True

    @jitable
    def stage(threads: Any, table: Table, G: float, old: Any, new: Any, factors: Factors) -> bool:
        slot, spoilt = 0, like(load(old[0], 0, width), 0) > 0
        while slot < table.end:
            for axis in range(3):
                at, place = axis * PITCH + slot, pointer(table.values, axis * table.pitch + slot)
                v = kicked(wide(old[1], at), wide(old[2], at), factors.keep, factors.kick)
                store(new[1], at, convert(v, real))
                x = convert(drifted(wide(old[0], at), wide(new[1], at), factors.drift), real)
                store(new[0], at, x)
                x = convert(convert(x, np.float64) * table.length_scale, real)
                store(place, 0, select(filled(table, slot, x), x, FAR))
                spoilt = spoilt | ~(absolute(x) < LONGEST)
            slot = following(table, slot)
        accelerate(threads, table, G, new)
        slot, keep, kick = 0, factors.closing_keep, factors.closing_kick
        while slot < table.end:
            for axis in range(3):
                at = axis * PITCH + slot
                velocity = convert(kicked(wide(new[1], at), wide(new[2], at), keep, kick), real)
                store(new[1], at, velocity)
                spoilt = spoilt | (velocity - velocity != 0)
            slot = following(table, slot)
        return not any_lane(spoilt)

    @jitable
    def by_particle(table: Table, rows: Pointer, vectors: Pointer) -> Pointer:
        for start, stop in (np.intp(0), table.sources), (table.first_target, table.end):
            for slot in range(start, stop):
                for axis in range(3):
                    vectors[3 * table.origin[slot] + axis] = rows[axis * PITCH + slot]
        return vectors

    return accelerate, stage, by_particle
