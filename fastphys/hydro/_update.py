"""The loop from a chunk's fluxes to its new cells."""

from collections.abc import Callable
from functools import cache

from fastphys._core.jit import jitable, subroutine
from fastphys._core.memory import Pointer, load, pointer, store
from fastphys._core.simd import Lanes, fma, lane_bits, like, product, select
from fastphys.hydro import euler
from fastphys.hydro._faces import rises_loader
from fastphys.hydro._layout import (
    DENSITY,
    FAILED,
    PRESSURE,
    VELOCITY,
    Blocks,
    Scheme,
    Strip,
    Sweep,
    row,
    slot,
)


@jitable
def filled_lanes(left: int, width: int) -> int:
    """A bit for each lane of a block that holds one of `left` more cells."""
    return (1 << min(left, width)) - 1


@cache
def _cold_pressure(scheme: Scheme) -> Callable[..., Lanes]:
    width, fields, halo, pitch = scheme.width, scheme.fields, scheme.halo, scheme.pitch
    (low, high, _, speed, _, _), rises = scheme.work_rows, rises_loader(width)

    @jitable
    def through_face(work: Pointer, j: int, step: int) -> tuple[Lanes, Lanes]:
        u, pressures = load(work, speed + j, width), pointer(work, PRESSURE * pitch + j)
        behind, ahead = load(pressures, high, width), load(pressures, low + step, width)
        upwind = select(u > like(u, 0), behind, ahead)
        return u, product(u, upwind)

    @jitable
    def cold_pressure(
        strip: Strip, sweep: Sweep, work: Pointer, i: int, conserving: Lanes, shocked: Lanes
    ) -> Lanes:
        """Dual energy: the pressure from internal energy where gas is cold and smooth."""
        step, j = strip.spacing, i + halo * strip.spacing
        rho, p = load(row(strip, DENSITY), i, width), load(row(strip, PRESSURE), i, width)
        ratio, gamma = like(p, sweep.ratio), like(p, sweep.gamma)
        pressures, fastest = pointer(row(strip, PRESSURE), i), like(p, sweep.hypersonic)
        rough = euler.is_hollow(load(pressures, -step, width), p, load(pressures, step, width))
        for variable in range(VELOCITY, fields):
            rough = rough | euler.is_torn(rises(row(strip, variable), i, step), fastest)
        lost = conserving <= like(p, 0)
        chosen = euler.is_cold(rho, p, gamma, fastest) & (~(shocked | rough) | lost)
        if sweep.desperate:
            chosen = chosen | lost
        u_in, p_in = through_face(work, j - step, step)
        u_out, p_out = through_face(work, j, step)
        faces = pointer(work, PRESSURE * pitch + j)
        p_mid = (load(faces, low, width) + load(faces, high, width)) * like(p, 0.5)
        internal = euler.adiabatic(p, p_mid, p_in - p_out, u_in - u_out, ratio, gamma)
        return select(chosen, internal, conserving)

    return cold_pressure


@cache
def update_loop(scheme: Scheme) -> Callable[..., int]:
    """``update(strip, sweep, work, out)``, which returns a bit for each lane that failed.

    A cell fails if it is no longer gas, or if its waves were too quick for the step.
    """
    width, fields, pitch, ndim = scheme.width, scheme.fields, scheme.pitch, scheme.ndim
    fluxes, cold_pressure = scheme.work_rows[2], _cold_pressure(scheme)
    courant = 0.6 if scheme.weno else 1.02

    @jitable
    def gain(flux: Pointer, variable: int, step: int, ratio: float) -> Lanes:
        at = variable * pitch
        return product(load(flux, at, width) - load(flux, at + step, width), ratio)

    @jitable
    def in_shock(strip: Strip, i: int) -> Lanes:
        u = pointer(row(strip, VELOCITY), i)
        p = pointer(row(strip, PRESSURE), i)
        step = strip.spacing
        converging = load(u, step, width) < load(u, -step, width)
        return converging & euler.is_steep(load(p, -step, width), load(p, step, width))

    @subroutine
    def update(strip: Strip, sweep: Sweep, work: Pointer, out: Blocks) -> int:
        step, ratio, gamma = strip.spacing, sweep.ratio, sweep.gamma
        limit = like(ratio, courant) / ratio
        block, marks, failed = out.cells, pointer(out.marks, sweep.component), 0
        for i in range(0, strip.size, width):
            flux = pointer(work, fluxes + i)
            mass = gain(flux, DENSITY, step, ratio)
            rho = load(row(strip, DENSITY), i, width) + mass
            per_rho, kinetic, u = like(rho, 1) / rho, like(rho, 0), rho
            for variable in range(VELOCITY, fields):
                old = load(row(strip, variable), i, width)
                momentum = gain(flux, variable, step, ratio)
                v, gained = euler.accelerated(old, momentum, mass, per_rho)
                store(block, slot(variable, sweep.component, ndim) * width, v)
                kinetic, u = (gained, v) if variable == VELOCITY else (kinetic + gained, u)
            heat = fma(kinetic, -0.5, gain(flux, PRESSURE, step, ratio))
            p = fma(heat, gamma - like(gamma, 1), load(row(strip, PRESSURE), i, width))
            shocked = in_shock(strip, i)
            if sweep.hypersonic or sweep.desperate:
                p = cold_pressure(strip, sweep, work, i, p, shocked)
            store(block, DENSITY * width, rho)
            store(block, PRESSURE * width, p)
            bad = euler.outruns(rho, u, p, like(p, gamma), like(p, limit))
            if sweep.careful:
                store(row(strip, FAILED), i, select(bad, like(p, 1), 0))
            filled = filled_lanes(strip.size - i, width) & sweep.lanes
            failed, marks[0] = failed | lane_bits(bad) & filled, lane_bits(shocked) & filled
            block, marks = pointer(block, out.stride), pointer(marks, out.mark_stride)
        return failed

    return update
