"""Writing snapshots in Gadget's HDF5 layout."""

from typing import Any, NamedTuple

import numpy as np

from fastphys._background import Cosmology
from fastphys._background.units import KM_IN_CM, MASS_IN_G, MPC_IN_CM
from fastphys._core.arrays import Array
from fastphys._core.inputs import as_input
from fastphys._core.ranks import Ranks, shared_real
from fastphys._core.slabs import Slabs
from fastphys.simulation.hdf5 import OWN_GROUP
from fastphys.simulation.pieces import mark_spread

_DARK_MATTER = 1  # the type that we write
KPC = 1000.0  # in a Mpc: yt takes lengths as kpc/h, whatever a file says
_ROWS_A_WRITE = 2**20


class Snapshot(NamedTuple):
    positions: Array
    velocities: Array
    masses: Array  #: (N,), or (1,) if all are equal
    ids: Array | None
    box: Any
    time: float


def _alike(snapshot: Snapshot, rows: Slabs) -> tuple[Snapshot, bool]:
    """The ranks' snapshots in one form, and whether one mass serves all particles."""
    ranks, (positions, velocities, masses, ids, box, time) = rows.ranks, snapshot
    real, count = shared_real(ranks, positions), len(positions)
    own = masses[0] if len(masses) == 1 else None, masses.dtype, None if ids is None else ids.dtype
    forms = ranks.gather(own)
    forms = [form for form, size in zip(forms, np.diff(rows.cuts)) if size] or forms[:1]
    mass, *others = {form[0] for form in forms}
    masses = np.broadcast_to(masses, count) if others or mass is None else np.array([mass])
    if kinds := [form[2] for form in forms if form[2] is not None]:
        is_mixed = len(set(kinds)) > 1 or len(kinds) < len(forms)
        ids = np.arange(rows.start, rows.stop) if ids is None else ids
        ids = ids.astype(np.int64 if is_mixed else kinds[0], copy=False)
    masses = masses.astype(np.result_type(*(form[1] for form in forms)), copy=False)
    vectors = as_input(positions, real), as_input(velocities, real)
    alike = Snapshot(*vectors, masses, ids if kinds else None, box, time)
    return alike, not others and mass is not None


def write_snapshot(
    file: Any, snapshot: Snapshot, cosmology: Cosmology | None, ranks: Ranks
) -> None:
    """Write the Gadget groups, and the unscaled particles in our own."""
    rows = Slabs.given(ranks, len(snapshot.positions))
    snapshot, is_one_mass = _alike(snapshot, rows)
    positions, velocities, masses, ids, box, time = snapshot
    count, equal = len(positions), is_one_mass and masses[0] > 0
    length, speed = (KPC, time**-0.5) if cosmology else (1.0, 1.0)
    _write_header(file, snapshot, rows, cosmology, length, masses[0] if equal else 0.0)

    own, group = file[OWN_GROUP], file.create_group(f"PartType{_DARK_MATTER}")
    own.attrs["box"] = () if box is None else box
    own["positions"], own["velocities"], own["masses"] = positions, velocities, masses
    for name, exact, scale in (
        ("Coordinates", "positions", length),
        ("Velocities", "velocities", speed),
    ):
        if scale == 1:
            group[name] = own[exact]  # a link, which takes no room
        else:
            values = getattr(snapshot, exact)
            scaled = group.create_dataset(name, values.shape, values.dtype)
            for start in range(0, count, _ROWS_A_WRITE):
                scaled[start : start + _ROWS_A_WRITE] = (
                    values[start : start + _ROWS_A_WRITE] * scale
                )
    if not equal:
        group["Masses"] = np.zeros(count, np.float32) if is_one_mass else own["masses"]
    if ids is None:
        group["ParticleIDs"] = np.arange(
            rows.start, rows.stop, dtype=np.uint32 if rows.planes < 2**32 else np.uint64
        )
    else:
        own["ids"] = ids
        group["ParticleIDs"] = own["ids"]
    for name, powers in {"Coordinates": (1, -1), "Velocities": (0.5, 0), "Masses": (0, -1)}.items():
        if cosmology and name in group:
            group[name].attrs.update(a_scaling=float(powers[0]), h_scaling=float(powers[1]))
    mark_spread(ranks, own["positions"], own["velocities"], *group.values())


def describe_whole(file: Any) -> None:
    """Make a piece's header that of one file with all the particles."""
    header = file["Header"].attrs
    header.update(NumFilesPerSnapshot=np.int32(1), NumPart_ThisFile=totals_of(header))


def totals_of(header: Any) -> Array:
    high = np.array(header.get("NumPart_Total_HighWord", 0), np.int64)
    return np.array(header["NumPart_Total"], np.int64) + (high << 32)


def _write_header(
    file: Any,
    snapshot: Snapshot,
    rows: Slabs,
    cosmology: Cosmology | None,
    length: float,
    mass: float,
) -> None:
    ours = np.arange(6) == _DARK_MATTER
    count = rows.planes
    shared = {
        "BoxSize": 0.0 if snapshot.box is None else length * np.max(snapshot.box),  # yt needs one
        "Omega0": cosmology.omega_m if cosmology else 0.0,
        "OmegaLambda": 1 - cosmology.omega_m if cosmology else 0.0,
        "OmegaBaryon": cosmology.omega_b if cosmology else 0.0,
        "HubbleParam": cosmology.h if cosmology else 1.0,
    }
    file.create_group("Header").attrs.update(
        shared,
        Time=snapshot.time,
        Redshift=1 / snapshot.time - 1 if cosmology else 0.0,
        NumFilesPerSnapshot=np.int32(rows.ranks.size),
        MassTable=ours * float(mass),
        NumPart_ThisFile=(ours * rows.thickness).astype(np.int64),
        NumPart_Total=(ours * (count % 2**32)).astype(np.uint32),
        NumPart_Total_HighWord=(ours * (count >> 32)).astype(np.uint32),
    )
    parameters = file.create_group("Parameters").attrs
    parameters.update(shared, ComovingIntegrationOn=np.int32(cosmology is not None))
    if cosmology:
        parameters.update(
            UnitLength_in_cm=MPC_IN_CM / KPC,
            UnitMass_in_g=MASS_IN_G,
            UnitVelocity_in_cm_per_s=KM_IN_CM,
        )
