"""A convolution that keeps its weights and its last input."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from fastphys._core.arrays import Array, real_of
from fastphys._core.inputs import as_numbers
from fastphys.nn._options import check_options
from fastphys.nn.functional import as_bias, conv, conv_backward


def _own(array: Array) -> Array:
    return np.array(array, real_of(array), order="C")


class Conv:
    """A layer with its own copies of `weight` and `bias`, and the `options` of `conv`.

    Both are plain arrays, to update in place or replace.
    """

    def __init__(self, weight: ArrayLike, bias: ArrayLike | None = None, **options: Any) -> None:
        self.weight = _own(as_numbers(weight, "weight"))
        check_options(self.weight.shape, **options)
        offsets = as_bias(bias, len(self.weight))
        self.bias = None if offsets is None else _own(offsets)
        self.grad_weight: Array | None = None
        self.grad_bias: Array | None = None
        self._options = options
        self._x: Array | None = None

    def forward(self, x: ArrayLike) -> Array:
        """The output. The layer copies `x`, which may then be changed."""
        x = as_numbers(x, "x")
        output = conv(x, self.weight, self.bias, **self._options)
        self._x = _own(x)
        return output

    def backward(self, grad_output: ArrayLike) -> Array:
        """The gradient of the last `forward`'s input. It sets `grad_weight` and `grad_bias`."""
        if self._x is None:
            raise ValueError("backward came before any forward; expected forward(x) first")
        need = True, True, self.bias is not None
        grad_input, self.grad_weight, self.grad_bias = conv_backward(
            grad_output, self._x, self.weight, need=need, **self._options
        )
        assert grad_input is not None
        return grad_input

    def __repr__(self) -> str:
        options = "".join(f", {name}={value!r}" for name, value in self._options.items())
        return f"<Conv: weight of shape {np.shape(self.weight)}{options}>"
