"""The walk down the tree: each target hands the sources that it can't accept to its children.

Interactions are one-sided, so threads share nothing. Each takes ranges of particles, and repeats
the few nodes above them, which makes the result independent of how the ranges are cut.
"""

from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from fastphys._core.arrays import Array, round_up
from fastphys._core.jit import jitable, kernel, subroutine
from fastphys._core.memory import Pointer, load, pointer, stack, store
from fastphys._core.pool import spread
from fastphys._core.simd import like
from fastphys.gravity._expansions import expansions
from fastphys.gravity._far import translator
from fastphys.gravity._moments import CELL, MOST_EPS2, RADIUS, WIDE, WIDTH, inverse
from fastphys.gravity._near import near_adder
from fastphys.gravity._opening import Lists, sorter
from fastphys.gravity._pairs import difference, point
from fastphys.gravity._partition import LEFT, START, STOP
from fastphys.gravity._scene import IMAGES, MOST_AT_ONCE, Scene, Style, Target, link_of, scene_of
from fastphys.gravity._sweeps import SUM_ROW
from fastphys.gravity._table import EPS2

#: A leaf opens no source narrower than this part of itself: the pieces would be accepted one by
#: one, and their errors add up. Such a source meets it pair by pair, or if it is *crowded*, as a
#: dense core beside a sparse leaf is, in a walk for each of the leaf's particles.
_NARROW = 0.5
_FIELD, _VECTORS = 4 * SUM_ROW, 4 * WIDE


class _Scratch(NamedTuple):
    lists: Lists
    near: Pointer
    kept: Pointer  #: the lists of all the nodes above, one after another, with twice the room
    levels: Pointer  #: for each of those nodes: its number, the end of its list, and a child to do
    locals: Pointer


def local_room(order: int) -> int:
    return round_up(expansions(order, WIDTH, WIDE).locals, WIDTH)


@jitable
def _node_target(scene: Scene, weights: Pointer, node: int) -> Target:
    cell, link = pointer(scene.cells, node * CELL), pointer(scene.links, 4 * node)
    return Target(
        point(cell, 1, 0),
        cell[RADIUS],
        weights[node],
        scene.least_eps2[node],
        cell[MOST_EPS2],
        link[START],
        link[STOP],
    )


@jitable
def _list_images(scene: Scene, root: int, kept: Pointer) -> int:
    for image in range(scene.images):
        kept[image] = root * IMAGES + image
    return scene.images


