"""One rank's patch of a grid: its slab, with ghost planes for the stencils that start there.

Kernels see a patch as a small periodic grid of its own. Particles stay with their callers: a copy
of each goes to the patch in which its stencil starts, and its result comes back.
"""

from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np

from fastphys._core.arrays import Array, Real
from fastphys._core.inputs import as_input
from fastphys._core.memory import pointer, stack
from fastphys._core.ranks import ALONE, Ranks, shared_real
from fastphys._core.simd import minimum
from fastphys._core.slabs import Slabs, Window, require_planes
from fastphys._core.threads import parallel, share_count
from fastphys.mesh._cloud import Cloud, survey_periodic
from fastphys.mesh._grid import BLOCK, Grid, cell_and_fraction

#: Puts a cloud in an order that suits the work to be done on a grid.
Ordering = Callable[[Cloud, Grid], Cloud]


class Placed:
    """Particles on a patch. The `cloud` reads and writes arrays of so many `rows`."""

    def __init__(self, cloud: Cloud) -> None:
        self.cloud, self.rows = cloud, len(cloud.positions)

    def weights(self, values: Array) -> Array:
        """The caller's values, which have a row for each particle or one for all, for the cloud."""
        return values

    def results(self, values: Array) -> Array:
        """The cloud's results, for the caller."""
        return values


class _Routed(Placed):
    """Rows are the caller's particles, and then the guests from other ranks."""

    def __init__(self, cloud: Cloud, strays: Array, leaving: Slabs, arriving: Slabs) -> None:
        self.cloud, self._count = cloud, len(cloud.positions) + leaving.planes - arriving.planes
        self.rows, self._ranks = self._count + arriving.planes, leaving.ranks
        self._strays, self._leaving, self._arriving = strays, leaving, arriving

    def weights(self, values: Array) -> Array:
        own = (values[0].tolist() if len(values) == 1 else None,) if self._count else ()
        offers = [offer for offers in self._ranks.gather(own) for offer in offers]
        if offers and offers[0] is not None and offers.count(offers[0]) == len(offers):
            return np.array(offers[:1])
        result = np.empty((self.rows, *values.shape[1:]), shared_real(self._ranks, values))
        result[: self._count] = values
        sent = self._leaving.parts(result.take(self._strays, axis=0))
        self._ranks.exchange(sent, self._arriving.parts(result[self._count :]))
        return result

    def results(self, values: Array) -> Array:
        returned = np.empty((len(self._strays), *values.shape[1:]), values.dtype)
        guests = self._arriving.parts(values[self._count :])
        self._ranks.exchange(guests, self._leaving.parts(returned))
        row = f"V{values.strides[0]}"  # whole rows are indexed several times quicker
        if len(returned):
            values.reshape(-1).view(row)[self._strays] = returned.reshape(-1).view(row)
        return values[: self._count]


@cache
def _deal_kernel(ndim: int, real: Real) -> Callable[..., None]:
    def deal(
        start: int, stop: int, cuts: Array, positions: Array, plan: Any, cursors: Array, out: Any
    ) -> None:
        """Advance each part's cursors over the piles, and fill those if `out` has room."""
        frame, pile_of, local_plane, greatest = plan
        points, moved, origin = pointer(positions, 0), pointer(out[0], 0), pointer(out[1], 0)
        piles, planes = pointer(pile_of, 0), pointer(local_plane, 0)
        cells, fractions = stack(np.int32, BLOCK), stack(real, BLOCK)
        for part in range(start, stop):
            cursor = pointer(cursors[part], 0)
            for first in range(cuts[part], cuts[part + 1], BLOCK):
                count, block = min(BLOCK, cuts[part + 1] - first), pointer(points, ndim * first)
                for i in range(count):
                    cells[i], fractions[i] = cell_and_fraction(block[ndim * i], frame, 0)
                for i in range(count):
                    pile = piles[cells[i]]
                    slot = cursor[pile]
                    cursor[pile] = slot + 1
                    if len(out[1]):
                        origin[slot] = first + i
                        moved[ndim * slot] = planes[cells[i]] + minimum(fractions[i], greatest)
                        for axis in range(1, ndim):
                            moved[ndim * slot + axis] = block[ndim * i + axis]

    return parallel(deal)


