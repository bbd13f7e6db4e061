"""Long 1-D kernels by FFT, with overlap-save.

A box is a tile for each lane, taken in turn from all images. Tiles are in the lanes while they are
transformed, and frequencies while they are multiplied. Modes lie as [vector of frequencies,
channel, tile, part], and those of weights have a panel's filters in place of the tiles.
"""

from collections.abc import Callable
from functools import cache
from typing import NamedTuple

from fastphys._core.arrays import Real
from fastphys._core.fft.lanewise import transformer
from fastphys._core.jit import jitable, keep_small, subroutine
from fastphys._core.memory import Pointer, load, pointer, stack, store, transpose
from fastphys._core.simd import fma, lane_sum, like
from fastphys._core.target import lanes
from fastphys.nn._outliers import tamer
from fastphys.nn._windows import line_of, plain_runs, summer
from fastphys.nn._work import (
    BOX,
    COORDINATES,
    FFT,
    IN_WEIGHTS,
    IN_WINDOW,
    INPUTS,
    LINES,
    OUTPUTS,
    RESULT,
    SOURCE,
    Engine,
    Panel,
    Work,
    room,
    table,
)


class _Modes(NamedTuple):
    """A matrix of complex vectors for each vector of frequencies."""

    start: Pointer
    row: int
    column: int
    next: int


