"""PyTorch's convolution layers on the kernels of `fastphys.nn`."""

import math
from collections.abc import Callable
from functools import lru_cache, partial
from itertools import compress
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor, nn
from torch.autograd import forward_ad

from fastphys._core.arrays import Array, Shape
from fastphys._core.inputs import require_kind
from fastphys._core.threads import thread_count, threads
from fastphys.nn import _passes
from fastphys.nn._choices import WINOGRAD, choose_engine
from fastphys.nn._geometry import Problem
from fastphys.nn._options import check_options, convolution, transposed_convolution

__all__ = ["accelerate"]

Model = TypeVar("Model", bound=nn.Module)

#: Below this much work, counted as float32 products, PyTorch's shorter call is the quicker.
_LEAST_WORK, _WORK_A_NUMBER = 3e6, 16
_CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}
_PLAIN = nn.Conv1d, nn.Conv2d, nn.Conv3d


class _Call(NamedTuple):
    problem: Problem
    layout: torch.memory_format  #: channels last if the input or the weights are, as in PyTorch
    original: Callable[..., Tensor]  #: PyTorch's own function of (x, weight, bias)


def _is_ordinary(*tensors: Tensor | None) -> bool:
    """Whether these are plain numbers on the CPU, with nothing that rewrites or records calls."""
    if torch.compiler.is_compiling() or torch._C._is_tracing() or torch.is_autocast_enabled("cpu"):
        return False
    if torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0:
        return False
    given = [tensor for tensor in tensors if tensor is not None]
    return all(
        type(tensor) in (Tensor, nn.Parameter)
        and tensor.is_cpu
        and tensor.dtype is given[0].dtype in (torch.float32, torch.float64)
        and tensor.layout is torch.strided
        and not tensor.is_nested
        and not torch._C._functorch.is_legacy_batchedtensor(tensor)
        for tensor in given
    )


def _numbers(tensor: Tensor) -> Array:
    return tensor.detach().numpy()


def _is_last(tensor: Tensor) -> bool:
    return tensor.ndim > 3 and tensor.stride(1) < tensor.stride(-2)


def _weights(weight: Tensor, problem: Problem) -> Array:
    array = _numbers(weight)
    return array.transpose(0, *range(2, array.ndim), 1) if problem.weights_last else array


def _new(shape: Shape, like: Tensor, call: _Call) -> Tensor:
    return torch.empty(shape, dtype=like.dtype, device=like.device, memory_format=call.layout)


def _limited() -> Any:
    return threads(min(torch.get_num_threads(), thread_count()))


def _output(x: Tensor, weight: Tensor, bias: Tensor | None, call: _Call) -> Tensor:
    out = _new(call.problem.result_shape, x, call)
    offsets = None if bias is None else _numbers(bias)
    with _limited():
        _passes.correlate(
            call.problem, "auto", _numbers(x), _weights(weight, call.problem), offsets, out.numpy()
        )
    return out


def _gradients(
    gradient: Tensor, x: Tensor, weight: Tensor, call: _Call, needs: Any
) -> list[Tensor | None]:
    problem, given = call.problem, _numbers(gradient)
    weights, results = _weights(weight, problem), list[Tensor | None]([None] * 3)
    if needs[0]:
        results[0] = out = _new(x.shape, x, call)
        _passes.input_gradient(problem, "auto", given, weights, out.numpy())
    if needs[1]:
        if problem.axes[0].transposed:
            flat, _ = _passes.weight_gradient(problem.reversed(), "auto", given, _numbers(x))
        else:
            flat, sums = _passes.weight_gradient(problem, "auto", _numbers(x), given)
            results[2] = torch.from_numpy(sums) if needs[2] else None
        laid = torch.from_numpy(flat.reshape(weights.shape))
        results[1] = laid.movedim(-1, 1) if problem.weights_last else laid
    if needs[2] and results[2] is None:
        results[2] = gradient.sum((0, *range(2, gradient.ndim)))
    return results


def _original_gradients(
    gradient: Tensor, inputs: Any, call: _Call, needs: Any
) -> list[Tensor | None]:
    """By PyTorch's kernels, which can be differentiated again."""
    is_recorded = torch.is_grad_enabled()
    with torch.enable_grad(), torch.autocast("cpu", enabled=False):
        # Views, so that an input that was made from another passes nothing on to it here.
        own = [tensor.view_as(tensor) if need else tensor for tensor, need in zip(inputs, needs)]
        wanted, output = list(compress(own, needs)), call.original(*own)
        found = iter(torch.autograd.grad(output, wanted, gradient, create_graph=is_recorded))
    return [next(found) if need else None for need in needs]


