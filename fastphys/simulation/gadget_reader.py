"""Reading snapshots in Gadget's HDF5 layout, which AREPO and SWIFT share."""

import math
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np

from fastphys._background.units import KM_IN_CM, MASS_IN_G, MPC_IN_CM
from fastphys._core.arrays import Array, real_of
from fastphys._core.inputs import as_count, as_input
from fastphys._core.ranks import Ranks
from fastphys._core.slabs import Slabs
from fastphys.simulation.gadget import KPC, Snapshot, totals_of
from fastphys.simulation.hdf5 import OWN_GROUP, FilePath, reading
from fastphys.simulation.pieces import slabs_of, whole_save

_PIECE_NAME = re.compile(r"(.*)\.\d+(\.[^.\d][^.]*)")


def read_snapshot(path: FilePath, types: int | Iterable[int] | None, ranks: Ranks) -> Snapshot:
    """This rank's share of the listed types, or of all, in the order of type and then of file."""
    first = whole_save(_first_file(Path(path)), ranks)
    with reading(first) as file:
        if OWN_GROUP in file and "positions" not in file[OWN_GROUP]:
            raise ValueError(f"{first} has gas and no particles; read it with Simulation.load")
        totals = totals_of(file["Header"].attrs)
        wanted = _as_types(types, totals, first)
        if OWN_GROUP in file:
            return _read_own(file[OWN_GROUP], ranks)
        length, speed, mass, time = _conversions(file)
        box = np.squeeze(file["Header"].attrs.get("BoxSize", 0.0)) * length
    ranks.require_memory(40 * int(totals[wanted].sum()), f"reading {first}")

    own = Slabs.even(ranks, int(totals[wanted].sum()))
    starts = dict(zip(wanted, np.cumsum([0, *totals[wanted]]).tolist()))
    parts: dict[int, list[list[Any]]] = {kind: [] for kind in wanted}
    found = dict.fromkeys(wanted, 0)
    for piece in files_of(first):
        with reading(piece) as file:
            for kind in wanted:
                if len(file.get(f"PartType{kind}", ())):
                    ends = (
                        max(end - starts[kind] - found[kind], 0) for end in (own.start, own.stop)
                    )
                    parts[kind].append(_read_type(file, kind, slice(*ends)))
                    found[kind] += len(file[f"PartType{kind}/Coordinates"])
    for kind in wanted:
        if found[kind] != totals[kind]:
            raise ValueError(
                f"{first} has {found[kind]} particles of type {kind}, "
                f"and its header says {totals[kind]}"
            )
    positions, velocities, masses, ids = _join([part for kind in wanted for part in parts[kind]])
    positions *= length
    velocities *= speed
    return Snapshot(positions, velocities, masses * mass, ids, box if box.all() else None, time)


def _read_own(own: Any, ranks: Ranks) -> Snapshot:
    ranks.require_memory(2 * own["positions"].nbytes, f"reading {own.file.filename}")
    rows = slabs_of(own["positions"], ranks).own
    positions, velocities = (as_input(own[name][rows]) for name in ("positions", "velocities"))
    masses = as_input(own["masses"][rows if len(own["masses"]) > 1 else ()])
    ids, box = own["ids"][rows] if "ids" in own else None, own.attrs["box"]
    box = box if np.size(box) else None
    return Snapshot(positions, velocities, masses, ids, box, float(own.attrs["time"]))


def _first_file(path: Path) -> Path:
    """`path` itself, or else a file of which it is the name without its endings."""
    candidates = [path, Path(f"{path}.hdf5"), Path(f"{path}.0.hdf5")]
    return next((candidate for candidate in candidates if candidate.is_file()), path)


def files_of(snapshot: FilePath) -> list[Path]:
    """The files that a snapshot's header counts."""
    with reading(path := _first_file(Path(snapshot))) as file:
        count = int(_number(file, "NumFilesPerSnapshot", 1))
    if count <= 1:
        return [path]
    name = _PIECE_NAME.fullmatch(path.name)
    if name is None:
        raise ValueError(f"{path} is one of {count} files; expected a name like snapshot.0.hdf5")
    pieces = []
    for number in range(count):
        pieces.append(path.with_name(f"{name[1]}.{number}{name[2]}"))
        if not pieces[-1].is_file():
            raise FileNotFoundError(f"{pieces[-1]} is missing, of a snapshot in {count} files")
    return pieces


