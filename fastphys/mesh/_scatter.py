"""Adding particles to a mesh on many threads, without atomics.

Each thread owns a slab of x planes and writes only there; a particle that straddles two slabs is
visited by both. Where particles far outnumber cells, each thread fills a small mesh of its own.
"""

import math
from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np

from fastphys._core.inputs import Array, Real, aligned_empty, real_of
from fastphys._core.jit import jitable, kernel, subroutine
from fastphys._core.memory import Pointer, load, pointer, prefetch, stack, store
from fastphys._core.pool import spread
from fastphys._core.simd import Lanes, fma, select
from fastphys._core.threads import BATCH_SECONDS, parallel, share_count, with_team
from fastphys.mesh._cloud import FIRST_PLANE, PLANES, Cloud, in_local_order, original_index
from fastphys.mesh._grid import (
    AXIS_ROWS,
    BLOCK,
    CACHED_CELLS,
    ROW,
    Grid,
    in_three_axes,
    locator,
    next_point,
    offset_of,
    offset_tabulator,
    sizes,
    tabulator,
)
from fastphys.mesh.schemes import run_lanes, weights_of

_CACHE_BYTES = {1: 2**25, 2: 2**24, 3: 2**22, 4: 2**21}  # by order: sorting pays on a larger mesh
_SAMPLING = 1024

_CROWD = 2**14  # a float32 sum of more particles than this may be off by over 1e-4


@jitable
def _touches(first: int, planes: int, low: int, high: int, size: int) -> bool:
    """Whether a run of `planes` planes from `first` on, which wraps, meets the slab [low, high)."""
    last = first + planes - 1 - low
    last += size if last < 0 else -size if last >= size else 0
    return last < high - low + planes - 1


