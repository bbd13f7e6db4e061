"""A layer's options, checked, and the `Problem` that they make of an input and weights."""

from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from fastphys._core.arrays import Shape
from fastphys._core.inputs import as_choice, as_count
from fastphys.nn._choices import METHODS, require_method
from fastphys.nn._geometry import Axis, Problem
from fastphys.nn._windows import MODES

_LARGEST_OPTION = 2**31


class Options(NamedTuple):
    stride: Shape
    padding: Shape | str
    dilation: Shape
    groups: int
    mode: int
    method: str


def as_sizes(value: Any, name: str, ndim: int, least: int) -> Shape:
    """A whole number for each axis, from those or from one for all."""
    if type(value) is int and least <= value < _LARGEST_OPTION:
        return (value,) * ndim
    given = value if isinstance(value, tuple | list) or np.ndim(value) else [value]
    if len(given) not in (1, ndim):
        raise ValueError(f"{name} is {value!r}; expected one number or {ndim}")
    sizes = tuple(as_count(size, name, least) for size in given)
    if max(sizes) >= _LARGEST_OPTION:
        raise ValueError(f"{name} is {value!r}; expected under 2^31")
    return sizes * (ndim // len(sizes))


def check_options(
    weight: Shape,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: Any = 1,
    padding_mode: Any = "zeros",
    method: Any = "auto",
) -> Options:
    ndim = len(weight) - 2
    if not 1 <= ndim <= 3 or 0 in weight[2:]:
        raise ValueError(
            f"weight has shape {weight}; expected two axes of channels, and 1 to 3 of taps"
        )
    if isinstance(padding, str):
        padding = "same" if as_choice(padding, "padding", ("same", "valid")) == "same" else 0
    groups = as_count(groups, "groups")
    if weight[0] % groups:
        raise ValueError(
            f"groups is {groups}; expected a divisor of weight's first size, {weight[0]}"
        )
    return Options(
        as_sizes(stride, "stride", ndim, 1),
        padding if isinstance(padding, str) else as_sizes(padding, "padding", ndim, 0),
        as_sizes(dilation, "dilation", ndim, 1),
        groups,
        MODES.index(as_choice(padding_mode, "padding_mode", MODES)),
        as_choice(method, "method", METHODS),
    )


def _batch_of(x: Shape, weight: Shape, channels: int) -> Shape:
    """The shape of `x` as a batch."""
    batch = (1,) * (len(weight) - len(x)) + x
    if len(weight) - len(x) not in (0, 1) or batch[1] != channels:
        sizes = ", ".join(("D", "H", "W")[5 - len(weight) :])
        raise ValueError(
            f"x has shape {x}; expected (N, {channels}, {sizes}) or ({channels}, {sizes}), "
            f"for weight of shape {weight}"
        )
    if 0 in batch[2:]:
        raise ValueError(f"x has shape {x}; expected at least one pixel")
    return batch


@lru_cache(maxsize=512)
def convolution(x: Shape, weight: Shape, options: Options) -> Problem:
    batch, axes = _batch_of(x, weight, weight[1] * options.groups), []
    for i, (size, taps) in enumerate(zip(batch[2:], weight[2:])):
        axis = Axis(size, 0, taps, options.stride[i], options.dilation[i])
        if isinstance(options.padding, str):  # any odd pixel goes to the end
            total = max((size - 1) // axis.stride * axis.stride + axis.span - size, 0)
        else:
            total = 2 * options.padding[i]
        if size + total < axis.span:
            raise ValueError(
                f"x has shape {x}, and so {size + total} pixels with padding along an axis; "
                f"expected at least the {axis.span} that weight spans there"
            )
        axes.append(
            axis._replace(result=(size + total - axis.span) // axis.stride + 1, padding=total // 2)
        )
    problem = Problem(
        batch[0], options.groups, weight[1], weight[0] // options.groups, tuple(axes), options.mode
    )
    require_method(problem, options.method)
    return problem


@lru_cache(maxsize=512)
def transposed_convolution(
    x: Shape, weight: Shape, options: Options, output_padding: Shape
) -> Problem:
    batch, axes = _batch_of(x, weight, weight[0]), []
    if isinstance(options.padding, str):
        raise ValueError("padding is 'same'; expected numbers for a transposed convolution")
    for size, *settings, extra in zip(
        batch[2:], weight[2:], options.stride, options.dilation, options.padding, output_padding
    ):
        axis = Axis(size, 0, *settings)._replace(transposed=True)
        if extra >= max(axis.stride, axis.dilation):
            raise ValueError(
                f"output_padding is {output_padding}; expected less than the stride or the dilation"
            )
        result = (size - 1) * axis.stride + axis.span - 2 * axis.padding + extra
        if result < 1:
            raise ValueError(f"padding is {options.padding}, which leaves no output; expected less")
        axes.append(axis._replace(result=result))
    return Problem(
        batch[0], options.groups, weight[0] // options.groups, weight[1], tuple(axes), options.mode
    )
