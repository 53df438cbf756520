"""PyTorch. Kernels run on its current stream, or on its OpenMP threads."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from operator import attrgetter
from typing import TYPE_CHECKING, Any

import torch
from numpy.typing import NDArray
from torch.autograd import forward_ad

from tvmops.device import Device
from tvmops.frontends.framework import (
    Array,
    Arrays,
    Call,
    Conditions,
    Description,
    Framework,
    Launcher,
    Order,
    Peer,
    Runner,
)
from tvmops.frontends.torch import operators, precision
from tvmops.frontends.torch.hook import TorchHook

if TYPE_CHECKING:
    from tvmops.runtime.launch import Launch

# The public forms of these cost microseconds each. PyTorch's own compiled code calls the same.
_C: Any = torch._C
_is_contiguous = torch.Tensor.is_contiguous


class Torch(Framework):
    name = "torch"
    version = str(torch.__version__)
    signature = attrgetter("shape", "dtype", "device")
    strides = staticmethod(torch.Tensor.stride)
    has_graphs = True

    def __init__(self) -> None:
        self.hook = TorchHook(self)

    def conditions(self, call: Call) -> Conditions:
        if call.kind == "cuda":
            return 0, precision.current(call), _C._cuda_isCurrentStreamCapturing()
        return torch.get_num_threads(), precision.current(call), False

    def can_write(self, call: Call, out: Array, arrays: Arrays) -> bool:
        if not (all(map(_is_dense, (out, *arrays))) and self.are_plain(call, (out,), 1)):
            return False
        start = out.data_ptr()
        return not any(
            array.data_ptr() < start + out.nbytes and start < _end_of(array) for array in arrays
        )

    def needs_gradient(self, arrays: Arrays) -> bool:
        return _C._any_requires_grad(*arrays) and torch.is_grad_enabled()

    def obstacle(self, call: Call, arrays: Arrays, out: Array) -> str:
        for array in arrays if out is None else (*arrays, out):
            if not _is_dense(array):
                return "a tensor is sparse, or of a subclass with its own operators"
        if out is not None and out.is_inference() and not torch.is_inference_mode_enabled():
            return "out belongs to inference mode"
        if _C._are_functorch_transforms_active() or any(map(_has_tangent, arrays)):
            return "the call is under a function transform or needs a forward gradient"
        if _C._len_torch_dispatch_stack() or _C._is_tracing():
            return "the call is being traced"
        if torch.is_autocast_enabled(call.kind) and precision.autocast_changes(call):
            return "autocast changes the operands' dtype"
        return ""

    def are_plain(self, call: Call, arrays: Arrays, alignment: int) -> bool:
        is_contiguous = _is_channels_last if call.order == "channels_last" else _is_contiguous
        for array in arrays:
            if not is_contiguous(array) or array.data_ptr() % alignment or array.is_neg():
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

    def _native(self, call: Call) -> Runner:
        return operators.native(call)

    def launcher(self, call: Call, launch: Launch) -> Launcher:
        index, on_gpu = call.index, call.kind == "cuda"
        extras = [(each.shape, getattr(torch, each.dtype)) for each in launch.extras]

        def run(arrays: Sequence[Array], out: Array) -> Array:
            if on_gpu and _C._cuda_getDevice() != index:
                with torch.cuda.device(index):  # TVM would leave the kernel's device current
                    return run(arrays, out)
            if out is None:
                out = arrays[0].new_empty_strided(
                    call.result_shape, operators.result_strides(call, arrays[0])
                )
            else:
                torch.autograd.graph.increment_version(out)  # or autograd would miss the write
            outputs = [out, *(out.new_empty(size, dtype=dtype) for size, dtype in extras)]
            if not launch.has_work:
                return out.zero_()
            stream = _C._cuda_getCurrentRawStream(index) if on_gpu else 0
            launch([operand.data_ptr() for operand in (*arrays, *outputs)], stream)
            return out

        return run

    def unrecorded(self, result: Array) -> AbstractContextManager[Array]:
        return contextlib.nullcontext(result.data)

    def compact(self, call: Call, array: Array) -> Array:
        formats = operators.CHANNELS_LAST if call.order == "channels_last" else {}
        return array.clone(memory_format=formats.get(array.ndim, torch.contiguous_format))

    def assign(self, out: Array, result: Array) -> Array:
        return out.copy_(result)

    def casts_operands(self, kind: str) -> bool:
        return kind in ("cpu", "cuda") and torch.is_autocast_enabled(kind)

    def reaches(self, device: Device) -> bool:
        return device.kind == "cpu" or device.index < torch.cuda.device_count()

    def from_numpy(self, array: NDArray[Any], device: Device) -> Array:
        bits = torch.from_numpy(array.view(f"i{array.itemsize}"))  # PyTorch lacks NumPy's bfloat16
        where = torch.device("cuda", device.index) if device.kind == "cuda" else "cpu"
        return bits.view(getattr(torch, array.dtype.name)).to(where, copy=True)

    def to_numpy(self, array: Array) -> NDArray[Any]:
        result: NDArray[Any] = array.detach().float().cpu().numpy()
        return result

    def channels_last(self, array: Array) -> Array | None:
        return array.movedim(-1, 1) if array.ndim in operators.CHANNELS_LAST else None

    def training_step(self, function: Runner) -> Callable[..., list[Array]]:
        return lambda dy, *arrays: list(torch.autograd.grad(function(*arrays), arrays, dy))

    def require_gradient(self, array: Array) -> None:
        array.requires_grad_()

    def compiled(self, function: Runner) -> Runner:
        torch.compiler.reset()  # it stops compiling a function after a few shapes
        return torch.compile(function, dynamic=False)

    def peers(self, call: Call) -> dict[str, Peer]:
        native = self.native(call)
        peers = {"compiled": Peer(self.compiled(native))}
        # The kernel clock captures a graph of its own.
        hardest = torch.compile(native, dynamic=False, mode="max-autotune-no-cudagraphs")
        peers["max-autotune"] = Peer(hardest)
        is_gemm = not (call.operator.is_memory_bound or call.operator.name == "conv2d")
        if is_gemm and call.kind == "cuda":
            peers["TunableOp"] = Peer(native, _with_tunable_op)
        return peers

    def waiter(self, device: Device) -> Callable[[], object] | None:
        if device.kind == "cpu":
            return None
        torch.cuda.set_device(device.index)
        return torch.cuda.current_stream().synchronize

    def graph_timer(self, calls: Sequence[Callable[[], Array]]) -> Callable[[int], float]:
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

    def tune_itself(self) -> None:
        torch.backends.cudnn.benchmark = True

    def set_precision(self, setting: str, device: Device) -> None:
        precision.reproduce(setting, device)


@contextlib.contextmanager
def _with_tunable_op() -> Iterator[None]:
    tunable, was_on = torch.cuda.tunable, torch.cuda.tunable.is_enabled()
    tunable.set_filename(os.devnull)  # or it leaves its findings in the working directory
    tunable.enable()
    try:
        yield
    finally:
        tunable.enable(was_on)


def _has_tangent(array: Array) -> bool:
    return forward_ad._current_level >= 0 and forward_ad.unpack_dual(array).tangent is not None


def _present_size(size: Any) -> int:
    """`int` would tie a compiled graph to the size that a symbolic one has now."""
    return int(size.node.hint or 0 if isinstance(size, torch.SymInt) else size)


def _is_dense(array: Array) -> bool:
    return type(array) in operators.PLAIN_TYPES and array.layout is torch.strided


def _is_channels_last(array: Array) -> bool:
    """Of vectors, such as gamma, whether they are contiguous."""
    form = operators.CHANNELS_LAST.get(array.ndim, torch.contiguous_format)
    return bool(array.is_contiguous(memory_format=form))


def _end_of(array: Array) -> int:
    if array.is_contiguous():
        return int(array.data_ptr() + array.nbytes)
    storage = array.untyped_storage()
    return int(storage.data_ptr() + storage.nbytes())


ADAPTER = Torch()
