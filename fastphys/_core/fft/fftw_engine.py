"""Meshes of any size, by FFTW.

Plans are estimated, because measuring takes seconds and gives other bits in every process. They
read columns and write rows, the layout in which they are quickest.
"""

from typing import Any

import numpy as np

from fastphys._core.arrays import Array, Real, Shape, aligned_zeros, round_up
from fastphys._core.fft.layout import Layout, copies, label_table
from fastphys._core.fft.untangle import twiddles, untangler


def _plan(source: Array, target: Array, axis: int, direction: str) -> Any:
    import pyfftw

    flags = "FFTW_ESTIMATE", "FFTW_DESTROY_INPUT"
    return pyfftw.FFTW(source, target, (axis,), f"FFTW_{direction}", flags, threads=1)


def _execute(plan: Any, source: Array, target: Array) -> None:
    plan.update_arrays(source, target)
    plan.execute()


class FftwEngine:
    """A plane's modes are [kz, ky], with kz up to half its size."""

    @staticmethod
    def labels(shape: Shape, real: Real) -> Array:
        counts = copies(shape[2])[:, None]
        return label_table(np.arange(shape[1]), np.arange(len(counts))[:, None], counts)

    def __init__(self, layout: Layout) -> None:
        (nx, ny, nz), rows, kind = layout.shape, layout.filled[1], layout.complex
        self._layout, self._is_even, half = layout, nz % 2 == 0, nz // 2 + 1
        self._own_planes = aligned_zeros((layout.group, layout.plane), layout.real)
        samples, modes = self._views(self._own_planes)
        lines = aligned_zeros((layout.group, ny, round_up(half, 8) | 8), kind)
        self._lines, self._filled_lines = lines[..., :half], lines[:, :rows, : half - self._is_even]
        self._twiddles = [twiddles(nz, layout.real, forward) for forward in (False, True)]
        self._tangled = lines.view(layout.real), rows, nz
        self._along_z = _plan(samples, self._filled_lines, 2, "FORWARD")
        self._along_y = _plan(self._lines, modes, 1, "FORWARD")
        self._back_y = _plan(modes, self._lines, 1, "BACKWARD")
        self._back_z = _plan(self._filled_lines, samples, 2, "BACKWARD")
        self._columns = aligned_zeros((nx, layout.bundle | 8), kind)[:, : layout.bundle]
        self.rows = layout.new_rows()
        turned = self.rows.view(kind)[:, :, :nx].transpose(0, 2, 1)
        self._along_x = [_plan(self._columns, rows, 0, "FORWARD") for rows in turned]
        self._back_x = _plan(turned[0], self._columns, 0, "BACKWARD")

    def _views(self, planes: Array) -> tuple[Array, Array]:
        """The samples, which pair up as complex numbers if they can, and the modes."""
        layout, (_, ny, nz) = self._layout, self._layout.shape
        values = layout.values(planes)[..., :nz]
        modes = layout.view(planes, (nz // 2 + 1, ny), layout.complex).transpose(0, 2, 1)
        return values.view(layout.complex) if self._is_even else values, modes

    def _untangle(self, forward: bool) -> None:
        if self._is_even:
            untangler(self._layout.real)(*self._tangled, self._twiddles[forward], forward)

    def _bundle(self, planes: Array, first: int) -> Array:
        return planes.view(self._layout.complex)[:, first : first + self._layout.bundle]

    def forward_planes(self, planes: Array) -> None:
        samples, modes = self._views(planes)
        _execute(self._along_z, samples, self._filled_lines)
        self._untangle(True)
        self._lines[:, self._filled_lines.shape[1] :] = 0
        _execute(self._along_y, self._lines, modes)

    def inverse_planes(self, planes: Array) -> None:
        samples, modes = self._views(planes)
        _execute(self._back_y, modes, self._lines)
        self._untangle(False)
        _execute(self._back_z, self._filled_lines, samples)

    def forward_columns(self, planes: Array, first: int, count: int, mesh: int) -> None:
        self._columns[: len(planes)] = self._bundle(planes, first)
        self._columns[len(planes) :] = 0
        self._along_x[mesh].execute()

    def inverse_columns(self, planes: Array, first: int, count: int) -> None:
        self._back_x.execute()
        self._bundle(planes, first)[...] = self._columns[: len(planes)]

    def release(self) -> None:
        samples, modes = self._views(self._own_planes)
        self._along_z.update_arrays(samples, self._filled_lines)
        self._along_y.update_arrays(self._lines, modes)
        self._back_y.update_arrays(modes, self._lines)
        self._back_z.update_arrays(self._filled_lines, samples)
