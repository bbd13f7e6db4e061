"""Scalar optics: a microscope's PSF, and the aberrations of a pupil."""

import math

import numpy as np
from numpy.typing import ArrayLike

from fastphys._core.arrays import Array, Shape, require_memory
from fastphys._core.inputs import as_number, as_per_axis, as_shape, refusing_overflow

_MOST_ANGLES = 4000
_SAMPLES_A_WAVE = 200  # of the radial profile, between which it is interpolated


def as_aperture(numerical_aperture: float, refractive_index: float) -> float:
    aperture = as_number(numerical_aperture, "numerical_aperture", positive=True)
    if aperture > refractive_index:
        raise ValueError(
            f"numerical_aperture is {aperture}; expected at most refractive_index, "
            f"{refractive_index}"
        )
    return aperture


@refusing_overflow("the PSF", "a less extreme numerical_aperture and refractive_index")
def widefield_psf(
    shape: int | Shape,
    *,
    spacing: ArrayLike,
    wavelength: float,
    numerical_aperture: float,
    refractive_index: float,
) -> Array:
    """The PSF of an ideal widefield microscope, as (z, y, x) or in focus as (y, x). It sums to one.

    `spacing` is in the order of `shape` and in the unit of the vacuum `wavelength`. The light is
    scalar and the pupil evenly lit, so the focal plane is Airy's pattern; defocus is exact at any
    aperture. The focus is at index ``size // 2``, and values are those at the pixels' centres.
    """
    from scipy import special

    sizes = as_shape(shape)
    if len(sizes) == 1:
        raise ValueError(f"shape is {shape!r}; expected (z, y, x) or (y, x)")
    steps = [
        as_number(h, "spacing", positive=True) for h in as_per_axis(spacing, "spacing", len(sizes))
    ]
    index = as_number(refractive_index, "refractive_index", positive=True)
    widest = math.asin(as_aperture(numerical_aperture, index) / index)
    k = 2 * math.pi * index / as_number(wavelength, "wavelength", positive=True)
    require_memory(16 * math.prod(sizes), f"a PSF of shape {sizes}")
    *depth, y, x = (k * h * (np.arange(n) - n // 2) for n, h in zip(sizes, steps))
    z, radii = depth[0] if depth else np.zeros(1), np.hypot(y[:, None], x)

    turn = radii.max() * widest + np.abs(z).max() * widest * math.sin(widest)  # of the phase
    if not turn < 2 * _MOST_ANGLES:
        raise ValueError(
            f"spacing is {steps} and wavelength {wavelength}, so the PSF is {turn / math.pi:.3g} "
            f"waves across; expected one unit for both, and under {2 * _MOST_ANGLES / math.pi:.0f}"
        )
    nodes, weights = special.roots_legendre(int(turn / 2) + 32)
    angles = (nodes + 1) * widest / 2
    waves = (weights * np.sin(2 * angles))[:, None] * np.exp(1j * np.outer(np.cos(angles), z))
    rings = np.unique(radii)
    if len(rings) > (count := int(rings[-1] * math.sin(widest) / math.pi * _SAMPLES_A_WAVE) + 999):
        rings = np.linspace(0, rings[-1], count)
    parts = np.array_split(rings, len(rings) * len(angles) // 2**22 + 1)
    profiles = np.concatenate([abs(special.j0(np.outer(r, np.sin(angles))) @ waves) for r in parts])
    psf = np.array([np.interp(radii, rings, profile**2) for profile in profiles.T]).reshape(sizes)
    return psf / psf.sum()


def zernike_orders(noll: int) -> tuple[int, int]:
    """The radial and the angular order."""
    n = (math.isqrt(8 * noll - 7) - 1) // 2
    place = noll - n * (n + 1) // 2 - 1  # within its order, from 0
    return n, place + (place + n) % 2


def zernike(noll: int, y: Array, x: Array) -> Array:
    """The polynomial of Noll's index (1976), of unit rms over the unit disc; 4 is defocus."""
    from scipy import special

    n, m = zernike_orders(noll)
    r2, half = y * y + x * x, (n - m) // 2
    radial = (-1) ** half * r2 ** (m / 2) * special.eval_jacobi(half, m, 0, 1 - 2 * r2)
    around = (np.sin if noll % 2 else np.cos)(m * np.arctan2(y, x)) * math.sqrt(2) if m else 1
    return math.sqrt(n + 1) * radial * around
