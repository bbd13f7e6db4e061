"""Gas in a file: a grid in yt's Gridded Data Format, and its exact state."""

import dataclasses
import json
import uuid
from typing import Any

import numpy as np

from fastphys._background import Cosmology
from fastphys._background.units import KM_IN_CM, MASS_IN_G, MPC_IN_CM
from fastphys._core.ranks import Ranks
from fastphys._core.slabs import require_planes
from fastphys.hydro import Gas, Inflow
from fastphys.hydro._making import exact_variables, facts_of
from fastphys.simulation.hdf5 import OWN_GROUP
from fastphys.simulation.pieces import mark_spread, slabs_of

_BOUNDARY_CODES = {"periodic": 0, "reflect": 1}  # and 2 for an open side


def _names(ndim: int, variables: int) -> list[str]:
    names = ["density", "pressure", *(f"velocity_{axis}" for axis in "xyz"[:ndim])]
    return names + [f"scalar_{i}" for i in range(variables - len(names))]


def _unit(name: str, gas: Gas, cosmology: Cosmology | None) -> str:
    """Cosmological gas is labelled with the physical value of its comoving units."""
    units = {"density": "g/cm**3", "pressure": "erg/cm**3", "velocity": "cm/s", "scalar": "1"}
    if cosmology:
        density = MASS_IN_G / cosmology.h / _length_in_cm(gas, cosmology) ** 3
        scales = {"density": density, "pressure": density * KM_IN_CM**2, "velocity": KM_IN_CM}
        units |= {kind: f"{scale!r}*{units[kind]}" for kind, scale in scales.items()}
    return units[name.partition("_")[0]]


def _length_in_cm(gas: Gas, cosmology: Cosmology) -> float:
    return MPC_IN_CM * gas.time / cosmology.h


def _describe_universe(file: Any, gas: Gas, cosmology: Cosmology) -> None:
    file["simulation_parameters"].attrs.update(
        cosmological_simulation=1,
        current_time=cosmology._age(gas.time) / gas.time,
        current_redshift=1 / gas.time - 1,
        omega_matter=cosmology.omega_m,
        omega_lambda=1 - cosmology.omega_m,
        hubble_constant=cosmology.h,
    )
    length = _length_in_cm(gas, cosmology)
    scales = length, MASS_IN_G / cosmology.h, length / KM_IN_CM
    for name, scale, unit in zip(("length", "mass", "time"), scales, ("cm", "g", "s")):
        file.create_dataset(f"dataset_units/{name}_unit", data=scale).attrs["unit"] = unit


def write_gas(file: Any, gas: Gas, cosmology: Cosmology | None) -> None:
    store, absent = gas._store, 3 - len(gas.shape)
    shape = gas.shape + (1,) * absent
    own, grid = file[OWN_GROUP].create_group("gas"), file.create_group("data/grid_0000000000")
    own.attrs["state"] = json.dumps(facts_of(store), default=dataclasses.asdict)
    own.create_dataset("shocks", data=store.shocks(), compression="gzip", compression_opts=1)
    names = _names(len(gas.shape), store.variables)
    for variable, (name, exact) in enumerate(zip(names, exact_variables(store))):
        own[name] = exact.reshape(shape)
        if store.unit(variable) == 1:
            grid[name] = own[name]  # a link, which takes no room
        else:
            grid[name] = store.read(range(variable, variable + 1)).reshape(shape)
        description = file.create_group(f"field_types/{name}").attrs
        description.update(
            field_name=name, field_units=np.bytes_(_unit(name, gas, cosmology)), staggering=0
        )
    mark_spread(gas._ranks, *own.values(), *grid.values())
    _describe_grid(file, gas, absent)
    if cosmology:
        _describe_universe(file, gas, cosmology)


def _describe_grid(file: Any, gas: Gas, absent: int) -> None:
    shape, sides = gas.shape + (1,) * absent, [side for pair in gas.boundary for side in pair]
    file.create_group("gridded_data_format").attrs.update(
        data_software="fastphys", format_version=1.0
    )
    file.create_group("simulation_parameters").attrs.update(
        dimensionality=len(gas.shape),
        domain_dimensions=gas._store.whole + (1,) * absent,
        domain_left_edge=np.zeros(3),
        domain_right_edge=gas.box + (1.0,) * absent,
        boundary_conditions=[_BOUNDARY_CODES.get(str(side), 2) for side in sides] + [0, 0] * absent,
        current_time=gas.time,
        cosmological_simulation=0,
        field_ordering=0,
        num_ghost_zones=0,
        refine_by=2,
        unique_identifier=uuid.uuid4().hex,
    )
    file.create_group("particle_types")
    file.update(
        grid_dimensions=[shape],
        grid_left_index=[[gas._store.slabs.start, 0, 0]],
        grid_level=[0],
        grid_parent_id=[-1],
        grid_particle_count=[[0]],
    )


def describe_whole(file: Any) -> None:
    """Make the first piece's grid the whole one."""
    file["grid_dimensions"][0] = file["simulation_parameters"].attrs["domain_dimensions"]


def read_gas(own: Any, ranks: Ranks) -> Gas:
    """From the group of the exact state."""
    facts, shocks = json.loads(own.attrs["state"]), own["shocks"]
    require_planes(ranks, len(shocks), "the gas")
    facts["settings"]["boundary"] = [
        [side if isinstance(side, str) else Inflow(**side) for side in pair]
        for pair in facts["settings"]["boundary"]
    ]
    variables = [own[name] for name in _names(shocks.ndim, len(own) - 1)]
    return Gas._restored(facts, variables, shocks, slabs_of(shocks, ranks))
