"""MXNet's `mx.nd` and `mx.np` arrays. Kernels are queued in its engine, like its own operators."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable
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
    Runner,
)
from tvmops.workload import Shape

if TYPE_CHECKING:
    from tvmops.runtime.launch import Launch

# MXNet's releases import `np.bool`, which NumPy lacks from 1.24 until 2.0.
vars(np).setdefault("bool", bool)

import mxnet as mx  # noqa: E402

_ENGINE = mxnet_engine.Engine(mx.base._LIB)
_INSPECTOR = mxnet_engine.Inspector(_ENGINE)
_BFLOAT16 = np.dtype([("bfloat16", np.uint16)])
_NDArray = mx.nd.NDArray
_DENSE_TYPES = (_NDArray, mx.np.ndarray)
_NUMPY_LIKE = (mx.np.ndarray, mx.symbol.numpy._Symbol)
_PRECISION_VARIABLES = (
    "MXNET_CUDA_ALLOW_TENSOR_CORE",
    "MXNET_CUDA_TENSOR_OP_MATH_ALLOW_CONVERSION",
    "MXNET_FC_TRUE_FP16",
)
# MXNet 2 traces a hybridized block by running it on real arrays.
_is_tracing = getattr(getattr(mx, "_deferred_compute", None), "is_deferred_compute", lambda: False)


def _signature(array: Array) -> tuple[object, ...]:
    return type(array), isinstance(array, _NDArray) and _INSPECTOR.inspect(array.handle)


def _dot(call: Call) -> Runner:
    are_vectors = [len(shape) for shape in call.shapes] == [1, 1]  # nd.dot will not transpose these
    flags = {} if are_vectors else dict.fromkeys(call.flags, True)
    axes = [0 if "transpose_a" in flags else -1], [-1 if "transpose_b" in flags else 0]

    def tensordot(a: Array, b: Array, out: Array = None) -> Array:
        result = (mx.np if call.workload else mx.sym.np).tensordot(a, b, axes)
        return result if out is None else result.copyto(out)

    if not issubclass(call.array_type, _NUMPY_LIKE):
        return functools.partial((mx.nd if call.workload else mx.sym).dot, **flags)
    # np.dot sums over b's second last axis, which is the first only up to two axes.
    return mx.np.dot if call.workload and not flags and len(call.shapes[1]) <= 2 else tensordot


_NATIVE = {"dot": _dot}


class MXNet(Framework):
    name = "mxnet"
    version = mx.__version__

    def __init__(self) -> None:
        self.signature = _signature
        self._gpu_precision = " ".join(
            f"{name}={os.environ[name]}" for name in _PRECISION_VARIABLES if name in os.environ
        )

    def conditions(self, call: Call) -> Conditions:
        if call.kind == "cuda":
            return 0, self._gpu_precision, False
        return _ENGINE.threads(), "", False

    def can_write(self, out: Array, arrays: Arrays) -> bool:
        if not out.writable:
            raise ValueError("out is read-only")
        storage = mxnet_engine.storage_of(out.handle)
        return all(mxnet_engine.storage_of(array.handle) != storage for array in arrays)

    def obstacle(self, call: Call, arrays: Arrays, out: Array) -> str:
        if mx.autograd.is_recording():
            return "the call needs a gradient"
        if _is_tracing():
            return "the call is being traced"
        for array in arrays if out is None else (*arrays, out):
            if type(array) not in _DENSE_TYPES:
                return "an array is sparse"
        return ""

    def are_plain(self, arrays: Arrays, alignment: int) -> bool:
        return True  # MXNet has no strides, and the bridge sees to alignment

    def flavour(self, value: object) -> str:
        front = "mx.np" if isinstance(value, _NUMPY_LIKE) else "mx.nd"
        if isinstance(value, _NDArray):
            return f"{front} array"
        return f"{front} symbol" if isinstance(value, mx.sym.Symbol) else ""

    def describe(self, array: Array) -> Description | None:
        if isinstance(array, mx.sym.Symbol):
            return None
        dtype, kind, index, *shape = _INSPECTOR.inspect(array.handle)
        kind_name = mxnet_engine.DEVICE_KINDS[kind]
        return Description(tuple(shape), mxnet_engine.DTYPES[dtype], kind_name, index)

    def has_operator(self, call: Call) -> bool:
        return call.dtype != "bfloat16" and (call.dtype, call.kind) != ("float16", "cpu")

    def result_shape(self, array: Array, shape: Shape) -> Shape:
        return shape if shape or isinstance(array, _NUMPY_LIKE) else (1,)

    def native(self, call: Call) -> Runner:
        run = _NATIVE[call.operator](call)

        def through_float32(*arrays: Array, out: Array = None) -> Array:
            wide = run(*(_cast(array, "float32") for array in arrays))
            result = _cast(wide, call.dtype)
            return result if out is None else self.assign(out, result)

        return run if self.has_operator(call) else through_float32

    def tuned(self, call: Call, launch: Launch) -> Runner:
        push, where = _ENGINE.pusher(launch), (call.kind, call.index)
        new_result = _ENGINE.allocator(call.result_shape, call.dtype, *where)
        new_workspace = _ENGINE.allocator(launch.workspace or (), "float32", *where)

        def run(*arrays: Array, out: Array = None) -> Array:
            if out is None:
                out = call.array_type(new_result())
            operands = [*arrays, out]
            if launch.workspace is not None:
                operands.append(_NDArray(new_workspace()))
            if launch.has_work:
                push([operand.handle.value for operand in operands])
            return out

        return run

    def compact(self, array: Array) -> Array:
        return array.copy()

    def assign(self, out: Array, result: Array) -> Array:
        result.copyto(out)
        return out

    def reaches(self, device: Device) -> bool:
        return device.kind == "cpu" or device.index < mx.context.num_gpus()

    def from_numpy(self, array: NDArray[Any], device: Device) -> Array:
        context = mx.gpu(device.index) if device.kind == "cuda" else mx.cpu()
        if array.dtype.name == "bfloat16":
            return _cast(mx.nd.array(array.astype("float32"), context), "bfloat16")
        return mx.nd.array(array, context, array.dtype)

    def to_numpy(self, array: Array) -> NDArray[Any]:
        result: NDArray[Any] = _cast(array, "float32").asnumpy()
        return result

    def waiter(self, device: Device) -> Callable[[], object] | None:
        wait: Callable[[], object] = mx.nd.waitall
        return wait


def _cast(array: Array, dtype: str) -> Array:
    if isinstance(array, mx.np.ndarray) and dtype == "bfloat16":  # which mx.np does not know
        return _cast(array.as_nd_ndarray(), dtype).as_np_ndarray()
    return array.astype(_BFLOAT16 if dtype == "bfloat16" else dtype)


ADAPTER = MXNet()
