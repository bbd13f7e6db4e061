"""Regularised least squares, by FISTA (Beck & Teboulle 2009) with restarts."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from fastphys._core.arrays import Array, largest, power_of_two, round_up
from fastphys._core.device import require_cpu
from fastphys._core.inputs import as_flag, as_non_negative, require_non_negative
from fastphys._core.jit import jitable
from fastphys._core.memory import store
from fastphys._core.simd import Lanes, fma, like, maximum, minimum, sqrt
from fastphys.imaging._elementwise import LANES, at, elementwise, level_at
from fastphys.imaging._problem import Callback, Problem, as_map

_MOST_INNER = 30  # steps on the total variation, in one of FISTA's


@jitable
def _ahead(new: Array, old: Array, i: int, momentum: float) -> Lanes:
    return fma(at(new, i) - at(old, i), momentum, at(new, i))


@jitable
def _shrunk(x: Lanes, limits: tuple[float, float]) -> Lanes:
    """Towards zero by the l1 term's pull, and no lower than a floor."""
    pull, floor = limits
    return maximum(x - minimum(maximum(x, -pull), pull), floor)


@elementwise
def _residual(
    i: int, out: Array, model: Array, old: Array, data: Array, weights: Array, momentum: float
) -> Any:
    store(out, i, (_ahead(model, old, i, momentum) - at(data, i)) * level_at(weights, i))
    return 0.0, 0.0


@elementwise
def _descend(i: int, new: Array, x: Array, old: Array, gradient: Array, terms: Any) -> Any:
    """A step from the point ahead. The sums are its square, and how far it turns back."""
    momentum, length, limits = terms
    start = _ahead(x, old, i, momentum)
    end = _shrunk(fma(at(gradient, i), -length, start), limits)
    store(new, i, end)
    return (end - start) * (end - start), (start - end) * (end - at(x, i))


@elementwise
def _descend_smoothed(
    i: int, new: Array, x: Array, old: Array, gradient: Array, terms: Any, dual: Any
) -> Any:
    """As `_descend`, with the pull of the total variation's dual field."""
    (momentum, length, limits), (field, _, steps, margin) = terms, dual
    start = _ahead(x, old, i, momentum)
    end = fma(at(gradient, i), -length, start)
    for axis in range(len(steps)):
        place = axis * field.shape[1] + margin + i
        end += at(field, place) - at(field, place - steps[axis])
    end = _shrunk(end, limits)
    store(new, i, end)
    return (end - start) * (end - start), (start - end) * (end - at(x, i))


@elementwise
def _raise_dual(i: int, x: Array, with_room: Array, dual: Any, radius: float) -> Any:
    """A projected step of the dual field (Chambolle 2005). The sum is the duality gap before it."""
    field, inside, steps, margin = dual
    slope2 = size2 = product = like(at(x, i), 0)
    for axis in range(len(steps)):
        place = axis * field.shape[1] + margin + i
        rise = (at(with_room, i + steps[axis]) - at(x, i)) * at(inside, axis * len(x) + i)
        raised = fma(rise, 0.45 / len(steps), at(field, place))
        slope2, product = fma(rise, rise, slope2), fma(rise, at(field, place), product)
        size2 = fma(raised, raised, size2)
        store(field, place, raised)
    shrink = minimum(radius / sqrt(size2), 1)
    for axis in range(len(steps)):
        place = axis * field.shape[1] + margin + i
        store(field, place, at(field, place) * shrink)
    return fma(sqrt(slope2), radius, -product), 0.0


@elementwise
def _curvature(
    i: int, new: Array, model: Array, old: Array, weights: Array, momentum: float
) -> Any:
    """The weighted squares of a step's change to the model, and of the model."""
    change, weight = at(new, i) - _ahead(model, old, i, momentum), level_at(weights, i)
    return weight * change * change, weight * at(new, i) * at(new, i)


