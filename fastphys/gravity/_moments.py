"""Each node's centre, size, mass and moments, from the leaves up."""

from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np

from fastphys._core.arrays import Array, round_up
from fastphys._core.jit import jitable, subroutine
from fastphys._core.memory import Pointer, load, pointer, stack, store
from fastphys._core.simd import (
    Lanes,
    convert,
    fma,
    lane_max,
    lane_numbers,
    lane_sum,
    like,
    maximum,
    select,
    sqrt,
)
from fastphys._core.target import lanes
from fastphys._core.threads import parallel
from fastphys.gravity._expansions import expansions
from fastphys.gravity._pairs import padded_square, point
from fastphys.gravity._partition import FIRST, LEFT, START, STOP
from fastphys.gravity._table import EPS2, MASS

#: Columns of a cell, after its centre. `SPREAD` bounds the p-th root of its mass's mean r^p, for
#: the order p, and the last two are of its squared softenings: their mean by mass, and the most.
RADIUS, CELL_MASS, SPREAD, MEAN_EPS2, MOST_EPS2, CELL = range(3, 9)
#: Lanes of float32, and of float64.
WIDTH, WIDE = lanes(np.float32), lanes(np.float64)


def moment_room(order: int) -> int:
    return round_up(expansions(order, WIDTH, WIDE).moments, WIDTH)


@jitable
def inverse(x: float) -> float:
    return 1 / x if x > 0 else 0.0


@jitable
def offsets(points: Pointer, pitch: int, i: int, centre: Any) -> tuple[Lanes, Lanes, Lanes]:
    """Of `WIDTH` particles, in float64."""
    x, y = load(points, i, WIDTH), load(points, pitch + i, WIDTH)
    return x - centre[0], y - centre[1], load(points, 2 * pitch + i, WIDTH) - centre[2]


@jitable
def _find_size(points: Pointer, pitch: int, start: int, stop: int, cell: Pointer) -> None:
    centre, zero = point(cell, 1, 0), like(load(points, 0, WIDTH), 0)
    farthest = fourth = zero
    for i in range(start, stop, WIDTH):
        r2 = select(
            lane_numbers(zero) < stop - i, padded_square(offsets(points, pitch, i, centre), zero), 0
        )
        farthest = maximum(r2, farthest)
        fourth = fma(r2 * r2, load(points, MASS * pitch + i, WIDTH), fourth)
    cell[RADIUS] = sqrt(lane_max(farthest))
    cell[SPREAD] = sqrt(sqrt(lane_sum(fourth) * inverse(cell[CELL_MASS])))


@jitable
def _centre_leaf(points: Pointer, pitch: int, start: int, stop: int, cell: Pointer) -> None:
    """Sums start from the first particle, so that a leaf at one point has a radius of zero."""
    masses, first, mass = pointer(points, MASS * pitch), point(points, pitch, start), 0.0
    x = y = z = 0.0
    has_mass = masses[start] > 0  # as all of a leaf's particles have, or none
    for i in range(start, stop):
        here, weight = point(points, pitch, i), masses[i] if has_mass else 1.0
        x, y = fma(weight, here[0] - first[0], x), fma(weight, here[1] - first[1], y)
        z, mass = fma(weight, here[2] - first[2], z), mass + weight
    cell[0], cell[1], cell[2] = first[0] + x / mass, first[1] + y / mass, first[2] + z / mass
    cell[CELL_MASS] = mass * has_mass


@jitable
def _soften_leaf(points: Pointer, pitch: int, start: int, stop: int, cell: Pointer) -> float:
    """Where softenings differ. It returns the least."""
    eps2, masses = pointer(points, EPS2 * pitch), pointer(points, MASS * pitch)
    least, most, shortfall = np.inf, 0.0, 0.0
    for i in range(start, stop):
        least, most = min(least, eps2[i]), max(most, eps2[i])
    for i in range(start, stop):
        shortfall += masses[i] * (most - eps2[i])
    cell[MEAN_EPS2] = max(most - shortfall * inverse(cell[CELL_MASS]), least)
    cell[MOST_EPS2] = most
    return least


