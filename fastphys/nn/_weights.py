"""A panel's weights, or their gradient, between the user's layout and vectors of filters."""

from collections.abc import Callable
from functools import cache

import numpy as np

from fastphys._core.arrays import Real
from fastphys._core.jit import jitable, keep_small, subroutine
from fastphys._core.memory import Pointer, pointer, stack, store
from fastphys._core.simd import Lanes
from fastphys._core.target import lanes
from fastphys.nn._work import IN_WEIGHTS, Panel, Work, table


@cache
def weight_movers(real: Real) -> tuple[Callable[..., None], ...]:
    """``gather`` and ``scatter(work, panel, half, near, step)``, and ``add_bias``.

    `half` is the panel's first vector of filters or its second, and `near` has a vector for each
    term. Where the plan has no step between filters, all lanes stand for the panel's one filter.
    """
    width = lanes(real)

    @jitable
    def filters_of(work: Work, panel: Panel, half: int) -> tuple[Pointer, int, int]:
        gap = work.plan.filter_step
        count = min(panel.filters - half * width, width) if gap else width
        return pointer(work.weights, panel.first_weight + half * width * gap), gap, count

    @subroutine
    def gather(work: Work, panel: Panel, half: int, near: Pointer, step: int) -> None:
        (far, gap, count), terms = filters_of(work, panel, half), table(work, IN_WEIGHTS)
        for k in range(work.plan.terms):
            term, vector = pointer(far, terms[k]), pointer(near, k * step)
            for lane in range(width):
                vector[lane] = term[min(lane, count - 1) * gap]

    @subroutine
    def scatter(work: Work, panel: Panel, half: int, near: Pointer, step: int) -> None:
        keep_small()
        (far, gap, count), terms = filters_of(work, panel, half), table(work, IN_WEIGHTS)
        for lane in range(count):
            for k in range(work.plan.terms):
                far[terms[k] + lane * gap] += near[k * step + lane]

    @jitable
    def add_bias(work: Work, panel: Panel, half: int, sums: Lanes) -> None:
        _, gap, count = filters_of(work, panel, half)
        values = stack(np.float64, width)
        store(values, 0, sums)
        for lane in range(count):
            work.bias[panel.first_filter + (half * width + lane if gap else 0)] += values[lane]

    return gather, scatter, add_bias
