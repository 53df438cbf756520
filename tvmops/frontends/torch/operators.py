"""Each operator in PyTorch's own functions."""

import functools
import math
from collections.abc import Callable
from dataclasses import replace

import torch
from torch.nn import functional

from tvmops.frontends.affine import with_gamma_and_beta
from tvmops.frontends.call import Array, Call, Runner
from tvmops.frontends.matrices import batched_gemm, dot_of_matrices, on_matrices
from tvmops.frontends.torch.tensors import layout_of
from tvmops.ir.tensor import Shape, axis_order, contiguous_strides, dense_strides_like
from tvmops.ops.batchnorm import RUNNING
from tvmops.ops.conv2d import CONV2D

#: Any other subclass may give operators its own meaning.
PLAIN_TYPES = (torch.Tensor, torch.nn.Parameter)
#: By the number of axes.
CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}

_is_transforming = torch._C._are_functorch_transforms_active  # vmap knows no memory formats
FUNCTIONS: dict[str, Runner] = {
    **{
        name: getattr(torch, name) for name in ("abs", "exp", "log", "sqrt", "rsqrt", "erf", "tanh")
    },
    "max": torch.clamp_min,
    "min": torch.clamp_max,
    "sigmoid": torch.sigmoid,
    "relu": torch.relu,
    "silu": functional.silu,
    "gelu": functional.gelu,
    "gelu_tanh": functools.partial(functional.gelu, approximate="tanh"),
}


def native(call: Call) -> Runner:
    return _OPERATORS[call.operator.name](call)


def as_one_gemm(call: Call) -> Runner:
    """As `native`, but certain to call one GEMM or convolution, on the workload's own matrices."""
    if call.operator is CONV2D:
        return native(call)
    assert call.workload
    shapes = call.workload.shapes
    run = native(
        replace(call, shapes=shapes, result_shape=call.operator.result_shape(shapes, call.options))
    )
    return on_matrices(call, run)


def result_strides(call: Call, first: Array) -> Shape:
    shape = call.result_shape
    if call.strides:
        return dense_strides_like(shape, call.strides[0])
    if call.operator.takes_views:
        return contiguous_strides(shape)
    keeps_strides = call.is_elementwise or 1 not in shape  # such an axis may have any
    if shape == call.shapes[0] and call.order != "other" and keeps_strides:
        return tuple(first.stride())
    layout = layout_of(shape, call.dtype, call.order == "channels_last")
    return layout.strides or contiguous_strides(shape)


def _conv2d(call: Call) -> Runner:
    (stride, padding, dilation), groups = call.options.pairs(), call.options.groups

    def channels_first(x: Array, weight: Array, bias: Array = None) -> Array:
        return torch.conv2d(x, weight, bias, stride, padding, dilation, groups)

    def channels_last(x: Array, weight: Array, bias: Array = None) -> Array:
        return channels_first(x.movedim(-1, 1), weight.movedim(-1, 1), bias).movedim(1, -1)

    run = channels_first if call.options.layout == "NCHW" else channels_last
    # PyTorch also takes some slices, and images of one channel, for channels-last.
    return _in_format(call, _activated(call, run), always=True)


def _activated(call: Call, run: Runner) -> Runner:
    activate = FUNCTIONS.get(call.options.activation)
    return (lambda *arrays: activate(run(*arrays))) if activate else run


def _softmax(softmax: Runner, call: Call) -> Runner:
    axis, temperature = call.options.axis, call.options.temperature
    if temperature is None:
        return _in_format(call, lambda x: softmax(x, axis))
    temperature = float(temperature)

    def run(x: Array) -> Array:
        return softmax(x / temperature, axis)

    is_half = call.dtype in ("float16", "bfloat16")
    return _in_format(call, _in_float32(call, run) if is_half else run)


def _in_float32(call: Call, run: Runner) -> Runner:
    return lambda x, *others: _narrowed(call, run(x.float(), *others))


def _narrowed(call: Call, result: Array) -> Array:
    """To a kernel's dtype. Under a GPU's autocast no kernel runs, and float32 is PyTorch's own."""
    is_autocast = call.kind == "cuda" and torch.is_autocast_enabled("cuda")
    return result if is_autocast else result.to(getattr(torch, call.dtype))


def _is_mixed(call: Call) -> bool:
    return bool(call.workload and call.workload.options.float32_parameters)


def _mixing(call: Call, run: Runner) -> Runner:
    """Only on a CPU do layer_norm and group_norm take half precision with float32 parameters."""
    return _in_float32(call, run) if _is_mixed(call) and call.kind != "cpu" else run


def _cross_entropy(call: Call) -> Runner:
    ignored = call.options.ignore_index

    def run(logits: Array, labels: Array) -> Array:
        rows, targets = logits.reshape(-1, logits.size(-1)), labels.reshape(-1).long()
        losses = functional.cross_entropy(rows, targets, reduction="none", ignore_index=ignored)
        return _narrowed(call, losses).view(labels.shape)

    return run


def _attention(call: Call) -> Runner:
    causal, scale = bool(call.options.causal), call.options.scale
    scale, is_grouped = (
        scale if scale is None else float(scale),
        call.shapes[0][1] != call.shapes[1][1],
    )
    order = axis_order(call.result_shape, call.strides[0]) if call.strides else [0, 1, 2, 3]

    def run(q: Array, k: Array, v: Array, mask: Array = None) -> Array:
        if mask is not None:
            mask = _as_sole_mask(mask, q, k, causal)
        is_causal = causal and mask is None
        y = functional.scaled_dot_product_attention(
            q, k, v, mask, is_causal=is_causal, scale=scale, enable_gqa=is_grouped
        )
        return y.permute(order).contiguous().permute([order.index(axis) for axis in range(4)])

    return run


