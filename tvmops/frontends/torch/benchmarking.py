"""Timing PyTorch, at its best."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Iterator, Sequence

import torch

from tvmops.device import Device
from tvmops.frontends.benchmarking import BenchmarkAdapter, Opponent, Peer
from tvmops.frontends.call import Array, Arrays, Call, Runner
from tvmops.frontends.torch import kernel_libraries, opponents, precision
from tvmops.ir.gemm import Gemm
from tvmops.ops.operator import Workload


class TorchBenchmarking(BenchmarkAdapter):
    compiler = "inductor"
    overwriting_peers = (kernel_libraries.LIGER,)  # its cross entropy turns logits into gradients

    def reaches(self, device: Device) -> bool:
        return device.kind == "cpu" or device.index < torch.cuda.device_count()

    def training_step(self, function: Runner) -> Callable[..., list[Array]]:
        return lambda dy, *arrays: list(torch.autograd.grad(function(*arrays), arrays, dy))

    def require_gradient(self, array: Array) -> None:
        array.requires_grad_()

    def in_graphs(self, ours: Runner, native: Runner, arrays: Arrays) -> tuple[Runner, Runner]:
        from tvmops.frontends.torch.fusing import inductor  # which takes seconds to import

        return inductor.compile_both(ours, native, arrays)

    def compiled(self, function: Runner) -> Runner:
        torch.compiler.reset()  # it stops compiling a function after a few shapes
        return torch.compile(function, dynamic=False)

    def peers(self, call: Call, native: Runner) -> dict[str, Peer]:
        peers = {"compiled": Peer(self.compiled(native))}
        # Kernel timing captures a graph of its own.
        hardest = torch.compile(native, dynamic=False, mode="max-autotune-no-cudagraphs")
        peers["max-autotune"] = Peer(hardest)
        # Only ROCm builds give it a choice. In a CUDA build it calls the default cuBLAS kernel.
        if call.operator.problem_type is Gemm and call.kind == "cuda" and torch.version.hip:
            peers["TunableOp"] = Peer(native, _with_tunable_op)
        return peers | {name: Peer(run) for name, run in kernel_libraries.runners(call).items()}

    def opponents(self, workload: Workload, device: Device) -> dict[str, Opponent]:
        return opponents.of(workload)

    def in_tf32(self) -> contextlib.AbstractContextManager[object]:
        return precision.allowing_tf32()

    def empty_cache(self, device: Device) -> None:
        if device.kind == "cuda":
            torch.cuda.empty_cache()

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
