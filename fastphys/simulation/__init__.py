"""Runs of particles and gas, and their files."""

from fastphys.simulation.particles import Particles
from fastphys.simulation.simulation import Simulation

__all__ = ["Particles", "Simulation"]
