"""Particles that move under gravity, and their files."""

from fastphys.simulation.particles import Particles
from fastphys.simulation.simulation import Simulation
from fastphys.simulation.stepper import StepError

__all__ = ["Particles", "Simulation", "StepError"]
