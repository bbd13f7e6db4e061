"""A tree of the users' particles and probes.

They fall into *kinds* that never share a leaf: sources, and then targets without mass; and within
both, if need be, ranges of softening. Lengths and masses are scaled by powers of two, and G is
one.
"""

import math
from typing import NamedTuple

import numpy as np

from fastphys._core.arrays import Array, aligned_empty, power_of_two, require_memory
from fastphys._core.memory import pointer
from fastphys._core.simd import floor
from fastphys._core.threads import parallel
from fastphys.gravity._moments import CELL, MOST_EPS2, RADIUS, WIDTH, moment_kernel, moment_room
from fastphys.gravity._partition import LEFT, START, STOP, partition
from fastphys.gravity._table import EPS2, MASS

_SOFTENING_KINDS = 8
_BYTES_A_PARTICLE = 140
_NO_BORDERS = np.empty(0)


class Job(NamedTuple):
    """Checked input. `softening` and `masses` have one number, or one for each particle."""

    positions: Array
    masses: Array
    at: Array | None
    softening: Array
    law: str
    tolerance: float
    #: The sides of a periodic box, and the range of the force in it.
    period: tuple[float, ...] | None = None
    cutoff: float = math.inf


@parallel
def fill_records(
    start: int,
    stop: int,
    positions: Array,
    order: Array,
    scale: float,
    period: Array,
    records: Array,
) -> None:
    for i in range(start, stop):
        index, record = order[i] if len(order) else i, pointer(records, 4 * i)
        for axis in range(3):
            x = np.float64(pointer(positions, 3 * index)[axis]) * scale
            record[axis] = x - period[axis] * floor(x / period[axis]) if len(period) else x
        record[3] = index


@parallel
def _fill_points(
    start: int, stop: int, records: Array, masses: Array, eps: Array, points: Array, origin: Array
) -> None:
    for i in range(start, stop):
        origin[i] = index = np.intp(records[i, 3])
        for axis in range(3):
            points[axis, i] = records[i, axis]
        points[MASS, i] = masses[index if len(masses) > 1 else 0]
        if len(points) > EPS2:
            points[EPS2, i] = eps[index] ** 2


def softening_borders(job: Job) -> Array:
    """The softenings at which to start new kinds."""
    values = np.unique(job.softening)
    if len(values) <= _SOFTENING_KINDS:
        return values[1:]
    parts = _SOFTENING_KINDS if job.law == "plummer" else 1  # the spline's reach is short
    return np.quantile(job.softening, np.arange(1, parts) / parts)


def _kinds(job: Job, count: int, borders: Array) -> tuple[Array, Array]:
    """An order that groups particles and probes by kind, or none, and where the kinds meet."""
    masses = job.masses
    if job.at is None and not len(borders) and masses.all():
        return np.empty(0, np.intp), np.array([0, count])
    kinds = np.full(count, 2 * _SOFTENING_KINDS, np.int8)
    by_softening = borders.searchsorted(job.softening, "right")
    kinds[: len(job.positions)] = by_softening + _SOFTENING_KINDS * (masses == 0)
    return kinds.argsort(kind="stable"), np.unique([0, *np.bincount(kinds).cumsum()])


def _image_shifts(period: Array) -> Array:
    """A row like a cell's for each periodic image, of which the first is the box itself."""
    shifts = np.zeros((3 ** len(period), CELL))
    if len(period):
        shifts[:, :3] = ((np.indices((3, 3, 3)).reshape(3, -1).T + 1) % 3 - 1) * period
    return shifts


class Hierarchy:
    """`order` is that of the expansions, and a leaf has `most` particles at most.

    New kinds start at the given `softenings`.
    """

    def __init__(self, job: Job, order: int, most: int, softenings: Array = _NO_BORDERS) -> None:
        positions, masses, softening = job.positions, job.masses, job.softening
        #: The first target among the particles and probes, both before sorting and after.
        self.first = first = 0 if job.at is None else len(positions)
        self.count = count = first + len(positions if job.at is None else job.at)
        require_memory(count * _BYTES_A_PARTICLE, f"a tree of {count:,} particles")
        if job.at is not None:
            positions = np.concatenate([positions, job.at])
            masses = np.pad(np.broadcast_to(masses, first), (0, count - first))
            softening = np.pad(softening, (0, (count - first) * (len(softening) > 1)))
        extent = max(job.period or (-positions.min(), positions.max(), softening.max()))
        self.length, self.mass = power_of_two(float(extent)), power_of_two(float(masses.max()))
        period, softening = np.divide(job.period or (), self.length), softening / self.length
        self.eps2 = float(softening[0]) ** 2

        grouped, borders = _kinds(job, count, softenings)
        records = aligned_empty((count, 4), np.float64)
        fill_records(count, 3e-9 * count, positions, grouped, 1 / self.length, period, records)
        self.links, self.depth = partition(records, borders, most)
        self.source_kinds = len(softenings) + 1
        self.kinds, self.origin = len(borders) - 1, np.empty(count, np.intp)
        points = np.empty((EPS2 + (len(softening) > 1), (count + 2 * WIDTH) | 8))
        points[:, count:], masses = 0, masses / np.float64(self.mass)
        _fill_points(count, 5e-9 * count, records, masses, softening, points, self.origin)
        del records, grouped

        #: What `scene_of` takes, but for the rules.
        self.arrays = points, self.links, *self._describe(points, order), _image_shifts(period)
        #: Those that hold targets.
        self.leaves = np.flatnonzero((self.links[:, LEFT] < 0) & (self.links[:, START] >= first))

    def blur(self) -> float:
        """The typical range of squared softenings in a leaf, over its squared radius; up to 1."""
        leaves, (_, links, cells, _, least_eps2, _) = self.links[:, LEFT] < 0, self.arrays
        widths, radii = (cells[:-1, MOST_EPS2] - least_eps2)[leaves], cells[:-1, RADIUS][leaves]
        counts = links[leaves, STOP] - links[leaves, START]
        return float(np.average(widths / (widths + radii**2 + 1e-300), weights=counts))

    def _describe(self, points: Array, order: int) -> tuple[Array, Array, Array]:
        nodes = len(self.links)
        cells = aligned_empty((nodes + 1, CELL), np.float64)
        moments = aligned_empty((nodes, moment_room(order)), np.float32)
        cells[:, RADIUS], out = -1, (cells, moments, np.empty(nodes))
        for seconds in 3e-8 * self.count, 0:  # and then the nodes that lay across two threads
            moment_kernel(order)(nodes, seconds, points, self.links, out, self.eps2)
        return out
