"""Second-order Lagrangian perturbation theory (Scoccimarro 1998, MNRAS 299, 1097)."""

import itertools

import numpy as np

from fastphys._background import Cosmology
from fastphys._core import fft
from fastphys._core.arrays import Array, inside_box
from fastphys._core.slabs import Slabs


def displaced_lattice(
    density: Array, slabs: Slabs, cosmology: Cosmology, a: float, box: float, offset: float
) -> tuple[Array, Array]:
    """Positions and peculiar velocities at scale factor `a`, for a lattice that starts at `offset`.

    `density` is the `slab_rfftn` of the linear overdensity at z = 0, and is overwritten.
    """
    n, real = len(density), density.real.dtype
    whole = np.rint(np.fft.fftfreq(n) * n).astype(real)
    axes = np.meshgrid(
        whole, whole[slabs.own], np.abs(whole[: n // 2 + 1]), indexing="ij", sparse=True
    )
    k2 = sum(axis**2 for axis in axes)
    k2[0, : int(slabs.start == 0), 0] = np.inf  # type: ignore[index]
    k = [np.where(2 * np.abs(axis) == n, 0, axis) for axis in axes]
    first = np.divide(density, k2, out=density)
    second = fft.slab_rfftn(_second_order_source(first, k, slabs), slabs) / k2

    growth, slope, growth_2, slope_2 = (cosmology._growth_terms(a) * box / (2 * np.pi)).tolist()
    rate = float(a * cosmology.hubble(a))
    positions = _gradient(growth * first + growth_2 * second, k, slabs)
    velocities = _gradient(rate * slope * first + rate * slope_2 * second, k, slabs)
    lattice = (np.arange(n) * (box / n) + offset).astype(real)
    for axis, start in enumerate(
        np.meshgrid(lattice[slabs.own], lattice, lattice, indexing="ij", sparse=True)
    ):
        positions[..., axis] += start
    positions, velocities = positions.reshape(-1, 3), velocities.reshape(-1, 3)
    outside = (positions < 0) | (positions >= box)
    positions[outside] = inside_box(positions[outside], box)
    return positions, velocities


def _second_order_source(potential: Array, k: list[Array], slabs: Slabs) -> Array:
    """The sum over pairs of axes of φ_ii φ_jj - φ_ij²."""

    def tide(i: int, j: int) -> Array:
        return fft.slab_irfftn(potential * (k[i] * k[j]), slabs)

    xx, yy = tide(0, 0), tide(1, 1)
    source = xx * yy
    xx += yy
    xx *= tide(2, 2)
    source += xx
    for i, j in itertools.combinations(range(3), 2):
        source -= np.square(tide(i, j), out=xx)
    return source


def _gradient(potential: Array, k: list[Array], slabs: Slabs) -> Array:
    vectors = np.empty((slabs.thickness, slabs.planes, slabs.planes, 3), potential.real.dtype)
    for axis in range(3):
        vectors[..., axis] = fft.slab_irfftn(potential * (1j * k[axis]), slabs)
    return vectors
