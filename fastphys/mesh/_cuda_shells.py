"""Sums of modes in shells on a GPU, with a thread for each mode."""

import math
from collections.abc import Callable, Iterable
from functools import cache
from typing import Any

import numpy as np

from fastphys._core.arrays import Array, Real, Shape
from fastphys._core.cuda import atomic_add, each
from fastphys._core.device import cupy
from fastphys._core.fft.layout import copies
from fastphys._core.memory import pointer
from fastphys._core.simd import sqrt
from fastphys.mesh._binning import Request, Shells, cross_power, half_cell_turns, mu2, shell_of
from fastphys.mesh._cuda_poisson import in_parts

_MOST_SUMS = 2**20  # in copies of the shells, so that threads seldom wait for the same one


@cache
def _shell_kernel(moments: int) -> Callable[..., None]:
    def add_mode(item: int, fields: Any, tables: Any, axis: int, sums: Array) -> None:
        squares, gains, copies_z, edges, guesses, per_k = tables
        ny, nz = len(gains[1]), len(copies_z)
        x, y, z = item // (ny * nz), item // nz % ny, item % nz
        k2 = squares[0][x], squares[1][y], squares[2][z]
        k, modes = sqrt(k2[0] + (k2[1] + k2[2])), copies_z[z]
        if k >= edges[-2]:
            return
        shell = shell_of(k, guesses[int(k * per_k)], pointer(edges, 0))
        power = cross_power(pointer(fields[0], 0), pointer(fields[1], 0), item)
        power *= 2 * gains[0][x] * gains[1][y] * gains[2][z]  # those along x are for pairs
        total = sums[item % len(sums), shell]
        atomic_add(total, 0, modes)
        atomic_add(total, 1, modes * k)
        for moment in range(moments + 1):
            atomic_add(total, 2 + moment, modes * power)
            power *= mu2(k2[axis], k)

    return each(add_mode)


def sum_shells(
    fields: Iterable[Array], request: Request, shape: Shape, shells: Shells, real: Real
) -> Array:
    """[shell, (modes, k, power, power μ²...)] in the CPU's memory, for a grid of three axes."""
    xp, transforms = cupy(), list[Array]()
    for number, field in enumerate(fields):
        modes = xp.ascontiguousarray(xp.fft.rfftn(field.reshape(shape).astype(real, copy=False)))
        if number % request.shifts:
            for turns in np.ix_(*half_cell_turns(shape, real)):
                modes *= xp.asarray(turns[:, :, : modes.shape[2]])
            transforms[-1] += modes
        else:
            transforms.append(modes)
    size = len(shells.edges), 3 + request.moments
    sums = xp.zeros((min(_MOST_SUMS // math.prod(size) + 1, 256), *size))
    tables = shells.squares, shells.gains, 1.0 * copies(shape[2]), *shells[-3:]
    pair = in_parts(transforms[0]), in_parts(transforms[-1])
    _shell_kernel(request.moments)(transforms[0].size, pair, tables, request.axis, sums)
    return sums.sum(axis=0).get()