@cache
def _scatter_kernel(ndim: int, order: int, real: Real) -> Callable[..., None]:
    locate = locator(ndim)
    _, order_y, order_z = in_three_axes([order] * ndim, 1)
    tabulate_x, tabulate_y = (tabulator(o, weights_of(o, real), real) for o in (order, order_y))
    weights_z, run = weights_of(order_z, real).of_one, run_lanes(order_z)
    offsets_y, stencil_rows = offset_tabulator(order_y), order * ROW

    @jitable
    def keep_to_slab(cells: Pointer, slab: Any, scaled: Pointer, xs: Any, ours: Pointer) -> None:
        """Give other threads' planes no weight and the address of our first, to need no branch."""
        size, stride, low, high = slab[0], slab[1], np.int32(slab[2]), np.int32(slab[3])
        offsets, weights = xs
        for i in range(BLOCK):
            x, touched = cells[i], False
            for a in range(order):
                inside = (low <= x) & (x < high)
                offsets[a * ROW + i] = offset_of(x if inside else low, stride)
                weights[a * ROW + i] = select(inside, weights[a * ROW + i] * scaled[i], 0)
                x, touched = next_point(x, size), touched | inside
            ours[i] = touched

    @jitable
    def add_particle(
        mesh: Pointer, i: int, z: int, size: int, along_z: Lanes, xs: Any, ys: Any
    ) -> None:
        if z + run <= size:
            for a in range(order):
                sheet, values = pointer(mesh, xs[0][a * ROW + i] + z), along_z * xs[1][a * ROW + i]
                for b in range(order_y):
                    at = ys[0][b * ROW + i]
                    store(sheet, at, fma(values, ys[1][b * ROW + i], load(sheet, at, run)))
            return
        for c in range(order_z):
            for a in range(order):
                sheet, value = (
                    pointer(mesh, xs[0][a * ROW + i] + z),
                    along_z[c] * xs[1][a * ROW + i],
                )
                for b in range(order_y):
                    sheet[ys[0][b * ROW + i]] += value * ys[1][b * ROW + i]
            z = next_point(z, size)

    @jitable
    def read_weights(
        weighting: Any, origin: Array, first: int, count: int, scaled: Pointer
    ) -> None:
        weights, column, step, scale = weighting
        given = pointer(weights, column)
        if step == 0:
            for i in range(BLOCK):
                scaled[i] = scale * given[0]
        elif step == 1 and not len(origin):
            for i in range(count):
                scaled[i] = scale * given[first + i]
        else:
            for i in range(count):
                scaled[i] = scale * given[original_index(origin, first + i) * step]

    @subroutine
    def run_task(share: int, tasks: Array, cloud: Any, weighting: Any, target: Any) -> None:
        positions, origin, survey = cloud
        memory, strides, frame = target
        start, stop, low, high, copy = tasks[share]
        mesh, (nx, ny, nz) = pointer(memory, copy), sizes(frame)
        cells, fractions = stack(np.int32, AXIS_ROWS), stack(real, AXIS_ROWS)
        xs = stack(np.intp, stencil_rows), stack(real, stencil_rows)
        ys = stack(np.intp, stencil_rows), stack(real, stencil_rows)
        scaled, ours, queue = stack(real, BLOCK), stack(np.int32, BLOCK), stack(np.intp, BLOCK)
        for block in range(start, stop if low < high else start):
            if not _touches(
                survey[block, FIRST_PLANE] - 1, survey[block, PLANES] + order + 1, low, high, nx
            ):
                continue
            count = locate(positions, block, frame, cells, fractions)
            read_weights(weighting, origin, block * BLOCK, count, scaled)
            tabulate_x(fractions, xs[1])
            tabulate_y(pointer(fractions, ROW), ys[1])
            keep_to_slab(cells, (nx, strides[0], low, high), scaled, xs, ours)
            offsets_y(pointer(cells, ROW), ny, strides[1], ys[0])
            for i in range(count, BLOCK):
                ours[i] = False
            found = 0
            for step in range(BLOCK):
                i = step * 37 & (BLOCK - 1)  # neighbours would wait for each other's stores
                queue[found] = i
                found += ours[i]
            for step in range(found if memory.size > CACHED_CELLS else 0):
                i = queue[step]
                for a in range(order):
                    sheet = pointer(mesh, xs[0][a * ROW + i] + cells[2 * ROW + i])
                    for b in range(order_y):
                        prefetch(sheet, ys[0][b * ROW + i])
            for step in range(found):
                i = queue[step]
                add_particle(
                    mesh, i, cells[2 * ROW + i], nz, weights_z(fractions[2 * ROW + i]), xs, ys
                )

    def scatter(
        team: int, shares: int, tasks: Array, cloud: Any, weights: Any, target: Any
    ) -> None:
        spread(run_task, team, shares, (tasks, cloud, weights, target))

    return kernel(scatter)


@parallel
def _fill(start: int, stop: int, memory: Array, value: float) -> None:
    flat = pointer(memory, 0)
    for i in range(start, stop):
        flat[i] = value


def fill(memory: Array, value: float) -> None:
    """Set a contiguous array on all threads, which also share the cost of its first touch."""
    _fill(memory.size, 1e-10 * memory.nbytes, memory.reshape(-1), value)


