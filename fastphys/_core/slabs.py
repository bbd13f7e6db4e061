"""A grid whose x planes are dealt out to ranks, and the planes that they borrow from each other."""

from bisect import bisect_right
from collections.abc import Iterator
from itertools import accumulate
from typing import NamedTuple, Self

import numpy as np

from fastphys._core.arrays import Array
from fastphys._core.device import module_of
from fastphys._core.ranks import Ranks


class Slabs(NamedTuple):
    """Rank r has the planes, or the rows of a table, from ``cuts[r]`` up to ``cuts[r + 1]``."""

    ranks: Ranks
    cuts: tuple[int, ...]

    @classmethod
    def even(cls, ranks: Ranks, planes: int) -> Self:
        return cls(ranks, tuple(planes * rank // ranks.size for rank in range(ranks.size + 1)))

    @classmethod
    def given(cls, ranks: Ranks, own: int) -> Self:
        """From the number that each rank has."""
        return cls(ranks, (0, *accumulate(ranks.gather(own))))

    @property
    def planes(self) -> int:
        return self.cuts[-1]

    @property
    def start(self) -> int:
        return self.cuts[self.ranks.rank]

    @property
    def stop(self) -> int:
        return self.cuts[self.ranks.rank + 1]

    @property
    def own(self) -> slice:
        return slice(self.start, self.stop)

    @property
    def thickness(self) -> int:
        return self.stop - self.start

    def parts(self, array: Array) -> list[tuple[int, Array]]:
        """Each rank's planes of an array that has them all, as messages."""
        return [(r, array[self.cuts[r] : self.cuts[r + 1]]) for r in range(self.ranks.size)]


def require_planes(ranks: Ranks, planes: int, name: str) -> None:
    if planes < ranks.size:
        raise ValueError(
            f"{name} has {planes} planes along x, and there are {ranks.size} ranks; "
            "expected at least one plane for each rank"
        )


class Window:
    """The planes from `start` up to `stop`, which wrap, whoever has them. Each rank has its own."""

    def __init__(self, slabs: Slabs, start: int, stop: int) -> None:
        self._slabs, self._ranks, self.length = slabs, slabs.ranks, stop - start
        self._is_own = slabs.ranks.size == 1 and (start, stop) == slabs.cuts
        self._borrowed = [(owner, here) for owner, _, here in self._runs(start, stop)]
        self._lent = [
            (reader, there)
            for reader, span in enumerate(self._ranks.gather((start, stop)))
            for owner, there, _ in self._runs(*span)
            if owner == self._ranks.rank
        ]

    def _runs(self, start: int, stop: int) -> Iterator[tuple[int, slice, slice]]:
        """An owner, a run of its planes, and where they lie in the window."""
        cuts, done = self._slabs.cuts, 0
        while done < stop - start:
            plane = (start + done) % cuts[-1]
            owner = bisect_right(cuts, plane) - 1
            first, count = plane - cuts[owner], min(cuts[owner + 1] - plane, stop - start - done)
            yield owner, slice(first, first + count), slice(done, done + count)
            done += count

    def read(self, own: Array, out: Array | None = None) -> Array:
        """The window's planes of a grid, of which `own` is this rank's slab."""
        out = module_of(own).empty((self.length, *own.shape[1:]), own.dtype) if out is None else out
        self._ranks.exchange(
            [(reader, own[there]) for reader, there in self._lent],
            [(owner, out[here]) for owner, here in self._borrowed],
        )
        return out

    def read_fields(self, own: Array) -> Array:
        """As `read`, for (C, *slab). The result is contiguous, and may be `own` itself."""
        if self._is_own:
            return own
        out = module_of(own).empty((len(own), self.length, *own.shape[2:]), own.dtype)
        for field, target in zip(own, out):
            self.read(field, target)
        return out

    def add(self, values: Array, own: Array) -> None:
        """Add the window's `values` to the grid."""
        me = self._ranks.rank
        sent = [(owner, values[here]) for owner, here in self._borrowed if owner != me]
        slots = [(reader, own[there]) for reader, there in self._lent if reader != me]
        arriving = [(reader, np.empty(part.shape, own.dtype)) for reader, part in slots]
        self._ranks.exchange(sent, arriving)
        kept = (values[here] for owner, here in self._borrowed if owner == me)
        others = (part for _, part in arriving)
        for reader, there in self._lent:
            own[there] += next(kept if reader == me else others)
