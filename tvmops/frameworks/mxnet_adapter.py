"""MXNet's `mx.nd` and `mx.np` arrays. Kernels are queued in its engine, like its own operators."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from tvmops.device import Device
from tvmops.frameworks import mxnet_engine
from tvmops.frameworks.framework import (
    Array,
    Arrays,
    Call,
    Conditions,
    Description,
    Framework,
    Gradients,
    Launcher,
    Runner,
)
from tvmops.workload import Shape

if TYPE_CHECKING:
    from tvmops.runtime.launch import Launch
    from tvmops.runtime.training import Training

# MXNet's releases import `np.bool`, which NumPy lacks from 1.24 until 2.0.
vars(np).setdefault("bool", bool)

import mxnet as mx  # noqa: E402

from tvmops.frameworks import mxnet_autograd, mxnet_operators  # noqa: E402
from tvmops.frameworks.mxnet_operators import NUMPY_LIKE, cast  # noqa: E402

_ENGINE = mxnet_engine.Engine(mx.base._LIB)
_INSPECTOR = mxnet_engine.Inspector(_ENGINE)
_NDArray = mx.nd.NDArray
_DENSE_TYPES = (_NDArray, mx.np.ndarray)
_AMP = "mxnet.contrib.amp.amp" if mx.__version__.startswith("1.") else "mxnet.amp.amp"
#: The operators that AMP casts, each with whether that is from float32 or else to it.
_AMP_CASTS = {
    *((name, True) for name in ("dense", "conv2d")),
    *((name, False) for name in ("softmax", "layernorm", "groupnorm", "sum")),
}
_PRECISION_VARIABLES = (
    "MXNET_CUDA_ALLOW_TENSOR_CORE",
    "MXNET_CUDA_TENSOR_OP_MATH_ALLOW_CONVERSION",
    "MXNET_FC_TRUE_FP16",
)


def _signature(array: Array) -> tuple[object, ...]:
    return type(array), isinstance(array, _NDArray) and _INSPECTOR.inspect(array.handle)


class MXNet(Framework):
    name = "mxnet"
    version = mx.__version__

    def __init__(self) -> None:
        self.signature, self.strides = _signature, type  # it has no strides
        self._gpu_precision = " ".join(
            f"{name}={os.environ[name]}" for name in _PRECISION_VARIABLES if name in os.environ
        )

    def conditions(self, call: Call) -> Conditions:
        if call.kind == "cuda":
            return 0, self._gpu_precision, False
        return _ENGINE.threads(), "", False

    def can_write(self, call: Call, out: Array, arrays: Arrays) -> bool:
        if not out.writable:
            raise ValueError("out is read-only")
        storage = mxnet_engine.storage_of(out.handle)
        return all(mxnet_engine.storage_of(array.handle) != storage for array in arrays)

    def needs_gradient(self, arrays: Arrays) -> bool:
        return bool(mx.autograd.is_recording())

    def obstacle(self, call: Call, arrays: Arrays, out: Array) -> str:
        if mxnet_operators.is_tracing():
            return "the call is being traced"
        for array in arrays if out is None else (*arrays, out):
            if type(array) not in _DENSE_TYPES:
                return "an array is sparse"
        is_listed = (call.operator.name, call.dtype == "float32") in _AMP_CASTS
        if (is_listed or call.operator.is_custom) and self.casts_operands(call.kind):
            return "AMP changes the operands' dtype"
        return ""

    def are_plain(self, call: Call, arrays: Arrays, alignment: int) -> bool:
        return True  # MXNet has no strides, and the bridge sees to alignment

    def flavour(self, value: object) -> str:
        front = "mx.np" if isinstance(value, NUMPY_LIKE) else "mx.nd"
        if isinstance(value, _NDArray):
            return f"{front} array"
        return f"{front} symbol" if isinstance(value, mx.sym.Symbol) else ""

    def describe(self, array: Array) -> Description | None:
        if isinstance(array, mx.sym.Symbol):
            return None
        dtype, kind, index, *shape = _INSPECTOR.inspect(array.handle)
        kind_name = mxnet_engine.DEVICE_KINDS[kind]
        return Description(tuple(shape), mxnet_engine.DTYPES[dtype], kind_name, index)

    def casts_operands(self, kind: str) -> bool:
        return bool(getattr(sys.modules.get(_AMP), "_amp_initialized", False))

    def has_operator(self, call: Call) -> bool:
        if call.operator.is_custom:
            return True
        if (call.dtype, call.kind) == ("float16", "cpu"):
            return call.operator.is_elementwise  # the others fail, or sum in half precision
        return call.dtype != "bfloat16"

    def result_shape(self, array: Array, shape: Shape) -> Shape:
        return shape if shape or isinstance(array, NUMPY_LIKE) else (1,)

    def _native(self, call: Call) -> Runner:
        return self._in_float32_if_needed(call, mxnet_operators.native(call))

    def _in_float32_if_needed(self, call: Call, run: Runner) -> Runner:
        def through_float32(*arrays: Array, out: Array = None) -> Array:
            if call.dtype == "float16" and mx.autograd.is_recording():
                arrays = tuple(array * 1 for array in arrays)  # a cast ignores grad_req="add"
            wide = run(*(cast(array, "float32") for array in arrays))
            result = cast(wide, call.dtype)
            return result if out is None else self.assign(out, result)

        return run if self.has_operator(call) else through_float32

    def launcher(self, call: Call, launch: Launch) -> Launcher:
        push, where = _ENGINE.pusher(launch), (call.kind, call.index)
        new_result = _ENGINE.allocator(call.result_shape, call.dtype, *where)
        new_extras = [_ENGINE.allocator(each.shape, each.dtype, *where) for each in launch.extras]

        def run(arrays: Sequence[Array], out: Array) -> list[Array]:
            outputs = [call.array_type(new_result()) if out is None else out]
            outputs += [_NDArray(new()) for new in new_extras]
            if launch.has_work:
                push([operand.handle.value for operand in (*arrays, *outputs)])
            else:
                for output in outputs:
                    mxnet_operators.fill_with_zeros(output)
            return outputs

        return run

    def differentiable(self, call: Call, training: Training) -> Runner:
        return mxnet_autograd.differentiable(call, training)

    def gradients(self, call: Call) -> Gradients | None:
        if call.operator.name != "conv2d":
            return None
        return mxnet_autograd.by_running_again(
            call, self.native(replace(call, array_type=_NDArray))
        )

    def activation(self, call: Call) -> Runner:
        return self._in_float32_if_needed(call, mxnet_operators.activation(call))

    def compact(self, call: Call, array: Array) -> Array:
        return array.copy()

    def assign(self, out: Array, result: Array) -> Array:
        result.copyto(out)
        return out

    def reaches(self, device: Device) -> bool:
        return device.kind == "cpu" or device.index < mx.context.num_gpus()

    def from_numpy(self, array: NDArray[Any], device: Device) -> Array:
        context = mx.gpu(device.index) if device.kind == "cuda" else mx.cpu()
        if array.dtype.name == "bfloat16":
            return cast(mx.nd.array(array.astype("float32"), context), "bfloat16")
        return mx.nd.array(array, context, array.dtype)

    def to_numpy(self, array: Array) -> NDArray[Any]:
        result: NDArray[Any] = cast(array, "float32").asnumpy()
        return result

    def training_step(self, function: Runner) -> Callable[..., list[Array]]:
        def step(dy: Array, *arrays: Array) -> list[Array]:
            with mx.autograd.record():
                result = function(*arrays)
            result.backward(dy)
            return [array.grad for array in arrays]

        return step

    def require_gradient(self, array: Array) -> None:
        array.attach_grad()

    def waiter(self, device: Device) -> Callable[[], object] | None:
        wait: Callable[[], object] = mx.nd.waitall
        return wait


ADAPTER = MXNet()
