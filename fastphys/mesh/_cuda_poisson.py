"""`Poisson` on a GPU, by CuPy's transforms."""

import math
from typing import Any

import numpy as np

from fastphys._core.arrays import Array, Real
from fastphys._core.cuda import each
from fastphys._core.device import cupy
from fastphys.mesh._patch import Patch
from fastphys.mesh.poisson import Green, Poisson, periodic_green


def _mode(item: int, modes: Array) -> tuple[int, int, int]:
    _, ny, nz, _ = modes.shape
    return item // (ny * nz), item // nz % ny, item % nz


@each
def _apply_periodic(item: int, modes: Array, k2: Any) -> None:
    x, y, z = _mode(item, modes)
    green = periodic_green(k2[0][x] + (k2[1][y] + k2[2][z]))
    modes[x, y, z, 0] *= green
    modes[x, y, z, 1] *= green


@each
def _apply_table(item: int, modes: Array, table: Array) -> None:
    x, y, z = _mode(item, modes)
    green = table[min(x, modes.shape[0] - x), min(y, modes.shape[1] - y), z]
    modes[x, y, z, 0] *= green
    modes[x, y, z, 1] *= green


def in_parts(modes: Array) -> Array:
    """A view of contiguous complex numbers, with a last axis for their two parts."""
    return modes.view(modes.real.dtype).reshape(*modes.shape, 2)


class GpuPoisson(Poisson):
    def _prepare(
        self, patch: Patch, cell: tuple[float, ...], real: Real, green: Green | None
    ) -> None:
        xp = cupy()
        self.values = xp.empty(patch.whole.shape, real)
        if green is None:
            self._green = _apply_periodic, tuple(map(xp.asarray, self._squares(cell, real)))
        else:
            nx, ny, nz = (size // 2 + 1 for size in self._full)
            table = green(*np.indices((nz, ny)).reshape(2, -1)).reshape(nz, ny, nx).T
            self._green = _apply_table, xp.asarray(np.ascontiguousarray(table, real))

    def solve(self) -> None:
        xp, (apply, table), axes = cupy(), self._green, (0, 1, 2)
        modes = xp.ascontiguousarray(xp.fft.rfftn(self.values, self._full, axes))
        apply(math.prod(modes.shape), in_parts(modes), table)
        solved = xp.fft.irfftn(modes, self._full, axes, norm="forward")
        self.values = xp.ascontiguousarray(solved[tuple(map(slice, self.values.shape))])
