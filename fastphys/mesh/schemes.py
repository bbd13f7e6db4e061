"""Assignment schemes: the B-splines that share a particle among `order` points on each axis."""

from collections.abc import Callable
from functools import cache
from typing import NamedTuple

import numpy as np

from fastphys._core.arrays import Array, Real
from fastphys._core.inputs import as_choice
from fastphys._core.jit import jitable
from fastphys._core.memory import Pointer, load, pointer
from fastphys._core.simd import Lanes, fma, like, maximum

ORDERS = {"ngp": 1, "cic": 2, "tsc": 3, "pcs": 4}

#: The weight of each point as a polynomial, [power, point], in the particle's fraction of a cell.
_WEIGHTS = {
    1: np.array([[1.0]]),
    2: np.array([[1.0, 0.0], [-1.0, 1.0]]),
    3: np.array([[1, 1, 0], [-2, 2, 0], [1, -2, 1]]) / 2,
    4: np.array([[1, 4, 1, 0], [-3, 0, 3, 0], [3, -6, 3, 0], [-1, 3, -3, 1]]) / 6,
}

#: The four-point difference reaches this far to each side; two points would double CIC's error.
GRADIENT_REACH = 2
_DIFFERENCE = np.array([1, -8, 0, 8, -1])
#: Slopes come out this many times too large. Their coefficients are then whole numbers, which sum
#: to exactly zero, so that a deep, flat potential gives no force.
SLOPE_FACTOR = 72
#: Lanes that hold the slopes of any scheme.
SLOPE_LANES = 8


def order_of(scheme: str) -> int:
    return ORDERS[as_choice(scheme, "scheme", ORDERS)]


def run_lanes(order: int) -> int:
    """Lanes of the vector that holds a scheme's weights, or the run of points that they act on."""
    return 4 if order == 3 else order


class Polynomials(NamedTuple):
    """One polynomial for each point of a stencil, evaluated in two layouts."""

    #: ``of_one(fraction)`` is a vector with a lane for each point.
    of_one: Callable[[float], Lanes]
    #: ``of_many(fractions, point)`` is one point's value for a vector of particles.
    of_many: Callable[[Lanes, int], Lanes]


def _polynomials(table: Array, width: int, real: Real, clip: bool) -> Polynomials:
    degree = len(table) - 1
    coefficients = np.pad(table, ((0, 0), (0, width - table.shape[1]))).astype(real)

    @jitable
    def of_one(fraction: float) -> Lanes:
        total = load(coefficients, degree * width, width)
        for power in range(degree - 1, -1, -1):
            total = fma(total, fraction, load(coefficients, power * width, width))
        return maximum(total, 0) if clip else total

    @jitable
    def of_many(fractions: Lanes, point: int) -> Lanes:
        total = like(fractions, coefficients[degree, point])
        for power in range(degree - 1, -1, -1):
            total = fma(total, fractions, coefficients[power, point])
        return maximum(total, 0) if clip else total

    return Polynomials(of_one, of_many)


@cache
def weights_of(order: int, real: Real) -> Polynomials:
    """The share of each point, in `run_lanes`. Rounding could leave -1e-8 where a curve ends."""
    return _polynomials(_WEIGHTS[order], run_lanes(order), real, clip=order > 2)


@cache
def slopes_of(order: int, real: Real) -> Polynomials:
    """Weights that interpolate the difference of a field, so that no mesh of forces is needed.

    They start `GRADIENT_REACH` points before the scheme's own.
    """
    table = np.array([np.convolve(row, _DIFFERENCE) for row in np.rint(6 * _WEIGHTS[order])])
    return _polynomials(table, SLOPE_LANES, real, clip=False)


@jitable
def neighbours(line: Pointer, at: int, size: int, step: int) -> tuple[Pointer, ...]:
    return (
        pointer(line, ((at - 2) % size - at) * step),
        pointer(line, ((at - 1) % size - at) * step),
        pointer(line, ((at + 1) % size - at) * step),
        pointer(line, ((at + 2) % size - at) * step),
    )


@jitable
def difference(lines: tuple[Pointer, ...], z: int) -> float:
    return fma(lines[2][z] - lines[1][z], 8, lines[0][z] - lines[3][z])


def window(order: int, size: int) -> Array:
    """The scheme's Fourier transform at the frequencies of an axis."""
    return np.sinc(np.fft.fftfreq(size)) ** order


def aliased_power(order: int, size: int) -> Array:
    """The squared `window`, summed over the aliases of each frequency."""
    aliases = np.fft.fftfreq(size) + np.arange(-64, 65)[:, None]
    return (np.sinc(aliases) ** (2 * order)).sum(axis=0)


def difference_response(angle: Array) -> Array:
    """What the four-point difference makes of a wavenumber, in radians a cell."""
    return (
        np.sin(np.outer(angle, np.arange(-GRADIENT_REACH, GRADIENT_REACH + 1))) @ _DIFFERENCE / 12
    )
