"""The Euler equations in one cell.

Cells hold density, pressure and velocity, and take the *changes* that conservation asks for. Total
energy is never stored, so a cold, fast flow does not lose its pressure to rounding.
"""

from fastphys._core.jit import jitable
from fastphys._core.simd import Lanes, absolute, fma, like, maximum, minimum, product
from fastphys.hydro.reconstruction import Rises

#: Beyond this Mach number, truncation errors in the kinetic energy rival the thermal energy.
HYPERSONIC = 20.0


@jitable
def accelerated(
    velocity: Lanes, momentum: Lanes, mass: Lanes, per_density: Lanes
) -> tuple[Lanes, Lanes]:
    """The velocity once `momentum` and `mass` are added, and twice the gain in kinetic energy.

    `per_density` is one over the new density.
    """
    surplus = fma(-velocity, mass, momentum)
    new = fma(surplus, per_density, velocity)
    return new, fma(momentum, velocity, new * surplus)


@jitable
def outruns(rho: Lanes, u: Lanes, p: Lanes, gamma: Lanes, limit: Lanes) -> Lanes:
    """Whether |u| + c passes `limit`, or the state is no gas at all."""
    room = maximum(limit - absolute(u), 0)
    return ~((p > like(p, 0)) & (gamma * p < rho * room * room))


@jitable
def is_steep(p_a: Lanes, p_b: Lanes) -> Lanes:
    """Whether two pressures differ by more than resolved flow would make them."""
    return maximum(p_a, p_b) > like(p_a, 1.5) * minimum(p_a, p_b)


@jitable
def is_cold(rho: Lanes, p: Lanes, gamma: Lanes, fastest: Lanes) -> Lanes:
    """Whether sound is under a tenth of the `fastest` signal in the box.

    The cell's own speed would not do: gas that stands still in a hypersonic flow is squeezed as
    hard as the rest.
    """
    return gamma * p < rho * (like(p, 0.01) * fastest * fastest)


@jitable
def is_torn(rises: Rises, fastest: Lanes) -> Lanes:
    """Whether a velocity jumps, by a tenth of the `fastest` signal, at one of a cell's faces alone.

    That is a shock or a shear layer that has no pressure yet.
    """
    a, b, c, d = absolute(rises[0]), absolute(rises[1]), absolute(rises[2]), absolute(rises[3])
    four, least = like(b, 4), like(b, 0.025) * fastest
    behind = b > four * maximum(maximum(a, c), least)
    return behind | (c > four * maximum(maximum(b, d), least))


@jitable
def is_hollow(behind: Lanes, p: Lanes, ahead: Lanes) -> Lanes:
    """Whether pressure is far below a neighbour's. Unheated, a gap would empty without end."""
    return maximum(behind, ahead) > like(p, 10) * p


@jitable
def adiabatic(
    p: Lanes, p_mid: Lanes, inflow: Lanes, squeeze: Lanes, ratio: Lanes, gamma: Lanes
) -> Lanes:
    """The new pressure from the internal energy alone: the net `inflow` of p, and p dV work."""
    return fma(ratio, fma(product(gamma - like(p, 1), p_mid), squeeze, inflow), p)
