"""The potential of the mass on a mesh, in a periodic box or in vacuum."""

import math
from collections.abc import Callable
from functools import partial

import numpy as np

from fastphys._core.arrays import Array, Real, Shape
from fastphys._core.fft import even_transform, quick_size
from fastphys._core.fft.layout import KY, KZ
from fastphys._core.fft.mesh import Mesh
from fastphys._core.jit import jitable, kernel
from fastphys._core.memory import load, pointer, store
from fastphys._core.simd import like, select
from fastphys.mesh._patch import Patch
from fastphys.mesh.schemes import SLOPE_LANES

#: ``green(kz, ky)`` is [column, |kx|], for columns of modes with these whole |kz| and |ky|.
Green = Callable[[Array, Array], Array]
_POINTS_AT_ONCE = 2**20


@jitable
def periodic_green(k2: float) -> float:
    """The transform of -1/r, over 4π. Dividing by the window too would spoil close pairs."""
    return select(k2 > like(k2, 0), like(k2, -1) / k2, like(k2, 0))


@kernel
def _apply_periodic(rows: Array, labels: Array, k2_x: Array, k2_y: Array, k2_z: Array) -> None:
    """`k2_x` holds each value twice, for the real and the imaginary part."""
    along_x = pointer(k2_x, 0)
    for column in range(len(labels)):
        y, z = labels[column, KY], labels[column, KZ]
        k2, row = k2_y[y] + k2_z[z], pointer(rows[0, column], 0)
        for i in range(len(k2_x)):
            row[i] *= periodic_green(along_x[i] + k2)


@kernel
def _apply_table(rows: Array, labels: Array, table: Array, places: Array, shape: Shape) -> None:
    """`places` is [|kz|, |ky|], and names a row of the `table`."""
    nx, ny, nz = shape
    for column in range(len(labels)):
        y, z = labels[column, KY], labels[column, KZ]
        green = pointer(table[places[min(z, nz - z), min(y, ny - y)]], 0)
        row = pointer(rows[0, column], 0)
        for x in range(nx // 2 + 1):
            row[2 * x] *= green[x]
            row[2 * x + 1] *= green[x]
        for x in range(nx // 2 + 1, nx):
            row[2 * x] *= green[nx - x]
            row[2 * x + 1] *= green[nx - x]


@kernel
def _extend_rows(planes: Array, pitch: int, rows: int, size: int) -> None:
    """Continue each row periodically, so that a vector load near its end needs no wrapping."""
    for plane in range(len(planes)):
        for y in range(rows):
            row = pointer(planes[plane], y * pitch)
            if size >= SLOPE_LANES:
                store(row, size, load(row, 0, SLOPE_LANES))
            else:
                for z in range(SLOPE_LANES):
                    row[size + z] = row[z]


def _mean_inverse_distance(sides: tuple[float, ...]) -> float:
    """The mean of 1/r over a cell about its centre."""
    total, diagonal = 0.0, math.hypot(*sides)
    for a, b, c in (sides[i:] + sides[:i] for i in range(3)):
        total += b * c * math.asinh(a / math.hypot(b, c))
        total -= a * a / 2 * math.atan(b * c / (a * diagonal))
    return 2 * total / math.prod(sides)


class Poisson:
    """A mesh of masses that `solve` turns, in place, into their potential for G = 1.

    `values` has the shape of the `patch`'s grid, and `cell` is its spacing in any unit that keeps
    it near one. The result times `unit` is the potential. Unless `periodic`, the mesh lies in
    vacuum. A periodic one may have its own `green`, in place of -1 / k².
    """

    def __init__(
        self, patch: Patch, cell: tuple[float, ...], periodic: bool, real: Real, green: Green | None
    ) -> None:
        shape = patch.whole.shape
        self._full = shape if periodic else tuple(quick_size(2 * size - 2) for size in shape)
        #: Room for a mesh of gradients, which its user may keep here.
        self.gradients: Array | None = None
        self.unit = (4 * np.pi / math.prod(cell) if periodic else 1) / math.prod(self._full)
        vacuum = None if periodic else partial(_vacuum_green, self._full, cell)
        self._prepare(patch, cell, real, green or vacuum)

    def _squares(self, cell: tuple[float, ...], real: Real) -> list[Array]:
        """Of the wavenumbers along each axis."""
        axes = zip(self._full, cell)
        return [((2 * np.pi * np.fft.fftfreq(n, h)) ** 2).astype(real) for n, h in axes]

    def _prepare(
        self, patch: Patch, cell: tuple[float, ...], real: Real, green: Green | None
    ) -> None:
        shape, full, self._patch = patch.whole.shape, self._full, patch
        self._mesh = Mesh(full, real, shape, SLOPE_LANES, patch.slabs, patch.ghosts)
        self._rows, self._row_length = shape[1], full[2]
        self.values = self._mesh.values[:, :, : shape[2]]
        if green is None:
            x, y, z = self._squares(cell, real)
            twice = x.repeat(2)
            self._apply = lambda rows, labels: _apply_periodic(rows, labels, twice, y, z)
        else:
            table, places = _tabulated(green, self._mesh.own_labels(), full, real)
            self._apply = lambda rows, labels: _apply_table(rows, labels, table, places, full)

    def solve(self) -> None:
        def multiply(share: int, rows: Array, labels: Array) -> None:
            self._apply(rows, labels)

        def extend(planes: Array, pitch: int) -> None:
            _extend_rows(planes, pitch, self._rows, self._row_length)

        self._patch.fold(self._mesh.with_ghosts)
        self._mesh.forward()
        self._mesh.visit_modes(multiply, write_back=True)
        self._mesh.inverse(extend)
        self._patch.fill_ghosts(self._mesh.with_ghosts)


def _tabulated(green: Green, labels: Array, full: Shape, real: Real) -> tuple[Array, Array]:
    """A row for each of some columns and their mirror images, and where each finds its own."""
    _, ny, nz = full
    y, z = labels[:, KY], labels[:, KZ]
    needed = np.zeros((nz // 2 + 1, ny // 2 + 1), bool)
    needed[np.minimum(z, nz - z), np.minimum(y, ny - y)] = True
    table = np.ascontiguousarray(green(*np.nonzero(needed)), real)
    return table, needed.cumsum().reshape(needed.shape) - 1


def _vacuum_green(full: Shape, cell: tuple[float, ...], kz: Array, ky: Array) -> Array:
    """The transform of -1/r on a grid so large that no image reaches the masses."""
    x, y, z = ((np.arange(n // 2 + 1) * h) ** 2 for n, h in zip(full, cell))
    columns, step = np.empty((len(kz), len(x))), max(_POINTS_AT_ONCE // (len(y) * len(z)), 1)
    for first in range(0, len(x), step):
        r2 = (z[:, None] + y)[..., None] + x[first : first + step]
        if first == 0:
            r2[0, 0, 0] = _mean_inverse_distance(cell) ** -2
        planes = even_transform(np.divide(-1, np.sqrt(r2, out=r2), out=r2), (0, 1))
        columns[:, first : first + step] = planes[kz, ky]
    return even_transform(columns, (1,))