def _as_types(types: int | Iterable[int] | None, totals: Array, path: Path) -> list[int]:
    present = np.flatnonzero(totals).tolist()
    if types is None:
        return present
    listed = {as_count(t, "types", 0) for t in (types if isinstance(types, Iterable) else [types])}
    if not listed & set(present):
        raise ValueError(f"types is {sorted(listed)}; expected some of {present}, which {path} has")
    return sorted(listed & set(present))


def _number(file: Any, name: str, default: float) -> float:
    """An attribute, in whichever group this code keeps it."""
    for group in "Header", "Parameters", "Units", "Cosmology":
        if group in file and name in file[group].attrs:
            return float(np.ravel(file[group].attrs[name])[0])
    return default


def _conversions(file: Any) -> tuple[float, float, float, float]:
    """The factors for lengths, velocities and masses, and the time or the scale factor."""
    time = _number(file, "Time", 0.0)
    if _number(file, "Cosmological run", 0):  # SWIFT has no factors of h, and peculiar velocities
        length = _number(file, "Unit length in cgs (U_L)", math.nan)
        h = _number(file, "h", math.nan)
        speed = length / _number(file, "Unit time in cgs (U_t)", math.nan) / KM_IN_CM
        mass = _number(file, "Unit mass in cgs (U_M)", math.nan) / MASS_IN_G
        return h * length / MPC_IN_CM, speed, h * mass, _number(file, "Scale-factor", math.nan)
    is_scale_factor = math.isclose(time * (1 + _number(file, "Redshift", -1)), 1, rel_tol=1e-3)
    if not _number(file, "ComovingIntegrationOn", is_scale_factor and _number(file, "Omega0", 0)):
        return 1.0, 1.0, 1.0, time
    length = _nominal(_number(file, "UnitLength_in_cm", MPC_IN_CM / KPC) / MPC_IN_CM)
    speed = _number(file, "UnitVelocity_in_cm_per_s", KM_IN_CM) / KM_IN_CM * math.sqrt(time)
    return length, speed, _nominal(_number(file, "UnitMass_in_g", MASS_IN_G) / MASS_IN_G), time


def _nominal(ratio: float) -> float:
    """Codes differ in the Sun's mass and the parsec by up to 3e-4, and mean the same unit."""
    power = 10.0 ** round(math.log10(ratio)) if ratio > 0 else math.nan
    return power if math.isclose(ratio, power, rel_tol=1e-3) else ratio


def _read_type(file: Any, kind: int, rows: slice) -> list[Any]:
    group = file[f"PartType{kind}"]
    positions, velocities, ids = group["Coordinates"], group["Velocities"], group.get("ParticleIDs")
    masses = next((group[name] for name in ("Masses", "DynamicalMasses") if name in group), None)
    if masses is None:
        masses = np.broadcast_to(file["Header"].attrs["MassTable"][kind], len(positions))
        if len(masses) and not masses[0]:
            raise ValueError(f"{file.filename} has neither Masses nor a MassTable for type {kind}")
    shapes = [
        array.shape for array in (positions, velocities, masses, masses if ids is None else ids)
    ]
    if shapes != [(len(positions), 3)] * 2 + [(len(positions),)] * 2:
        raise ValueError(
            f"{file.filename} has shapes {shapes} for type {kind}; expected N rows each"
        )
    return [None if x is None else x[rows] for x in (positions, velocities, masses, ids)]


def _join(parts: list[list[Any]]) -> tuple[Array, Array, Array, Array | None]:
    parts = [part for part in parts if len(part[0])]
    if not parts:
        return np.empty((0, 3)), np.empty((0, 3)), np.empty(0), None
    positions, velocities, masses, ids = zip(*parts)
    real = np.result_type(*map(real_of, positions))
    equal = all(part.strides == (0,) and part[0] == masses[0][0] for part in masses)
    all_ids = None
    if all(part is not None for part in ids):
        mixed = len({part.dtype.kind for part in ids}) > 1  # NumPy would join those as floats
        all_ids = np.concatenate(ids, dtype=np.uint64 if mixed else None, casting="unsafe")
    return (
        np.concatenate(positions, dtype=real),
        np.concatenate(velocities, dtype=real),
        np.concatenate([masses[0][:1]] if equal else masses, dtype=np.float64),
        all_ids,
    )