class _Fista:
    def __init__(
        self, problem: Problem, tv: float, l1: float, weights: Any, background: Any
    ) -> None:
        self._problem, frame = problem, problem.op.output_shape
        given = as_map(1.0 if weights is None else weights, "weights", frame, problem.known)
        require_non_negative(given, "weights")
        unit = power_of_two(float(given.max()))
        self._weights = problem.level(
            given if problem.known is None else given * problem.known, unit
        )
        self._data = problem.data() - problem.frame(
            as_map(background, "background", frame), problem.data_unit
        )
        self._tv, self._l1 = (x / unit / problem.data_unit / problem.op._unit for x in (tv, l1))
        shape = problem.op.input_shape
        self._margin = round_up(math.prod(shape[1:]), LANES) if tv else 0
        if tv:
            axes = [axis for axis in range(len(shape)) if shape[axis] > 1] or [0]
            places = np.indices(shape, sparse=True)
            inside = np.array(
                [problem.scene(np.broadcast_to(places[a] < shape[a] - 1, shape)) for a in axes]
            )
            field = np.zeros((len(axes), self._margin + inside.shape[1]), problem.real)
            self._dual = (
                field,
                inside,
                np.array([math.prod(shape[a + 1 :]) for a in axes]),
                self._margin,
            )

    def _scene(self, values: Array) -> Array:
        """A copy, with room after it for the neighbours that the total variation reads."""
        return np.concatenate([values, np.zeros(self._margin, values.dtype)])[: len(values)]

    def flat_start(self) -> Array:
        """The flat scene that fits best."""
        problem = self._problem
        lit = problem.blur(problem.scene(1), problem.frame())
        weighted = lit * (self._weights if len(self._weights) == len(lit) else 1)
        size, overlap = (np.multiply(weighted, x).sum(dtype=np.float64) for x in (lit, self._data))
        return problem.scene(
            overlap / size if size > 1e-6 * len(lit) * lit.max() ** 2 > 1e-6 else 0
        )

    def _first_length(self, gradient: Array) -> float:
        """The best step down a gradient, or along a flat scene. Steps only shorten from there."""
        problem = self._problem
        peak = largest(gradient)
        probe = gradient / peak if peak else problem.scene(1)
        change, zeros = problem.blur(probe, problem.frame()), problem.frame()
        bend = _curvature(change, zeros, zeros, self._weights, 0.0)[0]
        return float(np.square(probe).sum(dtype=np.float64)) / bend if bend > 0 else 1.0

    def _step(
        self, scenes: tuple[Array, ...], momentum: float, length: float, floor: float
    ) -> tuple[float, float]:
        terms = momentum, length, (length * self._l1, floor)
        if not self._tv:
            return _descend(*scenes, terms)
        for _ in range(_MOST_INNER):
            sums = _descend_smoothed(*scenes, terms, self._dual)
            gap, _ = _raise_dual(scenes[0], scenes[0].base, self._dual, length * self._tv)
            if gap <= sums[0] / 2:
                break
        return sums

    def estimates(self, start: Array, floor: float) -> Iterator[Array]:
        problem, noise = self._problem, 16 * float(np.finfo(self._problem.real).eps) ** 2
        x, old, new = (self._scene(np.maximum(start, floor)) for _ in range(3))
        model, gradient = problem.blur(x, problem.frame()), problem.scene()
        old_model, new_model, length, age = model.copy(), problem.frame(), 0.0, 0
        while True:
            yield x
            momentum = age / (age + 3)
            _residual(new_model, model, old_model, self._data, self._weights, momentum)
            problem.back(new_model, gradient)
            length = length or self._first_length(gradient)
            while True:
                size, turn = self._step((new, x, old, gradient), momentum, length, floor)
                bend, whole = _curvature(
                    problem.blur(new, new_model), model, old_model, self._weights, momentum
                )
                if not size or length * (bend - noise * whole) <= 1.01 * size:
                    break
                length = max(0.9 * size / bend, length / 2)
            age = 0 if turn > 0 else age + 1
            x, old, new = new, x, old
            model, old_model, new_model = new_model, model, old_model


def deconvolve(
    observed: ArrayLike,
    op: Any,
    *,
    tv: float = 0.0,
    l1: float = 0.0,
    nonnegative: bool = True,
    weights: ArrayLike | None = None,
    iterations: int = 100,
    background: ArrayLike = 0.0,
    initial: ArrayLike | None = None,
    callback: Callback | None = None,
    progress: bool | None = None,
) -> Array:
    """Minimise ½‖√weights (op(x) + background − observed)‖² + tv TV(x) + l1 ‖x‖₁.

    TV is the sum over pixels of the length of the gradient, by forward differences along every
    axis. The start is flat, or `initial`. `op`, missing pixels and `callback` are as for
    `richardson_lucy`.
    """
    require_cpu(observed, "observed", "deconvolve")
    problem = Problem(observed, op)
    floor = 0.0 if as_flag(nonnegative, "nonnegative") else -math.inf
    tv, l1 = as_non_negative(tv, "tv"), as_non_negative(l1, "l1")
    solver = _Fista(problem, tv, l1, weights, background)
    if initial is None:
        start = solver.flat_start()
    else:
        start = problem.scene(problem.as_initial(initial), problem.scene_unit)
    return problem.solve(solver.estimates(start, floor), iterations, callback, progress)
