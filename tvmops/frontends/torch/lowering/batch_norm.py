"""ATen's batch norms. All save the mean and 1 / sqrt(variance + eps), so any two passes fit."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from tvmops.frontends.torch.lowering.arguments import named, positions, require, with_copies
from tvmops.frontends.torch.tensors import Tensor, layout_of
from tvmops.ir.problem import Problem
from tvmops.ir.tensor import ITEM_BYTES, Shape
from tvmops.ops import batchnorm
from tvmops.ops.batchnorm import BATCHNORM, RUNNING, UPDATED, BatchNormOptions, Convention
from tvmops.ops.operator import Workload
from tvmops.runtime.routing import KernelCall, Lowered

#: Without a fused activation, cuDNN's backward pass takes an empty one, which is what MXNet gives.
_NO_RESERVE = layout_of((0,), "uint8")


def native(
    x: Tensor,
    gamma: Tensor | None,
    beta: Tensor | None,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    training: int,
    momentum: float,
    eps: float,
    *,
    first_result: int = 8,
    is_cudnn: bool = False,
) -> Lowered:
    vectors = named(gamma=gamma, beta=beta, running_mean=running_mean, running_var=running_var)
    require(bool(running_mean) == bool(running_var), "its arguments are unusual")
    options = _options(x, bool(gamma), bool(beta), eps, training, momentum)
    convention = _convention(x, vectors, training)._replace(
        update="unbiased" if training and running_mean else None,
        saves_in_inference=x.is_cuda and not (training or is_cudnn),
    )
    saves = training or convention.saves_in_inference
    saved = layout_of((x.shape[1] if saves else 0,), convention.saved_dtype)
    arrays = positions(
        vectors, x=x.position, y=first_result, mean=first_result + 1, rstd=first_result + 2
    )
    arrays |= {new: arrays[old] for new, old in UPDATED.items() if old in arrays}
    results = [layout_of(x.shape, x.dtype, options.channels_last), saved, saved]
    return Lowered([[_call(x, options, convention, arrays)]], results=results)


def without_running_statistics(
    x: Tensor, gamma: Tensor | None, beta: Tensor | None, training: int, momentum: float, eps: float
) -> Lowered:
    return native(x, gamma, beta, None, None, training, momentum, eps, first_result=6)


def with_update(
    x: Tensor,
    gamma: Tensor | None,
    beta: Tensor | None,
    running_mean: Tensor,
    running_var: Tensor,
    momentum: float,
    eps: float,
) -> Lowered:
    lowered = native(x, gamma, beta, running_mean, running_var, True, momentum, eps, first_result=7)
    return replace(lowered, results=[*lowered.results, _NO_RESERVE])


def cudnn(
    x: Tensor,
    gamma: Tensor | None,
    beta: Tensor | None,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    training: int,
    momentum: float,
    eps: float,
) -> Lowered:
    require(bool(gamma and beta) and _suits_cudnn(x, gamma), "cuDNN would refuse it")
    vectors = gamma, beta, running_mean, running_var
    lowered = native(x, *vectors, training, momentum, eps, is_cudnn=True)
    return replace(lowered, results=[*lowered.results, _NO_RESERVE])


def backward(
    dy: Tensor,
    x: Tensor,
    gamma: Tensor | None,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    mean: Tensor | None,
    rstd: Tensor | None,
    training: int,
    eps: float,
    needed: Shape,
    *,
    first_result: int = 10,
) -> Lowered:
    vectors = named(gamma=gamma, running_mean=running_mean, running_var=running_var)
    has_beta = bool(gamma or needed[2])  # it is not told of beta
    options = _options(x, bool(gamma), has_beta, eps, training, backward=True)
    is_made_contiguous = x.is_cuda and options.channels_last and not training
    require(not is_made_contiguous, "PyTorch's gradient has another memory format than x")
    convention = _convention(x, vectors, training)
    saved = named(mean=mean, rstd=rstd) if training else {}
    are_saved = all(_is_vector(each, x, convention.saved_dtype) for each in saved.values())
    fits = (dy.shape, dy.dtype) == (x.shape, x.dtype) and len(saved) == 2 * training
    # Without gamma, the devices differ in the dtype of the parameters' gradients.
    can_give = gamma or not (needed[1] or (needed[2] and x.dtype != "float32"))
    require(bool(are_saved and fits and can_give and any(needed)), "its arguments are unusual")

    outputs = {name: place for place, name in enumerate(["dx", "dgamma", "dbeta"], first_result)}
    given = named(x=x, dy=dy)
    call = _call(x, options, convention, positions(given | vectors | saved, **outputs))
    gradient = layout_of(x.shape[1:2], convention.parameter_dtype)
    layouts = layout_of(x.shape, x.dtype, options.channels_last), gradient, gradient
    results = [each if is_needed else None for each, is_needed in zip(layouts, needed, strict=True)]
    return with_copies(call, given, results, options.channels_last)


def backward_with_reserve(*arguments: Any) -> Lowered:
    return backward(*arguments[:-1], first_result=len(arguments))


def cudnn_backward(
    x: Tensor,
    dy: Tensor,
    gamma: Tensor | None,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    mean: Tensor | None,
    rstd: Tensor | None,
    eps: float,
    reserve: Tensor | None,
) -> Lowered:
    require(_suits_cudnn(x, gamma), "cuDNN would refuse it")
    return backward(dy, x, gamma, None, None, mean, rstd, True, eps, (1, 1, 1), first_result=9)


def variants(workload: Workload, is_cuda: bool) -> list[Problem]:
    """The forms in which a module with float32 parameters asks for the workload."""
    if workload.is_backward or workload.is_fused:
        return []
    if workload.options.inference:
        return [batchnorm.by_convention(workload, Convention(saves_in_inference=is_cuda))]
    return [batchnorm.by_convention(workload, Convention(update="unbiased"))]


def _options(
    x: Tensor,
    gamma: bool,
    beta: bool,
    eps: float,
    training: int,
    momentum: float = 0,
    backward: bool = False,
) -> BatchNormOptions:
    # PyTorch has special cases for a variance and an eps of zero, and for a single value.
    has_spread = not training or (eps > 0 and math.prod(x.shape) > math.prod(x.shape[1:2]))
    require(len(x.shape) >= 2 and has_spread, "its arguments are unusual")
    is_last = x.is_channels_last and (x.is_cuda or not x.is_contiguous)
    require(
        x.lies_as(layout_of(x.shape, x.dtype, is_last)), "x is neither contiguous nor channels-last"
    )
    return BatchNormOptions(
        gamma, beta, eps, momentum, channels_last=is_last, inference=not training, backward=backward
    )


def _convention(x: Tensor, vectors: dict[str, Tensor], training: int) -> Convention:
    dtype = next((each.dtype for each in vectors.values()), x.dtype)
    require(
        dtype == x.dtype or (dtype == "float32" and x.dtype in ITEM_BYTES),
        "its arrays have different dtypes",
    )
    are_vectors = all(_is_vector(each, x, dtype) for each in vectors.values())
    require(
        are_vectors and bool(training or vectors.keys() >= {*RUNNING}), "its arguments are unusual"
    )
    return Convention(dtype, "float32" if x.is_cuda else dtype)


def _is_vector(tensor: Tensor, x: Tensor, dtype: str) -> bool:
    return (tensor.shape, tensor.dtype) == (x.shape[1:2], dtype) and tensor.is_contiguous


def _suits_cudnn(x: Tensor, gamma: Tensor | None) -> bool:
    return gamma is not None and gamma.dtype == "float32" and len(x.shape) <= 5


def _call(
    x: Tensor, options: BatchNormOptions, convention: Convention, arrays: dict[str, int]
) -> KernelCall:
    workload = BATCHNORM.workload((x.shape,), x.dtype, options)
    return KernelCall(workload, arrays, options, batchnorm.by_convention(workload, convention))


OPERATORS: dict[str, Callable[..., Lowered]] = {
    "native_batch_norm": native,
    "_native_batch_norm_legit": native,
    "_native_batch_norm_legit.no_stats": without_running_statistics,
    "_batch_norm_with_update": with_update,
    "cudnn_batch_norm": cudnn,
    "native_batch_norm_backward": backward,
    "batch_norm_backward": backward_with_reserve,
    "cudnn_batch_norm_backward": cudnn_backward,
}
ONLY_ON_GPU = {"cudnn_batch_norm", "cudnn_batch_norm_backward"}
