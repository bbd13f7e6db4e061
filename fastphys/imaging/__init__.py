"""PSF operators, deconvolution and phase retrieval."""

from fastphys.imaging.least_squares import deconvolve
from fastphys.imaging.linear import wiener
from fastphys.imaging.lucy import richardson_lucy
from fastphys.imaging.operator import Operator
from fastphys.imaging.optics import widefield_psf
from fastphys.imaging.phase import Retrieval, retrieve_phase
from fastphys.imaging.psf import PSF, convolve
from fastphys.imaging.sparse import SparsePSF
from fastphys.imaging.varying import DepthPSF, VaryingPSF

__all__ = [
    "PSF",
    "DepthPSF",
    "Operator",
    "Retrieval",
    "SparsePSF",
    "VaryingPSF",
    "convolve",
    "deconvolve",
    "retrieve_phase",
    "richardson_lucy",
    "widefield_psf",
    "wiener",
]