def flat_view(mesh: Array) -> tuple[Array, tuple[int, int]]:
    """The memory that a mesh with contiguous rows spans, and its strides along x and y."""
    steps = [stride // mesh.itemsize for stride in mesh.strides]
    span = 1 + sum((size - 1) * step for size, step in zip(mesh.shape, steps))
    memory = np.lib.stride_tricks.as_strided(mesh, (span,), (mesh.itemsize,))
    x_step, y_step, _ = in_three_axes(steps, 0)
    if x_step >= 2**31:
        raise ValueError(f"shape is {mesh.shape}; expected under 2^31 points in a plane of y and z")
    return memory, (x_step, y_step)


def _seconds(cloud: Cloud, grid: Grid) -> float:
    return 2e-9 * grid.order * len(cloud.positions)


def _has_few_cells(cloud: Cloud, grid: Grid) -> bool:
    cells = math.prod(grid.shape)
    copies = share_count(_seconds(cloud, grid))
    return cells * copies <= len(cloud.positions) / 4 and cells <= 2**19


def ready_to_scatter(cloud: Cloud, grid: Grid) -> Cloud:
    """The cloud in an order that suits `scatter`."""
    if _has_few_cells(cloud, grid):
        return cloud
    return in_local_order(
        cloud, grid, _CACHE_BYTES[grid.order], slabs=share_count(_seconds(cloud, grid))
    )


def _is_crowded(cloud: Cloud, grid: Grid, mesh: Array, heaviest: float) -> bool:
    """Whether a sample finds a cell so full that float32 would lose part of what is added."""
    count = len(cloud.positions)
    # Multiples of the golden ratio are evenly spread, and in step with no lattice.
    picks = (np.arange(count // _SAMPLING + 1) * (math.sqrt(5) - 1) / 2 % 1 * count).astype(np.intp)
    points = cloud.positions[picks] * np.divide(grid.shape, grid.box) - grid.offset
    cells = np.ravel_multi_index(tuple(np.rint(points).astype(np.intp).T), grid.shape, mode="wrap")
    cells, counts = np.unique(cells, return_counts=True)
    held = np.abs(mesh[np.unravel_index(cells, grid.shape)]).astype(np.float64)
    return bool(counts.max() * _SAMPLING > _CROWD or held.max() > _CROWD * heaviest)


def _slab_tasks(cloud: Cloud, planes: int, slabs: int) -> Array:
    """Slabs that hold about equally many particles."""
    tasks = np.zeros((slabs, 5), np.intp)
    tasks[:, 1], tasks[:, 3] = len(cloud.survey), planes
    if slabs > 1:
        middles = np.sort((cloud.survey[:, FIRST_PLANE] + cloud.survey[:, PLANES] // 2) % planes)
        even = np.arange(1, slabs) * planes // slabs
        cuts = middles[np.arange(1, slabs) * len(middles) // slabs]
        scattered = cloud.survey[:, PLANES].mean() > 0.9 * planes
        tasks[1:, 2] = tasks[:-1, 3] = even if scattered else cuts
    return tasks


def _copy_tasks(cloud: Cloud, planes: int, parts: int, copies: Array) -> Array:
    """Equal parts of the particles, dealt in turn to the copies of a mesh."""
    cuts = np.arange(parts + 1) * len(cloud.survey) // parts
    offsets = np.arange(parts) % len(copies) * copies[0].size
    return np.stack([cuts[:-1], cuts[1:], 0 * offsets, 0 * offsets + planes, offsets], axis=1)


def scatter(
    cloud: Cloud, grid: Grid, weights: Array, scale: float, mesh: Array, component: int = 0
) -> None:
    """Add particles to `mesh`, whose rows are contiguous.

    `weights` is (N, C), or (1, C) if all are equal; column `component` is used, times `scale`.
    """
    if not len(cloud.positions):
        return
    seconds = _seconds(cloud, grid)
    shares = share_count(seconds)
    waves = math.ceil(seconds / (shares * BATCH_SECONDS * 2))
    if _has_few_cells(cloud, grid):
        copies = np.zeros((shares, *grid.shape))
        tasks = _copy_tasks(cloud, grid.shape[0], shares * waves, copies)
    else:
        tasks = _slab_tasks(cloud, grid.shape[0], shares * waves)
        copies = None
        if mesh.dtype == np.float32 and _is_crowded(cloud, grid, mesh, scale * abs(weights).max()):
            copies = aligned_empty((1, *grid.shape), np.float64)
            fill(copies, 0.0)
    memory, strides = (
        flat_view(mesh) if copies is None else (copies.ravel(), flat_view(copies[0])[1])
    )
    run = _scatter_kernel(len(grid.shape), grid.order, real_of(memory))
    weighting = weights, component, weights.shape[1] * (len(weights) > 1), scale
    for wave in tasks.reshape(waves, shares, -1):
        with_team(run, shares, wave, tuple(cloud), weighting, (memory, strides, grid.frame()))
    if copies is not None:
        np.add(
            mesh,
            copies[0] if len(copies) == 1 else copies.sum(axis=0),
            out=mesh,
            casting="same_kind",
        )
