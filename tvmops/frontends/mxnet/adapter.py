"""MXNet's `mx.nd` and `mx.np` arrays. Kernels are queued in its engine, like its own operators."""

from __future__ import annotations

import contextlib
import os
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import mxnet as mx
from numpy.typing import NDArray

from tvmops.device import Device
from tvmops.frontends.framework import (
    Array,
    Arrays,
    Call,
    Conditions,
    Description,
    Framework,
    Launcher,
    Opponent,
    Runner,
)
from tvmops.frontends.mxnet import builds, engine, operators, opponents
from tvmops.frontends.mxnet.hook import MXNetHook
from tvmops.frontends.mxnet.operators import NUMPY_LIKE, cast
from tvmops.records import Settings
from tvmops.runtime.policy import Caller
from tvmops.workload import Shape, Workload

if TYPE_CHECKING:
    from tvmops.runtime.launch import Launch

_BULK_SIZE = 1024  # operators
_INSPECTOR = engine.Inspector()
_NDArray = mx.nd.NDArray
_DENSE_TYPES = (_NDArray, mx.np.ndarray)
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
    has_one_gemm = False
    has_bulks = True

    def __init__(self) -> None:
        self.signature, self.strides = _signature, type  # it has no strides
        self.hook = MXNetHook(self)
        self._gpu_precision = " ".join(
            f"{name}={os.environ[name]}" for name in _PRECISION_VARIABLES if name in os.environ
        )

    def conditions(self, call: Call) -> Conditions:
        if call.kind == "cuda":
            return 0, self._gpu_precision, False
        return engine.threads(), "", False

    def caller(self, call: Call, has_operator: bool | None = None) -> Caller:
        caller = super().caller(call, has_operator)
        if (call.kind, call.dtype) == ("cuda", "float32") and operators.is_numpy_dot(call):
            return replace(caller, settings=Settings(0, self._gpu_precision, opponents.NUMPY_DOT))
        return caller

    def can_write(self, call: Call, out: Array, arrays: Arrays) -> bool:
        if not out.writable:
            raise ValueError("out is read-only")
        storage = engine.storage_of(out.handle)
        return all(engine.storage_of(array.handle) != storage for array in arrays)

    def needs_gradient(self, arrays: Arrays) -> bool:
        return bool(mx.autograd.is_recording())

    def obstacle(self, call: Call, arrays: Arrays, out: Array) -> str:
        if operators.is_tracing():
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
        kind_name = engine.DEVICE_KINDS[kind]
        return Description(tuple(shape), engine.DTYPES[dtype], kind_name, index)

    def casts_operands(self, kind: str) -> bool:
        return bool(getattr(sys.modules.get(builds.AMP_MODULE), "_amp_initialized", False))

    def has_operator(self, call: Call) -> bool:
        return builds.has_operator(call.operator, call.dtype, call.kind == "cuda")

    def result_shape(self, array: Array, shape: Shape) -> Shape:
        return shape if shape or isinstance(array, NUMPY_LIKE) else (1,)

    def _native(self, call: Call) -> Runner:
        run = operators.native(call)
        return run if self.has_operator(call) else operators.through_float32(call, run)

    def launcher(self, call: Call, launch: Launch) -> Launcher:
        push, where = engine.pusher(launch), (call.kind, call.index)
        new_result = engine.allocator(call.result_shape, call.dtype, *where)
        new_extras = [engine.allocator(each.shape, each.dtype, *where) for each in launch.extras]

        def run(arrays: Sequence[Array], out: Array) -> Array:
            outputs = [call.array_type(new_result()) if out is None else out]
            outputs += [_NDArray(new()) for new in new_extras]
            if launch.has_work:
                push([operand.handle.value for operand in (*arrays, *outputs)])
            else:
                operators.fill_with_zeros(outputs[0])
            return outputs[0]

        return run

    def build_glue(self) -> list[Path]:
        return [engine.build_bridge(), *super().build_glue()]

    @contextlib.contextmanager
    def unrecorded(self, result: Array) -> Iterator[Array]:
        with mx.autograd.pause():
            yield result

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

    def opponents(self, workload: Workload, device: Device) -> dict[str, Opponent]:
        return opponents.of(workload, device.kind == "cuda")

    def empty_cache(self, device: Device) -> None:
        if device.kind == "cuda":
            mx.nd.zeros(1, mx.gpu(device.index)).wait_to_read()  # or it may have no pool yet
            mx.gpu(device.index).empty_cache()

    def waiter(self, device: Device) -> Callable[[], object] | None:
        wait: Callable[[], object] = mx.nd.waitall
        return wait

    def bulk_seconds(self, calls: Sequence[Callable[[], Array]], device: Device) -> float:
        with engine.paused(device):
            with mx.engine.bulk(_BULK_SIZE):
                results = [call() for call in calls]  # freeing an array would end the bulk
            start = time.perf_counter()
        mx.nd.waitall()
        seconds = time.perf_counter() - start
        del results
        return seconds


ADAPTER = MXNet()
