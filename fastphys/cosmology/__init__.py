"""Cosmological runs, in comoving Mpc/h, peculiar km/s and 1e10 Msun/h."""

from fastphys._background import Cosmology
from fastphys.cosmology.runs import simulation

__all__ = ["Cosmology", "simulation"]
