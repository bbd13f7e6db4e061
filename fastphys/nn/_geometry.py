"""What a pass computes, and how each axis of it maps onto a window of the source."""

import math
from typing import Any, NamedTuple

import numpy as np

from fastphys._core.arrays import Array


class Axis(NamedTuple):
    """Result i takes tap j from the source at ``i * stride + j * dilation - padding``.

    If it is `transposed`, that relation holds with the source and the result exchanged.
    """

    source: int
    result: int
    taps: int = 1
    stride: int = 1
    dilation: int = 1
    padding: int = 0
    transposed: bool = False

    @property
    def span(self) -> int:
        return (self.taps - 1) * self.dilation + 1

    @property
    def is_pointwise(self) -> bool:
        return (self.taps, self.stride, self.padding, self.source) == (1, 1, 0, self.result)

    @property
    def phases(self) -> int:
        """Results that share a position in the source."""
        return min(self.stride, self.result) if self.transposed else 1

    @property
    def pace(self) -> int:
        """Source pixels from one such position to the next."""
        return 1 if self.transposed else self.stride

    def reach(self) -> tuple[Array, Array]:
        """Each tap's phase, and its shift from the position in the source."""
        offsets = np.arange(self.taps) * self.dilation - self.padding
        if not self.transposed:
            return np.zeros(self.taps, np.intp), offsets
        return offsets % self.stride, -(offsets // self.stride)

    def reversed(self) -> "Axis":
        return self._replace(source=self.result, result=self.source, transposed=not self.transposed)


class Problem(NamedTuple):
    """`channels` and `filters` are those of a group, in the source and in the result."""

    images: int
    groups: int
    channels: int
    filters: int
    axes: tuple[Axis, ...]
    mode: int
    weights_last: bool = False  #: whether the second axis of the weights is last in memory

    def reversed(self) -> "Problem":
        """The adjoint, which takes the same weights."""
        axes = tuple(axis.reversed() for axis in self.axes)
        return self._replace(channels=self.filters, filters=self.channels, axes=axes)

    def in_three_axes(self) -> "Problem":
        return self._replace(axes=(Axis(1, 1),) * (3 - len(self.axes)) + self.axes)

    @property
    def source_shape(self) -> tuple[int, ...]:
        return self.images, self.groups * self.channels, *(axis.source for axis in self.axes)

    @property
    def result_shape(self) -> tuple[int, ...]:
        return self.images, self.groups * self.filters, *(axis.result for axis in self.axes)

    @property
    def taps(self) -> int:
        return math.prod(axis.taps for axis in self.axes)

    @property
    def weight_steps(self) -> tuple[int, int, int, int]:
        """From one group to the next, one filter, one channel, and one tap."""
        taps, is_transposed = self.taps, self.axes[-1].transposed
        second = self.filters if is_transposed else self.channels
        inner, tap = (1, second) if self.weights_last else (taps, 1)
        steps = (inner, second * taps) if is_transposed else (second * taps, inner)
        return self.filters * self.channels * taps, *steps, tap


class Runs:
    """The source of `count` positions along an axis, as runs of pixels that are `step` apart.

    Taps share a run if they can, unless they lie so far apart that a run for each is smaller.
    """

    def __init__(self, axis: Axis, step: int) -> None:
        self._shifts, self.step, self.pitch = axis.reach()[1], step, axis.pace // step
        self._low = self._shifts.min()
        self._overhang, self._residues = divmod(self._shifts - self._low, step)
        self._shared, self._apart = len(np.unique(self._residues)), len(np.unique(self._shifts))

    def sizes(self, count: Any) -> tuple[Any, Any]:
        """How many runs there are, and how long."""
        short = (count - 1) * self.pitch + 1
        long = short + self._overhang.max()
        shares = self._shared * long <= self._apart * short
        return np.where(shares, self._shared, self._apart), np.where(shares, long, short)

    def lay(self, count: int) -> tuple[Array, int, Array]:
        """Where each run starts, their length, and each tap's place in all of them."""
        length = int(self.sizes(count)[1])
        shares = length > (count - 1) * self.pitch + 1
        starts, run = np.unique(
            self._low + self._residues if shares else self._shifts, return_inverse=True
        )
        return starts, length, run * length + self._overhang * shares
