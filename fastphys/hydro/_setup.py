"""A gas's arguments, checked; and the units in which its numbers are kept."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from fastphys._core.arrays import Array, Real, Shape, require_memory
from fastphys._core.device import Module, module_of
from fastphys._core.inputs import (
    as_choice,
    as_number,
    as_numbers,
    as_sides,
    refuse_entry,
    require_finite,
    require_non_negative,
)
from fastphys._core.ranks import Ranks
from fastphys._core.slabs import require_planes
from fastphys.hydro._layout import DENSITY, PRESSURE, VELOCITY
from fastphys.hydro.boundaries import Boundaries, Inflow, as_boundaries
from fastphys.hydro.exact import as_gamma

_DEFAULT_CFL = 0.8
#: Powers of two. Within the first, a gas keeps the user's units; the second is how far density
#: times pressure may lie from one.
_ORDINARY, _REACH = {np.float32: 8, np.float64: 100}, {np.float32: 112, np.float64: 900}


class Settings(NamedTuple):
    """The keywords of `Gas` that never change."""

    box: tuple[float, ...]
    gamma: float
    boundary: Boundaries
    riemann: str
    reconstruction: str
    cfl: float

    @property
    def inflows(self) -> list[tuple[int, int, Inflow]]:
        """The axis, the side and the state of each."""
        return [
            (axis, end, side)
            for axis, pair in enumerate(self.boundary)
            for end, side in enumerate(pair)
            if isinstance(side, Inflow)
        ]


def as_settings(
    ndim: int,
    species: int,
    box: Any,
    gamma: Any,
    boundary: Any,
    riemann: Any,
    reconstruction: Any,
    cfl: Any,
) -> Settings:
    cfl = _DEFAULT_CFL if cfl is None else as_number(cfl, "cfl")
    if not 0 < cfl <= 1:
        raise ValueError(f"cfl is {cfl}; expected a part of the stable step: above 0, up to 1")
    return Settings(
        as_sides(box, ndim),
        as_gamma(gamma),
        as_boundaries(boundary, ndim, species),
        as_choice(riemann, "riemann", ("hllc", "hll")),
        as_choice(reconstruction, "reconstruction", ("plm", "weno5")),
        cfl,
    )


def as_grid(density: Any, ranks: Ranks) -> Array:
    array = as_numbers(density, "density", module_of(density))
    require_planes(ranks, ranks.sum(len(array) if array.ndim else 1) or ranks.size, "density")
    if not 1 <= array.ndim <= 3 or not array.size:
        planes = ", and a plane or more on each rank" * (ranks.size > 1)
        raise ValueError(f"density has shape {array.shape}; expected a grid of 1 to 3 axes{planes}")
    return array


def require_room(shape: Shape, variables: int, real: Real, reconstruction: str) -> None:
    copies = 3 if reconstruction == "weno5" else 1
    size = 1.03 * copies * variables * math.prod(shape) * np.dtype(real).itemsize
    require_memory(size, f"a gas of shape {shape}")


def _as_field(value: Any, name: str, shape: Shape, xp: Module = np) -> Array:
    """An array that broadcasts to the grid. One with fewer axes could mean any of them."""
    array = as_numbers(value, name, xp)
    fits = array.ndim == len(shape) and all(n in (1, m) for n, m in zip(array.shape, shape))
    if array.ndim and not fits:
        raise ValueError(f"{name} has shape {array.shape}; expected {shape} or one number")
    return array


def _as_components(
    value: Any, name: str, shape: Shape, count: int | None, xp: Module
) -> list[Array]:
    """`count` fields, or any number of them, from an array or from a list that mixes numbers in."""
    is_mixed = isinstance(value, list | tuple) and any(
        hasattr(item, "shape") and item.shape for item in value
    )
    parts = value if is_mixed else as_numbers(value, name, xp)
    if not is_mixed:
        if parts.ndim == 0 or (parts.shape == shape and count in (1, None)):
            parts = [parts] * (count or 1)
        elif parts.ndim not in (1, len(shape) + 1) or len(parts) != (count or len(parts)):
            expected = ", ".join(map(str, (count or "n", *shape)))
            raise ValueError(f"{name} has shape {parts.shape}; expected ({expected}), or numbers")
    if len(parts) != (count or len(parts)):
        raise ValueError(f"{name} has {len(parts)} components; expected {count}")
    return [_as_field(part, f"{name}[{i}]", shape, xp) for i, part in enumerate(parts)]


def as_fields(
    shape: Shape, xp: Module, density: Any, velocity: Any, pressure: Any, scalars: Any
) -> list[Array]:
    """The variables in their order, each in its own dtype and not yet broadcast."""
    density = _as_field(density, "density", shape, xp)
    pressure = _as_field(pressure, "pressure", shape, xp)
    velocities = _as_components(velocity, "velocity", shape, len(shape), xp)
    fractions = [] if scalars is None else _as_components(scalars, "scalars", shape, None, xp)
    return [density, pressure, *velocities, *fractions]


class Units(NamedTuple):
    """Powers of two, so that scaling by them is exact."""

    density: float
    speed: float

    def of(self, variable: int, ndim: int) -> float:
        if variable < VELOCITY:
            return self.density * (self.speed**2 if variable == PRESSURE else 1)
        return self.speed if variable < VELOCITY + ndim else 1.0


def check_and_choose_units(
    fields: Sequence[Array], settings: Settings, real: Real, ranks: Ranks
) -> Units:
    """Units in which speeds are near one, and the products that a flux needs fit `real`."""
    ndim = len(settings.box)
    own = [_checked_range(field, variable, ndim) for variable, field in enumerate(fields)]
    ranges = np.concatenate(ranks.gather(own), axis=1).tolist()
    speeds = [abs(x) for pair in ranges[VELOCITY : VELOCITY + ndim] for x in pair]
    for axis, _, inflow in settings.inflows:
        ranges[DENSITY].append(inflow.density)
        ranges[PRESSURE].append(inflow.pressure)
        speeds += map(abs, inflow._velocity_at(axis, ndim))
    (thin, dense), (soft, stiff) = (np.log2([min(x), max(x)]) for x in ranges[:VELOCITY])
    sound2 = max(stiff - dense, stiff - thin - _REACH[real])
    speed = max(sound2 / 2, math.log2(max(speeds) or 5e-324))
    least, most = thin + soft - 2 * speed, 2 * dense
    exponents = round((least + most) / 4), round(speed)
    if (most - least) / 2 > _REACH[real] or abs(exponents[0]) + 2 * abs(exponents[1]) > 1000:
        raise ValueError(
            f"density from {2**thin:.3g} to {2**dense:.3g}, pressure from {2**soft:.3g} and speeds "
            f"to {2**speed:.3g} span more than {real.__name__} can; expected a narrower range"
        )
    is_ordinary = max(*map(abs, exponents), (most - least) / 12) <= _ORDINARY[real]
    return Units(1.0, 1.0) if is_ordinary else Units(2.0 ** exponents[0], 2.0 ** exponents[1])


def _checked_range(field: Array, variable: int, ndim: int) -> list[float]:
    low, high = float(field.min()), float(field.max())
    if variable < VELOCITY:
        name = "density" if variable == DENSITY else "pressure"
        if not 0 < low <= high < math.inf:
            require_finite(field, name)
            refuse_entry(field, field <= 0, name, "a positive number")
    elif variable >= VELOCITY + ndim:
        if not 0 <= low <= high < 1e30:
            name = f"scalars[{variable - VELOCITY - ndim}]"
            require_non_negative(field, name)
            refuse_entry(field, field >= 1e30, name, "a mass fraction")
    elif not math.isfinite(low + high):
        require_finite(field, f"velocity[{variable - VELOCITY}]")
    return [low, high]


def as_variable(values: Array, variable: int, shape: Shape) -> Array:
    """A variable from a file, checked."""
    field = _as_field(values, f"the gas's variable {variable}", shape, module_of(values))
    _checked_range(field, variable, len(shape))
    return values
