"""Direct sums, as a product of a box's padded source with the packed weights.

- `DENSE` has filters in the lanes, and multiplies them by one number of the source at a time.
- `DEPTHWISE` has channels in the lanes, each with its own filter.
- `PLANAR` has pixels in the lanes, for groups with too few filters to fill them.
"""

from functools import cache

from fastphys._core.arrays import Real
from fastphys._core.jit import jitable, keep_small, subroutine
from fastphys._core.memory import Pointer, pointer
from fastphys._core.target import lanes
from fastphys.nn._gemm import Indices, Matrix, multiplier
from fastphys.nn._outliers import tamer
from fastphys.nn._weights import weight_movers
from fastphys.nn._windows import Window, mover, pixels_of, result_window, source_window, summer
from fastphys.nn._work import (
    IN_WINDOW,
    INPUTS,
    OUTPUTS,
    PHASES,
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

DENSE, DEPTHWISE, PLANAR = "dense", "depthwise", "planar"


@jitable
def _places(work: Work, box: Box) -> tuple[Pointer, Pointer, int]:
    """Where each of a box's units lies in the source's window and in the result's."""
    units = units_in(box)
    return pointer(work.places, 4), pointer(work.places, 4 + units), units


@subroutine
def _tabulate(work: Work, box: Box, row: int, unit: int) -> None:
    """A `row` and a `unit` of the result have so many numbers."""
    keep_small()
    (rows, places, _), pitch, phases = _places(work, box), work.plan.pitch, work.plan.phases
    i = 0
    for image in range(box.counts[0]):
        for z in range(box.counts[1]):
            for y in range(box.counts[2]):
                start = image * pitch[0] + z * pitch[1] + y * pitch[2]
                line = ((image * box.counts[1] + z) * phases[0] * box.counts[2] + y) * phases[1]
                for x in range(box.counts[3]):
                    rows[i], places[i] = start + x * pitch[3], line * row + x * unit
                    i += 1
    for axis in range(4):
        work.places[axis] = box.counts[axis]


@cache
def direct_engine(real: Real, kind: str) -> Engine:
    width, in_vectors, is_dense = lanes(real), kind != PLANAR, kind == DENSE
    pixel, step = (width, width) if in_vectors else (1, 2 * width)
    fetch, write = mover(real, in_vectors, False), mover(real, in_vectors, True)
    multiply, tame, total = multiplier(real, step, not is_dense), tamer(real), summer(real)
    gather, scatter, add_bias = weight_movers(real)

    @jitable
    def halves(panel: Panel) -> int:
        return 1 if in_vectors and panel.filters <= width else 2

    @jitable
    def held_in(work: Work, held: Pointer) -> Matrix:
        return Matrix(held, work.plan.panel_room >> 1 if in_vectors else width, 0)

    @jitable
    def operands(work: Work) -> tuple[Matrix, Matrix]:
        plan = work.plan
        inputs = Matrix(room(work, INPUTS), plan.volume if in_vectors else width, 0)
        return inputs, Matrix(room(work, OUTPUTS), plan.mode_step[1] if in_vectors else width, 0)

    @jitable
    def row_of(window: Window) -> int:
        return window.sizes[3] * window.length * pixel

    @jitable
    def read(work: Work, number: int, panel: Panel) -> int:
        box, known = box_of(work.plan, number), work.places
        if (known[0], known[1], known[2], known[3]) != box.counts:
            unit = work.plan.phases[2] * width if in_vectors else step
            _tabulate(work, box, row_of(result_window(work, box)), unit)
        window, near, left_out = source_window(work, box), room(work, INPUTS), 0
        for channel in range(0, panel.channels, pixel):
            first, count = panel.first_channel + channel, min(pixel, panel.channels - channel)
            fetch(work, window, first, count, near)
            if not in_vectors:
                left_out += tame(near, pixels_of(window), work.limit)
            near = pointer(near, work.plan.volume)
        return left_out

    @jitable
    def pack(work: Work, panel: Panel, held: Pointer) -> None:
        for half in range(halves(panel)):
            gather(work, panel, half, pointer(held, half * held_in(work, held).gap), step)

    @jitable
    def unpack(work: Work, panel: Panel, held: Pointer) -> None:
        for half in range(halves(panel)):
            scatter(work, panel, half, pointer(held, half * held_in(work, held).gap), step)

    @jitable
    def apply(work: Work, number: int, panel: Panel, held: Pointer) -> None:
        box, phases, firsts = box_of(work.plan, number), work.plan.phases, table(work, PHASES)
        (inputs, outputs), window = operands(work), result_window(work, box)
        rows, places, units = _places(work, box)
        for phase in range(phases[0] * phases[1] * phases[2]):
            line, x = divmod(phase, phases[2])
            z, y = divmod(line, phases[1])
            offset = (z * window.sizes[2] + y) * row_of(window)
            offset += x * (width if in_vectors else window.length)
            first, terms = firsts[phase], firsts[phase + 1] - firsts[phase]
            at = Indices(rows, places, units, pointer(table(work, IN_WINDOW), first), terms)
            weights = held_in(work, pointer(held, first * step))
            target = Matrix(pointer(outputs.start, offset), outputs.gap, 0)
            multiply(inputs, weights, target, at, 1, halves(panel) == 2, False)
        for done in range(0, panel.filters, width):
            near = pointer(outputs.start, outputs.gap if done else 0)
            write(work, window, panel.first_filter + done, min(panel.filters - done, width), near)

    @jitable
    def learn(work: Work, number: int, panel: Panel, held: Pointer, adds: bool) -> None:
        box = box_of(work.plan, number)
        (inputs, outputs), window = operands(work), result_window(work, box)
        for done in range(0, panel.filters, width):
            near = pointer(outputs.start, outputs.gap if done else 0)
            fetch(work, window, panel.first_filter + done, min(panel.filters - done, width), near)
            add_bias(work, panel, done // width, total(near, pixels_of(window) * pixel // width))
        rows, _, units = _places(work, box)
        at = Indices(table(work, IN_WINDOW), table(work, VECTORS), work.plan.terms, rows, units)
        multiply(inputs, outputs, held_in(work, held), at, 1, halves(panel) == 2, adds)

    return Engine(read, pack, unpack, apply, learn)
