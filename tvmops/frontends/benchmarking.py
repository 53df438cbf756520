"""What the tuner and the benchmarks ask of a framework."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import NamedTuple

from tvmops.device import Device
from tvmops.frontends.call import Array, Arrays, Call, Runner
from tvmops.ops.operator import Workload

#: From a workload's arrays to a function that has the framework compute it from them.
Opponent = Callable[..., Callable[[], Array]]
Setting = Callable[[], AbstractContextManager[object]]


class Peer(NamedTuple):
    """A function, and what must be in force while it runs."""

    function: Runner
    setting: Setting = nullcontext


class BenchmarkAdapter(ABC):
    #: Whether its CPU operators run on the OpenMP threads that kernels use.
    uses_openmp = True
    has_bulks = False  # of operators, that its engine runs with no wait between them
    compiler = ""  # the name in records of its own, that generates code for a graph
    overwriting_peers: tuple[str, ...] = ()  # those that may write to their inputs

    @abstractmethod
    def reaches(self, device: Device) -> bool: ...

    def training_step(self, function: Runner) -> Callable[..., list[Array]]:
        """`step(dy, *arrays)` calls the function, and returns the gradient of each array."""
        raise NotImplementedError

    def require_gradient(self, array: Array) -> None:
        raise NotImplementedError

    def in_graphs(self, ours: Runner, native: Runner, arrays: Arrays) -> tuple[Runner, Runner]:
        """Both as its compiler runs them, on arrays like these."""
        raise NotImplementedError

    def compiled(self, function: Runner) -> Runner:
        """By its compiler, and differentiable."""
        raise NotImplementedError

    def peers(self, call: Call, native: Runner) -> dict[str, Peer]:
        """By name, the call through the framework's compilers and tuners, and kernel libraries."""
        return {}

    def opponents(self, workload: Workload, device: Device) -> dict[str, Opponent]:
        """Its other operators that compute the workload, by their names in `Settings`.

        A workload that has no function has one with an empty name: the framework's backward pass.
        """
        return {}

    def in_tf32(self) -> AbstractContextManager[object]:
        """Allows TF32 wherever the framework has a switch for it."""
        return nullcontext()

    def waiter(self, device: Device) -> Callable[[], object] | None:
        """A function that waits for all queued work; None if calls finish before they return."""
        return None

    def graph_timer(self, calls: Sequence[Callable[[], Array]]) -> Callable[[int], float]:
        """Captures the calls in a CUDA graph. The function returns the seconds of n replays."""
        raise NotImplementedError

    def bulk_seconds(self, calls: Sequence[Callable[[], Array]], device: Device) -> float:
        """The time that the calls take once all of them have been queued."""
        raise NotImplementedError

    def tune_itself(self) -> None:  # noqa: B027
        """Let the framework search for its own fastest kernels."""

    def empty_cache(self, device: Device) -> None:  # noqa: B027
        """Give back the memory that its pool keeps of earlier workloads."""

    def set_precision(self, setting: str, device: Device) -> None:  # noqa: B027
        """Reproduce a caller's precision setting, where the environment does not carry it."""
