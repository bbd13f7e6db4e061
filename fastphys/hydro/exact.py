"""The exact solution of the Riemann problem for an ideal gas."""

import math
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from fastphys._core.arrays import Array, narrowed, real_of
from fastphys._core.inputs import as_number, as_numbers, refusing_overflow, require_finite

_State = tuple[float, float, float]


@refusing_overflow("the solution", "a less extreme left, right, speeds and gamma")
def exact_riemann(
    left: ArrayLike, right: ArrayLike, speeds: ArrayLike, *, gamma: float
) -> tuple[Array, Array, Array]:
    """Density, velocity and pressure at x / t = `speeds`, after a jump at x = 0, t = 0.

    `left` and `right` are (density, velocity, pressure). A vacuum may open between them, and one
    of them may be a vacuum, with zero density and pressure; there the velocity is x / t.
    """
    gamma, given = as_gamma(gamma), as_numbers(speeds, "speeds")
    require_finite(given, "speeds")
    first, (rho, u, p) = _as_state(left, "left"), _as_state(right, "right")
    second = rho, -u, p  # mirrored, so that both sides are solved as a left one
    rays = given.astype(np.float64)
    p_star = _star_pressure(first, second, gamma)
    edge, other_edge = (_star_velocity(state, p_star, gamma) for state in (first, second))
    on_left = _sample(first, p_star, edge, rays, gamma)
    on_right = _sample(second, p_star, other_edge, -rays, gamma)
    on_right[1] *= -1
    solution = np.where(rays < edge, on_left, on_right)
    density, velocity, pressure = (narrowed(values, real_of(given)) for values in solution)
    return density, velocity, pressure


def as_gamma(value: Any) -> float:
    """An ideal gas's ratio of specific heats."""
    gamma = as_number(value, "gamma")
    if gamma <= 1:
        raise ValueError(f"gamma is {gamma}; expected more than 1 (1.001 is nearly isothermal)")
    return gamma


def _as_state(value: ArrayLike, name: str) -> _State:
    array = as_numbers(value, name).astype(np.float64)
    if array.shape != (3,):
        raise ValueError(f"{name} has shape {array.shape}; expected (density, velocity, pressure)")
    require_finite(array, name)
    rho, u, p = array.tolist()
    if not (min(rho, p) > 0 or rho == p == 0):
        raise ValueError(f"{name} is {rho, u, p}; expected a positive density and pressure")
    return rho, u, p


def _star_velocity(state: _State, p_star: float, gamma: float) -> float:
    """The velocity behind a left-going shock or rarefaction that ends at `p_star`."""
    rho, u, p = state
    if rho == 0:
        return -math.inf
    if p_star > p:
        mean = ((gamma + 1) * p_star + (gamma - 1) * p) / 2
        return u - (p_star - p) / math.sqrt(rho) / math.sqrt(mean)
    change = math.expm1((gamma - 1) / (2 * gamma) * math.log(p_star / p)) if p_star else -1
    return u - 2 * math.sqrt(gamma * p / rho) / (gamma - 1) * change


def _star_pressure(first: _State, second: _State, gamma: float) -> float:
    from scipy.optimize import brentq

    def overlap(p_star: float) -> float:
        return _star_velocity(first, p_star, gamma) + _star_velocity(second, p_star, gamma)

    low = high = max(first[2], second[2])
    if overlap(1e-300 * high) <= 0:
        return 0.0
    while overlap(high) > 0:
        low, high = high, 4 * high
    if math.isinf((gamma + 1) * high):
        raise OverflowError
    while overlap(low) <= 0:
        low, high = low / 4, low
    return high * brentq(lambda part: overlap(part * high), low / high, 1, xtol=1e-16)


def _sample(state: _State, p_star: float, u_star: float, rays: Array, gamma: float) -> Array:
    """The solution as far as a left state reaches, and vacuum or its star state beyond."""
    rho, u, p = state
    if rho == 0:
        return np.stack([0 * rays, rays, 0 * rays])
    c, ratio, mu = math.sqrt(gamma * p / rho), p_star / p, (gamma - 1) / (gamma + 1)
    if ratio > 1:
        shock = u - c * math.sqrt(((gamma + 1) * ratio + gamma - 1) / (2 * gamma))
        star = rho * (ratio + mu) / (mu * ratio + 1), u_star, p_star
        return np.stack([np.where(rays < shock, *pair) for pair in zip(state, star)])
    # Through the fan, the sound speed falls linearly from the head's to the tail's.
    cooling = np.clip(1 - mu + mu * (u - rays) / c, ratio ** ((gamma - 1) / (2 * gamma)), 1)
    velocity = np.where(cooling > 0, u + 2 * c / (gamma - 1) * (1 - cooling), rays)
    expansion = cooling ** (2 / (gamma - 1))
    return np.stack([rho * expansion, velocity, p * expansion**gamma])
