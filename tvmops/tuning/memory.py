"""Memory and a stopwatch on a device, with no framework."""

import ctypes
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from tvmops.device import Device
from tvmops.errors import TvmopsError
from tvmops.runtime.launch import Launch
from tvmops.tuning import timing

Addresses = list[int]

_LINE_BYTES = 64  # on which MXNet and PyTorch begin their arrays


class Memory(Protocol):
    stream: int

    def allocate(self, size: int) -> int: ...
    def fill(self, address: int, size: int, byte: int) -> None: ...
    def copy(self, destination: int, source: int, size: int) -> None: ...
    def sampler(
        self, launch: Launch, sets: Sequence[Addresses], length: float
    ) -> timing.Sampler: ...
    def free_all(self) -> None: ...


def open_memory(device: Device) -> Memory:
    return CudaMemory(device.index) if device.kind == "cuda" else HostMemory()


class HostMemory:
    stream = 0

    def __init__(self) -> None:
        self._blocks: list[NDArray[Any]] = []

    def allocate(self, size: int) -> int:
        self._blocks.append(np.empty(size + _LINE_BYTES, np.uint8))
        return (int(self._blocks[-1].ctypes.data) + _LINE_BYTES) & -_LINE_BYTES

    def fill(self, address: int, size: int, byte: int) -> None:
        ctypes.memset(address, byte, size)

    def copy(self, destination: int, source: int, size: int) -> None:
        ctypes.memmove(destination, source, size)

    def sampler(self, launch: Launch, sets: Sequence[Addresses], length: float) -> timing.Sampler:
        return timing.one_by_one(lambda: launch(sets[0]), length)

    def free_all(self) -> None:
        self._blocks.clear()


class CudaMemory:
    def __init__(self, index: int) -> None:
        try:
            from cuda.bindings import driver
        except ImportError as error:
            raise TvmopsError(f"CUDA kernels need tvmops's [cuda] extra ({error})") from error

        self._driver = driver
        self._releases: list[Callable[[], object]] = []
        self._call("cuInit", 0)
        context = self._call("cuDevicePrimaryCtxRetain", self._call("cuDeviceGet", index))
        self._call("cuCtxSetCurrent", context)
        self._stream = self._create("cuStreamCreate", "cuStreamDestroy", 0)
        self.stream = int(self._stream)

    def allocate(self, size: int) -> int:
        return int(self._create("cuMemAlloc", "cuMemFree", size))

    def fill(self, address: int, size: int, byte: int) -> None:
        self._call("cuMemsetD8Async", address, byte, size, self._stream)

    def copy(self, destination: int, source: int, size: int) -> None:
        """Between any two memories, after all queued work."""
        self._call("cuMemcpyAsync", destination, source, size, self._stream)
        self._call("cuStreamSynchronize", self._stream)

    def sampler(self, launch: Launch, sets: Sequence[Addresses], length: float) -> timing.Sampler:
        capture_mode = self._driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_GLOBAL
        self._call("cuStreamBeginCapture", self._stream, capture_mode)
        for addresses in sets:
            launch(addresses, self.stream)
        graph = self._create("cuStreamEndCapture", "cuGraphDestroy", self._stream)
        replay = self._create("cuGraphInstantiate", "cuGraphExecDestroy", graph, 0)
        start, end = (self._create("cuEventCreate", "cuEventDestroy", 0) for _ in range(2))

        def seconds(replays: int) -> float:
            self._call("cuGraphLaunch", replay, self._stream)  # hides the first launch's delay
            self._call("cuEventRecord", start, self._stream)
            for _ in range(replays):
                self._call("cuGraphLaunch", replay, self._stream)
            self._call("cuEventRecord", end, self._stream)
            self._call("cuEventSynchronize", end)
            return float(self._call("cuEventElapsedTime", start, end)) / 1e3

        return timing.repeating(seconds, len(sets), length)

    def free_all(self) -> None:
        while self._releases:
            self._releases.pop()()

    def _create(self, create: str, destroy: str, *args: object) -> Any:
        resource = self._call(create, *args)
        self._releases.append(lambda: self._call(destroy, resource))
        return resource

    def _call(self, name: str, *args: object) -> Any:
        status, *results = getattr(self._driver, name)(*args)
        if status != self._driver.CUresult.CUDA_SUCCESS:
            raise TvmopsError(f"{name} failed: {status.name}")
        return results[0] if results else None
