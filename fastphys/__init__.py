"""Fast Numba kernels for physics: gravity, meshes, hydrodynamics, cosmological runs and imaging."""

import importlib
from types import ModuleType
from typing import TYPE_CHECKING

from fastphys import cosmology, gravity, hydro, mesh
from fastphys._core.errors import StepError
from fastphys._core.threads import threads
from fastphys.simulation import Particles, Simulation

if TYPE_CHECKING:
    from fastphys import imaging

__version__ = "0.1.0"
__all__ = [
    "Particles",
    "Simulation",
    "StepError",
    "cosmology",
    "gravity",
    "hydro",
    "imaging",
    "mesh",
    "threads",
]


def __getattr__(name: str) -> ModuleType:
    if name == "imaging":  # on first use, because SciPy's linear operators are slow to import
        return importlib.import_module("fastphys.imaging")
    raise AttributeError(f"module 'fastphys' has no attribute {name!r}")
