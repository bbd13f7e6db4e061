"""How much an error in a node's field counts: the sum of 1 / |a|² over its particles.

The tolerance is relative, so the walk needs accelerations before it has found them. They come from
a rough walk with monopoles, for a vector of leaves at a time, or from the last try.
"""

from typing import Any

import numpy as np

from fastphys._core.arrays import Array
from fastphys._core.jit import jitable, kernel
from fastphys._core.memory import Pointer, load, pointer, stack, store
from fastphys._core.simd import Lanes, any_lane, fma, like, maximum, sqrt
from fastphys._core.threads import parallel
from fastphys.gravity._moments import CELL, CELL_MASS, MOST_EPS2, RADIUS, SPREAD, WIDTH, offsets
from fastphys.gravity._pairs import add_pull, padded_square, point
from fastphys.gravity._partition import LEFT, START, STOP
from fastphys.gravity._scene import IMAGES, Scene, cell_of, link_of, scene_of, shift_of
from fastphys.gravity.split import shortened

_OPENING = 0.9  # a source's radius over its distance
_GRAIN = 0.2  # of each monopole's pull: the part that varies from particle to particle
_LEAVES, _DEEPEST = CELL * WIDTH, 2**14
_ROUNDING = 1e-18  # of the expected |a|²: all that is left where the pulls on a particle cancel
TINY = 1e-200


@jitable
def _rough_field(scene: Scene, root: int, leaves: Pointer, pending: Pointer) -> tuple[Lanes, ...]:
    """(ax, ay, az, variance) for leaves that are given as a row for each of a cell's columns."""
    size, own_eps2 = load(leaves, RADIUS * WIDTH, WIDTH), load(leaves, MOST_EPS2 * WIDTH, WIDTH)
    zero, cutoff, count = like(size, 0), scene.rules.cutoff, scene.images
    total, variance = (zero, zero, zero, zero), zero
    for image in range(count):
        pending[image] = root * IMAGES + image
    while count:
        count -= 1
        entry = pending[count]
        cell = cell_of(scene, entry)
        left = link_of(scene, entry)[LEFT]
        shift = shift_of(scene, entry)
        d = offsets(leaves, WIDTH, 0, (cell[0] + shift[0], cell[1] + shift[1], cell[2] + shift[2]))
        r2 = padded_square(d, size * size * 0.25)
        if cell[CELL_MASS] == 0 or not any_lane(r2 < (cell[RADIUS] + cutoff) ** 2):
            continue
        if left >= 0 and any_lane(r2 < (cell[RADIUS] / _OPENING) ** 2):
            pending[count], pending[count + 1] = left * IMAGES + entry % IMAGES, entry - IMAGES
            count += 2
            continue
        r2 += cell[SPREAD] ** 2
        soft2 = r2 + maximum(own_eps2, cell[MOST_EPS2]) + TINY
        w = 1 / (soft2 * sqrt(soft2))
        w = shortened(soft2, w, w, 1 / cutoff, 1.0)[1] if cutoff < np.inf else w
        total = add_pull(total, like(w, -cell[CELL_MASS]), d, w, w)
        grain = w * sqrt(r2) * (cell[CELL_MASS] * _GRAIN)
        variance = fma(grain, grain, variance)
    return total[0], total[1], total[2], variance


@jitable
def _added(base: Array, i: int, pull: Any) -> Any:
    return (
        (pull[0] + base[0, i], pull[1] + base[1, i], pull[2] + base[2, i])
        if base.shape[1]
        else pull
    )


@parallel
def guess_weights(
    start: int, stop: int, arrays: Any, leaves: Array, base: Array, weights: Array
) -> None:
    """For vectors of `leaves`. `base` is an acceleration that each particle has besides."""
    scene, links, pending = scene_of(arrays), arrays[1], stack(np.intp, _DEEPEST)
    rows, found = stack(np.float64, _LEAVES), stack(np.float64, _LEAVES)
    for first in range(start * WIDTH, stop * WIDTH, WIDTH):
        count = min(WIDTH, len(leaves) - first)
        for lane in range(WIDTH):
            cell = pointer(scene.cells, leaves[first + min(lane, count - 1)] * CELL)
            for column in range(CELL):
                rows[column * WIDTH + lane] = cell[column]
        for row, values in enumerate(_rough_field(scene, len(links) - 1, rows, pending)):
            store(found, row * WIDTH, values)
        for lane in range(count):
            leaf, pull, total = leaves[first + lane], point(found, WIDTH, lane), 0.0
            for i in range(links[leaf, START], links[leaf, STOP]):
                total += 1 / padded_square(_added(base, i, pull), found[3 * WIDTH + lane] + TINY)
            weights[leaf] = total


@parallel
def measure_weights(
    start: int,
    stop: int,
    links: Array,
    leaves: Array,
    base: Array,
    field: Array,
    used: Array,
    out: Any,
) -> None:
    """Into `out`: each leaf's true weight, and each particle's over the one that was `used`."""
    weights, surprises = out
    for k in range(start, stop):
        first, last, total = links[leaves[k], START], links[leaves[k], STOP], 0.0
        expected = (last - first) / used[leaves[k]]
        for i in range(first, last):
            pull = _added(base, i, point(pointer(field, 0), field.shape[1], i))
            weight = 1 / padded_square(pull, expected * _ROUNDING)
            surprises[i], total = weight * expected, total + weight
        weights[leaves[k]] = total


@kernel
def sum_weights(links: Array, weights: Array) -> None:
    for node in range(len(links)):
        if links[node, LEFT] >= 0:
            weights[node] = weights[links[node, LEFT]] + weights[node - 1]
