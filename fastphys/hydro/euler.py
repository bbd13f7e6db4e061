"""The Euler equations in one cell.

Cells hold density, pressure and velocity, and take the *changes* that conservation asks for. Total
energy is never stored, so a cold, fast flow does not lose its pressure to rounding.
"""

from fastphys._core.jit import jitable
from fastphys._core.simd import Lanes, absolute, fma, like, maximum, minimum, product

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
def is_cold(rho: Lanes, p: Lanes, speed2: Lanes, shear2: Lanes) -> Lanes:
    """Whether total energy would spoil the pressure.

    `shear2` is the square of the change in velocity across two cells, which tells where the gas
    stands still in a hypersonic flow.
    """
    return p < rho * fma(speed2, 1 / HYPERSONIC**2, like(p, 4) * shear2)


@jitable
def collides(rises: tuple[Lanes, Lanes, Lanes, Lanes]) -> Lanes:
    """Whether velocity drops at one of a cell's faces alone: a shock that has no pressure yet."""
    a, b, c, d = rises
    behind = b < like(b, -4) * maximum(absolute(a), absolute(c))
    return behind | (c < like(c, -4) * maximum(absolute(b), absolute(d)))


@jitable
def adiabatic(
    p: Lanes, p_mid: Lanes, inflow: Lanes, squeeze: Lanes, ratio: Lanes, gamma: Lanes
) -> Lanes:
    """The new pressure from the internal energy alone: the net `inflow` of p, and p dV work."""
    return fma(ratio, fma(product(gamma - like(p, 1), p_mid), squeeze, inflow), p)