def _as_sole_mask(mask: Array, q: Array, k: Array, causal: bool) -> Array:
    """PyTorch's needs an axis for the queries, and some of its kernels refuse `is_causal` too."""
    mask = mask[(None,) * (4 - mask.ndim)]
    if not causal:
        return mask
    is_later = torch.ones(q.size(2), k.size(2), dtype=torch.bool, device=q.device).triu(1)
    return torch.where(is_later, False if mask.dtype == torch.bool else -math.inf, mask)


def _batchnorm(call: Call) -> Runner:
    """Training updates running statistics, as a module's does, but ones of its own."""
    assert call.workload
    options, where = call.options, torch.device(call.kind, call.index)
    own = {name: torch.ones(call.workload.shapes[0][1], device=where) for name in RUNNING}
    settings = not options.inference, options.momentum, options.eps, torch.backends.cudnn.enabled

    def channels_first(x: Array, *vectors: Array) -> Array:
        given = own | dict(zip(call.names[1:], vectors, strict=True))
        gamma, beta, mean, variance = map(given.get, ["gamma", "beta", *RUNNING])
        return torch.batch_norm(x, gamma, beta, mean, variance, *settings)

    def channels_last(x: Array, *vectors: Array) -> Array:
        return channels_first(x.movedim(-1, 1), *vectors).movedim(1, -1)

    if options.layout == "NCHW":
        return _in_format(call, channels_first)
    return _in_format(call, channels_last, always=True)


def _layernorm(call: Call) -> Runner:
    eps = call.options.eps

    def run(x: Array, gamma: Array, beta: Array) -> Array:
        return torch.layer_norm(x, (x.size(-1),), gamma, beta, eps)

    return _along_axis(call, _mixing(call, run))


def _rmsnorm(call: Call) -> Runner:
    eps = call.options.eps

    def run(x: Array, gamma: Array, _: Array) -> Array:
        width = x.size(-1)
        if isinstance(width, torch.SymInt) and torch.is_grad_enabled() and not x.is_cpu:
            width = int(width)  # PyTorch would pass its backward kernel the symbol's address
        return torch.rms_norm(x, (width,), gamma, eps)

    return _along_axis(call, _in_float32(call, run) if _is_mixed(call) else run)


def _along_axis(call: Call, along_last: Runner) -> Runner:
    axis = call.options.axis

    def along_other(x: Array, gamma: Array, beta: Array) -> Array:
        return along_last(x.movedim(axis, -1), gamma, beta).movedim(-1, axis)

    if axis in (-1, len(call.shapes[0]) - 1):
        return _in_format(call, with_gamma_and_beta(call, along_last))
    return _in_format(call, with_gamma_and_beta(call, along_other), always=True)


def _groupnorm(call: Call) -> Runner:
    groups, eps = call.options.num_groups, call.options.eps

    def normalise(x: Array, gamma: Array, beta: Array) -> Array:
        if gamma is None and beta is not None:
            gamma = torch.ones_like(beta)  # PyTorch's backward fails on beta alone
        if not x.is_contiguous() and (_is_transforming() or _would_crash(x, gamma, beta)):
            x = x.contiguous()
        return torch.group_norm(x, groups, gamma, beta, eps)

    channels_first = _mixing(call, _activated(call, normalise))

    def channels_last(x: Array, gamma: Array, beta: Array) -> Array:
        return channels_first(x.movedim(-1, 1), gamma, beta).movedim(1, -1)

    if call.options.layout == "NCHW":
        return _in_format(call, with_gamma_and_beta(call, channels_first))
    return _in_format(call, with_gamma_and_beta(call, channels_last), always=True)


def _would_crash(x: Array, *parameters: Array) -> bool:
    """PyTorch's channels-last backward on a CPU writes x's gradient even when there is none."""
    trains = any(each is not None and each.requires_grad for each in parameters)
    return trains and x.is_cpu and not x.requires_grad and torch.is_grad_enabled()


def _over_axes(reduce: Runner, call: Call) -> Runner:
    axis = call.options.axis
    return reduce if axis is None else _in_format(call, lambda x: reduce(x, axis))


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
    "dot": lambda call: dot_of_matrices(call, torch.mm),
    "batch_dot": lambda call: batched_gemm(
        call, torch.bmm if len(call.result_shape) == 3 else torch.matmul
    ),
    "dense": lambda call: _activated(call, torch._C._nn.linear),
    "addmm": lambda call: lambda a, b, bias: torch.addmm(bias, a, b),
    "conv2d": _conv2d,
    "attention": _attention,
    "softmax": functools.partial(_softmax, torch.softmax),
    "log_softmax": functools.partial(_softmax, torch.log_softmax),
    "rmsnorm": _rmsnorm,
    "layernorm": _layernorm,
    "groupnorm": _groupnorm,
    "batchnorm": _batchnorm,
    "cross_entropy": _cross_entropy,
    "add": lambda call: torch.add,
    "mul": lambda call: torch.mul,
    "copy": lambda call: torch.clone,
    "sum": functools.partial(_over_axes, torch.sum),
    "mean": functools.partial(_over_axes, torch.mean),
}
