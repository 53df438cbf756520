"""PyTorch. Kernels run on its current stream, or on its OpenMP threads."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from operator import attrgetter
from typing import TYPE_CHECKING, Any

import torch
from numpy.typing import NDArray
from torch.autograd import forward_ad

from tvmops.device import Device
from tvmops.frameworks.framework import (
    Array,
    Arrays,
    Call,
    Conditions,
    Description,
    Framework,
    Runner,
)
from tvmops.frameworks.matrices import dot_of_matrices

if TYPE_CHECKING:
    from tvmops.runtime.launch import Launch

# The public forms of these cost microseconds each. PyTorch's own compiled code calls the same.
_C: Any = torch._C
_NATIVE = {"dot": lambda call: dot_of_matrices(call, torch.mm)}
_PLAIN_TYPES = (torch.Tensor, torch.nn.Parameter)
_FP16_SUMS = "fp16 accumulation"


class Torch(Framework):
    name = "torch"
    version = str(torch.__version__)
    signature = attrgetter("shape", "dtype", "device")

    def conditions(self, call: Call) -> Conditions:
        on_gpu, precision = call.kind == "cuda", ""
        if call.dtype == "float32":
            precision = _C._get_fp32_precision_getter("cuda" if on_gpu else "mkldnn", "matmul")
            if precision in ("none", "ieee"):
                precision = ""
        elif on_gpu and call.dtype == "float16" and _C._get_cublas_allow_fp16_accumulation():
            precision = _FP16_SUMS
        if on_gpu:
            return 0, precision, _C._cuda_isCurrentStreamCapturing()
        return torch.get_num_threads(), precision, False

    def can_write(self, out: Array, arrays: Arrays) -> bool:
        if not all(map(_is_dense, (out, *arrays))) or not out.is_contiguous():
            return False
        start = out.data_ptr()
        return not any(
            array.data_ptr() < start + out.nbytes and start < _end_of(array) for array in arrays
        )

    def obstacle(self, call: Call, arrays: Arrays, out: Array) -> str:
        for array in arrays if out is None else (*arrays, out):
            if array.requires_grad and torch.is_grad_enabled():
                return "the call needs a gradient"
            if not _is_dense(array):
                return "a tensor is sparse, or of a subclass with its own operators"
        if forward_ad._current_level >= 0 or _C._are_functorch_transforms_active():
            return "the call is under a function transform or needs a forward gradient"
        if _C._len_torch_dispatch_stack() or _C._is_tracing():
            return "the call is being traced"
        autocasts = torch.is_autocast_enabled(call.kind)
        if autocasts and torch.get_autocast_dtype(call.kind) != arrays[0].dtype:
            return "autocast changes the operands' dtype"
        return ""

    def are_plain(self, arrays: Arrays, alignment: int) -> bool:
        for array in arrays:
            if not array.is_contiguous() or array.data_ptr() % alignment or array.is_neg():
                return False
        return True

    def flavour(self, value: object) -> str:
        return "torch.Tensor" if isinstance(value, torch.Tensor) else ""

    def describe(self, array: Array) -> Description:
        dtype, device = str(array.dtype).removeprefix("torch."), array.device
        return Description(tuple(map(int, array.shape)), dtype, device.type, device.index or 0)

    def native(self, call: Call) -> Runner:
        return _NATIVE[call.operator](call)

    def tuned(self, call: Call, launch: Launch) -> Runner:
        shape, index, on_gpu = call.result_shape, call.index, call.kind == "cuda"

        def run(*arrays: Array, out: Array = None) -> Array:
            if on_gpu and _C._cuda_getDevice() != index:
                with torch.cuda.device(index):  # TVM would leave the kernel's device current
                    return run(*arrays, out=out)
            if out is None:
                out = arrays[0].new_empty(shape)
            else:
                torch.autograd.graph.increment_version(out)  # or autograd would miss the write
            operands = [*arrays, out]
            if launch.workspace is not None:
                operands.append(out.new_empty(launch.workspace, dtype=torch.float32))
            stream = _C._cuda_getCurrentRawStream(index) if on_gpu else 0
            launch([operand.data_ptr() for operand in operands], stream)
            return out

        return run

    def compact(self, array: Array) -> Array:
        return array.clone(memory_format=torch.contiguous_format)

    def assign(self, out: Array, result: Array) -> Array:
        return out.copy_(result)

    def capture_test(self, call: Call) -> Callable[[], object]:
        stream, index = _C._cuda_getCurrentRawStream, call.index
        # The default stream is never captured, and asking for the stream is much quicker.
        return lambda: stream(index) and _C._cuda_isCurrentStreamCapturing()

    def reaches(self, device: Device) -> bool:
        return device.kind == "cpu" or device.index < torch.cuda.device_count()

    def from_numpy(self, array: NDArray[Any], device: Device) -> Array:
        bits = torch.from_numpy(array.view(f"i{array.itemsize}"))  # PyTorch lacks NumPy's bfloat16
        where = torch.device("cuda", device.index) if device.kind == "cuda" else "cpu"
        return bits.view(getattr(torch, array.dtype.name)).to(where, copy=True)

    def to_numpy(self, array: Array) -> NDArray[Any]:
        result: NDArray[Any] = array.detach().float().cpu().numpy()
        return result

    def waiter(self, device: Device) -> Callable[[], object] | None:
        if device.kind == "cpu":
            return None
        torch.cuda.set_device(device.index)
        return torch.cuda.current_stream().synchronize

    def graph_timer(self, calls: Sequence[Callable[[], Array]]) -> Callable[[int], float] | None:
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            results = [call() for call in calls]  # all alive, so that outputs rotate too
        del results
        start, end = torch.Event(enable_timing=True), torch.Event(enable_timing=True)

        def seconds(replays: int) -> float:
            graph.replay()  # keeps the GPU busy while the timed ones are queued
            start.record()
            for _ in range(replays):
                graph.replay()
            end.record()
            end.synchronize()
            return start.elapsed_time(end) / 1e3

        return seconds

    def set_precision(self, precision: str, device: Device) -> None:
        backend: Any = torch.backends.cuda if device.kind == "cuda" else torch.backends.mkldnn
        if precision == _FP16_SUMS:
            backend.matmul.allow_fp16_accumulation = True
        else:
            backend.matmul.fp32_precision = precision or "ieee"


def _is_dense(array: Array) -> bool:
    return type(array) in _PLAIN_TYPES and array.layout is torch.strided


def _end_of(array: Array) -> int:
    if array.is_contiguous():
        return int(array.data_ptr() + array.nbytes)
    storage = array.untyped_storage()
    return int(storage.data_ptr() + storage.nbytes())


ADAPTER = Torch()