class _Convolution(torch.autograd.Function):
    @staticmethod
    def forward(
        context: Any, x: Tensor, weight: Tensor, bias: Tensor | None, call: _Call
    ) -> Tensor:
        context.save_for_backward(x, weight, bias)
        context.call = call
        return _output(x, weight, bias, call)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        inputs, call, needs = context.saved_tensors, context.call, context.needs_input_grad[:3]
        if torch.is_grad_enabled() or not _is_ordinary(gradient):
            return *_original_gradients(gradient, inputs, call, needs), None
        with _limited():
            return *_gradients(gradient, inputs[0], inputs[1], call, needs), None


def _gains(problem: Problem, is_double: bool, is_last: bool, learns: bool) -> bool:
    """Whether our kernels beat PyTorch's, which are at their best on float32 with channels last."""
    numbers = math.prod(problem.result_shape), math.prod(problem.source_shape)
    products = (
        numbers[0] * problem.channels * problem.taps / math.prod(a.phases for a in problem.axes)
    )
    if (products + _WORK_A_NUMBER * sum(numbers)) * 8**is_double < _LEAST_WORK:
        return False
    if is_double or not is_last or choose_engine(problem, "auto", np.float32) == WINOGRAD:
        return True
    is_narrow = min(problem.channels, problem.filters) < 8  # and so its gradients are slow
    return learns and is_narrow and problem.taps > (1 if problem.groups == 1 else 9)


@lru_cache(maxsize=1024)
def _problem_of(
    x: Shape, weight: Shape, settings: Any, extra: Shape | None, weights_last: bool, *traits: bool
) -> Problem | None:
    """None for what PyTorch does better, or should refuse in its own words."""
    try:
        job = tuple(x), tuple(weight), check_options(weight, *settings)
        problem = convolution(*job) if extra is None else transposed_convolution(*job, extra)
    except (ValueError, TypeError):
        return None
    return problem._replace(weights_last=weights_last) if _gains(problem, *traits) else None


def _convolve(
    layer: Any, original: Callable[..., Tensor], extra: Shape | None, *inputs: Any
) -> Tensor:
    """`extra` is a transposed layer's output padding."""
    if not _is_ordinary(*inputs):
        return original(*inputs)
    x, weight, bias = inputs
    batch, weights_last = x if x.ndim == weight.ndim else x[None], _is_last(weight)
    is_last, learns = weights_last or _is_last(batch), torch.is_grad_enabled()
    settings = layer.stride, layer.padding, layer.dilation, layer.groups, layer.padding_mode
    traits = weights_last, x.dtype is torch.float64, is_last, learns
    problem = _problem_of(x.shape, weight.shape, settings, extra, *traits)
    if problem is None or (bias is not None and bias.shape != (problem.groups * problem.filters,)):
        return original(*inputs)
    call = _Call(
        problem, _CHANNELS_LAST[batch.ndim] if is_last else torch.contiguous_format, original
    )
    out = (_Convolution.apply if learns else _output)(batch, weight, bias, call)
    return out if batch is x else out[0]


def _conv_forward(layer: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return _convolve(layer, partial(type(layer)._conv_forward, layer), None, x, weight, bias)


def _transposed_forward(layer: Any, input: Tensor, output_size: list[int] | None = None) -> Tensor:
    ndim, settings = len(layer.stride), (layer.stride, layer.padding)
    extra = tuple(
        layer._output_padding(
            input, output_size, *settings, layer.kernel_size, ndim, layer.dilation
        )
    )
    function = getattr(nn.functional, f"conv_transpose{ndim}d")

    def original(*tensors: Any) -> Tensor:  # torch.compile 2.6 can't trace `Tensor | None`
        return function(*tensors, *settings, extra, layer.groups, layer.dilation)

    return _convolve(layer, original, extra, input, layer.weight, layer.bias)


class ConvTranspose1d(nn.ConvTranspose1d):
    forward = _transposed_forward


class ConvTranspose2d(nn.ConvTranspose2d):
    forward = _transposed_forward


class ConvTranspose3d(nn.ConvTranspose3d):
    forward = _transposed_forward


_TRANSPOSED = {kind.__base__: kind for kind in (ConvTranspose1d, ConvTranspose2d, ConvTranspose3d)}


def accelerate(model: Model) -> Model:
    """Move the model's convolutions, transposed ones too, onto fastphys, in place.

    Parameters, `state_dict` and results stay as they were. Each call that fastphys can't speed up,
    such as one on a GPU, under autocast or in `torch.compile`, goes to PyTorch's own kernel.
    """
    require_kind(model, "model", nn.Module, "a torch.nn.Module")
    inner = [kind._conv_forward for kind in _PLAIN]
    for layer in model.modules():
        if type(layer) in _TRANSPOSED:
            layer.__class__ = _TRANSPOSED[type(layer)]
        elif getattr(type(layer), "_conv_forward", None) in inner:
            # Not by a new class, so that subclasses, lazy layers and parametrisations gain too.
            vars(layer)["_conv_forward"] = partial(_conv_forward, layer)
    return model
