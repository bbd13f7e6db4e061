"""Fast Numba kernels for physics: gravity, meshes, hydrodynamics and cosmological runs."""

from fastphys import cosmology, gravity, hydro, mesh
from fastphys._core.errors import StepError
from fastphys._core.threads import threads
from fastphys.simulation import Particles, Simulation

__version__ = "0.1.0"
__all__ = [
    "Particles",
    "Simulation",
    "StepError",
    "cosmology",
    "gravity",
    "hydro",
    "mesh",
    "threads",
]
