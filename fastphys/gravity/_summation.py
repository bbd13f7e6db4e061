"""How the direct sum is shared among threads.

The sources are cut into groups, and in round k the thread that has group p pairs it with group
p + k. Within a round no two threads add to the same actions or the same reactions, so there are
no atomics and no copies of the sums. A last pass adds each vector's own pairs, sums again with care
where the result is not finite, serves the tracers and probes, and writes the results out.

A *wave* is one task for each thread, short enough for Ctrl-C.
"""

from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np

from fastphys._core.arrays import Array, round_up
from fastphys._core.jit import jitable, kernel, subroutine
from fastphys._core.memory import Pointer, load, pointer, stack, store
from fastphys._core.pool import spread
from fastphys._core.simd import any_lane
from fastphys._core.target import lanes
from fastphys._core.threads import portion
from fastphys.gravity._pairs import Variant, inverse_cube_rule, mutual_loop, one_sided_loop
from fastphys.gravity._table import BLOCK, FINE, NEEDS_FLOAT64, POTENTIAL, REACTION, Table, packing

SECONDS_A_PAIR = {np.float32: 2e-10, np.float64: 5e-10}
#: So few vectors of sources gain nothing from visiting each pair only once.
FEW_VECTORS = 4
#: With more vectors of sources, targets take the quick loop too, so many at a time.
_FEW_FOR_TARGETS, _TARGETS_AT_ONCE = 16, 256
_SMALLEST_GROUP, _LARGEST_GROUP = 96, 8192
_PAIRS_A_WAVE = _LARGEST_GROUP**2


