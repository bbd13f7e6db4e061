"""The kernel that adds particles to one thread's slab of a mesh, a block at a time.

An *inner* particle's stencil lies inside the slab and does not wrap, so it needs one address and no
test. The others that touch the slab, about a tenth, are *edge* particles.
"""

from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from fastphys._core.arrays import Array, Real
from fastphys._core.jit import jitable, kernel, subroutine
from fastphys._core.memory import Pointer, load, pointer, stack, store
from fastphys._core.pool import spread
from fastphys._core.simd import Lanes, fma, lowest_bit, select
from fastphys.mesh._cloud import FIRST_PLANE, PLANES, original_index
from fastphys.mesh._grid import (
    AXIS_ROWS,
    BLOCK,
    ROW,
    in_three_axes,
    locator,
    next_point,
    offset_of,
    sizes,
    tabulator,
)
from fastphys.mesh.schemes import run_lanes, weights_of

# A block's particles are visited in `_TURNS` turns of every eighth one, because neighbours would
# wait for each other's stores. A turn's word has 16 bits for its inner ones, then 16 for its edge.
_TURNS, _INNER, _EDGE = 8, 0, 16


class _Slab(NamedTuple):
    """The planes [low, high) of a mesh."""

    nx: int
    ny: int
    nz: int
    low: int
    high: int
    x_step: int
    y_step: int


@jitable
def _touches(first: int, planes: int, low: int, high: int, size: int) -> bool:
    """Whether a run of `planes` planes from `first` on, which wraps, meets the slab [low, high)."""
    last = first + planes - 1 - low
    last += size if last < 0 else -size if last >= size else 0
    return last < high - low + planes - 1


@jitable
def _read_weights(weighting: Any, origin: Array, first: int, count: int, scaled: Pointer) -> None:
    weights, column, step, scale = weighting
    given = pointer(weights, column)
    if step == 0:
        for i in range(BLOCK):
            scaled[i] = scale * given[0]
    elif step == 1 and not len(origin):
        for i in range(count):
            scaled[i] = scale * given[first + i]
    else:
        for i in range(count):
            scaled[i] = scale * given[original_index(origin, first + i) * step]


@jitable
def _clear(mesh: Pointer, first: int, count: int, slab: _Slab, blank: Any) -> int:
    """Fill those of a run of planes that are ours and still unset, and say how many they were."""
    is_set, value = blank
    x, cleared = (first + slab.nx) % slab.nx, 0
    for _ in range(min(count, slab.nx)):
        if slab.low <= x < slab.high and not is_set[x]:
            is_set[x], plane, cleared = True, pointer(mesh, x * slab.x_step), cleared + 1
            for i in range(slab.x_step):
                plane[i] = value
        x = next_point(x, slab.nx)
    return cleared


@jitable
def _queue(words: Pointer, first_turn: int, kind: int) -> int:
    """A bit for each particle of one kind, in four turns."""
    bits = 0
    for turn in range(4):
        bits |= (words[first_turn + turn] >> kind & 0xFFFF) << 16 * turn
    return bits


@jitable
def _pop(bits: int, first_turn: int) -> tuple[int, int]:
    """The first particle in a queue, and the rest of the queue."""
    bit = lowest_bit(bits)
    return (bit & 15) * _TURNS + (bit >> 4) + first_turn, bits & (bits - 1)


