"""1 × 1 layers on contiguous rows, as a plain product of matrices.

Pixels are in the lanes and the weights are the single numbers, so nothing is transposed, and sums
go from the registers to the result. The bias is one more weight, on a channel of ones.
"""

from functools import cache
from typing import Any

from fastphys._core.arrays import Real
from fastphys._core.jit import jitable
from fastphys._core.memory import Pointer, load, pointer, prefetch, store
from fastphys._core.simd import like
from fastphys._core.target import lanes
from fastphys._core.threads import portion
from fastphys.nn._direct import DENSE, direct_engine
from fastphys.nn._gemm import Indices, Matrix, multiplier
from fastphys.nn._work import (
    IN_WINDOW,
    INPUTS,
    RESULT,
    SOURCE,
    VECTORS,
    Box,
    Engine,
    Panel,
    Work,
    box_of,
    room,
    table,
)


@jitable
def _corner(plan: Any, side: int, box: Box, channel: int) -> int:
    (image, z, y, x), steps = box.first, plan.steps[side]
    return (
        image * steps[0]
        + channel * steps[1]
        + z * steps[2]
        + y * steps[3]
        + x * plan.advance[side, 2]
    )


@jitable
def _pixels(plan: Any, box: Box) -> int:
    """A row's last box also takes what is left over after the whole units."""
    unit = plan.advance[RESULT, 2]
    is_last = box.first[3] + box.counts[3] == plan.extent[3]
    return plan.shape[RESULT, 4] - box.first[3] * unit if is_last else box.counts[3] * unit


@cache
def dense_engine(real: Real) -> Engine:
    """The `DENSE` engine, which takes this shorter way where a plan is pointwise."""
    width, multiply = lanes(real), multiplier(real, lanes(real), False)
    read_any, pack_any, unpack, apply_any, learn = direct_engine(real, DENSE)

    @jitable
    def read(work: Work, number: int, panel: Panel) -> int:
        plan = work.plan
        if not plan.is_pointwise:
            return read_any(work, number, panel)
        box, volume, step = box_of(plan, number), plan.volume, plan.steps[SOURCE, 1]
        far = pointer(work.source, _corner(plan, SOURCE, box, panel.first_channel))
        pixels = _pixels(plan, box)
        near, vectors, last = room(work, INPUTS), (pixels + width - 1) // width, panel.channels - 1
        for channel in range(0, panel.channels, 4):  # four streams at once, and whole cache lines
            for i in range(vectors):
                start = min(i * width, pixels - width)
                for c in range(4):
                    values = load(far, min(channel + c, last) * step + start, width)
                    store(near, i * volume + (channel + c) * width, values)
        for i in range(vectors):
            store(near, i * volume + panel.channels * width, like(load(near, 0, width), 1))
        return 0

    @jitable
    def pack(work: Work, panel: Panel, held: Pointer) -> None:
        pack_any(work, panel, held)
        places = table(work, IN_WINDOW)
        for i in range(panel.filters if work.plan.is_pointwise else 0):
            held[places[i] + panel.channels * width] = work.bias[panel.first_filter + i]

    @jitable
    def apply(work: Work, number: int, panel: Panel, held: Pointer) -> None:
        plan = work.plan
        if not plan.is_pointwise:
            apply_any(work, number, panel, held)
            return
        box, volume, rows = box_of(plan, number), plan.volume, table(work, IN_WINDOW)
        at = Indices(
            rows, pointer(rows, 2 * width), panel.filters, table(work, VECTORS), panel.channels + 1
        )
        far = pointer(work.result, _corner(plan, RESULT, box, panel.first_filter))
        weights = Matrix(held, 0, 0)
        units, left = divmod(_pixels(plan, box), 2 * width)
        inputs = Matrix(room(work, INPUTS), volume, 2 * volume)
        # Each panel asks for its share of the next box's channels, a little at a time.
        share, step = panel.first_filter // (2 * width) % plan.panels_a_group, plan.steps[SOURCE, 1]
        low, high = portion(share, plan.panels_a_group, 0, panel.channels)
        after = _corner(plan, SOURCE, box_of(plan, number + 1), panel.first_channel)
        for unit in range(units):
            for channel in range(low, high):
                prefetch(work.source, after + channel * step + 2 * unit * width)
            factors = Matrix(pointer(inputs.start, unit * inputs.next), volume, 0)
            outputs = Matrix(pointer(far, 2 * unit * width), width, 0)
            multiply(weights, factors, outputs, at, 1, True, False)
        if left:  # the last vector overlaps the one before it
            inputs = Matrix(pointer(inputs.start, units * inputs.next), volume, 0)
            outputs = Matrix(
                pointer(far, 2 * units * width + min(left - width, 0)), left - width, 0
            )
            multiply(weights, inputs, outputs, at, 1, left > width, False)

    return Engine(read, pack, unpack, apply, learn)
