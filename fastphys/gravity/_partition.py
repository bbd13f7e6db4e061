"""Particles sorted into a binary tree, by halving each box across its longest side.

Boxes are tight, so an escaper, a flat disc or a tight pair needs no special care. Particles at one
point are halved by count. Splitting only marks each cut with its depth, and nodes come afterwards.
"""

from typing import Any

import numpy as np

from fastphys._core.arrays import Array
from fastphys._core.jit import jitable, kernel, subroutine
from fastphys._core.memory import Pointer, load, pointer, stack, store
from fastphys._core.simd import Lanes, lane_bits, lowest_bit, maximum, minimum
from fastphys._core.threads import parallel

#: Columns of a node's links. Nodes are in post-order, so the right child comes just before its
#: parent, and a subtree is the nodes from `FIRST` to its root. A leaf's `LEFT` is negative.
START, STOP, LEFT, FIRST = range(4)
_PENDING = 64  # ranges, of which each is at most half of the one before
_SAMPLE, _WORTH_PEELING = 32, 2**14
_RANGES, _BITS = 2 * _PENDING, 60


@jitable
def bounds(records: Pointer, start: int, stop: int, step: int) -> tuple[Lanes, Lanes]:
    low = high = load(records, 4 * start, 4)
    for i in range(start, stop, step):
        low, high = minimum(load(records, 4 * i, 4), low), maximum(load(records, 4 * i, 4), high)
    return low, high


@jitable
def _swap(records: Pointer, i: int, j: int) -> None:
    first, second = load(records, 4 * i, 4), load(records, 4 * j, 4)
    store(records, 4 * i, second)
    store(records, 4 * j, first)


@jitable
def _peel(records: Pointer, start: int, stop: int, side: float) -> int:
    """If a sample fills little of the box, move all that lie far from it to the front, and return
    their end. Halving would pass over all the others many times to shed these few.
    """
    low, high = bounds(records, start, stop, (stop - start) // _SAMPLE)
    margin, cut = max(high[0] - low[0], high[1] - low[1], high[2] - low[2]) / 4, start
    for i in range(start, stop if 16 * margin < side else start):
        record = load(records, 4 * i, 4)
        if lane_bits((record < low - margin) | (record > high + margin)) & 0b111:
            _swap(records, i, cut)
            cut += 1
    return cut


@jitable
def _beyond(values: Pointer, start: int, stop: int, middle: float) -> int:
    bits = 0
    for i in range(min(stop - start, _BITS)):
        bits |= (values[4 * (start + i)] > middle) << i
    return bits


@jitable
def _split(records: Pointer, start: int, stop: int) -> int:
    low, high = bounds(records, start, stop, 1)
    sides, axis = high - low, 0
    for other in range(1, 3):
        axis = other if sides[other] > sides[axis] else axis
    if sides[axis] == 0:
        return (start + stop) // 2
    if stop - start > _WORTH_PEELING:
        cut = _peel(records, start, stop, sides[axis])
        if cut > start:
            return cut
    middle, values = low[axis] + sides[axis] / 2, pointer(records, axis)
    middle, cut = middle if middle < high[axis] else low[axis], start
    for i in range(start, stop):
        cut += values[4 * i] <= middle
    # Bits mark what is on the wrong side, so that no address waits for a comparison.
    left, right, lefts, rights = start - _BITS, cut - _BITS, 0, 0
    while True:
        while not lefts and left + _BITS < cut:
            left += _BITS
            lefts = _beyond(values, left, cut, middle)
        if not lefts:
            return cut
        while not rights:
            right += _BITS
            rights = _beyond(values, right, stop, middle) ^ (1 << min(stop - right, _BITS)) - 1
        while lefts and rights:
            _swap(records, left + lowest_bit(lefts), right + lowest_bit(rights))
            lefts, rights = lefts & (lefts - 1), rights & (rights - 1)


@subroutine
def _split_down(records: Pointer, depths: Pointer, start: int, stop: int, most: int) -> None:
    pending, count = stack(np.intp, _RANGES), 1
    pending[0], pending[1] = start, stop
    while count:
        count -= 1
        start, stop = pending[2 * count], pending[2 * count + 1]
        while stop - start > most:
            cut = _split(records, start, stop)
            depths[cut] = max(depths[start], depths[stop]) + 1
            if cut - start < stop - cut:
                pending[2 * count], pending[2 * count + 1], stop = cut, stop, cut
            else:
                pending[2 * count], pending[2 * count + 1], start = start, cut, cut
            count += 1


@parallel
def _split_pieces(
    start: int, stop: int, records: Array, depths: Array, cuts: Array, most: int
) -> None:
    """Those whose middle is among the particles from `start` to `stop`."""
    for piece in range(len(cuts) - 1):
        if start <= (cuts[piece] + cuts[piece + 1]) // 2 < stop:
            _split_down(pointer(records, 0), pointer(depths, 0), cuts[piece], cuts[piece + 1], most)


@kernel
def _link(cuts: Array, depths: Array, links: Array, open_nodes: Array) -> None:
    """After each leaf, join the subtrees on both sides of every cut that is no shallower than the
    next one.
    """
    node = count = 0
    for leaf in range(len(cuts) - 1):
        start, stop, left, first = cuts[leaf], cuts[leaf + 1], -1, node
        while True:
            links[node, START], links[node, STOP] = start, stop
            links[node, LEFT], links[node, FIRST] = left, first
            node += 1
            if not count or depths[start] < depths[stop]:
                break
            count -= 1
            left = open_nodes[count]
            start, first = links[left, START], links[left, FIRST]
        open_nodes[count] = node - 1
        count += 1


def partition(records: Array, borders: Any, most: int) -> tuple[Array, int]:
    """Sort rows of (x, y, z, anything) into leaves of at `most` so many: the links, and the depth.

    No leaf crosses one of the `borders`, which include both ends.
    """
    count = len(records)
    depths, cuts = np.zeros(count + 1, np.int16), np.asarray(borders, np.intp)
    depths[cuts] = 1
    pieces = [part for part in (2 * count // 3, count // 8, count // 128) if part > 2**12]
    for size in *pieces, most:
        _split_pieces(count, 1e-8 * count, records, depths, cuts, size)
        cuts = np.flatnonzero(depths > 0)
    links, depth = np.empty((2 * len(cuts) - 3, 4), np.intp), int(depths.max()) + len(borders)
    _link(cuts, depths, links, np.empty(depth, np.intp))
    return links, depth
