"""Finite-volume hydrodynamics of an ideal gas."""

from fastphys.hydro.boundaries import Inflow
from fastphys.hydro.exact import exact_riemann
from fastphys.hydro.gas import Gas, Totals

__all__ = ["Gas", "Inflow", "Totals", "exact_riemann"]
