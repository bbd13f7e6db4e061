"""Adding particles to a mesh on many threads, without atomics.

Each thread owns a slab of x planes and writes only there; a particle that straddles two slabs is
visited by both. Where particles far outnumber cells, each thread fills a small mesh of its own.
"""

import math

import numpy as np

from fastphys._core.arrays import Array, aligned_empty, largest, real_of, sample_of, spanned
from fastphys._core.device import on_gpu
from fastphys._core.memory import pointer
from fastphys._core.threads import BATCH_SECONDS, parallel, share_count, with_team
from fastphys.mesh import _cuda
from fastphys.mesh._cloud import FIRST_PLANE, PLANES, Cloud, in_local_order
from fastphys.mesh._grid import CROWD, Grid, in_three_axes
from fastphys.mesh._slab import scatter_kernel

_CACHE_BYTES = {1: 2**25, 2: 2**24, 3: 2**22, 4: 2**21}  # by order: sorting pays on a larger mesh
_SAMPLING = 1024


@parallel
def _fill(start: int, stop: int, memory: Array, value: float) -> None:
    flat = pointer(memory, 0)
    for i in range(start, stop):
        flat[i] = value


def fill(memory: Array, value: float) -> None:
    """Set a contiguous array on all threads, which also share the cost of its first touch."""
    if on_gpu(memory):
        return memory.fill(value)
    _fill(memory.size, 1e-10 * memory.nbytes, memory.reshape(-1), value)


def flat_view(mesh: Array) -> tuple[Array, tuple[int, int]]:
    """The memory that a mesh with contiguous rows spans, and its strides along x and y."""
    steps = [stride // mesh.itemsize for stride in mesh.strides]
    memory = spanned(mesh, len(mesh) * steps[0])  # kernels use the last plane's padding too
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


def _is_crowded(cloud: Cloud, grid: Grid, mesh: Array | None, heaviest: float) -> bool:
    """Whether a sample finds a cell so full that float32 would lose part of what is added."""
    count = len(cloud.positions)
    picks = sample_of(count, count // _SAMPLING + 1)
    points = cloud.positions[picks] * np.divide(grid.shape, grid.box)
    points -= np.mod(grid.offset, grid.shape)
    cells = np.ravel_multi_index(tuple(np.rint(points).astype(np.intp).T), grid.shape, mode="wrap")
    cells, counts = np.unique(cells, return_counts=True)
    held = 0.0 if mesh is None else largest(mesh[np.unravel_index(cells, grid.shape)])
    return bool(counts.max() * _SAMPLING > CROWD or held > CROWD * heaviest)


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
    cloud: Cloud,
    grid: Grid,
    weights: Array,
    scale: float,
    mesh: Array,
    component: int = 0,
    blank: float | None = None,
) -> None:
    """Add particles to `mesh`, whose rows are contiguous.

    `weights` is (N, C), or (1, C) if all are equal; column `component` is used, times `scale`.
    With a `blank`, the mesh starts at that value, as does any padding that follows its planes.
    """
    if on_gpu(mesh):
        return _cuda.scatter(cloud.positions, grid, weights[:, component], scale, mesh, blank)
    seconds, planes, copies = _seconds(cloud, grid), grid.shape[0], None
    shares = share_count(seconds)
    waves = math.ceil(seconds / (shares * BATCH_SECONDS * 2))
    if _has_few_cells(cloud, grid):
        copies = np.zeros((shares, *grid.shape))
        tasks = _copy_tasks(cloud, planes, shares * waves, copies)
    else:
        tasks = _slab_tasks(cloud, planes, shares * waves)
        if waves and mesh.dtype == np.float32:
            heaviest = scale * largest(weights)
            if _is_crowded(cloud, grid, mesh if blank is None else None, heaviest):
                copies = aligned_empty((1, *grid.shape), np.float64)
                fill(copies, 0.0)
    # The kernel clears planes as it goes, unless few particles would leave it all to one thread.
    is_lazy = copies is None and mesh.ndim == 3 and len(cloud.positions) > mesh.size / 16
    if blank is not None and not is_lazy:
        fill(flat_view(mesh)[0], blank)
    blanking = np.zeros(planes if is_lazy and blank is not None else 0, bool), blank or 0.0
    memory, strides = (
        flat_view(mesh) if copies is None else (copies.ravel(), flat_view(copies[0])[1])
    )
    run = scatter_kernel(len(grid.shape), grid.order, real_of(memory))
    weighting = weights, component, weights.shape[1] * (len(weights) > 1), scale
    for wave in tasks.reshape(waves, shares, 5):
        target = memory, strides, grid.frame(), blanking
        with_team(run, shares, wave, tuple(cloud), weighting, target)
    if copies is not None:
        total = copies[0] if len(copies) == 1 else copies.sum(axis=0)
        np.add(mesh, total, out=mesh, casting="same_kind")