@cache
def walker(style: Style) -> Callable[..., None]:
    """``walk(team, shares, (tasks, arrays, weights, field), (entries, locals, full), is_single)``.

    A task (start, stop) fills those columns of `field`. If `is_single`, a task (particle, column)
    fills that column, and `weights` has one for each column. Each share has a row of `entries` and
    of `locals`, and sets its flag in `full` if the former is too short.
    """
    sort, add_far, add_near = sorter(style), translator(style), near_adder(style)
    _, terms, _, _, _, shift_local, evaluate = expansions(style.order, WIDTH, WIDE)
    room, each_softened, splat_room = local_room(style.order), style.each_softened, terms * WIDE

    @jitable
    def add_to_particle(
        scene: Scene,
        scratch: _Scratch,
        i: int,
        weight: float,
        given: Pointer,
        count: int,
        field: Pointer,
    ) -> bool:
        eps2 = scene.points[EPS2 * scene.pitch + i] if each_softened else scene.rules.eps2
        target = Target(point(scene.points, scene.pitch, i), 0.0, weight, eps2, eps2, i, i + 1)
        local = stack(np.float64, room)
        far, near, strongest = sort(scene, target, scratch.lists, given, count, scratch.near, -1.0)
        if far > 0:
            for k in range(room):
                local[k] = 0
            add_far(scene, target, scratch.lists.far, far, strongest, local)
            for row in range(4):
                field[row * SUM_ROW] += local[(row + 1) % 4]
        if near:
            add_near(scene, target, scratch.near, near, field)
        return far >= 0

    @jitable
    def evaluate_local(scene: Scene, target: Target, local: Pointer, field: Pointer) -> None:
        splat = stack(np.float64, splat_room)
        values = stack(np.float64, _VECTORS)
        scale = inverse(target.radius)
        points, pitch, (x, y, z) = scene.points, scene.pitch, target.centre
        for k in range(terms):
            store(splat, k * WIDE, like(load(splat, 0, WIDE), local[k]))
        for i in range(target.start, target.stop, WIDE):
            dx, dy = load(points, i, WIDE) - x, load(points, pitch + i, WIDE) - y
            dz = load(points, 2 * pitch + i, WIDE) - z
            evaluate(values, splat, like(dx, target.radius), dx * scale, dy * scale, dz * scale)
            for row in range(4):
                store(field, row * SUM_ROW + i - target.start, load(values, row * WIDE, WIDE))

    @jitable
    def finish_leaf(
        scene: Scene,
        scratch: _Scratch,
        target: Target,
        local: Pointer,
        kept: Pointer,
        count: int,
        out: Array,
    ) -> bool:
        field, targets, near, crowded = stack(np.float64, _FIELD), target.stop - target.start, 0, 0
        evaluate_local(scene, target, local, field)
        for k in range(count):
            entry, link = kept[k], link_of(scene, kept[k])
            is_few = link[STOP] - link[START] <= MOST_AT_ONCE
            scratch.near[near] = kept[crowded] = entry
            near, crowded = near + is_few, crowded + (not is_few)
        if near:
            add_near(scene, target, scratch.near, near, field)
        for i in range(targets if crowded else 0):
            if not add_to_particle(
                scene,
                scratch,
                target.start + i,
                target.weight / targets,
                kept,
                crowded,
                pointer(field, i),
            ):
                return False
        for row in range(3 + scene.rules.wants_potential):
            for i in range(targets):
                pointer(out, row * out.shape[1] + target.start)[i] = field[row * SUM_ROW + i]
        return True

    @jitable
    def inherit(scene: Scene, parent: int, target: Target, local: Pointer) -> None:
        cell = pointer(scene.cells, parent * CELL)
        (x, y, z), scale = difference(target.centre, point(cell, 1, 0)), inverse(cell[RADIUS])
        shift_local(
            local,
            pointer(local, -room),
            cell[RADIUS],
            target.radius * scale,
            x * scale,
            y * scale,
            z * scale,
        )

    @jitable
    def walk_range(
        scene: Scene, scratch: _Scratch, weights: Array, start: int, stop: int, out: Array
    ) -> bool:
        levels, kept, node, depth = scratch.levels, scratch.kept, len(weights) - 1, 1
        levels[1], levels[4] = 0, _list_images(scene, node, kept)
        for k in range(room):
            scratch.locals[room + k] = 0
        while depth:
            above, level = pointer(levels, 3 * depth), pointer(levels, 3 * depth + 3)
            target = _node_target(scene, pointer(weights, 0), node)
            local = pointer(scratch.locals, depth * room)
            left = scene.links[4 * node + LEFT]
            if target.start < stop and start < (target.stop if left >= 0 else target.start + 1):
                if depth > 1:
                    inherit(scene, above[0], target, local)
                given, own = pointer(kept, above[-2]), pointer(kept, above[1])
                narrow = target.radius * (_NARROW if left < 0 else 1)
                if above[1] > scratch.lists.room:
                    return False
                far, count, strongest = sort(
                    scene, target, scratch.lists, given, above[1] - above[-2], own, narrow
                )
                if far > 0:
                    add_far(scene, target, scratch.lists.far, far, strongest, local)
                if far < 0 or (
                    left < 0 and not finish_leaf(scene, scratch, target, local, own, count, out)
                ):
                    return False
                if left >= 0:
                    level[0], level[1], level[2] = node, above[1] + count, node - 1
                    node, depth = left, depth + 1
                    continue
            while depth > 1 and levels[3 * depth + 2] < 0:
                depth -= 1
            node, levels[3 * depth + 2] = levels[3 * depth + 2], -1
            depth = depth if depth > 1 else 0
        return True

    @subroutine
    def run_share(share: int, shares: int, job: Any, scratch: Any, is_single: bool) -> None:
        (tasks, arrays, weights, out), (entries, locals_, full) = job, scratch
        scene = scene_of(arrays)
        levels = 3 * (locals_.shape[1] // room + 1)
        field = stack(np.float64, _FIELD)
        size, base = (entries.shape[1] - levels) // 5, pointer(entries, share * entries.shape[1])
        lists = Lists(base, pointer(base, size), size)
        own = _Scratch(
            lists,
            pointer(base, 2 * size),
            pointer(base, 3 * size),
            pointer(base, 5 * size),
            pointer(locals_, share * locals_.shape[1]),
        )
        for task in range(share, len(tasks), shares):
            first, second = tasks[task, 0], tasks[task, 1]
            if is_single:
                for row in range(4):
                    field[row * SUM_ROW] = 0
                count = _list_images(scene, len(arrays[1]) - 1, own.kept)
                fits = add_to_particle(scene, own, first, weights[second], own.kept, count, field)
                for row in range(4):
                    out[row, second] = field[row * SUM_ROW]
            else:
                fits = walk_range(scene, own, weights, first, second, out)
            full[share] |= not fits

    def walk(team: int, shares: int, job: Any, scratch: Any, is_single: bool) -> None:
        spread(run_share, team, shares, (shares, job, scratch, is_single))

    return kernel(walk)
