"""The Fourier modes of a Gaussian random field.

A mode's random numbers are a hash of the seed and its wavevector, so they don't depend on the
size of the grid or on which thread or rank draws them.
"""

import math

import numpy as np

from fastphys._core.arrays import Array, Real
from fastphys._core.jit import jitable
from fastphys._core.slabs import Slabs
from fastphys._core.threads import parallel

_GOLDEN = np.uint64(0x9E3779B97F4A7C15)
_MIX_1, _MIX_2 = np.uint64(0xBF58476D1CE4E5B9), np.uint64(0x94D049BB133111EB)


@jitable
def _mix(bits: np.uint64) -> np.uint64:
    """The output function of SplitMix64 (Steele, Lea & Flood 2014)."""
    bits = (bits ^ (bits >> np.uint64(30))) * _MIX_1
    bits = (bits ^ (bits >> np.uint64(27))) * _MIX_2
    return bits ^ (bits >> np.uint64(31))


@jitable
def _uniform(bits: np.uint64) -> float:
    return (float(bits >> np.uint64(12)) + 0.5) * 2.0**-52


@jitable
def _draw(key: np.uint64, x: int, y: int, z: int) -> tuple[float, float]:
    """A Rayleigh amplitude of unit mean square and a phase; -k has the conjugate of k."""
    sign = -1 if z == 0 and (y < 0 or (y == 0 and x < 0)) else 1
    counter = np.uint64(((sign * z << 21) + sign * y << 21) + sign * x + (1 << 62))
    bits = _mix(key + _GOLDEN * counter)
    return math.sqrt(-math.log(_uniform(bits))), sign * math.tau * _uniform(_mix(bits + _GOLDEN))


@parallel
def _fill_modes(
    start: int,
    stop: int,
    modes: Array,
    amplitudes: Array,
    key: Array,
    fixed: bool,
    turn: float,
    band: int,
    first_y: int,
) -> None:
    n = len(modes)
    for i in range(start, stop):
        for j in range(modes.shape[1]):
            for z in range(modes.shape[2]):
                x, y = i - n * (2 * i > n), first_y + j - n * (2 * (first_y + j) > n)
                if 2 * max(abs(x), abs(y), z) >= band:  # a Nyquist mode has no gradient on a grid
                    modes[i, j, z] = 0
                    continue
                size, phase = _draw(key[0], x, y, z)
                size = (1.0 if fixed else size) * amplitudes[x * x + y * y + z * z]
                phase += turn * (x + y + z)
                modes[i, j, z] = complex(size * math.cos(phase), size * math.sin(phase))


def gaussian_modes(
    slabs: Slabs, amplitudes: Array, seed: int, fixed: bool, offset: float, real: Real, band: int
) -> Array:
    """A slab along ky of the real FFT of a cube, sampled at ``i / n + offset`` of its box.

    `amplitudes` holds the rms of a mode for each whole k², in fundamentals. With `fixed`, every
    mode has exactly that size. There are only those modes that a grid of `band` holds too.
    """
    n = slabs.planes
    modes = np.empty((n, slabs.thickness, n // 2 + 1), np.result_type(real, np.complex64))
    key = np.random.SeedSequence(seed).generate_state(1, np.uint64)
    _fill_modes(
        n,
        5e-8 * modes.size,
        modes,
        amplitudes,
        key,
        fixed,
        math.tau * offset,
        min(n, band),
        slabs.start,
    )
    return modes
