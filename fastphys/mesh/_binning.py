"""Which shell of |k| a mode falls in, and what it adds there."""

import math
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from fastphys._core.arrays import Array, Real, Shape
from fastphys._core.device import Module
from fastphys._core.fft.layout import copies
from fastphys._core.jit import jitable
from fastphys._core.memory import Pointer
from fastphys._core.slabs import Slabs
from fastphys.mesh.schemes import window

ON_AN_EDGE = 1e-12  # a mode this close to an edge counts as on it, whatever the rounding


class Request(NamedTuple):
    slabs: Slabs
    xp: Module
    shape: Shape  #: of the whole grid
    lengths: tuple[float, ...]
    order: int  #: of the window
    fields: int  #: two for a cross spectrum
    shifts: int = 1  #: two for each field if they are interlaced
    moments: int = 0  #: the highest power of μ², about `axis`, by which to weigh the power
    axis: int = 2


class Shells(NamedTuple):
    """Tables for binning, with k in fundamentals of the longest side.

    `squares` and `gains` have one for each axis; the gains undo the window and count the modes that
    a term stands for, as `copies_x` does alone.
    """

    squares: tuple[Array, Array, Array]
    gains: tuple[Array, Array, Array]
    copies_x: Array
    step_x: float
    edges: Array  #: from 0 to infinity: the first and last shells catch what is not wanted
    guesses: Array  #: the shell at every multiple of 1 / `per_k`, where its search starts
    per_k: float


@jitable
def cross_power(a: Pointer, b: Pointer, mode: int) -> float:
    real, imaginary = 2 * mode, 2 * mode + 1
    return np.float64(a[real]) * b[real] + np.float64(a[imaginary]) * b[imaginary]


@jitable
def shell_of(k: float, guess: int, edges: Pointer) -> int:
    while k >= edges[guess + 1]:
        guess += 1
    return guess


@jitable
def mu2(along2: float, k: float) -> float:
    """The squared cosine between a mode and the axis."""
    return along2 / max(k * k, 0.25)


@lru_cache(maxsize=2)
def tabulate(shape: Shape, steps: tuple[float, ...], order: int, bins: bytes) -> Shells:
    x, y, z = ((np.rint(np.fft.fftfreq(n) * n) * step) ** 2 for n, step in zip(shape, steps))
    gain_x, gain_y, gain_z = (window(order, n) ** -2 for n in shape)
    edges = np.frombuffer(bins) * (1 - ON_AN_EDGE)
    edges[-1] *= 1 + 2 * ON_AN_EDGE
    edges = np.r_[0, edges.clip(0.5, 1 + math.sqrt(x.max() + y.max() + z.max())), np.inf]
    per_k = min(8.0, 2**20 / edges[-2])
    guesses = np.searchsorted(edges, np.arange(int(edges[-2] * per_k) + 2) / per_k, "right") - 1
    gains, copies_x = (gain_x / 2, gain_y, gain_z), copies(shape[0]).astype(np.float64)
    return Shells((x, y, z), gains, copies_x, steps[0], edges, guesses, per_k)


def half_cell_turns(shape: Shape, real: Real) -> list[Array]:
    """For each axis, the phases that bring back a mesh whose points lie half a cell further."""
    kind = np.result_type(real, np.complex64)
    return [np.exp(-1j * np.pi * np.fft.fftfreq(size)).astype(kind) for size in shape]
