"""A real 3-D mesh that is transformed in place, in pieces that fit the cache.

Groups of planes are transformed along y and z, and then bundles of columns along x. Whatever is to
be done with the modes meets each bundle while it is still in the cache.

On several ranks, each has a slab of planes. Columns are dealt out in *rounds*, a few bundles to
each rank, so that the transposed mesh is never held, and messages stay in the cache too.
"""

import math
from collections.abc import Callable, Sequence
from functools import lru_cache, partial

import numpy as np

from fastphys._core.arrays import Array, Real, Shape, aligned_empty, round_up, spread_out
from fastphys._core.copies import copy_into, is_turned
from fastphys._core.fft.fftw_engine import FftwEngine
from fastphys._core.fft.lane_engine import LaneEngine
from fastphys._core.fft.layout import Engine, Layout
from fastphys._core.ranks import ALONE
from fastphys._core.slabs import Slabs
from fastphys._core.threads import parallel_python

_SECONDS_A_POINT = 2e-9
_BUNDLES_A_THREAD = 8  # in a round
_LEAST_MESSAGE = 2**17  # bytes, below which a network's latency would show

#: ``visit(share, rows, labels)`` is handed a bundle of columns, as `layout.py` describes them.
Visitor = Callable[[int, Array, Array], None]


class _Workshop:
    """The layout and the idle engines that serve all meshes of one size."""

    def __init__(self, shape: Shape, filled: Shape, spare: int, real: Real) -> None:
        self._kind = LaneEngine if LaneEngine.suits(shape) else FftwEngine
        self.layout = Layout(shape, filled, spare, real, self._kind.labels(shape, real))
        self._idle: list[Engine] = []

    def each(self, act: Callable[[Engine, int, int], None], items: int, points: int) -> None:
        """Call ``act(engine, share, item)`` on all threads. An item has so many `points`."""

        def task(share: int, start: int, stop: int) -> None:
            try:
                engine = self._idle.pop()
            except IndexError:
                engine = self._kind(self.layout)
            for item in range(start, stop):
                act(engine, share, item)
            engine.release()
            self._idle.append(engine)

        parallel_python(task, items, items * points * _SECONDS_A_POINT)


_workshop = lru_cache(maxsize=4)(_Workshop)


class Mesh:
    """Transforms are not normalised.

    Only the first `filled` x planes and y rows exist; the rest of `shape` counts as zero. Each z
    row of `values` has at least `spare` entries past its end. With `slabs`, this rank holds only
    its own planes, and room for `ghosts` before and after them.
    """

    def __init__(
        self,
        shape: Shape,
        real: Real,
        filled: Shape = (),
        spare: int = 0,
        slabs: Slabs | None = None,
        ghosts: tuple[int, int] = (0, 0),
    ) -> None:
        self._workshop = _workshop(shape, filled[:2] or shape[:2], spare, real)
        self._layout = layout = self._workshop.layout
        self._slabs = slabs or Slabs.even(ALONE, layout.filled[0])
        first, stop = ghosts[0], ghosts[0] + self._slabs.thickness
        rounded = first + round_up(stop - first, layout.group)
        memory = aligned_empty((max(rounded, stop + ghosts[1]), layout.plane), real)
        memory[stop:] = 0  # they round up the last group, and must be finite
        self._groups = memory[first:rounded].reshape(-1, layout.group, layout.plane)
        #: The memory, a plane a row, without the ghosts and with them.
        self.planes, self.with_ghosts = memory[first:stop], memory[: stop + ghosts[1]]
        self.values = layout.values(self.with_ghosts)
        self._own_values = self.values[first:stop]

    def _each_group(self, act: Callable[[Engine, int, int], None]) -> None:
        points = self._layout.group * math.prod(self._layout.shape[1:])
        self._workshop.each(act, len(self._groups), points)

    def forward(self, field: Array | None = None) -> None:
        """Transform `values` along y and z, or else `field`, which may have any layout."""
        if field is not None and is_turned(field):  # a plane would use little of each cache line
            copy_into(self._own_values[:, :, : field.shape[2]], field)
            field = None

        def act(engine: Engine, share: int, group: int) -> None:
            if field is not None:
                part = slice(group * self._layout.group, (group + 1) * self._layout.group)
                self._own_values[part, :, : field.shape[2]] = field[part]
            engine.forward_planes(self._groups[group])

        self._each_group(act)

    def inverse(self, finish: Callable[[Array, int], None]) -> None:
        """Undo `forward`. ``finish(planes, row)`` meets the new planes while they are in cache."""

        def act(engine: Engine, share: int, group: int) -> None:
            engine.inverse_planes(self._groups[group])
            finish(self._groups[group], self._layout.row)

        self._each_group(act)

    def _rounds(self) -> Array:
        """[round, rank, (first bundle, last + 1)]"""
        layout, ranks = self._layout, self._slabs.ranks
        bundle_bytes = layout.bundle * layout.filled[0] * layout.complex.itemsize
        each = max(_BUNDLES_A_THREAD * ranks.threads, ranks.size * _LEAST_MESSAGE // bundle_bytes)
        turns = round_up(-(-layout.bundles // each), ranks.size) if ranks.size > 1 else 1
        cuts = np.arange(turns + 1) * layout.bundles // turns
        return np.stack([cuts[:-1], cuts[1:]], axis=1).reshape(-1, ranks.size, 2)

    def own_labels(self) -> Array:
        """Of the columns that `visit_modes` shows to this rank."""
        spans = self._rounds()[:, self._slabs.ranks.rank] * self._layout.bundle
        return np.concatenate([self._layout.labels[first:stop] for first, stop in spans])

    def visit_modes(
        self, visit: Visitor, *, others: Sequence["Mesh"] = (), write_back: bool = False
    ) -> None:
        """After `forward`, finish the transform along x and show every mode to `visit`."""
        layout, slabs, ranks = self._layout, self._slabs, self._slabs.ranks
        meshes, width = [mesh.planes for mesh in (self, *others)], 2 * layout.bundle

        def act(held: list[Array], skipped: int, engine: Engine, share: int, bundle: int) -> None:
            labels = layout.labels[(skipped + bundle) * layout.bundle :][: layout.bundle]
            for number, planes in enumerate(held):
                engine.forward_columns(planes, bundle * layout.bundle, len(labels), number)
            visit(share, engine.rows, labels)
            if write_back:
                engine.inverse_columns(held[0], bundle * layout.bundle, len(labels))

        points = width * layout.shape[0]
        if ranks is ALONE:
            return self._workshop.each(partial(act, meshes, 0), layout.bundles, points)
        rounds = self._rounds()
        pitch = spread_out(int(np.diff(rounds).max()) * width)
        held = [aligned_empty((slabs.planes, pitch), layout.real) for _ in meshes]
        for spans in rounds.tolist():
            first, stop = spans[ranks.rank]
            rows = [
                (rank, planes[:, low * width : high * width])
                for planes in meshes
                for rank, (low, high) in enumerate(spans)
            ]
            columns = [part for x in held for part in slabs.parts(x[:, : (stop - first) * width])]
            ranks.exchange(rows, columns)
            self._workshop.each(partial(act, held, first), stop - first, points)
            if write_back:
                ranks.exchange(columns[: ranks.size], rows[: ranks.size])