@jitable
def _group(table: Table, group: int, groups: int) -> tuple[int, int]:
    start, stop = portion(group, groups, 0, table.first_target // BLOCK)
    return start * BLOCK, min(stop * BLOCK, table.sources)


@jitable
def _middle(start: int, stop: int) -> int:
    return (start + stop) // 2


@jitable
def field_units(table: Table, G: float) -> tuple[float, float]:
    """The factors from a table's sums to accelerations and to potentials."""
    to_potential = G * (table.length_scale / table.mass_scale)
    return to_potential * table.length_scale, to_potential


@cache
def wave_runner(variant: Variant) -> Callable[..., int]:
    """``run(team, shares, wave, table, G, probes, acceleration, potential)``.

    It runs from `wave` on for a tenth of a second or so, and returns the wave to go on with, or
    FINE at the end, or NEEDS_FLOAT64 if a result is not finite.
    """
    real, _, _, wants_acceleration, wants_potential = variant
    add_mutual, pull = mutual_loop(variant), one_sided_loop(variant)
    unit = inverse_cube_rule(real)[1]
    width = lanes(real)
    first, last = 0 if wants_acceleration else POTENTIAL, POTENTIAL + wants_potential
    results_size = 4 * width

    @jitable
    def clear_sums(table: Table, start: int, stop: int) -> None:
        for row in range(first, last):
            for i in range(start, stop):
                table.sums[row * table.pitch + i] = 0
                table.sums[(REACTION + row) * table.pitch + i] = 0

    @jitable
    def pair_groups(share: int, table: Table, first_group: int, turn: int, groups: int) -> None:
        mine = first_group + share
        if mine >= groups:
            return
        theirs = (mine + turn) % groups
        (top, bottom), (left, right) = _group(table, mine, groups), _group(table, theirs, groups)
        if turn == 0:
            clear_sums(table, top, round_up(bottom, BLOCK))
        elif 2 * turn == groups:  # these two groups meet each other at once: each takes half
            if mine < theirs:
                bottom = round_up(_middle(top, bottom), BLOCK)
            else:
                left = round_up(_middle(left, right), BLOCK)
        add_mutual(table, top, bottom, left, right)

    @jitable
    def total_field(table: Table, slot: int, summed: bool, results: Pointer) -> bool:
        """From the quick loop's sums if they are `summed` and finite, and say whether they were."""
        while True:
            start, stop = (slot, min(slot + width, table.sources)) if summed else (0, table.sources)
            field = pull(table, slot, start, stop)
            spoilt = False
            for row in range(first, last):
                total = field[row]
                if summed:
                    action = load(table.sums, row * table.pitch + slot, width)
                    reaction = load(table.sums, (REACTION + row) * table.pitch + slot, width)
                    total += unit * (action + reaction if row == POTENTIAL else action - reaction)
                    spoilt |= any_lane(total - total != 0)
                store(results, row * width, total)
            if not spoilt:
                return summed
            summed = False

    @jitable
    def write(table: Table, slot: int, count: int, results: Pointer, job: Any) -> None:
        G, _, _, acceleration, potential, failed = job
        (to_acceleration, to_potential), poison = field_units(table, G), real(0)
        for lane in range(count):
            index = table.origin[slot + lane]
            if wants_acceleration:
                for axis in range(3):
                    value = real(results[axis * width + lane] * to_acceleration)
                    acceleration[3 * index + axis] = value
                    poison += value - value
            if wants_potential:
                value = real(0 - results[POTENTIAL * width + lane] * to_potential)
                potential[index] = value
                poison += value - value
        if poison != 0:
            failed[0] = 1

    @subroutine
    def finish(share: int, table: Table, part: int, parts: int, job: Any) -> None:
        results, probes, mutual = stack(np.float64, results_size), job[1], job[2]
        sources = 0 if probes else round_up(table.sources, width)
        vectors = (sources + round_up(table.end - table.first_target, width)) // width
        start, stop = portion(part + share, parts, 0, vectors)
        # Probes that lie on unsoftened sources spoil the quick sums, which then stop.
        summed_to, credit = 0, int(table.sources > _FEW_FOR_TARGETS * width)
        for position in range(start * width, stop * width, width):
            is_source = position < sources
            slot = position if is_source else position - sources + table.first_target
            if not is_source and slot >= summed_to and credit > 0:
                summed_to = slot + min(_TARGETS_AT_ONCE, stop * width - position)
                clear_sums(table, slot, summed_to)
                add_mutual(table, slot, min(summed_to, table.end), 0, table.sources)
            served = total_field(table, slot, mutual if is_source else slot < summed_to, results)
            credit += 0 if is_source else 1 if served else -2
            count = min(width, (table.sources if is_source else table.end) - slot)
            write(table, slot, count, results, job)

    @subroutine
    def run(
        team: int,
        shares: int,
        wave: int,
        table: Table,
        G: float,
        probes: bool,
        acceleration: Pointer,
        potential: Pointer,
    ) -> int:
        sources, budget = table.sources, _PAIRS_A_WAVE
        mutual, pair_waves = sources > FEW_VECTORS * width and not probes, 0
        if mutual:
            per_round = (sources - 1) // (shares * _LARGEST_GROUP) + 1
            groups = max(min(per_round * shares, sources // _SMALLEST_GROUP), 1)
            pair_waves = per_round * (groups // 2 + 1)
            while wave < pair_waves:
                task = (table, wave % per_round * shares, wave // per_round, groups)
                spread(pair_groups, team if groups > 1 else 1, shares, task)
                wave, budget = wave + 1, budget - (sources // groups) ** 2
                if budget < 0:
                    return wave
        worst_pairs = sources * (table.end - table.first_target * probes)
        last_waves = 1 if worst_pairs < budget else worst_pairs // (shares * _PAIRS_A_WAVE) + 1
        failed = stack(np.intp, 1)
        failed[0] = 0
        job = (G, probes, mutual, acceleration, potential, failed)
        spread(
            finish, team, shares, (table, (wave - pair_waves) * shares, last_waves * shares, job)
        )
        if failed[0]:
            return NEEDS_FLOAT64
        return wave + 1 if wave + 1 < pair_waves + last_waves else FINE

    return run


def sum_kernel(variant: Variant) -> Callable[..., int]:
    """The `wave_runner` for Python: wave 0 packs the table too, and may report bad input."""
    view, pack, _ = packing(variant.real)
    run = wave_runner(variant)

    def direct_sum(
        team: int,
        shares: int,
        wave: int,
        buffer: Array,
        positions: Array,
        masses: Array,
        softening: Array,
        at: Array,
        G: float,
        acceleration: Array,
        potential: Array,
    ) -> int:
        status = pack(buffer, positions, masses, softening, at) if wave == 0 else FINE
        if status != FINE:
            return status
        outputs = pointer(acceleration, 0), pointer(potential, 0)
        return run(team, shares, wave, view(buffer), G, len(at) > 0, outputs[0], outputs[1])

    return kernel(direct_sum)
