"""Softening laws: how a pair at squared distance `r2` attracts.

A pair's potential is ``-G m inverse`` and its acceleration ``G m inverse_cube * separation``.
`eps2` is the square of the Plummer-equivalent softening. A law changes Newton's in two places:
it may pad the squared distance that is inverted, and it may replace the result inside a core.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from fastphys._core.arrays import Array
from fastphys._core.jit import jitable
from fastphys._core.simd import Lanes, any_lane, like, select, sqrt

SPLINE_SUPPORT = 2.8  # in softenings, so that the central potential equals Plummer's
#: Its 1 / r in supports, inside half of one and outside, as a polynomial in r; the latter has a
#: term in 1 / r as well.
_INNER = (2.8, 0.0, -16 / 3, 0.0, 9.6, -6.4)
_OUTER = (3.2, 0.0, -32 / 3, 16.0, -9.6, 32 / 15)
_TAIL = 1 / 15
_INNER_PULL, _OUTER_PULL = (tuple(-k * c[k] for k in range(2, 6)) for c in (_INNER, _OUTER))


class Law(NamedTuple):
    padding: Callable[[Lanes], Lanes]
    soften: Callable[[Lanes, Lanes, Lanes, Lanes, float], tuple[Lanes, Lanes]]


@jitable
def _plummer_padding(eps2: Lanes) -> Lanes:
    return eps2


@jitable
def _no_core(
    r2: Lanes, eps2: Lanes, inverse: Lanes, inverse_cube: Lanes, unit: float
) -> tuple[Lanes, Lanes]:
    return inverse, inverse_cube


@jitable
def _no_padding(eps2: Lanes) -> Lanes:
    return like(eps2, 0)


@jitable
def _quintic(u: Lanes, c: tuple[float, ...]) -> Lanes:
    total = like(u, c[4]) + u * like(u, c[5])
    total = like(u, c[2]) + u * (like(u, c[3]) + u * total)
    return like(u, c[0]) + u * (like(u, c[1]) + u * total)


@jitable
def _cubic(u: Lanes, c: tuple[float, ...]) -> Lanes:
    return like(u, c[0]) + u * (like(u, c[1]) + u * (like(u, c[2]) + u * like(u, c[3])))


@jitable
def _spline_core(
    r2: Lanes, eps2: Lanes, inverse: Lanes, inverse_cube: Lanes, unit: float
) -> tuple[Lanes, Lanes]:
    """The cubic spline of Monaghan & Lattanzio (1985). Both results count in `unit`s."""
    h2 = eps2 * like(eps2, SPLINE_SUPPORT**2)
    inside = r2 < h2
    if not any_lane(inside):
        return inverse, inverse_cube
    per_h = like(h2, 1) / sqrt(h2)
    u = sqrt(r2) * per_h
    inner, tail = u < like(u, 0.5), like(u, _TAIL)
    scale = per_h * like(u, 1 / unit)
    depth = select(
        inner,
        scale * _quintic(u, _INNER),
        scale * _quintic(u, _OUTER) - tail * inverse,
    )
    scale *= per_h * per_h
    pull = select(
        inner,
        scale * _cubic(u, _INNER_PULL),
        scale * _cubic(u, _OUTER_PULL) - tail * inverse_cube,
    )
    return select(inside, depth, inverse), select(inside, pull, inverse_cube)


def spline_derivatives(order: int) -> tuple[Array, Array]:
    """[k, power]: r^(2k+1) (d / r dr)^k of the inner part and of the outer, as polynomials in r."""
    factors = np.cumprod([np.ones(7), *(np.arange(-1, 6) - 2 * k for k in range(order))], axis=0)
    return factors * (0.0, *_INNER), factors * (-_TAIL, *_OUTER)


LAWS = {"plummer": Law(_plummer_padding, _no_core), "spline": Law(_no_padding, _spline_core)}


def inverse_distance(law: str, r: Array, softening: float) -> Array:
    """A law's 1 / r, for NumPy."""
    if law == "plummer" or not softening:
        return 1 / np.hypot(r, softening)
    u, polynomial = r / (SPLINE_SUPPORT * softening), np.polynomial.polynomial.polyval
    cores = [polynomial(np.minimum(u, 1), part) for (part,) in spline_derivatives(0)]
    return np.select([u < 0.5, u < 1], cores, 1) / r
