"""Liger-Kernel and FlagGems as a benchmark's peers.

Their functions are called directly. Neither library is enabled, so ATen stays as it is.
"""

import importlib
import importlib.util
import math
import os
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch

from tvmops.frontends.affine import with_gamma_and_beta
from tvmops.frontends.call import Array, Arrays, Call, Runner
from tvmops.frontends.matrices import batched_gemm, dot_of_matrices
from tvmops.frontends.torch.operators import FUNCTIONS

LIGER, FLAG_GEMS = "Liger-Kernel", "FlagGems"
_TRITON_KIND = "cuda"  # of the devices that their kernels run on

#: From a library's module to its way of computing the call, or None if it has none.
Recipe = Callable[[Any, Call], Runner | None]


def runners(call: Call) -> dict[str, Runner]:
    """By name, of the libraries that are installed and have the call's operator."""
    assert call.workload
    if call.kind != _TRITON_KIND or call.operator.is_custom or call.workload.is_fused:
        return {}
    found = {}
    for name, (module, recipes) in _LIBRARIES.items():
        recipe = recipes.get(call.operator.name)
        if recipe and importlib.util.find_spec(module.partition(".")[0]):
            found[name] = _runner(module, recipe, call)
    return {name: run for name, run in found.items() if run}


def _runner(module: str, recipe: Recipe, call: Call) -> Runner | None:
    os.environ.pop("USE_C_EXTENSION", None)  # with it, importing FlagGems replaces ATen's kernels
    try:
        run = recipe(importlib.import_module(module), call)
    except Exception as error:  # such as a missing Triton, which is reported as any failed call
        return partial(_fail, error)
    activate = FUNCTIONS.get(getattr(call.options, "activation", None) or "")
    return (lambda *arrays: activate(run(*arrays))) if run and activate else run


def _fail(error: Exception, *arrays: Array) -> Array:
    raise error


def _is_along_last_axis(call: Call) -> bool:
    return call.options.axis in (-1, len(call.shapes[0]) - 1)


def _liger_softmax(liger: Any, call: Call) -> Runner | None:
    return liger.liger_softmax if _is_along_last_axis(call) else None


def _liger_layernorm(liger: Any, call: Call) -> Runner | None:
    if not (_is_along_last_axis(call) and call.options.gamma and call.options.beta):
        return None
    return lambda x, gamma, beta: liger.liger_layer_norm(x, gamma, beta, call.options.eps)


def _liger_rmsnorm(liger: Any, call: Call) -> Runner | None:
    if not (_is_along_last_axis(call) and call.options.gamma):
        return None
    return lambda x, gamma: liger.liger_rms_norm(x, gamma, call.options.eps)


def _liger_groupnorm(liger: Any, call: Call) -> Runner | None:
    options = call.options
    if not (options.gamma and options.beta):
        return None
    settings = call.shapes[0][1], options.num_groups, options.eps
    return lambda x, gamma, beta: liger.liger_group_norm(x, gamma, beta, *settings)


def _cross_entropy(losses: Runner, call: Call) -> Runner:
    ignored = call.options.ignore_index

    def run(logits: Array, labels: Array) -> Array:
        rows, targets = logits.reshape(-1, logits.size(-1)), labels.reshape(-1).long()
        return losses(rows, targets, reduction="none", ignore_index=ignored).view(labels.shape)

    return run


class _Differentiated(torch.autograd.Function):
    """Most of FlagGems has ATen's form: a forward and a backward function, and no autograd."""

    @staticmethod
    def forward(context: Any, forward: Runner, backward: Runner, *arrays: Array) -> Array:
        results = forward(*arrays)
        context.gradients = backward
        context.save_for_backward(*arrays, *results)
        return results[0]

    @staticmethod
    def backward(context: Any, *dy: Array) -> Arrays:
        return None, None, *context.gradients(*dy, *context.saved_tensors)


def _differentiable(forward: Runner, backward: Runner) -> Runner:
    """`forward` returns y and its statistics. `backward` takes dy, the arrays, and then those."""

    def run(x: Array, *others: Array) -> Array:
        if x.requires_grad:
            return _Differentiated.apply(forward, backward, x, *others)  # type: ignore[no-untyped-call]
        return forward(x, *others)[0]

    return run


def _wanted(*arrays: Array) -> list[bool]:
    return [each is not None for each in arrays]


