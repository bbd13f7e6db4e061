"""What a run writes at each of its outputs."""

import math
from pathlib import Path
from typing import Any

import numpy as np

from fastphys import plot
from fastphys._campaign.config import Table
from fastphys._core.arrays import Array
from fastphys._core.inputs import as_count, as_flag, as_number
from fastphys._core.slabs import require_planes
from fastphys.cosmology import find_halos
from fastphys.hydro import Gas
from fastphys.mesh import ParticleSpectrum, particle_power_spectrum, power_spectrum
from fastphys.simulation import Simulation
from fastphys.simulation.hdf5 import replacing

NO_HALOS = "they can't be found across ranks yet, but find_halos takes a saved snapshot"


class Products:
    """The settings of [output], checked against a simulation before it has run."""

    def __init__(self, settings: Table, run: Simulation, is_periodic: bool) -> None:
        self._wanted = {}
        for kind in "snapshots", "spectra", "halos", "pictures":
            is_boxed, value = kind in ("spectra", "halos"), settings[kind]
            self._wanted[kind] = is_periodic if value is None else as_flag(value, kind)
            if self._wanted[kind] and is_boxed and not is_periodic:
                raise ValueError(f"{kind} is true; expected a periodic solver for that")
        self.leaves_out_halos = self._wanted["halos"] and run._ranks.size > 1
        if self.leaves_out_halos and settings["halos"]:
            raise ValueError(f"halos is true, and {NO_HALOS}; expected false, or one process")
        self._wanted["halos"] &= not self.leaves_out_halos
        if self._wanted["pictures"]:
            plot.require_matplotlib()
        side = max(round(run._ranks.sum(len(run._state.particles)) ** (1 / 3)), 4)
        self._mesh = 2 * side if settings["mesh"] is None else as_count(settings["mesh"], "mesh", 4)
        if self._wanted["spectra"]:
            require_planes(run._ranks, self._mesh, "the mesh of the spectra")
        self._linking = as_number(settings["linking_length"], "linking_length", positive=True)
        self._least = as_count(settings["min_members"], "min_members")

    def write(self, run: Simulation, folder: Path, number: int) -> list[Path]:
        """Write those files of an output that are not there yet, and return them."""
        writers = [
            ("snapshots", "snapshot_{:03}.hdf5", Simulation.save),
            ("spectra", "power_{:03}.txt", self._write_power),
            *([("spectra", "gas_power_{:03}.txt", _write_gas_power)] if run._state.gas else []),
            ("halos", "halos_{:03}.txt", self._write_halos),
            ("pictures", "picture_{:03}.png", self._draw),
        ]
        written = []
        for kind, name, write in writers:
            path = folder / name.format(number)
            if self._wanted[kind] and not run._ranks.on_first(path.exists):
                write(run, path)
                written.append(path)
        return written

    def _spectrum(self, run: Simulation) -> ParticleSpectrum:
        particles = run._state.particles
        return particle_power_spectrum(
            particles.positions,
            particles.masses,
            shape=self._mesh,
            box=run._physics.period or (),
            comm=run._ranks.comm,
        )

    def _write_power(self, run: Simulation, path: Path) -> None:
        found = self._spectrum(run)
        noise = np.full(len(found.k), found.shot_noise)
        _write_table(
            run, path, "k power modes removed_shot_noise", found.k, found.power, found.modes, noise
        )

    def _write_halos(self, run: Simulation, path: Path) -> None:
        found = find_halos(
            run._state.particles, linking_length=self._linking, min_members=self._least
        )
        columns = found.members, found.masses, found.positions, found.velocities
        _write_table(run, path, "members mass x y z vx vy vz", *columns)

    def _draw(self, run: Simulation, path: Path) -> None:
        from matplotlib.figure import Figure

        period, ranks = run._physics.period, run._ranks
        slab = period and (0, period[2] / 8)
        projection = plot._project(run._state.particles, 2, slab, None, ranks)
        layer = _layer(run.gas, run.gas.shape[2] // 16) if run._state.gas else None
        spectrum = self._spectrum(run) if self._wanted["spectra"] else None
        if ranks.rank:
            return
        count = 1 + (layer is not None) + (spectrum is not None)
        figure = Figure(figsize=(5.8 * count, 4.8), layout="constrained")
        axes = list(figure.subplots(1, count, squeeze=False)[0])
        plot._show(axes[0], *projection, {})
        if layer is not None:
            plot.gas_slice(layer, "temperature", ax=axes[1])
        if spectrum is not None:
            plot.power_spectrum(spectrum, ax=axes[-1])
        figure.suptitle(moment(run))
        with replacing(path) as draft:
            figure.savefig(draft, format="png", dpi=110)


def _layer(gas: Gas, z: int) -> Gas:
    """The density and pressure in a layer of cells, from all ranks."""
    fields = (np.concatenate(gas._ranks.gather(x[..., z])) for x in (gas.density, gas.pressure))
    return Gas(next(fields), 0, next(fields), box=gas.box[:2])


def moment(run: Simulation) -> str:
    return f"z = {1 / run.time - 1:.6g}" if run.cosmology else f"t = {run.time:.6g}"


def _write_gas_power(run: Simulation, path: Path) -> None:
    gas = run.gas
    mean = gas.totals().mass / math.prod(gas.box)
    found = power_spectrum(gas.density / mean - 1, box=gas.box, comm=run._ranks.comm)
    _write_table(run, path, "k power modes", found.k, found.power, found.modes)


def _write_table(run: Simulation, path: Path, names: str, *columns: Array) -> None:
    if run._ranks.rank:
        return
    table: Any = np.column_stack(columns)
    with replacing(path) as draft, draft.open("w") as file:
        np.savetxt(file, table, "%.9g", header=f"{moment(run)}\n{names}")