@cache
def scatter_kernel(ndim: int, order: int, real: Real) -> Callable[..., None]:
    """``scatter(team, shares, tasks, cloud, weighting, target)``."""
    locate = locator(ndim)
    _, order_y, order_z = in_three_axes([order] * ndim, 1)
    tabulate_x, tabulate_y = (tabulator(o, weights_of(o, real), real) for o in (order, order_y))
    weights_z, run = weights_of(order_z, real).of_one, run_lanes(order_z)
    stencil_rows, stencil_size = order * ROW, order * order_y * run

    @jitable
    def classify(cells: Pointer, count: int, slab: _Slab, offsets: Pointer, words: Pointer) -> None:
        """Every sum is cut back to 32 bits, which doubles the lanes."""
        nx, planes = np.int32(slab.nx), slab.high - slab.low
        for i in range(BLOCK):
            x, y, z = cells[i], cells[ROW + i], cells[2 * ROW + i]
            offsets[i] = offset_of(x, slab.x_step) + offset_of(y, slab.y_step) + z
            x = np.int32(x - np.int32(slab.low))
            inner = (x >= 0) & (x <= np.int32(planes - order))
            inner &= (y <= np.int32(slab.ny - order_y)) & (z <= np.int32(slab.nz - run))
            last = np.int32(x + order - 1)
            last = np.int32(
                last + (nx if last < 0 else np.int32(-nx) if last >= nx else np.int32(0))
            )
            touches = last < np.int32(planes + order - 1)
            kind = np.int32(1 << _INNER if inner else 1 << _EDGE if touches else 0)
            words[i] = np.int32(kind << np.int32(i // _TURNS))
        for i in range(count, BLOCK):
            words[i] = 0
        for fold in range(1, 5):
            for i in range(BLOCK >> fold):
                words[i] |= words[i + (BLOCK >> fold)]

    @jitable
    def add_inner(corner: Pointer, i: int, along_z: Lanes, along: Any, slab: _Slab) -> None:
        """All loads come first: on a mesh of 2^n points, they would seem to need the stores."""
        sums = stack(real, stencil_size)
        for b in range(order_y):
            line, values = pointer(corner, b * slab.y_step), along_z * along[1][b * ROW + i]
            for a in range(order):
                old = load(line, a * slab.x_step, run)
                store(sums, (b * order + a) * run, fma(values, along[0][a * ROW + i], old))
        for b in range(order_y):
            for a in range(order):
                new = load(sums, (b * order + a) * run, run)
                store(corner, a * slab.x_step + b * slab.y_step, new)

    @jitable
    def add_at_edge(
        mesh: Pointer, i: int, along_z: Lanes, along: Any, slab: _Slab, cells: Pointer
    ) -> None:
        """Other threads' planes get no weight and the address of our first, to need no branch."""
        x = cells[i]
        for a in range(order):
            inside, y = (slab.low <= x) & (x < slab.high), cells[ROW + i]
            sheet = pointer(mesh, (x if inside else slab.low) * slab.x_step)
            part = select(inside, along[0][a * ROW + i], 0)
            for b in range(order_y):
                line, z = pointer(sheet, y * slab.y_step), cells[2 * ROW + i]
                values = along_z * along[1][b * ROW + i]
                if z + run <= slab.nz:
                    store(line, z, fma(values, part, load(line, z, run)))
                else:
                    for c in range(order_z):
                        line[z] = fma(values[c], part, line[z])
                        z = next_point(z, slab.nz)
                y = next_point(y, slab.ny)
            x = next_point(x, slab.nx)

    @subroutine
    def run_task(share: int, tasks: Array, cloud: Any, weighting: Any, target: Any) -> None:
        positions, origin, survey = cloud
        memory, strides, frame, blank = target
        start, stop, low, high, copy = tasks[share]
        mesh, (nx, ny, nz) = pointer(memory, copy), sizes(frame)
        slab, unset = _Slab(nx, ny, nz, low, high, strides[0], strides[1]), high - low
        cells, fractions = stack(np.int32, AXIS_ROWS), stack(real, AXIS_ROWS)
        along, scaled = (stack(real, stencil_rows), stack(real, stencil_rows)), stack(real, BLOCK)
        offsets = stack(np.intp, BLOCK)
        words = stack(np.int32, BLOCK)
        along_z = pointer(fractions, 2 * ROW)
        for block in range(start, stop if low < high else start):
            first, planes = survey[block, FIRST_PLANE] - 1, survey[block, PLANES] + order + 1
            if not _touches(first, planes, low, high, nx):
                continue
            if unset and len(blank[0]):  # only now, so that the planes are still in the cache
                unset -= _clear(mesh, first, planes, slab, blank)
            count = locate(positions, block, frame, cells, fractions)
            _read_weights(weighting, origin, block * BLOCK, count, scaled)
            tabulate_x(fractions, along[0])
            tabulate_y(pointer(fractions, ROW), along[1])
            classify(cells, count, slab, offsets, words)
            for turn in range(0, _TURNS, 4):
                queue = _queue(words, turn, _INNER)
                while queue:
                    i, queue = _pop(queue, turn)
                    add_inner(
                        pointer(mesh, offsets[i]), i, weights_z(along_z[i]) * scaled[i], along, slab
                    )
                queue = _queue(words, turn, _EDGE)
                while queue:
                    i, queue = _pop(queue, turn)
                    add_at_edge(mesh, i, weights_z(along_z[i]) * scaled[i], along, slab, cells)
        if len(blank[0]):
            _clear(mesh, low, high - low, slab, blank)

    def scatter(
        team: int, shares: int, tasks: Array, cloud: Any, weighting: Any, target: Any
    ) -> None:
        spread(run_task, team, shares, (tasks, cloud, weighting, target))

    return kernel(scatter)
