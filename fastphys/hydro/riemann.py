"""Approximate Riemann solvers for the motion along a face's normal.

A state is (density, velocity, pressure). Every formula gives the same bits, mirrored, when the two
sides change places; `product` and `fma` pin down the rounding where that needs it.
"""

from typing import NamedTuple

from fastphys._core.jit import jitable
from fastphys._core.simd import Lanes, absolute, fma, like, maximum, minimum, product, select, sqrt

State = tuple[Lanes, Lanes, Lanes]
Pair = tuple[Lanes, Lanes]


class Flux(NamedTuple):
    """What crosses a face. The mass from each side carries that side's other velocities along."""

    from_left: Lanes
    from_right: Lanes
    momentum: Lanes
    #: Without the kinetic energy of those other velocities.
    energy: Lanes
    #: Of the gas on the face.
    velocity: Lanes


@jitable
def swept_masses(left: State, right: State, gamma: Lanes) -> Pair:
    """The rates at which the two outer waves pass through mass: ρc, and more in a shock.

    These bounds keep density and pressure positive (Bouchut, Klingenberg & Waagan 2010).
    """
    (rho_l, u_l, p_l), (rho_r, u_r, p_r) = left, right
    z_l, z_r = sqrt(gamma * p_l * rho_l), sqrt(gamma * p_r * rho_r)
    closing, push = maximum(u_l - u_r, 0), (p_l - p_r) / (z_l + z_r)
    steepening = fma(gamma, 0.5, 0.5)
    return (
        fma(steepening * rho_l, closing - minimum(push, 0), z_l),
        fma(steepening * rho_r, closing + maximum(push, 0), z_r),
    )


@jitable
def _energy(state: State, gamma: Lanes) -> Lanes:
    rho, u, p = state
    return fma(like(u, 0.5) * rho * u, u, p * (like(p, 1) / (gamma - like(p, 1))))


@jitable
def contact(left: State, right: State, masses: Pair) -> Pair:
    """The velocity and the pressure between the outer waves."""
    (_, u_l, p_l), (_, u_r, p_r), (m_l, m_r) = left, right, masses
    per_mass, drop, zero = like(m_l, 1) / (m_l + m_r), p_l - p_r, like(m_l, 0)
    u_star = product(product(m_l, u_l) + product(m_r, u_r) + drop, per_mass)
    # From the lower pressure up: exact at a contact, and without cancellation beside a vacuum.
    rise = fma(m_l * m_r, u_l - u_r, absolute(drop) * select(drop > zero, m_r, m_l))
    return u_star, fma(rise, per_mass, minimum(p_l, p_r))


@jitable
def hllc(left: State, right: State, masses: Pair, star: Pair, gamma: Lanes) -> Flux:
    """Three waves, so contacts and shear stay sharp (Toro, Spruce & Speares 1994)."""
    (rho_l, u_l, p_l), (rho_r, u_r, p_r) = left, right
    (m_l, m_r), (u_star, p_star), zero = masses, star, like(u_l, 0)
    rightward = u_star > zero
    rho, u = select(rightward, rho_l, rho_r), select(rightward, u_l, u_r)
    p, m = select(rightward, p_l, p_r), select(rightward, m_l, -m_r)
    supersonic = fma(rho, u, -m) * m > zero
    u_face, p_face = select(supersonic, u, u_star), select(supersonic, p, p_star)
    per_speed = like(m, 1) / fma(rho, u_face - u, m)
    compression, work = m * per_speed, fma(p, u, -(p_face * u_face))
    mass = product(compression * rho, u_face)
    enthalpy = fma(compression, _energy((rho, u, p), gamma), fma(rho * per_speed, work, p_face))
    momentum = fma(mass, u_face, p_face)
    return Flux(maximum(mass, 0), minimum(mass, 0), momentum, product(enthalpy, u_face), u_face)


@jitable
def _hll_side(state: State, wave: Lanes, weight: Lanes, gamma: Lanes) -> tuple[Lanes, ...]:
    rho, u, p = state
    volume, velocity = weight * (u - wave), product(weight, u)
    mass = product(rho, volume)
    return (
        mass,
        fma(mass, u, weight * p),
        fma(_energy(state, gamma), volume, p * velocity),
        velocity,
    )


@jitable
def hll(left: State, right: State, masses: Pair, gamma: Lanes) -> Flux:
    """Two waves, which smear contacts and damp the carbuncle (Harten, Lax & van Leer 1983)."""
    m_l, m_r = masses
    s_l, s_r = minimum(left[1] - m_l / left[0], 0), maximum(right[1] + m_r / right[0], 0)
    per_spread = like(s_l, 1) / (s_r - s_l)
    a = _hll_side(left, s_l, s_r * per_spread, gamma)
    b = _hll_side(right, s_r, -s_l * per_spread, gamma)
    return Flux(a[0], b[0], a[1] + b[1], a[2] + b[2], a[3] + b[3])


@jitable
def carried(flux: Flux, left: Lanes, right: Lanes) -> tuple[Lanes, Lanes]:
    """The flux of momentum across the normal, and twice that of its kinetic energy."""
    a, b = product(flux.from_left, left), product(flux.from_right, right)
    return a + b, product(a, left) + product(b, right)
