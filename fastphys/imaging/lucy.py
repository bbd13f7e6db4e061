"""Richardson-Lucy deconvolution: the likeliest scene under Poisson noise."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from fastphys._core.arrays import Array
from fastphys._core.inputs import as_flag, require_non_negative
from fastphys._core.memory import store
from fastphys._core.simd import fma, like, maximum, select
from fastphys.imaging._elementwise import at, elementwise, level_at
from fastphys.imaging._problem import Callback, Problem, as_map

_MISSING = -1  # in the data
_MOST_FALL = 0.9  # of a pixel's value, in an accelerated step
_REFRESH = 16  # steps after which the model, which they update, is blurred anew


@elementwise
def _choose_pixels(i: int, data: Array, lit: Array, least: float) -> Any:
    """Mark those with too little light as missing, and turn `lit` into ones for the others."""
    light, counts = at(lit, i), maximum(at(data, i), 0)
    store(data, i, select(light > least, counts, _MISSING))
    store(lit, i, select(light > least, like(light, 1), 0))
    return select(light > least, counts, 0), select(light > least, light, 0)


@elementwise
def _invert(i: int, seen: Array, damping: float) -> Any:
    light = maximum(at(seen, i), 0) + damping
    store(seen, i, like(light, 1) / light)
    return 0.0, 0.0


@elementwise
def _divide(i: int, model: Array, data: Array, sky: Array, ratio: Array, least: float) -> Any:
    store(ratio, i, maximum(at(data, i), 0) / maximum(at(model, i) + level_at(sky, i), least))
    return 0.0, 0.0


@elementwise
def _correct(i: int, x: Array, back: Array, per_seen: Array, damping: float) -> Any:
    store(x, i, at(x, i) * (maximum(at(back, i), 0) + damping) * at(per_seen, i))
    return 0.0, 0.0


@elementwise
def _compare(i: int, x: Array, back: Array, per_seen: Array, old: Array, damping: float) -> Any:
    """Keep the likelihood's gradient in `old` and the plain step in `back`, and multiply them."""
    light = maximum(at(back, i), 0) + damping
    gradient = light - like(light, 1) / at(per_seen, i)
    step, before = at(x, i) * gradient * at(per_seen, i), at(old, i)
    store(old, i, gradient)
    store(back, i, step)
    return gradient * step, before * step


@elementwise
def _aim(i: int, x: Array, step: Array, move: Array, length: float, memory: float) -> Any:
    aimed = fma(at(move, i), memory, at(step, i) * length)
    store(move, i, maximum(aimed, at(x, i) * like(aimed, -_MOST_FALL)))
    return 0.0, 0.0


@elementwise
def _slopes(
    i: int, model: Array, change: Array, data: Array, sky: Array, t: float, least: float
) -> Any:
    """The likelihood's first derivative along a move, and minus its second."""
    counts, q = at(data, i), at(change, i)
    share = q / maximum(fma(q, t, at(model, i)) + level_at(sky, i), least)
    gain = maximum(counts, 0) * share
    return select(counts < like(q, 0), gain, gain - q), gain * share


@elementwise
def _add(i: int, values: Array, change: Array, t: float) -> Any:
    store(values, i, fma(at(change, i), t, at(values, i)))
    return 0.0, 0.0


class _Lucy:
    def __init__(self, problem: Problem, background: Any, initial: Any) -> None:
        self._problem, rounding = problem, float(np.finfo(problem.real).eps)
        sky = as_map(background, "background", problem.op.output_shape, xp=problem.xp)
        require_non_negative(sky, "background")
        self._sky, self._data = problem.level(sky, problem.data_unit), problem.data()
        self._model, self._back = problem.frame(), problem.scene()
        # A pixel that no light can reach says nothing, and its ratio would swamp an FFT.
        lit = problem.blur(problem.scene(1), self._model)
        if not lit.max() > 0:
            raise ValueError("op turns a flat scene dark; expected a PSF with a positive total")
        if problem.known is not None:
            lit[: problem.known.size] *= problem.known.ravel()
        flux, exposure = _choose_pixels(self._data, lit, 30 * rounding * float(lit.max()))
        seen = problem.back(lit, problem.scene())
        # Where the frame sees almost nothing of the scene, rounding would rule the correction.
        self._damping, self._least = 30 * rounding * float(seen.max()) or 1.0, rounding / 100
        self._per_seen = seen
        _invert(seen, self._damping)
        if initial is None:
            self._x = problem.scene(flux / exposure if exposure > 0 else 0)
        else:
            require_non_negative(start := problem.as_initial(initial), "initial")
            self._x = problem.scene(start, problem.scene_unit)

    def plain(self) -> Iterator[Array]:
        problem, x, model = self._problem, self._x, self._model
        while True:
            yield x
            _divide(problem.blur(x, model), self._data, self._sky, model, self._least)
            _correct(x, problem.back(model, self._back), self._per_seen, self._damping)

    def accelerated(self) -> Iterator[Array]:
        """Conjugate gradients, scaled as the plain step is. A step still blurs once each way."""
        yield from (x for _, x in zip(range(2), self.plain()))
        problem, x, model, step = self._problem, self._x, self._model, self._back
        gradient, move, change = problem.scene(), problem.scene(), problem.frame()
        length, last_length, last_size = 2.0, 1.0, 0.0
        while True:
            problem.blur(x, model)
            for _ in range(_REFRESH):
                _divide(model, self._data, self._sky, change, self._least)
                problem.back(change, step)
                size, overlap = _compare(x, step, self._per_seen, gradient, self._damping)
                memory = max(size - overlap, 0) / last_size if last_size else 0.0
                _aim(x, step, move, length, min(memory, 4.0) * length / last_length)
                t = self._best_part(problem.blur(move, change))
                _add(x, move, t)
                _add(model, change, t)
                last_length, last_size = length, size if t else 0.0
                length = min(max(2 * length * t, 1.0), 1e3)
                yield x

    def _best_part(self, change: Array) -> float:
        """How much of a move is likeliest, by Newton's method inside a bracket."""
        low, high, t = 0.0, 0.99 / _MOST_FALL, 0.5
        for _ in range(12):
            slope, bend = _slopes(self._model, change, self._data, self._sky, t, self._least)
            low, high = (t, high) if slope > 0 else (low, t)
            if abs(slope) < 0.05 * t * bend and low < t + slope / bend < high:
                return t + slope / bend
            if high - low < 0.05 * high:
                break
            newton = t + slope / bend if bend > 0 else high
            t = newton if low < newton < high else (low + high) / 2
        return low


def richardson_lucy(
    observed: ArrayLike,
    op: Any,
    *,
    iterations: int = 30,
    accelerate: bool = False,
    background: ArrayLike = 0.0,
    initial: ArrayLike | None = None,
    callback: Callback | None = None,
    progress: bool | None = None,
) -> Array:
    """The non-negative scene x for which ``op(x) + background`` best explains `observed` counts.

    `op` is an imaging operator, or a bare PSF: then the scene goes on beyond the frame, and the
    result is cropped to it. NaN and masked pixels are left out, and negative ones count as zero.
    The start is flat, or `initial`. `accelerate` gets as far in a fraction of the iterations.
    ``callback(estimate)`` runs after each iteration, and stops them by returning True. A bar shows
    on a terminal or in a notebook, unless `progress` says otherwise.
    """
    problem = Problem(observed, op)
    solver = _Lucy(problem, background, initial)
    estimates = solver.accelerated() if as_flag(accelerate, "accelerate") else solver.plain()
    return problem.solve(estimates, iterations, callback, progress)
