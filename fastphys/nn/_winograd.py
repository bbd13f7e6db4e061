"""Winograd's method for two to five taps an axis: a product of matrices at each point of a tile.

Channels are in the lanes. They pass through the transforms a vector at a time, so only the
transformed source of a box is ever held whole.
"""

from functools import cache
from typing import Any

from fastphys._core.arrays import Real
from fastphys._core.jit import jitable
from fastphys._core.memory import Pointer, pointer
from fastphys._core.target import lanes
from fastphys.nn._gemm import Indices, Matrix, multiplier
from fastphys.nn._outliers import tamer
from fastphys.nn._transforms import EVALUATED, INTERPOLATED, MOMENTS, Tiles, transformer
from fastphys.nn._weights import weight_movers
from fastphys.nn._windows import Window, mover, pixels_of, result_window, source_window, summer
from fastphys.nn._work import (
    BOX,
    IN_WINDOW,
    INPUTS,
    OUTPUTS,
    RESULT,
    VECTORS,
    Box,
    Engine,
    Panel,
    Work,
    box_of,
    room,
    table,
    units_in,
)


@jitable
def _triple(numbers: Any) -> tuple[int, int, int]:
    return numbers[0], numbers[1], numbers[2]


@jitable
def _points(plan: Any) -> int:
    return plan.points[0] * plan.points[1] * plan.points[2]


@jitable
def _stack(plan: Any, start: Pointer, which: int) -> Matrix:
    """The inputs, outputs or weights at each point."""
    return Matrix(start, _points(plan) * plan.mode_step[which], plan.mode_step[which])


@cache
def winograd_engine(real: Real) -> Engine:
    width = lanes(real)
    fetch, write = mover(real, True, False), mover(real, True, True)
    interpolate, evaluate, moments = (
        transformer(real, k) for k in (INTERPOLATED, EVALUATED, MOMENTS)
    )
    multiply, tame, total = multiplier(real, width, False), tamer(real), summer(real)
    gather, scatter, add_bias = weight_movers(real)

    @jitable
    def tiles_of(work: Work, box: Box, window: Window) -> Tiles:
        row, advance = window.length * width, _triple(work.plan.advance[RESULT])
        pitch = window.sizes[1] * window.sizes[2] * row, window.sizes[2] * row, row
        size = advance if window.side == RESULT else _triple(work.plan.points)
        return Tiles(room(work, BOX), pitch, box.counts, size, advance)

    @jitable
    def filters_of(work: Work, panel: Panel) -> Tiles:
        """The channels of a vector of filters, side by side along x."""
        taps = _triple(work.plan.taps)
        row = panel.channels * taps[2] * width
        count = 1, 1, 1, panel.channels
        return Tiles(room(work, BOX), (0, taps[1] * row, row), count, taps, taps)

    @jitable
    def halves(panel: Panel) -> int:
        return 1 if panel.filters <= width else 2

    @jitable
    def read(work: Work, number: int, panel: Panel) -> int:
        plan, box = work.plan, box_of(work.plan, number)
        window, modes, left_out = source_window(work, box), room(work, INPUTS), 0
        tiles = tiles_of(work, box, window)
        for channel in range(0, panel.channels, width):
            first, count = panel.first_channel + channel, min(width, panel.channels - channel)
            fetch(work, window, first, count, tiles.start)
            left_out += tame(tiles.start, pixels_of(window) * width, work.limit)
            interpolate(work, tiles, modes, plan.mode_step[0])
            modes = pointer(modes, plan.volume)
        return left_out

    @jitable
    def pack(work: Work, panel: Panel, held: Pointer) -> None:
        tiles, weights = filters_of(work, panel), _stack(work.plan, held, 2)
        for half in range(halves(panel)):
            gather(work, panel, half, tiles.start, width)
            evaluate(work, tiles, pointer(held, half * weights.gap), weights.next)

    @jitable
    def unpack(work: Work, panel: Panel, held: Pointer) -> None:
        tiles, weights = filters_of(work, panel), _stack(work.plan, held, 2)
        for half in range(halves(panel)):
            moments(work, tiles, pointer(held, half * weights.gap), weights.next)
            scatter(work, panel, half, tiles.start, width)

    @jitable
    def apply(work: Work, number: int, panel: Panel, held: Pointer) -> None:
        plan, box, vectors = work.plan, box_of(work.plan, number), table(work, VECTORS)
        inputs, outputs = _stack(plan, room(work, INPUTS), 0), _stack(plan, room(work, OUTPUTS), 1)
        at = Indices(vectors, vectors, units_in(box), table(work, IN_WINDOW), panel.channels)
        multiply(
            inputs, _stack(plan, held, 2), outputs, at, _points(plan), halves(panel) == 2, False
        )
        window = result_window(work, box)
        tiles = tiles_of(work, box, window)
        for half in range(halves(panel)):
            moments(work, tiles, pointer(outputs.start, half * outputs.gap), outputs.next)
            done = half * width
            first, count = panel.first_filter + done, min(panel.filters - done, width)
            write(work, window, first, count, tiles.start)

    @jitable
    def learn(work: Work, number: int, panel: Panel, held: Pointer, adds: bool) -> None:
        plan, box, vectors = work.plan, box_of(work.plan, number), table(work, VECTORS)
        inputs, outputs = _stack(plan, room(work, INPUTS), 0), _stack(plan, room(work, OUTPUTS), 1)
        window = result_window(work, box)
        tiles = tiles_of(work, box, window)
        for half in range(halves(panel)):
            done = half * width
            first, count = panel.first_filter + done, min(panel.filters - done, width)
            fetch(work, window, first, count, tiles.start)
            add_bias(work, panel, half, total(tiles.start, pixels_of(window)))
            evaluate(work, tiles, pointer(outputs.start, half * outputs.gap), outputs.next)
        at = Indices(table(work, IN_WINDOW), vectors, panel.channels, vectors, units_in(box))
        multiply(
            inputs, outputs, _stack(plan, held, 2), at, _points(plan), halves(panel) == 2, adds
        )

    return Engine(read, pack, unpack, apply, learn)
