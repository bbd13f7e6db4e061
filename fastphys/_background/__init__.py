"""The smooth universe: its expansion, the growth of its perturbations, and their power."""

from fastphys._background.cosmology import Cosmology

__all__ = ["Cosmology"]