class Patch:
    """Of a `whole` grid, whose differences `reach` so many planes beyond a stencil."""

    def __init__(self, whole: Grid, ranks: Ranks, reach: int = 0) -> None:
        require_planes(ranks, whole.shape[0], "the mesh")
        self.whole, self.slabs = whole, Slabs.even(ranks, whole.shape[0])
        self.grid, self.ghosts = whole, (0, 0)
        if ranks is not ALONE:
            start, stop = self.slabs.start, self.slabs.stop
            self.ghosts = before, after = reach, whole.order - 1 + reach
            planes = before + stop - start + after
            shape, box, offset, order = whole
            across = shape[1:], box[1:], offset[1:]  # and x counts planes
            self.grid = Grid(
                (planes, *across[0]),
                (float(planes), *across[1]),
                (1 - order / 2, *across[2]),
                order,
            )
            self._overhang = Window(self.slabs, stop, stop + whole.order - 1)
            self._before = Window(self.slabs, start - before, start)
            self._after = Window(self.slabs, stop, stop + after)
        #: The slab among the patch's planes.
        self.own = slice(self.ghosts[0], self.ghosts[0] + self.slabs.thickness)

    def fold(self, planes: Array) -> None:
        """Add what was deposited on ghosts to the planes that they stand for."""
        if self.slabs.ranks is not ALONE:
            self._overhang.add(planes[self.own.stop :], planes[self.own])

    def fill_ghosts(self, planes: Array) -> None:
        if self.slabs.ranks is not ALONE:
            self._before.read(planes[self.own], planes[: self.own.start])
            self._after.read(planes[self.own], planes[self.own.stop :])

    def place(self, cloud: Cloud, ordering: Ordering) -> Placed:
        """From a cloud that was surveyed on the whole grid."""
        ranks = self.slabs.ranks
        if ranks is ALONE:
            return Placed(ordering(cloud, self.grid))
        positions = as_input(cloud.positions, real := shared_real(ranks, cloud.positions))
        count, seconds = len(positions), 2e-9 * len(positions)
        parts = share_count(seconds) * (count // 2**24 + 1)
        job = parts, seconds, np.arange(parts + 1) * count // parts, positions, self._plan(real)
        deal, tally = _deal_kernel(positions.shape[1], real), np.zeros((parts, ranks.size + 9), int)
        deal(*job, tally, (positions[:0], np.empty(0, np.uint32)))

        sent = tally.sum(axis=0)[: ranks.size]
        received = np.empty_like(sent)
        singly = Slabs.even(ranks, ranks.size)
        ranks.exchange(singly.parts(sent), singly.parts(received))
        leaving, arriving = (Slabs(ranks, (0, *x.cumsum().tolist())) for x in (sent, received))
        if (rows := count + arriving.planes) >= 2**32:
            raise ValueError(f"one rank has {rows:,} particles; expected under 2^32, on more ranks")
        moved, origin = np.empty((rows, positions.shape[1]), real), np.empty(rows, np.uint32)
        cursors = np.ascontiguousarray(tally.T.cumsum().reshape(-1, parts).T - tally)
        deal(*job, cursors, (moved, origin))
        origin[count:] = np.arange(count, rows)
        ranks.exchange(leaving.parts(moved), arriving.parts(moved[count:]))

        local = ordering(survey_periodic(moved[leaving.planes :], self.grid), self.grid)
        strays, kept = np.split(origin, [leaving.planes])
        local = local._replace(origin=kept[local.origin] if len(local.origin) else kept)
        return _Routed(local, strays, leaving, arriving)

    def _plan(self, real: Real) -> tuple[Any, ...]:
        """There is a pile for each other rank, and then one for the particles that stay."""
        ranks, cuts = self.slabs
        owners = np.repeat(np.arange(ranks.size), np.diff(cuts))
        planes = np.arange(len(owners)) - np.take(cuts, owners) + self.ghosts[0]
        greatest = real(1 - (planes.max() + 1) * np.finfo(real).eps)  # never rounds up a plane
        owners[self.slabs.own] = ranks.size
        return self.whole.frame(), owners, planes.astype(real), greatest