def _converter(real: Real, forward: bool) -> Callable[[Work, Pointer, int], None]:
    width, transform = lanes(real), transformer(real, forward)
    point = 2 * width

    @jitable
    def turn(
        start: Pointer,
        gap: int,
        step: int,
        imaginary: int,
        line: Pointer,
        size: int,
        is_before: bool,
    ) -> None:
        for i in range(size // width):
            for part in range(2):
                rows = pointer(start, i * gap + part * imaginary)
                square = pointer(line, (i * point + part) * width)
                if is_before:
                    transpose(rows, step, square, point, width)
                else:
                    transpose(square, point, rows, step, width)

    @subroutine
    def convert(work: Work, modes: Pointer, step: int) -> None:
        """Between the box, which has a row of samples for each lane, and their modes."""
        size, line = work.plan.points[2] >> 1, room(work, LINES)
        samples = (room(work, BOX), width, work.plan.volume, size)
        held = (modes, step, point, width)
        source, target = (samples, held) if forward else (held, samples)
        turn(source[0], source[1], source[2], source[3], line, size, True)
        transform(line, pointer(line, width), point, table(work, FFT), work.twiddles)
        turn(target[0], target[1], target[2], target[3], line, size, False)

    return convert


def _correlator(real: Real) -> Callable[..., None]:
    width = lanes(real)
    tile_room = 8 * width

    @jitable
    def tile(a: _Modes, b: _Modes, c: _Modes, depth: int, adds: bool) -> None:
        """Two rows of a by two of b. A step of zero between rows repeats the first."""
        sums = stack(real, tile_room)
        for n in range(8):
            place = n // 4 * c.row + n // 2 % 2 * c.column + n % 2 * width
            old = load(c.start, place, width) if adds else like(load(sums, 0, width), 0)
            store(sums, n * width, old)
        for k in range(depth):
            for n in range(4):
                x = pointer(a.start, n // 2 * a.row + k * a.column)
                y = pointer(b.start, n % 2 * b.row + k * b.column)
                p = load(x, 0, width)
                q = load(x, width, width)
                r = load(y, 0, width)
                s = load(y, width, width)
                held = pointer(sums, 2 * n * width)
                store(held, 0, fma(q, s, fma(p, r, load(held, 0, width))))
                store(held, width, fma(-p, s, fma(q, r, load(held, width, width))))
        for n in range(8):
            place = n // 4 * c.row + n // 2 % 2 * c.column + n % 2 * width
            store(c.start, place, load(sums, n * width, width))

    @subroutine
    def correlate(
        a: _Modes, b: _Modes, c: _Modes, sizes: tuple[int, int, int, int], adds: bool
    ) -> None:
        """``c[i, j] = Σ a[i, k] conj(b[j, k])``"""
        matrices, height, breadth, depth = sizes
        for f in range(matrices):
            for j in range(0, breadth, 2):
                wide = j + 1 < breadth
                right = _Modes(pointer(b.start, f * b.next + j * b.row), b.row * wide, b.column, 0)
                for i in range(0, height, 2):
                    tall = i + 1 < height
                    left = _Modes(
                        pointer(a.start, f * a.next + i * a.row), a.row * tall, a.column, 0
                    )
                    corner = pointer(c.start, f * c.next + i * c.row + j * c.column)
                    tile(left, right, _Modes(corner, c.row * tall, c.column * wide, 0), depth, adds)

    return correlate


def _tile_mover(real: Real, writes: bool) -> Callable[[Work, int, int, int], None]:
    width, move_run = lanes(real), plain_runs(real)[writes]

    @subroutine
    def move(work: Work, side: int, number: int, channel: int) -> None:
        """Between a channel of an array and the box. What is read is padded with zeros."""
        plan, line, bias = work.plan, line_of(work, side, channel, 1), pointer(work.bias, channel)
        size, hop, shift = plan.points[2], plan.advance[side, 2], table(work, COORDINATES + 2)[0]
        length, shift = (size, shift) if side == SOURCE else (hop, 0)
        image, tile = divmod(number * width, plan.extent[3])
        for lane in range(width):
            near, row = pointer(room(work, BOX), lane * plan.volume), image * plan.steps[side, 0]
            filled = length if image < plan.extent[0] else 0
            for i in range(filled & -width, 0 if writes else size, width):
                store(near, i, like(load(near, 0, width), 0))
            move_run(line, row, tile * hop + shift, filled, near, bias)
            image, tile = (image, tile + 1) if tile + 1 < plan.extent[3] else (image + 1, 0)

    return move


@cache
def spectral_engine(real: Real) -> Engine:
    width, correlate, tame, total = lanes(real), _correlator(real), tamer(real), summer(real)
    analyse, synthesise = _converter(real, True), _converter(real, False)
    fetch, write = _tile_mover(real, False), _tile_mover(real, True)
    point, block = 2 * width, 2 * width * width

    @subroutine
    def move_weights(work: Work, panel: Panel, channel: int, learns: bool) -> None:
        keep_small()
        plan, box, taps = work.plan, room(work, BOX), work.plan.taps[2]
        places, terms = table(work, IN_WINDOW), pointer(table(work, IN_WEIGHTS), channel * taps)
        scale = 2 / plan.points[2]
        for i in range(0, 0 if learns else width * plan.volume, width):
            store(box, i, like(load(box, 0, width), 0))
        for lane in range(panel.filters):
            far = pointer(work.weights, panel.first_weight + lane * plan.filter_step)
            for tap in range(taps):
                if learns:
                    far[terms[tap]] += box[lane * plan.volume + places[tap]] * scale
                else:
                    box[lane * plan.volume + places[tap]] = far[terms[tap]] * scale

    @jitable
    def read(work: Work, number: int, panel: Panel) -> int:
        left_out = 0
        for channel in range(panel.channels):
            fetch(work, SOURCE + 0, number, panel.first_channel + channel)
            for lane in range(width):
                near = pointer(room(work, BOX), lane * work.plan.volume)
                left_out += tame(near, work.plan.points[2], work.limit)
            analyse(work, pointer(room(work, INPUTS), channel * block), work.plan.mode_step[0])
        return left_out

    @jitable
    def pack(work: Work, panel: Panel, held: Pointer) -> None:
        for channel in range(panel.channels):
            move_weights(work, panel, channel, False)
            analyse(work, pointer(held, channel * block), work.plan.mode_step[2])

    @jitable
    def unpack(work: Work, panel: Panel, held: Pointer) -> None:
        for channel in range(panel.channels):
            synthesise(work, pointer(held, channel * block), work.plan.mode_step[2])
            move_weights(work, panel, channel, True)

    @jitable
    def apply(work: Work, number: int, panel: Panel, held: Pointer) -> None:
        steps = work.plan.mode_step
        sizes = (work.plan.points[2] // point, width, panel.filters, panel.channels)
        inputs = _Modes(room(work, INPUTS), point, block, steps[0])
        outputs = _Modes(room(work, OUTPUTS), point, block, steps[1])
        correlate(inputs, _Modes(held, point, block, steps[2]), outputs, sizes, False)
        for i in range(panel.filters):
            synthesise(work, pointer(outputs.start, i * block), outputs.next)
            write(work, RESULT + 0, number, panel.first_filter + i)

    @jitable
    def learn(work: Work, number: int, panel: Panel, held: Pointer, adds: bool) -> None:
        plan, steps = work.plan, work.plan.mode_step
        inputs = _Modes(room(work, INPUTS), block, point, steps[0])
        outputs = _Modes(room(work, OUTPUTS), block, point, steps[1])
        for i in range(panel.filters):
            fetch(work, RESULT + 0, number, panel.first_filter + i)
            for lane in range(width):
                sums = total(pointer(room(work, BOX), lane * plan.volume), plan.points[2] // width)
                work.bias[panel.first_filter + i] += lane_sum(sums)
            analyse(work, pointer(outputs.start, i * block), outputs.next)
        sizes = plan.points[2] // point, panel.channels, panel.filters, width
        correlate(inputs, outputs, _Modes(held, block, point, steps[2]), sizes, adds)

    return Engine(read, pack, unpack, apply, learn)
