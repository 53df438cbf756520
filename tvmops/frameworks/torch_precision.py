"""PyTorch's settings that trade a product's accuracy for speed, as a record names them."""

from typing import Any

import torch

from tvmops.device import Device
from tvmops.frameworks.framework import Call
from tvmops.ops.operator import Operator

# The public forms of these cost microseconds each.
_C: Any = torch._C
_FP16_SUMS, _CONVOLUTIONS = "fp16 accumulation", "convolutions in "


def current(call: Call) -> str:
    """Empty for PyTorch's default, which is TF32 for cuDNN and full precision elsewhere."""
    on_gpu, is_convolution = call.kind == "cuda", call.operator.name == "conv2d"
    if call.dtype != "float32":
        may_sum_in_half = on_gpu and call.dtype == "float16" and not is_convolution
        return _FP16_SUMS if may_sum_in_half and _C._get_cublas_allow_fp16_accumulation() else ""
    backend, kind = "cuda" if on_gpu else "mkldnn", "conv" if is_convolution else "matmul"
    precision: str = _C._get_fp32_precision_getter(backend, kind).replace("none", "ieee")
    if precision == ("tf32" if on_gpu and is_convolution else "ieee"):
        return ""
    return _CONVOLUTIONS + precision if is_convolution else precision


def autocast_dtype(operator: Operator, kind: str) -> torch.dtype:
    """Products go to half precision, and reductions may go to float32."""
    return torch.float32 if operator.is_memory_bound else torch.get_autocast_dtype(kind)


def autocast_changes(call: Call) -> bool:
    goal = autocast_dtype(call.operator, call.kind)
    return not call.operator.is_elementwise and goal != getattr(torch, call.dtype)


def reproduce(precision: str, device: Device) -> None:
    backends: Any = torch.backends
    on_gpu = device.kind == "cuda"
    if precision == _FP16_SUMS:
        backends.cuda.matmul.allow_fp16_accumulation = True
    elif precision.startswith(_CONVOLUTIONS):
        convolutions = (backends.cudnn if on_gpu else backends.mkldnn).conv
        convolutions.fp32_precision = precision.removeprefix(_CONVOLUTIONS)
    else:
        (backends.cuda if on_gpu else backends.mkldnn).matmul.fp32_precision = precision or "ieee"
