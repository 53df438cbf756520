"""PyTorch's tensors."""

from __future__ import annotations

import contextlib
from contextlib import AbstractContextManager
from operator import attrgetter
from typing import Any

import torch
from numpy.typing import NDArray

from tvmops.device import Device
from tvmops.frontends.arrays import ArrayAdapter, Description
from tvmops.frontends.call import Array, Arrays, Call
from tvmops.frontends.torch import operators
from tvmops.ir.graph import Order
from tvmops.ir.tensor import Shape, TensorSpec

# The public forms of these cost microseconds each.
_C: Any = torch._C
_is_contiguous = torch.Tensor.is_contiguous


class TorchArrays(ArrayAdapter):
    signature = attrgetter("shape", "dtype", "device")
    strides = staticmethod(torch.Tensor.stride)

    def can_write(self, call: Call, out: Array, arrays: Arrays) -> bool:
        if not (all(map(is_dense, (out, *arrays))) and self.are_plain(call, (out,), 1)):
            return False
        start = out.data_ptr()
        return not any(
            array.data_ptr() < start + out.nbytes and start < _end_of(array) for array in arrays
        )

    def needs_gradient(self, arrays: Arrays) -> bool:
        return _C._any_requires_grad(*arrays) and torch.is_grad_enabled()

    def are_plain(self, call: Call, arrays: Arrays, alignment: int) -> bool:
        is_contiguous = _is_channels_last if call.order == "channels_last" else _is_contiguous
        for array in arrays:
            has_gaps = not (call.strides or is_contiguous(array))
            if has_gaps or array.data_ptr() % alignment or array.is_neg():
                return False
        return True

    def flavour(self, value: object) -> str:
        return "torch.Tensor" if isinstance(value, torch.Tensor) else ""

    def describe(self, array: Array) -> Description:
        dtype, device = str(array.dtype).removeprefix("torch."), array.device
        return Description(
            tuple(map(_present_size, array.shape)), dtype, device.type, device.index or 0
        )

    def order(self, array: Array) -> Order:
        if array.layout is not torch.strided or array.is_contiguous():
            return "contiguous"
        has_format = array.ndim in operators.CHANNELS_LAST
        return "channels_last" if has_format and array.movedim(1, -1).is_contiguous() else "other"

    def element_strides(self, arrays: Arrays) -> tuple[Shape, ...]:
        if any(each.layout is not torch.strided for each in arrays):
            return ()
        return tuple(tuple(map(_present_size, each.stride())) for each in arrays)

    def compact(self, call: Call, array: Array) -> Array:
        if call.strides:  # so only its address is wrong
            span = TensorSpec("", array.shape, "", array.stride()).size
            return array.as_strided((span,), (1,)).clone().as_strided(array.shape, array.stride())
        formats = operators.CHANNELS_LAST if call.order == "channels_last" else {}
        return array.clone(memory_format=formats.get(array.ndim, torch.contiguous_format))

    def assign(self, out: Array, result: Array) -> Array:
        return out.copy_(result)

    def unrecorded(self, result: Array) -> AbstractContextManager[Array]:
        return contextlib.nullcontext(result.data)

    def from_numpy(self, array: NDArray[Any], device: Device) -> Array:
        bits = torch.from_numpy(array.view(f"i{array.itemsize}"))  # PyTorch lacks NumPy's bfloat16
        where = torch.device("cuda", device.index) if device.kind == "cuda" else "cpu"
        return bits.view(getattr(torch, array.dtype.name)).to(where, copy=True)

    def to_numpy(self, array: Array) -> NDArray[Any]:
        result: NDArray[Any] = array.detach().cpu().float().numpy()
        return result

    def channels_last(self, array: Array) -> Array | None:
        return array.movedim(-1, 1) if array.ndim in operators.CHANNELS_LAST else None

    def cast(self, array: Array, dtype: str) -> Array:
        return array.to(getattr(torch, dtype))


def is_dense(array: Array) -> bool:
    return type(array) in operators.PLAIN_TYPES and array.layout is torch.strided


def _present_size(size: Any) -> int:
    """`int` would tie a compiled graph to the size that a symbolic one has now."""
    return int(size.node.hint or 0 if isinstance(size, torch.SymInt) else size)


def _is_channels_last(array: Array) -> bool:
    """Of vectors, such as gamma, whether they are contiguous."""
    form = operators.CHANNELS_LAST.get(array.ndim, torch.contiguous_format)
    return bool(array.is_contiguous(memory_format=form))


def _end_of(array: Array) -> int:
    if array.is_contiguous():
        return int(array.data_ptr() + array.nbytes)
    storage = array.untyped_storage()
    return int(storage.data_ptr() + storage.nbytes())
