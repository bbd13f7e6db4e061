"""Kernels bound to a geometry, and the care that pixels which aren't ordinary numbers need."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from fastphys._core.arrays import Array, Real, largest, power_of_two
from fastphys._core.device import module_of, on_gpu
from fastphys._core.threads import thread_count
from fastphys.imaging._cuda import GpuPlan
from fastphys.imaging._footprints import footprints
from fastphys.imaging._geometry import Geometry
from fastphys.imaging._plans import plan_for

_PLANS_KEPT = 4
_MOST_MARKS = 16  # for each output, up to which marking footprints is quicker than filtering
#: The range of scales that can't overflow a result whose source's squares were finite.
ORDINARY = 2.0**-40, 2.0**40
#: ``reach(missing, outputs)``: which of so many outputs depend on a missing pixel.
Reach = Callable[[Array, int], Array]
#: ``run(source, target, scale)``, on flat arrays; False if it met a pixel that it can't take.
Runner = Callable[[Array, Array, float], bool]


def restored(values: Array, unit: float, dtype: DTypeLike) -> Array:
    """Values, back in the user's units."""
    working = values.dtype if 2.0**-100 < unit < 2.0**100 else np.float64
    with np.errstate(over="ignore"):
        result = np.multiply(values, unit, dtype=working).astype(dtype, copy=False)
    if not math.isfinite(largest(result)):
        raise ValueError(
            f"the result overflows {result.dtype}; expected other units, or a wider dtype"
        )
    return result


def run_with_care(run: Runner, reach: Reach, source: Array, target: Array, scale: float) -> None:
    """For a source with missing or huge pixels, or a scale that is not `ORDINARY`."""
    missing, known = ~np.isfinite(source), source.copy()
    known[missing] = 0
    if not (ORDINARY[0] < scale < ORDINARY[1] and missing.any() and run(known, target, scale)):
        unit = power_of_two(largest(known))
        run(restored(known, 1 / unit, known.dtype), target, 1.0)
        target[:] = restored(target, scale * unit, target.dtype)
    if missing.any():
        target[reach(missing, len(target))] = np.nan


class Filter:
    """Correlates by kernels [kernel, z, y, x], whose largest value should be near one."""

    def __init__(
        self, geometry: Geometry, kernels: Array, method: str, is_fresh: bool = False
    ) -> None:
        self.geometry = geometry
        self.kernels = kernels
        self._method = method
        self._is_fresh = is_fresh
        self._taps = int(np.count_nonzero(kernels[0] if len(kernels) == 1 else kernels.any(axis=0)))
        self._is_positive = bool(kernels.min() >= 0)
        self._pixels = geometry.planes[0] * math.prod(axis.source for axis in geometry.axes)
        self._ready: dict[Any, Any] = {}

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_ready": {}}

    def _prepare(self, real: Real, size: int, threads: int) -> Any:
        """For so many `threads`, or with none for a GPU."""
        if len(self._ready) >= _PLANS_KEPT:
            self._ready = {}
        if threads:
            terms = size // self._pixels, threads, self._method, self._taps, self._is_fresh
            plan = plan_for(self.geometry, real, *terms)
            ready: Any = plan.run, plan.prepare(self.kernels)
        else:
            ready = GpuPlan.run, GpuPlan(self.geometry, self.kernels, self._method, real)
        self._ready[real, size, threads] = ready
        return ready

    def run(self, source: Array, target: Array, scale: float) -> bool:
        key = source.dtype.type, len(source), 0 if on_gpu(source) else thread_count()
        run, prepared = self._ready.get(key) or self._prepare(*key)
        return run(prepared, self._is_positive, source, target, scale)

    def _footprints(self) -> "Filter":
        """The filter that counts the pixels under taps that are not zero."""
        if (counter := self._ready.get("footprints")) is None:
            geometry = self.geometry
            if geometry.weighting:
                axes = tuple(
                    axis if axis.weights is None else axis._replace(weights=axis.weights > 0)
                    for axis in geometry.axes
                )
                geometry = replace(geometry, axes=axes)
            counter = Filter(geometry, 1.0 * (self.kernels != 0), "auto", self._is_fresh)
            self._ready["footprints"] = counter
        return counter

    def reach(self, missing: Array, outputs: int) -> Array:
        """Which of so many outputs have a missing pixel under a tap that is not zero."""
        is_plain = len(self.geometry.layers) == 1 and not (self.geometry.adds or on_gpu(missing))
        if is_plain and np.count_nonzero(missing) * self.kernels.size < _MOST_MARKS * outputs:
            return footprints(self.geometry, self.kernels[0] != 0, missing, outputs)
        real = np.float32 if self._taps * len(self.kernels) < 10**4 else np.float64
        counts: Array = module_of(missing).empty(outputs, real)
        self._footprints().run(missing.astype(real), counts, 1.0)
        return counts > 0.5
