"""What the iterative solvers share: their checked arguments, in units near one."""

import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from fastphys._core.arrays import Array, Shape, power_of_two, require_memory, round_up
from fastphys._core.device import Module, module_of
from fastphys._core.inputs import (
    as_count,
    as_numbers,
    asks_to_stop,
    described,
    require_finite,
    require_kind,
)
from fastphys._core.progress import progress_bar
from fastphys.imaging._elementwise import LANES
from fastphys.imaging._filter import restored
from fastphys.imaging._geometry import lead_of
from fastphys.imaging.operator import Operator, as_image
from fastphys.imaging.psf import PSF

Callback = Callable[[Array], Any]
_ARRAYS = 8  # of each size, at most, that a solver keeps


def filled(image: Array) -> Array:
    """An image with the nearest known pixel in the place of each missing one."""
    from scipy import ndimage

    if not (missing := ~np.isfinite(image)).any():
        return image
    nearest = ndimage.distance_transform_edt(missing, return_distances=False, return_indices=True)
    return image[tuple(nearest)]


def require_known(observed: Array) -> Array:
    """Which pixels are not missing, of which there must be some."""
    if not (known := np.isfinite(observed)).any():
        raise ValueError("observed has only missing pixels; expected some numbers")
    return known


def as_map(
    value: Any, name: str, shape: Shape, known: Array | None = None, xp: Module = np
) -> Array:
    """A number, or an array of `shape`, that is finite wherever the frame is `known`."""
    array = as_numbers(value, name, xp)
    if array.shape not in ((), shape):
        raise ValueError(f"{name} has shape {array.shape}; expected {shape} or one number")
    array = np.where(known, array, 0) if array.ndim and known is not None else array
    require_finite(array, name)
    return array


class Problem:
    """An observed frame and its operator. Arrays are flat, and end in zeros that fill a vector."""

    def __init__(self, observed: Any, op: Any) -> None:
        image = as_image(observed, "observed")
        self.real, self.xp, self._frame = image.dtype.type, module_of(image), ()
        if not isinstance(op, Operator):
            op = self._open(op, image.shape)
        if image.shape != op.output_shape:
            raise ValueError(f"observed has shape {image.shape}; expected {op.output_shape}")
        require_memory(_ARRAYS * sum(op.shape) * image.itemsize, "the deconvolution")
        self.op, self._image = op, image
        low, high = float(image.min()), float(image.max())
        #: Which of the frame's pixels are known, or None if all are.
        self.known = None if math.isfinite(low + high) else require_known(image)
        if self.known is not None:
            self._image = np.where(self.known, image, 0)
            low, high = float(self._image.min()), float(self._image.max())
        self.data_unit = power_of_two(max(high, -low))
        self.scene_unit = self.data_unit / op._unit

    def _open(self, psf: Any, shape: Shape) -> Operator:
        if hasattr(psf, "tocsr") or hasattr(psf, "matvec"):
            raise TypeError(
                f"op is {described(psf)}; expected a PSF array or an imaging operator, "
                "such as SparsePSF"
            )
        if not 1 <= len(shape) <= 3 or not math.prod(shape):
            raise ValueError(f"observed has shape {shape}; expected 1 to 3 axes")
        op = PSF(psf, shape, boundary="open")
        starts = (lead_of(m - n + 1) for n, m in zip(shape, op.input_shape))
        self._frame = tuple(slice(start, start + n) for start, n in zip(starts, shape))  # type: ignore[assignment]
        return op

    def _new(self, shape: Shape, values: Any, unit: float) -> Array:
        size = math.prod(shape)
        array = self.xp.empty(round_up(size, LANES), self.real)
        array[size:] = 0
        if np.ndim(values) == 0:
            array[:size] = float(values) / unit
        elif values.dtype == self.real and 2.0**-100 < unit < 2.0**100:
            np.multiply(values, 1 / unit, out=array[:size].reshape(shape))
        else:
            array[:size] = np.divide(values, unit, dtype=np.float64).ravel()
        return array

    def frame(self, values: Any = 0, unit: float = 1.0) -> Array:
        """A new array of the frame's size."""
        return self._new(self.op.output_shape, values, unit)

    def scene(self, values: Any = 0, unit: float = 1.0) -> Array:
        return self._new(self.op.input_shape, values, unit)

    def data(self) -> Array:
        """The frame, with zeros for missing pixels."""
        return self.frame(self._image, self.data_unit)

    def level(self, values: Array, unit: float) -> Array:
        """A map of the frame; or of one vector, if it is one number."""
        if values.ndim:
            return self.frame(values, unit)
        return self.xp.full(LANES, float(values) / unit, self.real)

    def as_initial(self, value: Any) -> Array:
        """The scene's first estimate. With a bare PSF, one of the frame is continued outwards."""
        shape, value = self.op.input_shape, as_numbers(value, "initial", self.xp)
        if self._frame and value.shape != shape and value.ndim:
            margins = [(part.start, n - part.stop) for part, n in zip(self._frame, shape)]
            value = np.pad(
                as_map(value, "initial", self.op.output_shape, xp=self.xp), margins, "edge"
            )
        return as_map(value, "initial", shape, xp=self.xp)

    def _run(self, adjoint: bool, source: Array, target: Array) -> Array:
        outputs, inputs = self.op.shape[::-1] if adjoint else self.op.shape
        if not self.op._run(adjoint, source[:inputs], target[:outputs], 1.0):
            raise ValueError(
                f"the estimate overflows {self.real.__name__}; expected a background, weights and "
                "an initial image near the scale of observed"
            )
        return target

    def blur(self, scene: Array, out: Array) -> Array:
        return self._run(False, scene, out)

    def back(self, frame: Array, out: Array) -> Array:
        return self._run(True, frame, out)

    def result(self, scene: Array) -> Array:
        values = scene[: self.op.shape[1]].reshape(self.op.input_shape)
        return restored(values[self._frame], self.scene_unit, self.real)

    def solve(
        self,
        estimates: Iterator[Array],
        iterations: int,
        callback: Callback | None,
        progress: bool | None,
    ) -> Array:
        """The estimate after so many steps; the first of `estimates` is the initial one."""
        iterations = as_count(iterations, "iterations", 0)
        require_kind(callback, "callback", Callable | None, "a function")
        with progress_bar(progress) as report:
            scene = next(estimates)
            for done in range(1, iterations + 1):
                scene = next(estimates)
                if report:
                    report(done / iterations, f"iteration {done}")
                if callback and asks_to_stop(callback(self.result(scene))):
                    break
        return self.result(scene)
