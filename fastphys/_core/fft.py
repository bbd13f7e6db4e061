"""Fourier transforms: pyFFTW for meshes that are solved again and again, SciPy for one-off work.

FFTW is slow on a whole 3-D array unless it measures, which takes seconds and gives other bits in
every process. So a mesh is transformed in pieces that fit the cache, by estimated plans that read
columns and write rows (the layout in which they are quickest): planes along z and y, and then
bundles of columns along x.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import lru_cache
from typing import Any

import numpy as np

from fastphys._core.inputs import Array, Real, Shape, aligned_empty
from fastphys._core.real_fft import twiddles, untangler
from fastphys._core.threads import parallel_python, thread_count

_PIECE_BYTES = 2**19  # pieces stay near a core's cache, and Python's share stays small
_SECONDS_A_POINT = 2e-9


def rfftn(field: Array) -> Array:
    from scipy import fft

    return fft.rfftn(field, workers=thread_count())


def irfftn(modes: Array, shape: Shape) -> Array:
    """The inverse of `rfftn`. It may overwrite `modes`."""
    from scipy import fft

    return fft.irfftn(modes, shape, overwrite_x=True, workers=thread_count())


def fftn(wave: Array) -> Array:
    from scipy import fft

    return fft.fftn(wave, workers=thread_count())


def ifftn(modes: Array) -> Array:
    """The inverse of `fftn`. It may overwrite `modes`."""
    from scipy import fft

    return fft.ifftn(modes, overwrite_x=True, workers=thread_count())


def cosine_transform(field: Array, inverse: bool = False) -> Array:
    """The orthonormal transform of a field that is mirrored in the faces of its box."""
    from scipy import fft

    return (fft.idctn if inverse else fft.dctn)(field, norm="ortho", workers=thread_count())


def even_transform(octant: Array) -> Array:
    """The transform of a field that is even along every axis, from and to its points 0..n/2."""
    from scipy import fft

    return fft.dctn(octant, type=1, overwrite_x=True, workers=thread_count())


def quick_size(least: int) -> int:
    """The smallest even size from `least` up that has only small prime factors."""
    from scipy import fft

    return 2 * fft.next_fast_len(-(-least // 2), real=True)


def _padded(count: int, multiple: int) -> int:
    return -(-count // multiple) * multiple


def _zeros(shape: Shape, dtype: Any) -> Array:
    array = aligned_empty(shape, dtype)
    array.fill(0)
    return array


def _plan(source: Array, target: Array, axis: int, direction: str) -> Any:
    import pyfftw

    flags = "FFTW_ESTIMATE", "FFTW_DESTROY_INPUT"
    return pyfftw.FFTW(source, target, (axis,), f"FFTW_{direction}", flags, threads=1)


def _execute(plan: Any, source: Array, target: Array) -> None:
    plan.update_arrays(source, target)
    plan.execute()


class _Layout:
    """The sizes of a `Mesh`, and the idle `_Worker`s that serve meshes of those sizes."""

    def __init__(self, shape: Shape, filled: Shape, spare: int, real: Real) -> None:
        self.shape, self.filled, self.real = shape, filled, real
        self.complex = np.result_type(real, np.complex64)
        nx, ny, nz = shape
        self.nkz = nz // 2 + 1
        self.row = _padded(nz + spare, 16) | 16  # odd in cache lines, to spread over the sets
        self.columns = self.nkz * ny
        bundle = max(_PIECE_BYTES // (nx * self.complex.itemsize), 32)
        self.bundles = -(-self.columns // bundle)
        self.bundle = _padded(-(-self.columns // self.bundles), 8)
        self.bundles = -(-self.columns // self.bundle)
        self.plane = _padded(max(filled[1] * self.row, 2 * self.bundles * self.bundle), 16) | 16
        self.group = min(
            max(2 * _PIECE_BYTES // (self.plane * self.complex.itemsize), 1), filled[0]
        )
        self.groups = -(-filled[0] // self.group)
        self._idle: list[_Worker] = []

    def views(self, planes: Array) -> tuple[Array, Array]:
        """The values [x, y, z] and the modes [x, kz, ky] that share the memory of `planes`."""

        def view(shape: Shape, kind: np.dtype[Any]) -> Array:
            # Not by `reshape`, which picks its own stride for an axis of one, and FFTW minds.
            strides = planes.strides[0], shape[1] * kind.itemsize, kind.itemsize
            return np.ndarray((len(planes), *shape), kind, planes.data, strides=strides)

        values = view((self.filled[1], self.row), planes.dtype)
        return values, view((self.nkz, self.shape[1]), self.complex)

    @contextmanager
    def worker(self) -> Iterator["_Worker"]:
        try:
            worker = self._idle.pop()
        except IndexError:
            worker = _Worker(self)
        yield worker
        worker.release()
        self._idle.append(worker)


_layout = lru_cache(maxsize=4)(_Layout)


class _Worker:
    """One thread's plans and scratch."""

    def __init__(self, layout: _Layout) -> None:
        (nx, ny, nz), rows, kind = layout.shape, layout.filled[1], layout.complex
        values, modes = layout.views(_zeros((layout.group, layout.plane), layout.real))
        self.values, self._modes = values[:, :, :nz], modes.transpose(0, 2, 1)
        lines = _zeros((layout.group, ny, _padded(layout.nkz, 8) | 8), kind)
        self._lines, self._is_even = lines[..., : layout.nkz], nz % 2 == 0
        self._filled_lines = lines[:, :rows, : nz // 2 if self._is_even else layout.nkz]
        self._twiddles = [twiddles(nz, layout.real, forward) for forward in (False, True)]
        self._untangler = untangler(layout.real)
        self._tangled = lines.view(layout.real), rows, nz
        self._along_z = _plan(self._samples(self.values), self._filled_lines, 2, "FORWARD")
        self._along_y = _plan(self._lines, self._modes, 1, "FORWARD")
        self._back_y = _plan(self._modes, self._lines, 1, "BACKWARD")
        self._back_z = _plan(self._filled_lines, self._samples(self.values), 2, "BACKWARD")
        self.columns = _zeros((nx, layout.bundle | 8), kind)[:, : layout.bundle]
        self.rows = _zeros((2, layout.bundle, _padded(2 * nx + 2, 16) | 16), layout.real)
        self._rows = list(self.rows.view(kind)[:, :, :nx].transpose(0, 2, 1))  # for one mesh or two
        self._along_x = [_plan(self.columns, rows, 0, "FORWARD") for rows in self._rows]
        self._back_x = _plan(self._rows[0], self.columns, 0, "BACKWARD")

    def _samples(self, values: Array) -> Array:
        return values.view(self._lines.dtype) if self._is_even else values

    def _untangle(self, forward: bool) -> None:
        if self._is_even:
            self._untangler(*self._tangled, self._twiddles[forward], forward)

    def forward_planes(self, values: Array, modes: Array) -> None:
        _execute(self._along_z, self._samples(values), self._filled_lines)
        self._untangle(True)
        if self._filled_lines.shape[1] < self._lines.shape[1]:
            self._lines[:, self._filled_lines.shape[1] :] = 0
        _execute(self._along_y, self._lines, modes.transpose(0, 2, 1))

    def inverse_planes(self, modes: Array, values: Array) -> None:
        _execute(self._back_y, modes.transpose(0, 2, 1), self._lines)
        self._untangle(False)
        _execute(self._back_z, self._filled_lines, self._samples(values))

    def forward_columns(self, bundle: Array, which: int) -> None:
        self.columns[: len(bundle)] = bundle
        if len(bundle) < len(self.columns):
            self.columns[len(bundle) :] = 0
        self._along_x[which].execute()

    def inverse_columns(self, bundle: Array) -> None:
        self._back_x.execute()
        bundle[...] = self.columns[: len(bundle)]

    def release(self) -> None:
        """Let go of the last mesh, which the plans would otherwise keep alive."""
        self._along_z.update_arrays(self._samples(self.values), self._filled_lines)
        self._along_y.update_arrays(self._lines, self._modes)
        self._back_y.update_arrays(self._modes, self._lines)
        self._back_z.update_arrays(self._filled_lines, self._samples(self.values))


#: ``visit(share, rows, first, count)`` is handed `count` columns from number `first`, where
#: column ``kz * ny + ky`` runs over kx. `rows` is [mesh, column, 2 kx + (real, imaginary)],
#: with room for one more mode.
Visitor = Callable[[int, Array, int, int], None]


class Mesh:
    """A real 3-D mesh that is transformed in place, without normalisation.

    Only the first `filled` x planes and y rows exist; the rest of `shape` counts as zero. Each z
    row of `values` has at least `spare` entries past its end.
    """

    def __init__(self, shape: Shape, real: Real, filled: Shape = (), spare: int = 0) -> None:
        self._layout = layout = _layout(shape, filled[:2] or shape[:2], spare, real)
        #: All of the memory, a plane a row. The planes that round up the last group must be finite.
        self.planes = aligned_empty((layout.groups * layout.group, layout.plane), real)
        self.planes[layout.filled[0] :] = 0
        self._values, self._modes = layout.views(self.planes)
        self.values = self._values[: layout.filled[0]]
        self._columns = self.planes[: layout.filled[0]].view(layout.complex)
        self._seconds = math.prod(shape) * _SECONDS_A_POINT

    def _each_group(self, act: Callable[[_Worker, slice], None]) -> None:
        size = self._layout.group

        def task(share: int, start: int, stop: int) -> None:
            with self._layout.worker() as worker:
                for group in range(start, stop):
                    act(worker, slice(group * size, (group + 1) * size))

        parallel_python(task, self._layout.groups, self._seconds)

    def forward(self, field: Array | None = None) -> None:
        """Transform `values` along z and y, or else `field`, which may have any layout."""
        nz = self._layout.shape[2]

        def act(worker: _Worker, planes: slice) -> None:
            if field is None:
                values = self._values[planes, :, :nz]
            else:
                values, part = worker.values, field[planes]
                values[: len(part)] = part
            worker.forward_planes(values, self._modes[planes])

        self._each_group(act)

    def inverse(self, finish: Callable[[Array, int], None]) -> None:
        """Undo `forward`. ``finish(planes, row)`` meets the new planes while they are in cache."""
        nz = self._layout.shape[2]

        def act(worker: _Worker, planes: slice) -> None:
            worker.inverse_planes(self._modes[planes], self._values[planes, :, :nz])
            finish(self.planes[planes], self._layout.row)

        self._each_group(act)

    def visit_modes(
        self, visit: Visitor, *, other: "Mesh | None" = None, write_back: bool = False
    ) -> None:
        """After `forward`, finish the transform along x and show every mode to `visit`."""
        layout, meshes = self._layout, [self] if other is None else [self, other]

        def task(share: int, start: int, stop: int) -> None:
            with layout.worker() as worker:
                for first in range(start * layout.bundle, stop * layout.bundle, layout.bundle):
                    bundle = slice(first, first + layout.bundle)
                    for which, mesh in enumerate(meshes):
                        worker.forward_columns(mesh._columns[:, bundle], which)
                    visit(share, worker.rows, first, min(layout.bundle, layout.columns - first))
                    if write_back:
                        worker.inverse_columns(self._columns[:, bundle])

        parallel_python(task, layout.bundles, self._seconds)
