"""Gravity solvers. All have `acceleration`, `potential` and `field`."""

from fastphys.gravity.direct import Direct
from fastphys.gravity.particle_mesh import ParticleMesh
from fastphys.gravity.solver import Solver

__all__ = ["Direct", "ParticleMesh", "Solver"]
