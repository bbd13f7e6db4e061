"""TreePM's mesh, which gives only the smooth part of each pair's force."""

import math
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from fastphys._core.arrays import Array, Real, Shape
from fastphys.gravity.particle_mesh import ParticleMesh
from fastphys.gravity.softening import inverse_distance
from fastphys.gravity.split import SMOOTH
from fastphys.mesh.poisson import Green
from fastphys.mesh.schemes import aliased_power, difference_response, window


class Split(NamedTuple):
    law: str
    softening: float
    cutoff: float

    @property
    def padding(self) -> float:
        return self.softening if self.law == "plummer" else 0.0

    def smooth(self, r: Array | float) -> Array:
        """The mesh's part of 1 / r, within the cutoff."""
        reach = math.hypot(self.cutoff, self.padding)
        return SMOOTH((self.cutoff - r) / reach * (self.cutoff + r) / reach) / reach

    def short_transform(self, k: Array) -> Array:
        """The Fourier transform of the tree's part of 1 / r, over 4π."""
        nodes, weights = np.polynomial.legendre.leggauss(200)
        r = self.cutoff * ((nodes + 1) / 2) ** 2  # crowded towards the softened core
        values = (inverse_distance(self.law, r, self.softening) - self.smooth(r)) * r * r
        return np.sinc(np.outer(k, r) / np.pi) @ (values * weights * self.cutoff * (nodes + 1) / 2)

    def smoothing(self, k: Array) -> Array:
        """The share of Newton's force that the mesh has at wavenumbers `k`."""
        from scipy.special import k1

        x = np.maximum(k * self.padding, 1e-100)
        return x * k1(x) - k * k * self._replace(softening=self.padding).short_transform(k)


@lru_cache(maxsize=4)
def _green(shape: Shape, cell: tuple[float, ...], split: Split, order: int, real: Real) -> Array:
    """The function that best undoes the windows and the differences (Hockney and Eastwood 1981)."""
    from scipy.interpolate import CubicSpline

    halves = [slice(size // 2 + 1) for size in shape]
    k = [2 * np.pi * np.fft.rfftfreq(size, h) for size, h in zip(shape, cell)]
    slopes = [difference_response(part * h) / h for part, h in zip(k, cell)]
    gains = [
        (window(order, n) / aliased_power(order, n))[half] ** 2 for n, half in zip(shape, halves)
    ]
    knots = np.linspace(0, math.hypot(*(part[-1] for part in k)), 2048)
    smoothing = CubicSpline(knots, split.smoothing(knots))  # straight lines would err by 1e-5
    table = np.empty([len(part) for part in k[::-1]], real)
    sums = [[a * b for a, b in zip(*pair)] for pair in ((k, k), (k, slopes), (slopes, slopes))]
    planes = [y[:, None] + x for x, y, _ in sums]
    for z, plane in enumerate(table):
        k2, along, slope2 = (part + terms[2][z] for part, terms in zip(planes, sums))
        share = smoothing(np.sqrt(k2)) * np.outer(gains[1], gains[0] * gains[2][z])
        # Towards the Nyquist frequency, differences see nothing that could be made up for.
        plane[...] = -share * along / (k2 * np.maximum(slope2, k2 / 4) + (k2 == 0))
    return table


class SmoothMesh(ParticleMesh):
    def __init__(
        self, shape: Shape, box: tuple[float, ...], scheme: str, G: float, split: Split
    ) -> None:
        super().__init__(shape, box=box, scheme=scheme, G=G)
        self._split = Split(split.law, *(length / min(self._cell) for length in split[1:]))

    def _green(self, real: Real) -> Green:
        octant = _green(self._shape, self._relative_cell, self._split, self._grid.order, real)
        return lambda kz, ky: octant[kz, ky]
