"""PyTorch's calls in the dispatcher's terms. Each function has the signature of PyTorch's own."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch._prims_common import suggest_memory_format

from tvmops.errors import InputError
from tvmops.frameworks import torch_precision
from tvmops.frameworks.affine import those_given
from tvmops.frameworks.framework import Arrays
from tvmops.ops.addmm import ADDMM
from tvmops.ops.batch_dot import BATCH_DOT
from tvmops.ops.conv2d import CONV2D
from tvmops.ops.dense import DENSE
from tvmops.ops.dot import DOT
from tvmops.ops.groupnorm import GROUPNORM
from tvmops.ops.layernorm import LAYERNORM
from tvmops.ops.softmax import SOFTMAX
from tvmops.patching.requests import Request

_WRONG_RANK = "an operand has the wrong number of axes"


def matmul(input: Tensor, other: Tensor) -> Request | str:
    if other.dim() > 2:
        return _product_of_stacks(input, other)
    (a, flip_a), (b, flip_b) = (
        _stored(input) if input.dim() == 2 else (input, False),
        _stored(other),
    )
    return Request(DOT, (a, b), (flip_a, flip_b))


def mm(input: Tensor, mat2: Tensor) -> Request | str:
    return matmul(input, mat2) if input.dim() == mat2.dim() == 2 else _WRONG_RANK


def bmm(input: Tensor, mat2: Tensor) -> Request | str:
    return _product_of_stacks(input, mat2) if input.dim() == 3 else _WRONG_RANK


def addmm(
    input: Tensor, mat1: Tensor, mat2: Tensor, *, beta: Any = 1, alpha: Any = 1
) -> Request | str:
    if not (beta == alpha == 1 and input.dim() == 1):
        return "only a vector is added, and unscaled"
    b, is_weight = _stored(mat2)
    operator, options = (DENSE, (True, None)) if is_weight else (ADDMM, (True,))
    return Request(operator, (mat1, b, input), options) if mat1.dim() == 2 else _WRONG_RANK


def linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Request:
    if bias is None:
        return Request(DENSE, (input, weight), (False, None))
    return Request(DENSE, (input, weight, bias), (True, None))


def conv2d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> Request | str:
    pairs: Any = stride, padding, dilation
    if list in map(type, pairs):
        pairs = [tuple(each) if isinstance(each, list) else each for each in pairs]
    if isinstance(padding, str):
        pairs = pairs[0], _named_padding(padding, weight, pairs[0], pairs[2]), pairs[2]
    arrays = (input, weight) if bias is None else (input, weight, bias)
    options = bias is not None, *pairs, groups, "NCHW", None
    return Request(CONV2D, arrays, options, _in_one_format)


def softmax(input: Tensor, dim: int, dtype: torch.dtype | None = None) -> Request | str:
    if dtype is not None and dtype != input.dtype:
        return "it changes the dtype"
    return Request(SOFTMAX, (input,), (dim, None), _contiguous)


def layer_norm(
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    cudnn_enable: bool = True,
) -> Request:
    arrays, trailing = those_given(input, weight, bias), tuple(normalized_shape)
    options = weight is not None, bias is not None, -1, eps

    def prepare(arrays: Arrays) -> Arrays:
        x, *parameters = arrays
        shapes = [x.shape[-len(trailing) :], *(each.shape for each in parameters)]
        if not trailing or any(shape != trailing for shape in shapes):
            raise InputError("normalized_shape does not fit")
        return _contiguous(tuple(each.flatten(-len(trailing)) for each in arrays))

    finish = (lambda result: result.view(input.shape)) if len(trailing) > 1 else None
    return Request(LAYERNORM, arrays, options, prepare, trailing, finish)


def group_norm(
    input: Tensor,
    num_groups: int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    cudnn_enabled: bool = True,
) -> Request:
    options = num_groups, weight is not None, bias is not None, eps, "NCHW", None
    return Request(GROUPNORM, those_given(input, weight, bias), options, _as_group_norm_would)


def follow_autocast(request: Request) -> None:
    """Have `prepare` cast as autocast would. Its softmax widens in the same pass, so stays."""
    kind, operator, prepare = request.arrays[0].device.type, request.operator, request.prepare
    is_cast = not operator.is_memory_bound or (kind == "cuda" and operator is not SOFTMAX)
    if not (is_cast and kind in ("cpu", "cuda") and torch.is_autocast_enabled(kind)):
        return
    goal = torch_precision.autocast_dtype(operator, kind)

    def cast(arrays: Arrays) -> Arrays:
        eligible = torch.float32, torch.float16, torch.bfloat16
        arrays = tuple(each.to(goal) if each.dtype in eligible else each for each in arrays)
        return prepare(arrays) if prepare else arrays

    request.prepare, request.context = cast, (request.context, goal)


def _product_of_stacks(a: Tensor, b: Tensor) -> Request:
    (a, flip_a), (b, flip_b) = _stored(a), _stored(b)
    return Request(BATCH_DOT, (a, b), (flip_a, flip_b))


def _stored(array: Tensor) -> tuple[Tensor, bool]:
    """The array as it lies in memory, and whether that is with its last two axes swapped."""
    if array.is_contiguous() or array.dim() < 2:
        return array, False
    swapped = array.mT
    return (swapped, True) if swapped.is_contiguous() else (array, False)


def _named_padding(name: str, weight: Tensor, stride: Any, dilation: Any) -> Any:
    """As numbers, if it is the same on both sides."""
    if name == "valid":
        return 0
    down, across = (dilation, dilation) if isinstance(dilation, int) else (*dilation, *dilation)[:2]
    totals = down * (weight.size(-2) - 1), across * (weight.size(-1) - 1)
    is_even = name == "same" and stride in (1, (1, 1)) and not any(each % 2 for each in totals)
    return tuple(each // 2 for each in totals) if is_even else name


# PyTorch's operators begin with the copies below, which also set the strides of their results.


def _contiguous(arrays: Arrays) -> Arrays:
    return tuple(map(Tensor.contiguous, arrays))


def _in_one_format(arrays: Arrays) -> Arrays:
    x, weight, *bias = arrays
    if not x.dim() == weight.dim() == 4:
        raise InputError(_WRONG_RANK)
    if _format_of(x) is _format_of(weight) is torch.contiguous_format:
        return _contiguous(arrays)
    x, weight = (each.contiguous(memory_format=torch.channels_last) for each in (x, weight))
    ignores_format = x.is_cuda and not torch.backends.cudnn.enabled
    if ignores_format or (x.is_contiguous() and weight.is_contiguous()):
        raise InputError("the result's memory format is in doubt")
    return x, weight, *bias


def _as_group_norm_would(arrays: Arrays) -> Arrays:
    x = arrays[0]
    if x.is_contiguous() or not _group_norm_keeps_format(x.device):
        return _contiguous(arrays)
    return x.contiguous(memory_format=_format_of(x)), *_contiguous(arrays[1:])


@functools.cache
def _group_norm_keeps_format(device: torch.device) -> bool:
    """That depends on the device and on PyTorch's version."""
    image = torch.empty(1, 2, 2, 2, device=device, memory_format=torch.channels_last)
    return not torch.ops.aten.group_norm(image, 1).is_contiguous()


def _format_of(array: Tensor) -> torch.memory_format:
    return _format_with(array.shape, array.stride())


@functools.lru_cache(1024)
def _format_with(shape: Sequence[int], strides: Sequence[int]) -> torch.memory_format:
    return suggest_memory_format(torch.empty_strided(shape, strides, device="meta"))