@jitable
def _centre_parent(left: Pointer, right: Pointer, cell: Pointer) -> None:
    cell[CELL_MASS] = mass = left[CELL_MASS] + right[CELL_MASS]
    light, heavy = (left, right) if left[CELL_MASS] < right[CELL_MASS] else (right, left)
    share = light[CELL_MASS] / mass if mass else 0.5
    for column in 0, 1, 2, MEAN_EPS2:
        cell[column] = fma(light[column] - heavy[column], share, heavy[column])
    cell[MOST_EPS2] = max(left[MOST_EPS2], right[MOST_EPS2])


@cache
def moment_kernel(order: int) -> Callable[..., None]:
    """``launch(nodes, seconds, points, links, (cells, moments, least_eps2), eps2)``, where a
    negative radius marks the cells to do. It leaves out any whose subtree is not within one
    thread's range.
    """
    count, _, add_particles, add_child, *_ = expansions(order, WIDTH, WIDE)
    room = count * WIDTH

    @jitable
    def describe_leaf(
        points: Pointer, pitch: int, start: int, stop: int, cell: Pointer, moments: Pointer
    ) -> None:
        sums, centre, scale = stack(np.float32, room), point(cell, 1, 0), -inverse(cell[RADIUS])
        for i in range(room):
            sums[i] = 0
        for i in range(start, stop, WIDTH):
            x, y, z = offsets(points, pitch, i, centre)
            mass = load(points, MASS * pitch + i, WIDTH)
            is_ours = lane_numbers(x) < stop - i
            add_particles(
                sums,
                convert(select(is_ours, mass * inverse(cell[CELL_MASS]), 0), np.float32),
                convert(select(is_ours, x * scale, 0), np.float32),
                convert(select(is_ours, y * scale, 0), np.float32),
                convert(select(is_ours, z * scale, 0), np.float32),
            )
        for i in range(count):
            moments[i] = lane_sum(load(sums, i * WIDTH, WIDTH))

    @subroutine
    def add_moments(cell: Pointer, moments: Pointer, child: Pointer, its_moments: Pointer) -> None:
        scale = inverse(cell[RADIUS])
        add_child(
            moments,
            its_moments,
            np.float32(child[CELL_MASS] * inverse(cell[CELL_MASS])),
            np.float32(child[RADIUS] * scale),
            np.float32((cell[0] - child[0]) * scale),
            np.float32((cell[1] - child[1]) * scale),
            np.float32((cell[2] - child[2]) * scale),
        )

    def describe_nodes(
        low: int, high: int, particles: Array, links: Array, out: Any, eps2: float
    ) -> None:
        cells, moments, least_eps2 = out
        points, pitch, size = pointer(particles, 0), particles.shape[1], moments.shape[1]
        for node in range(low, high):
            cell, own = pointer(cells, node * CELL), pointer(moments, node * size)
            if cell[RADIUS] >= 0 or links[node, FIRST] < low:
                continue
            start, stop, left = links[node, START], links[node, STOP], links[node, LEFT]
            for i in range(0, size, WIDTH):
                store(own, i, like(load(own, 0, WIDTH), 0))
            if left < 0:
                _centre_leaf(points, pitch, start, stop, cell)
                cell[MEAN_EPS2] = cell[MOST_EPS2] = least_eps2[node] = eps2
                if len(particles) > EPS2:
                    least_eps2[node] = _soften_leaf(points, pitch, start, stop, cell)
            else:
                _centre_parent(pointer(cells, left * CELL), pointer(cell, -CELL), cell)
                least_eps2[node] = min(least_eps2[left], least_eps2[node - 1])
            _find_size(points, pitch, start, stop, cell)
            cell[SPREAD] = cell[RADIUS] * (cell[SPREAD] * inverse(cell[RADIUS])) ** (4 / order)
            if left < 0:
                describe_leaf(points, pitch, start, stop, cell, own)
            else:
                for child in left, node - 1:
                    add_moments(
                        cell, own, pointer(cells, child * CELL), pointer(moments, child * size)
                    )

    return parallel(describe_nodes)
