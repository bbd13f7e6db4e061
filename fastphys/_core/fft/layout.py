"""How a mesh lies in memory, and how it is cut into pieces that fit the cache."""

from typing import Protocol

import numpy as np

from fastphys._core.arrays import Array, Real, Shape, aligned_zeros, round_up, spread_out

_PIECE_BYTES = 2**18  # pieces stay in a core's cache, and Python's share stays small
MOST_MESHES = 4  # whose modes are seen together: two fields, each interlaced
#: A column of modes along x has a label: its ky, its kz, and how many columns it stands for. That
#: is two where its mirror image is not stored, and none for padding.
KY, KZ, COPIES = range(3)


def copies(size: int) -> Array:
    """How many modes of a real signal each of the frequencies 0 to size / 2 stands for."""
    return np.where(2 * np.arange(size // 2 + 1) % size, 2, 1)


def label_table(ky: Array, kz: Array, counts: Array) -> Array:
    return np.stack(np.broadcast_arrays(ky, kz, counts), axis=-1, dtype=np.int32).reshape(-1, 3)


class Layout:
    """Each x plane holds its rows of values, and later a complex number for each of `labels`.

    Planes are transformed a `group` at a time, and then columns a `bundle` at a time.
    """

    def __init__(self, shape: Shape, filled: Shape, spare: int, real: Real, labels: Array) -> None:
        self.shape, self.filled, self.real, self.labels = shape, filled, real, labels
        self.complex = np.result_type(real, np.complex64)
        self.row = spread_out(shape[2] + spare)  # odd in cache lines, to spread over the sets
        columns, mode_bytes = len(labels), self.complex.itemsize
        bundles = -(-columns // max(_PIECE_BYTES // (shape[0] * mode_bytes), 32))
        self.bundle = round_up(-(-columns // bundles), 16)
        self.bundles = -(-columns // self.bundle)
        self.plane = spread_out(max(filled[1] * self.row, 2 * self.bundles * self.bundle))
        self.group = min(max(4 * _PIECE_BYTES // (self.plane * mode_bytes), 1), filled[0])

    def view(self, planes: Array, shape: Shape, dtype: Real) -> Array:
        """Each of `planes` as a table. `reshape` would pick its own stride for an axis of one."""
        size = np.dtype(dtype).itemsize
        strides = planes.strides[0], shape[1] * size, size
        return np.ndarray((len(planes), *shape), dtype, planes.data, strides=strides)

    def values(self, planes: Array) -> Array:
        return self.view(planes, (self.filled[1], self.row), self.real)

    def new_rows(self) -> Array:
        """A bundle as [mesh, column, 2 kx + (real, imaginary)], with room for one more mode."""
        return aligned_zeros(
            (MOST_MESHES, self.bundle, spread_out(2 * self.shape[0] + 2)), self.real
        )


class Engine(Protocol):
    """One thread's plans and scratch, made from a `Layout`."""

    rows: Array

    def forward_planes(self, planes: Array) -> None: ...

    def inverse_planes(self, planes: Array) -> None: ...

    def forward_columns(self, planes: Array, first: int, count: int, mesh: int) -> None:
        """Transform a bundle of `count` columns, from `first` on, into ``rows[mesh]``."""

    def inverse_columns(self, planes: Array, first: int, count: int) -> None: ...

    def release(self) -> None:
        """Let go of the last mesh."""
