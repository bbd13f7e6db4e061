"""L-BFGS (Nocedal 1980). SciPy's spends longer on an image's unknowns than our objective does."""

import math
from collections import deque
from collections.abc import Callable

import numpy as np

from fastphys._core.arrays import Array
from fastphys.imaging._elementwise import dot

_REMEMBERED, _TRIES = 6, 12
_SUFFICIENT = 1e-4  # of the fall that the slope promises

#: A step, the change of the gradient over it, and their product.
_Memory = deque[tuple[Array, Array, float]]


def _direction(gradient: Array, memory: _Memory) -> Array:
    move, shares = -gradient, []
    for step, change, bend in reversed(memory):
        shares.append(dot(step, move) / bend)
        move -= shares[-1] * change
    if memory:
        _, change, bend = memory[-1]
        move *= bend / dot(change, change)
    for step, change, bend in memory:
        move += (shares.pop() - dot(change, move) / bend) * step
    return move


def minimised(
    objective: Callable[[Array], tuple[float, Array]],
    x: Array,
    iterations: int,
    tick: Callable[[], object],
) -> Array:
    """From `x` on. The unknowns should be scaled so that the curvature is near one."""
    memory: _Memory = deque(maxlen=_REMEMBERED)
    (value, gradient), rounding = objective(x), float(np.finfo(x.dtype).eps)
    for _ in range(iterations):
        step = _direction(gradient, memory)
        for _ in range(_TRIES):
            if not (promise := dot(gradient, step)) < -rounding * value:
                return x
            new_value, new_gradient = objective(x + step)
            if new_value <= value + _SUFFICIENT * promise:
                break
            lowest = promise / (2 * (value + promise - new_value))  # of a parabola
            step *= float(np.clip(lowest, 0.1, 0.5)) if math.isfinite(lowest) else 0.1
        else:
            return x
        change = new_gradient - gradient
        if (bend := dot(step, change)) > 0:
            memory.append((step, change, bend))
        x, value, gradient = x + step, new_value, new_gradient
        tick()
    return x