def _gems_softmax(gems: Any, call: Call) -> Runner:
    name, axis = call.operator.name, call.options.axis
    forward, backward = getattr(gems, name), getattr(gems, f"{name}_backward")
    return _differentiable(
        lambda x: [forward(x, axis)], lambda dy, x, y: [backward(dy, y, axis, x.dtype)]
    )


def _gems_layernorm(gems: Any, call: Call) -> Runner | None:
    row, eps = call.shapes[0][-1:], call.options.eps
    run = _differentiable(
        lambda x, gamma, beta: gems.layer_norm(x, row, gamma, beta, eps),
        lambda dy, x, gamma, beta, y, mean, rstd: gems.layer_norm_backward(
            dy, x, row, mean, rstd, gamma, beta, _wanted(x, gamma, beta)
        ),
    )
    return with_gamma_and_beta(call, run) if _is_along_last_axis(call) else None


def _gems_rmsnorm(gems: Any, call: Call) -> Runner | None:
    if not (_is_along_last_axis(call) and call.options.gamma):
        return None
    return lambda x, gamma: gems.rms_norm(x, x.shape[-1:], gamma, call.options.eps)


def _gems_groupnorm(gems: Any, call: Call) -> Runner:
    batch, channels, *image = call.shapes[0]
    sizes = batch, channels, math.prod(image), call.options.num_groups
    run = _differentiable(
        lambda x, gamma, beta: gems.group_norm(x, gamma, beta, *sizes, call.options.eps),
        lambda dy, x, gamma, beta, y, mean, rstd: gems.group_norm_backward(
            dy, x, mean, rstd, gamma, *sizes, _wanted(x, gamma, beta)
        ),
    )
    return with_gamma_and_beta(call, run)


def _gems_dense(gems: Any, call: Call) -> Runner:
    def run(x: Array, weight: Array, bias: Array = None) -> Array:
        return gems.mm(x, weight.T) if bias is None else gems.addmm(bias, x, weight.T)

    return run


def _gems_conv2d(gems: Any, call: Call) -> Runner:
    settings = *call.options.pairs(), call.options.groups
    return lambda x, weight, bias=None: gems.conv2d(x, weight, bias, *settings)


def _gems_attention(gems: Any, call: Call) -> Runner | None:
    options, (q, k, *_) = call.options, call.shapes
    run = partial(
        gems.scaled_dot_product_attention,
        is_causal=options.causal,
        scale=options.scale,
        enable_gqa=q[1] != k[1],
    )
    return None if options.mask else run


def _gems_over_axes(gems: Any, call: Call) -> Runner:
    name, axis = call.operator.name, call.options.axis
    if axis is None:
        return partial(getattr(gems, name))
    axes = list(axis) if isinstance(axis, Sequence) else [axis]
    return partial(getattr(gems, f"{name}_dim"), dim=axes)


_LIGER: dict[str, Recipe] = {
    "softmax": _liger_softmax,
    "layernorm": _liger_layernorm,
    "rmsnorm": _liger_rmsnorm,
    "groupnorm": _liger_groupnorm,
    "cross_entropy": lambda liger, call: _cross_entropy(liger.liger_cross_entropy, call),
}
_FLAG_GEMS: dict[str, Recipe] = {
    "dot": lambda gems, call: dot_of_matrices(call, gems.mm),
    "batch_dot": lambda gems, call: batched_gemm(call, gems.bmm),
    "dense": _gems_dense,
    "addmm": lambda gems, call: lambda a, b, bias: gems.addmm(bias, a, b),
    "conv2d": _gems_conv2d,
    "attention": _gems_attention,
    "softmax": _gems_softmax,
    "log_softmax": _gems_softmax,
    "layernorm": _gems_layernorm,
    "rmsnorm": _gems_rmsnorm,
    "groupnorm": _gems_groupnorm,
    "cross_entropy": lambda gems, call: _cross_entropy(gems.cross_entropy_loss, call),
    "add": lambda gems, call: gems.add,
    "mul": lambda gems, call: gems.mul,
    "sum": _gems_over_axes,
    "mean": _gems_over_axes,
}
_LIBRARIES = {
    LIGER: ("liger_kernel.transformers.functional", _LIGER),
    FLAG_GEMS: ("flag_gems", _FLAG_GEMS),
}
