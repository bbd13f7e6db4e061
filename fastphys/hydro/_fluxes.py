"""Loops from a chunk's face states to its fluxes. Face j lies above work cell j."""

from collections.abc import Callable
from functools import cache

from fastphys._core.jit import jitable, subroutine
from fastphys._core.memory import Pointer, load, pointer, prefetch, store
from fastphys._core.simd import Lanes, any_lane, fma, like, select
from fastphys.hydro._layout import (
    BESIDE_SHOCK,
    DENSITY,
    PRESSURE,
    VELOCITY,
    Blocks,
    Scheme,
    Strip,
    Sweep,
    row,
)
from fastphys.hydro.reconstruction import flux_correction
from fastphys.hydro.riemann import Flux, State, carried, hll, hllc


def _face_solver(scheme: Scheme, solver: Callable[..., Flux], masked: bool) -> Callable[..., None]:
    """``solve(work, spacing, gamma, mask)``. The flux of energy takes the row of pressure."""
    width, fields, pitch = scheme.width, scheme.fields, scheme.pitch
    low, high, fluxes, speed, _, _ = scheme.work_rows

    @jitable
    def state(side: Pointer) -> State:
        rho, p = load(side, DENSITY * pitch, width), load(side, PRESSURE * pitch, width)
        return rho, load(side, VELOCITY * pitch, width), p

    @jitable
    def keep(work: Pointer, at: int, value: Lanes, mask: Lanes) -> None:
        store(work, at, select(mask, value, load(work, at, width)) if masked else value)

    @jitable
    def solve(work: Pointer, spacing: int, gamma: float, mask: Lanes) -> None:
        left, right = pointer(work, high), pointer(work, low + spacing)
        below = state(left)
        flux = solver(below, state(right), like(below[0], gamma))
        energy = flux.energy
        for variable in range(VELOCITY + 1, fields):
            at = variable * pitch
            momentum, kinetic = carried(flux, load(left, at, width), load(right, at, width))
            keep(work, fluxes + at, momentum, mask)
            energy = fma(kinetic, 0.5, energy)
        keep(work, fluxes + DENSITY * pitch, flux.from_left + flux.from_right, mask)
        keep(work, fluxes + PRESSURE * pitch, energy, mask)
        keep(work, fluxes + VELOCITY * pitch, flux.momentum, mask)
        keep(work, speed, flux.velocity, mask)

    return solve


@cache
def flux_loop(scheme: Scheme) -> Callable[..., None]:
    """``find_fluxes(strip, sweep, work, upcoming)``. Cell i then lies between fluxes i and
    i + spacing.
    """
    width, fields, halo, pitch = scheme.width, scheme.fields, scheme.halo, scheme.pitch
    is_weno, (_, _, fluxes, _, jumps, _) = scheme.weno, scheme.work_rows
    solve_hllc, solve_hll = _face_solver(scheme, hllc, False), _face_solver(scheme, hll, True)

    @jitable
    def correct(strip: Strip, work: Pointer) -> None:
        """Raise the order of the fluxes' differences, except near a jump."""
        step = strip.spacing
        for j in range(0, strip.count + step, width):
            rough = load(work, jumps + j + 2 * step, width) + load(
                work, jumps + j + 3 * step, width
            )
            for variable in range(fields):
                flux = pointer(work, fluxes + variable * pitch + j)
                here = load(flux, 2 * step, width)
                far = load(flux, 0, width) + load(flux, 4 * step, width)
                near = load(flux, step, width) + load(flux, 3 * step, width)
                store(flux, 0, select(rough > 0, here, here + flux_correction(far, near, here)))

    @subroutine
    def find_fluxes(strip: Strip, sweep: Sweep, work: Pointer, upcoming: Blocks) -> None:
        step, next_block = strip.spacing, upcoming.cells
        count = strip.count + (2 * halo - 1) * step
        for j in range(0, 0 if sweep.hll else count, width):
            solve_hllc(pointer(work, j), step, sweep.gamma, True)
            for variable in range(fields):  # memory is idle while this loop divides
                prefetch(next_block, variable * width)
            next_block = pointer(next_block, upcoming.stride)
        # HLLC lets rows that lie side by side in a shock drift apart: the carbuncle.
        beside = pointer(row(strip, BESIDE_SHOCK), -halo * step)
        for j in range(0, count if sweep.hll or sweep.beside_shock else 0, width):
            marks = load(beside, j, width) + load(beside, j + step, width)
            mask = (like(marks, 1) if sweep.hll else marks) > 0
            if any_lane(mask):
                solve_hll(pointer(work, j), step, sweep.gamma, mask)
        if is_weno:
            correct(strip, work)

    return find_fluxes
