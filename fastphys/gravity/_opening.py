"""Which source cells are far enough from a target for an expansion, a vector at a time."""

from collections.abc import Callable
from functools import cache
from typing import NamedTuple

import numpy as np

from fastphys._core.jit import jitable, subroutine
from fastphys._core.memory import Pointer, load, pointer, stack, store, transpose
from fastphys._core.simd import (
    Lanes,
    fma,
    lane_bits,
    lane_max,
    lane_numbers,
    like,
    lowest_bit,
    maximum,
    minimum,
    select,
    sqrt,
)
from fastphys.gravity._moments import (
    CELL,
    CELL_MASS,
    MEAN_EPS2,
    MOST_EPS2,
    RADIUS,
    SPREAD,
    WIDE,
    WIDTH,
)
from fastphys.gravity._pairs import padded_square
from fastphys.gravity._partition import LEFT, START, STOP
from fastphys.gravity._scene import IMAGES, Scene, Style, Target, cell_of, link_of, shift_of
from fastphys.gravity.softening import LAWS, SPLINE_SUPPORT

_COHERENCE = 6.0  # errors of softening have one sign, and so count for more than a series's
_TYPICAL = 0.8  # of a radius and a spread, in the estimate of an error
_FIELDS, _WIDE_SQUARE = CELL * WIDTH, WIDE * WIDE
_NEVER_ZERO = 1e-12  # of the squared softening: how near the spline's cells can be


class Lists(NamedTuple):
    """One thread's scratch for entries, each with `room` for so many."""

    queue: Pointer
    far: Pointer
    room: int


class Pairs(NamedTuple):
    """A target and a vector of source cells."""

    apart: tuple[Lanes, Lanes, Lanes]
    r2: Lanes
    radius: Lanes
    mass: Lanes
    spread: Lanes
    eps2: Lanes  #: the middle of the range of each target particle's mean over the sources
    blur: Lanes  #: and half its width
    source_blur: Lanes  #: the most that is left of that for one particle
    scatter: Lanes  #: of the sources' softenings about their mean
    most_eps2: Lanes


@jitable
def _softenings(target: Target, mean: Lanes, most: Lanes) -> tuple[Lanes, Lanes, Lanes, Lanes]:
    """A pair uses the larger of its two. The mean of that over a cell's sources is convex in the
    target's, so it lies above both `mean` and that, and below the chord from 0 to `most`.
    """
    slope = select(most > target.least_eps2, (most - mean) / most, 0)
    low = maximum(mean, target.least_eps2)
    high = maximum(fma(slope, minimum(most, target.most_eps2), mean), target.most_eps2)
    scatter = slope * mean
    blur = (high - low) * 0.5
    return low + blur, blur, minimum(scatter * 0.5, blur), scatter


def pair_reader(style: Style) -> Callable[[Scene, Target, Pointer, int], Pairs]:
    periodic, each_softened = style.periodic, style.each_softened

    @jitable
    def read(scene: Scene, target: Target, entries: Pointer, count: int) -> Pairs:
        """Lanes past `count` repeat the last entry, without its mass."""
        fields, square = stack(np.float64, _FIELDS), stack(np.float64, _WIDE_SQUARE)
        for first in range(0, WIDTH, WIDE):
            for column in range(0, CELL, WIDE):
                for lane in range(WIDE):
                    entry = entries[min(first + lane, count - 1)]
                    row = load(cell_of(scene, entry), column, WIDE)
                    if periodic and column < 3:
                        row += load(shift_of(scene, entry), column, WIDE)
                    store(square, lane * WIDE, row)
                transpose(square, WIDE, pointer(fields, column * WIDTH + first), WIDTH, WIDE)
        (x, y, z), mass = target.centre, load(fields, CELL_MASS * WIDTH, WIDTH)
        d = (
            x - load(fields, 0, WIDTH),
            y - load(fields, WIDTH, WIDTH),
            z - load(fields, 2 * WIDTH, WIDTH),
        )
        eps2 = most = like(mass, target.most_eps2)
        blur = source_blur = scatter = like(mass, 0)
        if each_softened:
            mean = load(fields, MEAN_EPS2 * WIDTH, WIDTH)
            most = load(fields, MOST_EPS2 * WIDTH, WIDTH)
            eps2, blur, source_blur, scatter = _softenings(target, mean, most)
            most = maximum(most, target.most_eps2)
        radius, spread = load(fields, RADIUS * WIDTH, WIDTH), load(fields, SPREAD * WIDTH, WIDTH)
        mass = select(lane_numbers(mass) < count, mass, 0)
        r2 = padded_square(d, like(mass, 0))
        return Pairs(d, r2, radius, mass, spread, eps2, blur, source_blur, scatter, most)

    return read


def distance_rule(law: str) -> Callable[[Pairs], Lanes]:
    padding, is_spline = LAWS[law].padding, law == "spline"

    @jitable
    def per_square(pairs: Pairs) -> Lanes:
        """One over the squared distance that an expansion takes as its unit, or zero."""
        r2 = (
            maximum(pairs.r2, pairs.eps2 * _NEVER_ZERO)
            if is_spline
            else pairs.r2 + padding(pairs.eps2)
        )
        return select(r2 > 0, 1 / r2, 0)

    return per_square


