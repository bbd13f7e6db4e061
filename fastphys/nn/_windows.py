"""Copies between the users' arrays and a thread's scratch, with padding.

In the scratch, either a pixel is a vector of channels, or each channel has its own window and the
vectors run along x.
"""

from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from fastphys._core.arrays import Real
from fastphys._core.jit import jitable, subroutine
from fastphys._core.memory import Pointer, load, pointer, stack, store, transpose
from fastphys._core.simd import Lanes, convert, like
from fastphys._core.target import lanes
from fastphys.nn._work import COORDINATES, COUNTING, RESULT, SOURCE, Box, Work, table

MODES = "zeros", "circular", "reflect", "replicate"
ZEROS, CIRCULAR, REFLECT, REPLICATE = range(4)


class Line(NamedTuple):
    """An array as its rows are seen, for a run of channels."""

    memory: Pointer
    room: int  #: numbers from there to the end of the array, for the last of the channels
    size: int
    step: int
    channels: int
    channel_step: int
    mode: int
    run_step: int


class Window(NamedTuple):
    """Pixel (i, j, k) of each run lies at ``origin + (zs[i], ys[j], xs[run] + k * run_step)``."""

    side: int
    origin: tuple[int, int, int, int]
    sizes: tuple[int, int, int, int]  #: images, planes, rows, and runs in a row
    length: int
    coordinates: tuple[Pointer, Pointer, Pointer]


@jitable
def source_index(index: int, size: int, mode: int) -> int:
    """The pixel that a padded axis has at `index`, or -1 for a zero."""
    if 0 <= index < size:
        return index
    if mode == ZEROS:
        return -1
    if mode == REPLICATE or size == 1:
        return 0 if index < 0 else size - 1
    period = size if mode == CIRCULAR else 2 * size - 2
    index %= period
    return index if index < size else period - index


@jitable
def _origin(plan: Any, side: int, box: Box) -> tuple[int, int, int, int]:
    image, z, y, x = box.first
    return image, z * plan.advance[side, 0], y * plan.advance[side, 1], x * plan.advance[side, 2]


@jitable
def source_window(work: Work, box: Box) -> Window:
    plan = work.plan
    sizes = box.counts[0], plan.window[0], plan.window[1], plan.window[2]
    places = table(work, COORDINATES), table(work, COORDINATES + 1), table(work, COORDINATES + 2)
    return Window(SOURCE + 0, _origin(plan, SOURCE, box), sizes, plan.window[3], places)


