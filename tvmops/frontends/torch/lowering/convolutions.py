"""ATen's convolution and its backward pass."""

from dataclasses import replace
from typing import Any

import torch

from tvmops.frontends.torch import precision
from tvmops.frontends.torch.lowering.arguments import named, one_kernel, positions, require
from tvmops.frontends.torch.tensors import Tensor, layout_of
from tvmops.ir.tensor import Shape
from tvmops.ops import conv2d_gradients
from tvmops.ops.conv2d import CONV2D, Conv2dOptions, ConvGeometry
from tvmops.runtime.routing import KernelCall, Lowered

_DX, _DWEIGHT, _DBIAS = range(11, 14)
_FORMAT_IN_DOUBT = "the result's memory format is in doubt"


def forward(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Shape,
    padding: Shape,
    dilation: Shape,
    transposed: int,
    output_padding: Shape,
    groups: int,
    benchmark: int,
    deterministic: int,
    cudnn_enabled: int,
    allow_tf32: int,
) -> Lowered:
    is_last = _is_channels_last(x, weight, transposed, cudnn_enabled)
    options = Conv2dOptions(
        *_pairs(stride, padding, dilation), groups, channels_last=is_last, bias=bool(bias)
    )
    given = named(x=x, weight=weight, bias=bias)
    shapes = tuple(each.shape for each in given.values())
    workload = CONV2D.workload(shapes, x.dtype, options)
    result = layout_of(CONV2D.result_shape(shapes, options), x.dtype, is_last)
    # A trace keeps the settings that it was made under, and they must agree with today's.
    is_as_set = bool(cudnn_enabled) == torch.backends.cudnn.enabled
    tf32 = is_as_set and bool(allow_tf32 or not cudnn_enabled) and precision.allows_tf32(CONV2D)
    call = KernelCall(workload, positions(given, y=13), tf32=tf32)
    return one_kernel(call, given, [result], is_last)


def backward(
    dy: Tensor,
    x: Tensor,
    weight: Tensor,
    bias_shape: Shape | None,
    stride: Shape,
    padding: Shape,
    dilation: Shape,
    transposed: int,
    output_padding: Shape,
    groups: int,
    needed: Shape,
) -> Lowered:
    is_last = _is_channels_last(x, weight, transposed, torch.backends.cudnn.enabled)
    geometry = ConvGeometry(*_pairs(stride, padding, dilation), groups, channels_last=is_last)
    shapes, given = (x.shape, weight.shape), named(dy=dy, x=x, weight=weight)
    fits = dy.shape == CONV2D.result_shape(shapes, geometry)
    require(fits and any(needed), "its arguments are unusual")
    if x.is_cuda and x.is_channels_last != weight.is_channels_last:
        # cuDNN learns x's format from dy's, and an image of one pixel has none.
        require(dy.shape[2:] != (1, 1), _FORMAT_IN_DOUBT)

    arrays, tf32 = positions(given, dx=_DX, dweight=_DWEIGHT), precision.allows_tf32(CONV2D)
    dx, dweight, dbias = conv2d_gradients.of_arrays(shapes, x.dtype, geometry)
    calls = [
        KernelCall(dx, arrays, output=_DX, tf32=tf32),
        KernelCall(dweight, arrays, output=_DWEIGHT, tf32=tf32),
        KernelCall(dbias, {"x": dy.position, "y": _DBIAS}, output=_DBIAS, follows_precision=False),
    ]
    wanted = [[call] * is_needed for call, is_needed in zip(calls, needed, strict=True)]
    if not x.is_cuda:  # oneDNN has no gradient of the bias without that of the weight
        wanted = [wanted[0], wanted[1] + wanted[2]]
    results = [
        layout_of(shape, x.dtype, is_last) if is_needed else None
        for shape, is_needed in zip((*shapes, weight.shape[:1]), needed, strict=True)
    ]
    return replace(one_kernel(calls[0], given, results, is_last), groups=list(filter(None, wanted)))


def _is_channels_last(x: Tensor, weight: Tensor, transposed: int, cudnn_enabled: int) -> bool:
    require(not transposed and len(x.shape) == len(weight.shape) == 4, "it is no plain conv2d")
    is_last = x.is_channels_last or weight.is_channels_last
    require(not (is_last and x.is_cuda) or bool(cudnn_enabled), _FORMAT_IN_DOUBT)
    return is_last


def _pairs(stride: Shape, padding: Shape, dilation: Shape) -> tuple[Any, Any, Any]:
    def pair(values: Shape) -> Any:
        return values[0] if len(values) == 1 else values

    return pair(stride), pair(padding), pair(dilation)