def _judge(style: Style) -> Callable[[Scene, Target, Pairs], tuple[Lanes, ...]]:
    order, law, each_softened, periodic = style
    per_square, is_spline = distance_rule(law), law == "spline"

    @jitable
    def judge(scene: Scene, target: Target, pairs: Pairs) -> tuple[Lanes, ...]:
        """Whether each source matters, whether it is far, whether it would be if the target's
        particles had one softening, and its pull.
        """
        per_r2, size, matters = per_square(pairs), pairs.radius + target.radius, pairs.mass > 0
        if periodic:
            matters = matters & (pairs.r2 < (size + scene.rules.reach) * (size + scene.rules.reach))
        typical = (pairs.spread + target.radius) * _TYPICAL
        angle2, pull = typical * typical * per_r2, pairs.mass * per_r2
        error2, is_far = angle2, size * size <= pairs.r2 * scene.rules.widest**2
        for _ in range(order - 1):
            error2 *= angle2
        slack = fma(size * size, -per_r2, 1)  # the series of the worst pair converges as this does
        allowance, weight = slack * slack * scene.rules.allowance, pull * target.weight
        could_be = is_far = is_far & (error2 * pull * weight <= allowance)
        if each_softened:
            scale = per_r2 * _COHERENCE
            if is_spline:
                reach = sqrt(pairs.most_eps2) * SPLINE_SUPPORT + size
                scale = select(pairs.r2 < reach * reach, scale * SPLINE_SUPPORT**2, 0)
            scatter = pairs.scatter * scale
            error2 = fma(scatter * scatter, fma(scatter, scatter, angle2), error2)
            room2 = minimum(
                allowance / (pull * weight) - error2, (scene.rules.blur * _COHERENCE) ** 2
            )
            blur, own = pairs.blur * scale, pairs.source_blur * scale
            is_far, could_be = is_far & (blur * blur <= room2), is_far & (own * own <= room2)
        if periodic:  # an expansion about a distance beyond the cutoff is zero
            matters = matters & ~(is_far & (pairs.r2 > scene.rules.reach**2))
        return matters, is_far & matters, could_be, pull

    return judge


@cache
def sorter(style: Style) -> Callable[..., tuple[int, int, float]]:
    """``sort(scene, target, lists, given, count, kept, narrow)``: (far, kept, strongest pull).

    A source that is not far gives way to its children if its radius is over `narrow`, and is else
    `kept`; a single particle passes -1, and keeps only leaves. The first count is negative if a
    list is full.
    """
    read, judge = pair_reader(style), _judge(style)

    @subroutine
    def sort(
        scene: Scene,
        target: Target,
        lists: Lists,
        given: Pointer,
        tail: int,
        kept: Pointer,
        narrow: float,
    ) -> tuple[int, int, float]:
        queue, far = lists.queue, lists.far
        for i in range(tail):
            queue[i] = given[i]
        head = far_count = kept_count = 0
        strongest = like(load(scene.cells, 0, WIDTH), 0)
        while head < tail:
            if tail + 2 * WIDTH + 2 > lists.room:
                return -1, 0, 0.0
            count, entries = min(WIDTH, tail - head), pointer(queue, head)
            pairs = read(scene, target, entries, count)
            matters, is_far, could_be, pull = judge(scene, target, pairs)
            strongest = maximum(select(is_far, pull, 0), strongest)
            far_bits, wide_bits = lane_bits(is_far), lane_bits(pairs.radius > narrow)
            if narrow >= 0:  # what fails only for the target's softenings waits for its parts
                wide_bits &= ~lane_bits(could_be & ~is_far)
            for lane in range(count if target.radius == 0 else 0):  # a point is not far from itself
                link = link_of(scene, entries[lane])
                holds = link[START] < target.stop and target.start < link[STOP]
                if holds and not entries[lane] % IMAGES:
                    far_bits &= ~(1 << lane)
            near_bits = lane_bits(matters) & ~far_bits
            for lane in range(WIDTH):  # lists are always written, and only their counts decide
                far[far_count] = entries[lane]
                far_count += far_bits >> lane & 1
            opens, waiting = 0, near_bits & wide_bits
            while waiting:
                lane, waiting = lowest_bit(waiting), waiting & (waiting - 1)
                opens |= (link_of(scene, entries[lane])[LEFT] >= 0) << lane
            while near_bits:
                lane, near_bits = lowest_bit(near_bits), near_bits & (near_bits - 1)
                entry, step = entries[lane], opens >> lane & 1
                queue[tail] = link_of(scene, entry)[LEFT] * IMAGES + entry % IMAGES
                queue[tail + 1], kept[kept_count] = entry - IMAGES, entry
                tail, kept_count = tail + 2 * step, kept_count + 1 - step
            head += count
        return far_count, kept_count, lane_max(strongest)

    return sort