@jitable
def result_window(work: Work, box: Box) -> Window:
    plan, counting = work.plan, table(work, COUNTING)
    _, planes, rows, columns = _origin(plan, RESULT, Box(box.counts, box.counts))
    runs = plan.run_step[RESULT]
    sizes, places = (box.counts[0], planes, rows, runs), (counting, counting, counting)
    return Window(RESULT + 0, _origin(plan, RESULT, box), sizes, columns // runs, places)


@jitable
def pixels_of(window: Window) -> int:
    return window.sizes[0] * window.sizes[1] * window.sizes[2] * window.sizes[3] * window.length


@jitable
def line_of(work: Work, side: int, first: int, channels: int) -> Line:
    plan = work.plan
    channel_step = plan.steps[side, 1]
    return Line(
        pointer(work.source if side == SOURCE else work.result, first * channel_step),
        plan.span[side] - (first + channels - 1) * channel_step,
        plan.shape[side, 4],
        plan.steps[side, 4],
        channels,
        channel_step,
        plan.mode if side == SOURCE else ZEROS,
        plan.run_step[side],
    )


@jitable
def _inside(line: Line, x: int, length: int) -> tuple[int, int]:
    """The part of a run that needs no padding."""
    low, high = max(-x, 0), max(line.size - x, 0)
    if line.run_step > 1:
        low = (low + line.run_step - 1) // line.run_step
        high = (high + line.run_step - 1) // line.run_step
    return min(low, length), min(high, length)


@cache
def plain_runs(real: Real) -> tuple[Callable[..., None], Callable[..., None]]:
    """``read`` and ``write(line, row, x, length, near, bias)``, for one channel.

    `row` is the offset of the run's row, or negative for a row of padding.
    """
    width = lanes(real)

    @jitable
    def read(line: Line, row: int, x: int, length: int, near: Pointer, bias: Pointer) -> None:
        low, high = _inside(line, x, length) if row >= 0 else (0, 0)
        far, step = pointer(line.memory, row + x * line.step), line.step * line.run_step
        if step == 1 and high - low >= width:
            for i in range(low, high, width):
                store(near, min(i, high - width), load(far, min(i, high - width), width))
        else:
            for i in range(low, high):
                near[i] = far[i * step]
        for edge in range(length - (high - low)):
            i = edge if edge < low else edge + high - low
            at = source_index(x + i * line.run_step, line.size, line.mode) if row >= 0 else -1
            near[i] = line.memory[row + at * line.step] if at >= 0 else 0

    @jitable
    def write(line: Line, row: int, x: int, length: int, near: Pointer, bias: Pointer) -> None:
        high, offset = _inside(line, x, length)[1] if row >= 0 else 0, real(bias[0])
        far, step = pointer(line.memory, row + x * line.step), line.step * line.run_step
        if step == 1 and high >= width:
            for i in range(0, high, width):
                store(far, min(i, high - width), load(near, min(i, high - width), width) + offset)
        else:
            for i in range(high):
                far[i * step] = near[i] + offset

    return read, write


@cache
def _vector_runs(real: Real) -> tuple[Callable[..., None], Callable[..., None]]:
    """As `plain_runs`, for a vector of channels. Lanes past the last channel hold anything."""
    width = lanes(real)
    square = width * width

    @jitable
    def read(line: Line, row: int, x: int, length: int, near: Pointer, bias: Pointer) -> None:
        """It may spoil a square of the scratch past the run's end."""
        low, high = _inside(line, x, length)
        start, block, last = row + x * line.step, stack(real, square), line.channels - 1
        far = pointer(line.memory, start)
        if row < 0 or start + (high - 1) * line.step + width > line.room + last * (line.step > 1):
            low = high = 0
        elif line.step == 1:
            for i in range(low, high, width):
                for lane in range(width):
                    values = load(far, i + min(lane, last) * line.channel_step, width)
                    store(block, lane * width, values)
                transpose(block, width, pointer(near, i * width), width, width)
        else:
            for i in range(low, high):
                store(near, i * width, load(far, i * line.step, width))
        for edge in range(length - (high - low)):
            i = edge if edge < low else edge + high - low
            at = source_index(x + i, line.size, line.mode) if row >= 0 else -1
            store(near, i * width, like(load(near, 0, width), 0))
            pixel = pointer(line.memory, row + at * line.step)
            for lane in range(line.channels if at >= 0 else 0):
                near[i * width + lane] = pixel[lane * line.channel_step]

    @jitable
    def write(line: Line, row: int, x: int, length: int, near: Pointer, bias: Pointer) -> None:
        high, offset = min(line.size - x, length) if row >= 0 else 0, load(bias, 0, width)
        far, block = pointer(line.memory, row + x * line.step), stack(real, square)
        if line.step == 1 and high >= width:
            for start in range(0, high, width):
                i = min(start, high - width)
                for pixel in range(width):
                    store(block, pixel * width, load(near, (i + pixel) * width, width) + offset)
                transpose(block, width, block, width, width)
                for lane in range(width - 1, -1, -1):  # the last real channel covers the others
                    place = i + min(lane, line.channels - 1) * line.channel_step
                    store(far, place, load(block, lane * width, width))
        elif line.channel_step == 1 and line.channels == width:
            for i in range(high):
                store(far, i * line.step, load(near, i * width, width) + offset)
        else:
            for lane in range(line.channels):
                for i in range(high):
                    far[i * line.step + lane * line.channel_step] = (
                        near[i * width + lane] + bias[lane]
                    )

    return read, write


@cache
def mover(real: Real, in_vectors: bool, writes: bool) -> Callable[..., None]:
    """``move(work, window, first_channel, channels, near)``. What it writes gains the bias."""
    move_run = (_vector_runs if in_vectors else plain_runs)(real)[writes]
    pixel = lanes(real) if in_vectors else 1

    @subroutine
    def move(work: Work, window: Window, first: int, channels: int, near: Pointer) -> None:
        plan, side, (zs, ys, xs) = work.plan, window.side, window.coordinates
        line, bias = line_of(work, side, first, channels), stack(real, pixel)
        for lane in range(pixel if writes else 0):
            bias[lane] = work.bias[first + min(lane, channels - 1)]
        depth, height, y_step = plan.shape[side, 2], plan.shape[side, 3], plan.steps[side, 3]
        for image in range(window.origin[0], window.origin[0] + window.sizes[0]):
            for i in range(window.sizes[1]):
                z = source_index(window.origin[1] + zs[i], depth, line.mode)
                plane = image * plan.steps[side, 0] + z * plan.steps[side, 2]
                for j in range(window.sizes[2]):
                    y = source_index(window.origin[2] + ys[j], height, line.mode)
                    row = plane + y * y_step if min(z, y) >= 0 else -1
                    for run in range(window.sizes[3]):
                        move_run(line, row, window.origin[3] + xs[run], window.length, near, bias)
                        near = pointer(near, window.length * pixel)

    return move


@cache
def summer(real: Real) -> Callable[[Pointer, int], Lanes]:
    """``total(near, vectors)`` in float64, for the gradient of the bias."""
    width = lanes(real)

    @jitable
    def total(near: Pointer, vectors: int) -> Lanes:
        sums = like(convert(load(near, 0, width), np.float64), 0)
        for i in range(0, (vectors - 1) * width, 2 * width):
            sums += convert(load(near, i, width) + load(near, i + width, width), np.float64)
        if vectors & 1:
            sums += convert(load(near, (vectors - 1) * width, width), np.float64)
        return sums

    return total
