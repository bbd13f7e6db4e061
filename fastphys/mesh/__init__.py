"""Particles on periodic grids: assignment, interpolation and power spectra."""

from fastphys.mesh.assignment import deposit, interpolate
from fastphys.mesh.spectra import Spectrum, power_spectrum

__all__ = ["Spectrum", "deposit", "interpolate", "power_spectrum"]
