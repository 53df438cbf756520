"""Each operator in PyTorch's own functions."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.nn import functional

from tvmops.frameworks.affine import with_gamma_and_beta
from tvmops.frameworks.framework import Array, Call, Gradients, Runner
from tvmops.frameworks.matrices import dot_of_matrices, product_of_stacks
from tvmops.ops.conv2d import pairs

#: Any other subclass may give operators its own meaning.
PLAIN_TYPES = (torch.Tensor, torch.nn.Parameter)
#: By the number of axes.
CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}

_own: Any = torch._C._VariableFunctions  # the functions of `torch`, where no patch reaches
_is_transforming = torch._C._are_functorch_transforms_active  # vmap knows no memory formats
ACTIVATIONS: dict[str, Runner] = {
    "relu": torch.relu,
    "silu": functional.silu,
    "gelu": functional.gelu,
    "gelu_tanh": functools.partial(functional.gelu, approximate="tanh"),
}


def native(call: Call) -> Runner:
    return _OPERATORS[call.operator.name](call)


def conv2d_gradients(call: Call) -> Gradients:
    geometry = *pairs(call.options).values(), False, [0, 0], call.options["groups"]
    is_nhwc = call.options["layout"] == "NHWC"

    def gradients(arrays: Mapping[str, Array], needed: Sequence[bool]) -> list[Array]:
        images = [arrays[name] for name in ("dy", "x", "weight")]
        dy, x, weight = (each.movedim(-1, 1) if is_nhwc else each for each in images)
        wanted = [*needed, False][:3]
        found = torch.ops.aten.convolution_backward(dy, x, weight, [len(weight)], *geometry, wanted)
        return [
            each.movedim(1, -1) if is_nhwc and each is not None and each.ndim == 4 else each
            for each in found[: len(needed)]
        ]

    return gradients


def _conv2d(call: Call) -> Runner:
    (stride, padding, dilation), groups = pairs(call.options).values(), call.options["groups"]

    def channels_first(x: Array, weight: Array, bias: Array = None) -> Array:
        return _own.conv2d(x, weight, bias, stride, padding, dilation, groups)

    def channels_last(x: Array, weight: Array, bias: Array = None) -> Array:
        return channels_first(x.movedim(-1, 1), weight.movedim(-1, 1), bias).movedim(1, -1)

    run = channels_first if call.options["layout"] == "NCHW" else channels_last
    # PyTorch also takes some slices, and images of one channel, for channels-last.
    return _in_format(call, _activated(call, run), always=True)


def _activated(call: Call, run: Runner) -> Runner:
    activate = ACTIVATIONS.get(call.options["activation"])
    return (lambda *arrays: activate(run(*arrays))) if activate else run


def _softmax(call: Call) -> Runner:
    axis, temperature = call.options["axis"], call.options["temperature"]
    if temperature is None:
        return _in_format(call, lambda x: _own.softmax(x, axis))
    temperature = float(temperature)

    def in_float32(x: Array) -> Array:
        result = _own.softmax(x.float() / temperature, axis)
        is_autocast = call.kind == "cuda" and torch.is_autocast_enabled("cuda")
        return result if is_autocast else result.to(x.dtype)

    is_half = call.dtype in ("float16", "bfloat16")
    return _in_format(
        call, in_float32 if is_half else lambda x: _own.softmax(x / temperature, axis)
    )


def _layernorm(call: Call) -> Runner:
    (shape, *_), axis, eps = call.shapes, call.options["axis"], call.options["eps"]

    def along_last(x: Array, gamma: Array, beta: Array) -> Array:
        return _own.layer_norm(x, (x.size(-1),), gamma, beta, eps)

    def along_other(x: Array, gamma: Array, beta: Array) -> Array:
        return along_last(x.movedim(axis, -1), gamma, beta).movedim(-1, axis)

    if axis in (-1, len(shape) - 1):
        return _in_format(call, with_gamma_and_beta(call, along_last))
    return _in_format(call, with_gamma_and_beta(call, along_other), always=True)


def _groupnorm(call: Call) -> Runner:
    groups, eps = call.options["num_groups"], call.options["eps"]

    def normalise(x: Array, gamma: Array, beta: Array) -> Array:
        if gamma is None and beta is not None:
            gamma = torch.ones_like(beta)  # PyTorch's backward fails on beta alone
        if not x.is_contiguous() and (_is_transforming() or _would_crash(x, gamma, beta)):
            x = x.contiguous()
        return _own.group_norm(x, groups, gamma, beta, eps)

    channels_first = _activated(call, normalise)

    def channels_last(x: Array, gamma: Array, beta: Array) -> Array:
        return channels_first(x.movedim(-1, 1), gamma, beta).movedim(1, -1)

    if call.options["layout"] == "NCHW":
        return _in_format(call, with_gamma_and_beta(call, channels_first))
    return _in_format(call, with_gamma_and_beta(call, channels_last), always=True)


def _would_crash(x: Array, *parameters: Array) -> bool:
    """PyTorch's channels-last backward on a CPU writes x's gradient even when there is none."""
    trains = any(each is not None and each.requires_grad for each in parameters)
    return trains and x.is_cpu and not x.requires_grad and torch.is_grad_enabled()


def _sum(call: Call) -> Runner:
    axis = call.options["axis"]
    return torch.sum if axis is None else _in_format(call, lambda x: torch.sum(x, axis))


def _in_format(call: Call, run: Runner, always: bool = False) -> Runner:
    """Give the result a kernel's strides: channels-last if the input is, else contiguous."""
    if call.order == "contiguous" and not always:
        return run
    is_channels_last = call.order == "channels_last"
    form = CHANNELS_LAST[len(call.result_shape)] if is_channels_last else torch.contiguous_format

    def run_in_format(*arrays: Array) -> Array:
        result = run(*arrays)
        return result if _is_transforming() else result.contiguous(memory_format=form)

    return run_in_format


_OPERATORS: dict[str, Callable[[Call], Runner]] = {
    "dot": lambda call: dot_of_matrices(call, _own.mm),
    "batch_dot": lambda call: product_of_stacks(
        call, _own.bmm if len(call.result_shape) == 3 else _own.matmul
    ),
    "dense": lambda call: _activated(call, torch._C._nn.linear),
    "addmm": lambda call: lambda a, b, bias: _own.addmm(bias, a, b),
    "conv2d": _conv2d,
    "softmax": _softmax,
    "layernorm": _layernorm,
    "groupnorm": _groupnorm,
    "add": lambda call: torch.add,
    "mul": lambda call: torch.mul,
    "copy": lambda call: torch.clone,
    "sum": _sum,
}
