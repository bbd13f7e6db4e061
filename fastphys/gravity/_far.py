"""The field of far sources, a vector of cells at a time.

Geometry is in float64, which has the range for any system, and the expansion is in float32 and in
units of each pair's distance.
"""

from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np

from fastphys._core.arrays import round_up
from fastphys._core.jit import jitable, subroutine
from fastphys._core.memory import Pointer, load, pointer, stack, store, transpose
from fastphys._core.simd import Lanes, any_lane, convert, fma, lane_sum, like, select, sqrt
from fastphys.gravity._expansions import expansions
from fastphys.gravity._moments import WIDE, WIDTH, inverse, moment_room
from fastphys.gravity._opening import Pairs, distance_rule, pair_reader
from fastphys.gravity._scene import IMAGES, Scene, Style, Target
from fastphys.gravity.softening import LAWS, SPLINE_SUPPORT, spline_derivatives
from fastphys.gravity.split import DEGREE, smooth_derivative

_SQUARE = WIDTH * WIDTH


def _radial_rule(style: Style) -> Callable[[Scene, Pairs, Lanes, Pointer], None]:
    order, law, _, periodic = style
    inner, outer = spline_derivatives(order)
    is_spline = law == "spline"
    padding = LAWS[law].padding
    newton, powers = np.cumprod([1.0, *range(-1, -2 * order, -2)]), inner.shape[1]

    @jitable
    def polynomial(u: Lanes, table: Any, k: int) -> Lanes:
        total = like(u, table[k, powers - 1])
        for power in range(powers - 2, -1, -1):
            total = fma(total, u, table[k, power])
        return total

    @jitable
    def tabulate(scene: Scene, pairs: Pairs, per_r: Lanes, radial: Pointer) -> None:
        """(d / r dr)^k of the kernel, in units of the distance."""
        r = like(per_r, 1) / per_r
        for k in range(order + 1):
            store(radial, k * WIDTH, like(load(radial, 0, WIDTH), newton[k]))
        if is_spline and any_lane(pairs.r2 < pairs.eps2 * SPLINE_SUPPORT**2):
            u = convert(r / (sqrt(pairs.eps2) * SPLINE_SUPPORT), np.float32)
            for k in range(order + 1):
                core = select(u < 0.5, polynomial(u, inner, k), polynomial(u, outer, k))
                store(radial, k * WIDTH, select(u < 1, core, newton[k]))
        if periodic:
            cutoff2 = scene.rules.cutoff**2 + padding(scene.rules.eps2)
            x = convert(r * (1 / sqrt(cutoff2)), np.float32)
            inside, factor = fma(-x, x, 1), -x
            for k in range(order + 1):
                value = load(radial, k * WIDTH, WIDTH)
                if k <= DEGREE:
                    value = fma(smooth_derivative(inside, k), factor, value)
                    factor = factor * -(x * x)
                store(radial, k * WIDTH, select(inside > 0, value, 0))

    return tabulate


@cache
def translator(style: Style) -> Callable[[Scene, Target, Pointer, int, float, Pointer], None]:
    """``add_far(scene, target, far, count, strongest, local)``."""
    read, per_square, tabulate = pair_reader(style), distance_rule(style.law), _radial_rule(style)
    _, terms, _, _, translate, *_ = expansions(style.order, WIDTH, WIDE)
    size, rounded = moment_room(style.order), round_up(terms, WIDTH)
    sum_room, moment_vectors, radial_room = rounded * WIDTH, size * WIDTH, (style.order + 1) * WIDTH

    @subroutine
    def add_far(
        scene: Scene, target: Target, far: Pointer, count: int, strongest: float, local: Pointer
    ) -> None:
        sums, moments = stack(np.float32, sum_room), stack(np.float32, moment_vectors)
        radial, square = stack(np.float32, radial_room), stack(np.float32, _SQUARE)
        for i in range(sum_room):
            sums[i] = 0
        depth = like(load(scene.cells, 0, WIDTH), 0)
        for first in range(0, count, WIDTH):
            pairs = read(scene, target, pointer(far, first), count - first)
            for column in range(0, size, WIDTH):
                for lane in range(WIDTH):
                    node = far[min(first + lane, count - 1)] // IMAGES
                    store(square, lane * WIDTH, load(scene.moments, node * size + column, WIDTH))
                transpose(square, WIDTH, pointer(moments, column * WIDTH), WIDTH, WIDTH)
            per_r2 = per_square(pairs)
            per_r = sqrt(per_r2)
            tabulate(scene, pairs, per_r, radial)
            translate(
                sums,
                moments,
                radial,
                convert(pairs.mass * per_r2 * inverse(strongest), np.float32),
                convert(pairs.radius * per_r, np.float32),
                convert(per_r * target.radius, np.float32),
                convert(pairs.apart[0] * per_r, np.float32),
                convert(pairs.apart[1] * per_r, np.float32),
                convert(pairs.apart[2] * per_r, np.float32),
            )
            depth = fma(convert(load(sums, 0, WIDTH), np.float64), pairs.mass * per_r, depth)
        potential = local[0] + lane_sum(depth)
        for i in range(0, rounded, WIDTH):
            transpose(pointer(sums, i * WIDTH), WIDTH, square, WIDTH, WIDTH)
            total = load(square, 0, WIDTH)
            for lane in range(1, WIDTH):
                total += load(square, lane * WIDTH, WIDTH)
            store(local, i, fma(convert(total, np.float64), strongest, load(local, i, WIDTH)))
        local[0] = potential

    return add_far
