"""Friends of friends, by pairs of a tree's boxes and a union-find forest.

Nodes are linked from the leaves up. A node whose particles turn out to be one group is *whole*, and
two whole nodes need only one link, which keeps the time linear in the densest halo.
"""

from typing import Any, NamedTuple

import numpy as np

from fastphys._core.arrays import Array, aligned_empty
from fastphys._core.jit import jitable, subroutine
from fastphys._core.memory import Pointer, load, pointer, stack, store
from fastphys._core.simd import Lanes, maximum, minimum
from fastphys._core.threads import parallel
from fastphys.gravity._building import fill_records
from fastphys.gravity._partition import FIRST, LEFT, START, STOP, bounds, partition

_MOST_IN_A_LEAF = 24
_PENDING = 2**16  # two nodes for each level of two trees, however deep float64 lets them be
#: What is known of a node.
_NOTHING, _LINKED, _WHOLE = range(3)


class _Forest(NamedTuple):
    records: Pointer
    links: Pointer
    boxes: Pointer  #: a low corner and a high one for each node, of four numbers each
    states: Pointer
    parents: Pointer  #: each no later than its particle
    reach2: float


@jitable
def _root(parents: Pointer, i: int) -> int:
    while parents[i] != i:
        parents[i] = i = parents[parents[i]]
    return i


@jitable
def _square(d: Lanes) -> float:
    return d[0] * d[0] + d[1] * d[1] + d[2] * d[2]


@jitable
def _reaches(forest: _Forest, low: Lanes, high: Lanes, node: int, shift: Lanes) -> bool:
    """Whether a box comes within reach of a node that is moved by `shift`."""
    below = low - load(forest.boxes, 8 * node + 4, 4) - shift
    above = shift - (high - load(forest.boxes, 8 * node, 4))
    return _square(maximum(maximum(below, above), 0)) <= forest.reach2


@jitable
def _link_leaves(forest: _Forest, a: int, b: int, shift: Lanes, is_self: bool) -> None:
    records = forest.records
    parents = forest.parents
    ours = pointer(forest.links, 4 * a)
    theirs = pointer(forest.links, 4 * b)
    is_one_group = forest.states[b] == _WHOLE
    for i in range(ours[START], ours[STOP]):
        here = load(records, 4 * i, 4)
        if not (is_self or _reaches(forest, here, here, b, shift)):
            continue
        for j in range(theirs[START], i if is_self else theirs[STOP]):
            if _square(here - load(records, 4 * j, 4) - shift) <= forest.reach2:
                first, second = _root(parents, i), _root(parents, j)
                parents[max(first, second)] = min(first, second)
                if is_one_group:
                    break


@jitable
def _are_joined(forest: _Forest, a: int, b: int) -> bool:
    if forest.states[a] != _WHOLE or forest.states[b] != _WHOLE:
        return False
    first = _root(forest.parents, forest.links[4 * a + START])
    return first == _root(forest.parents, forest.links[4 * b + START])


@subroutine
def _link_nodes(forest: _Forest, a: int, b: int, shifts: Pointer) -> None:
    pending, count, links, shift = stack(np.int32, _PENDING), 1, forest.links, load(shifts, 0, 4)
    pending[0], pending[1] = a, b
    while count:
        count -= 1
        a, b = pending[2 * count], pending[2 * count + 1]
        low, high = load(forest.boxes, 8 * a, 4), load(forest.boxes, 8 * a + 4, 4)
        if not _reaches(forest, low, high, b, shift) or _are_joined(forest, a, b):
            continue
        next_pairs = pointer(pending, 2 * count)
        if a - links[4 * a + FIRST] > b - links[4 * b + FIRST]:  # the larger subtree is split
            next_pairs[0], next_pairs[2], next_pairs[3] = links[4 * a + LEFT], a - 1, b
            count += 2
        elif links[4 * b + LEFT] >= 0:
            next_pairs[1], next_pairs[2], next_pairs[3] = links[4 * b + LEFT], a, b - 1
            count += 2
        else:
            _link_leaves(forest, a, b, shift, False)


@jitable
def _link_within(forest: _Forest, node: int, no_shift: Pointer) -> None:
    link, boxes = pointer(forest.links, 4 * node), forest.boxes
    if link[LEFT] < 0:
        low, high = bounds(forest.records, link[START], link[STOP], 1)
        for i in range(link[START], link[STOP]):
            forest.parents[i] = i
        _link_leaves(forest, node, node, load(no_shift, 0, 4), True)
        is_whole = True
        for i in range(link[START] + 1, link[STOP]):
            is_whole &= forest.parents[i] != i
    else:
        low = minimum(load(boxes, 8 * link[LEFT], 4), load(boxes, 8 * node - 8, 4))
        high = maximum(load(boxes, 8 * link[LEFT] + 4, 4), load(boxes, 8 * node - 4, 4))
        _link_nodes(forest, link[LEFT], node - 1, no_shift)
        is_whole = _are_joined(forest, link[LEFT], node - 1)
    store(boxes, 8 * node, low)
    store(boxes, 8 * node + 4, high)
    forest.states[node] = _WHOLE if is_whole else _LINKED


@parallel
def _link(low: int, high: int, arrays: Any, reach2: float, shifts: Array) -> None:
    """The subtrees that lie within a range of nodes. With the root come its periodic images."""
    records, links, boxes, states, parents = arrays
    forest = _Forest(
        pointer(records, 0),
        pointer(links, 0),
        pointer(boxes, 0),
        pointer(states, 0),
        pointer(parents, 0),
        reach2,
    )
    for node in range(low, high):
        if states[node] == _NOTHING and links[node, FIRST] >= low:
            _link_within(forest, node, pointer(shifts, 0))
            if node == len(links) - 1:
                for image in range(1, len(shifts)):
                    _link_nodes(forest, node, node, pointer(shifts, 4 * image))
                for i in range(len(parents)):
                    parents[i] = parents[parents[i]]


def friends_of_friends(positions: Array, box: Array, reach: float) -> tuple[Array, Array]:
    """The particles in a new order, as their indices, and where in it each one's group starts."""
    count = len(positions)
    records = aligned_empty((count, 4), np.float64)
    fill_records(count, 3e-9 * count, positions, np.empty(0, np.intp), 1.0, box, records)
    links, _ = partition(records, [0, count], _MOST_IN_A_LEAF)
    states, parents = np.zeros(len(links), np.int8), np.empty(count, np.intp)
    arrays = records, links, aligned_empty((len(links), 8), np.float64), states, parents
    shifts = np.zeros((14, 4))  # none, and then one of each two opposite images
    shifts[:, :3] = (np.indices((3, 3, 3)).reshape(3, -1).T[13:] - 1) * box
    for seconds in 1e-7 * count, 0:  # and then the nodes that lay across two threads
        _link(len(links), seconds, arrays, reach * reach, shifts)
    return records[:, 3].astype(np.intp), parents
