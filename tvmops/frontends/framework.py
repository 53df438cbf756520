"""What the dispatcher, the tuner and the benchmarks need from a framework."""

from __future__ import annotations

import functools
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from tvmops.device import Device
from tvmops.ops.operator import Operator
from tvmops.records import Settings
from tvmops.runtime.policy import Caller
from tvmops.workload import Options, Shape, Workload

if TYPE_CHECKING:
    from numpy.typing import NDArray

    from tvmops.frontends.hook import Hook
    from tvmops.runtime.launch import Launch

Array = Any
Arrays = tuple[Array, ...]
#: Called as `run(*operands)` or `run(*operands, out=out)`, so a framework's function can be one.
Runner = Callable[..., Array]
#: From a kernel's inputs, and where to put its result or None, to that result.
Launcher = Callable[[Sequence[Array], Array], Array]
#: From a workload's arrays to a function that has the framework compute it from them.
Opponent = Callable[..., Callable[[], Array]]
Order = Literal["contiguous", "channels_last", "other"]
#: The threads, the precision setting, and whether a CUDA graph is being captured.
Conditions = tuple[int, str, bool]
Setting = Callable[[], AbstractContextManager[object]]


class Peer(NamedTuple):
    """A function, and what must be in force while it runs."""

    function: Runner
    setting: Setting = nullcontext


class Description(NamedTuple):
    shape: Shape
    dtype: str
    kind: str  # of device, with NVIDIA GPUs as "cuda"
    device_index: int


@dataclass(frozen=True)
class Call:
    """A valid call's signature. Of a call on symbols, only the operator and options are known."""

    operator: Operator
    options: Options
    array_type: type
    has_out: bool
    workload: Workload | None = None
    shapes: tuple[Shape, ...] = ()
    result_shape: Shape = ()
    dtype: str = ""
    kind: str = ""
    index: int = 0
    order: Order = "contiguous"  # of the leading arrays' elements in memory

    @property
    def name(self) -> str:
        return str(self.workload or f"{self.operator.name} symbolic")

    @functools.cached_property
    def names(self) -> tuple[str, ...]:
        """Of the call's arrays."""
        return self.operator.given(self.options)


class Framework(ABC):
    """`signature`, `strides` and the first five methods run at every call: keep them cheap."""

    name: str
    version: str
    #: Whether its CPU operators run on the OpenMP threads that kernels use.
    uses_openmp = True
    #: Equal for arrays of one kind, shape, dtype and device. Of a stranger it may raise
    #: AttributeError.
    signature: Callable[[Array], Hashable]
    #: Equal for arrays of one shape and `order`. It may raise RuntimeError for a sparse one.
    strides: Callable[[Array], Hashable]
    has_autograd = True
    has_graphs = False  # CUDA graphs that a caller can capture
    has_bulks = False  # of operators, that its engine runs with no wait between them
    #: Whether `dense` without a bias and a transposed `dot` are the same code in it.
    has_one_gemm = True
    hook: Hook | None = None

    def caller(self, call: Call, has_operator: bool | None = None) -> Caller:
        """How the call looks to the logs now."""
        threads, precision, capturing = self.conditions(call)
        has_operator = self.has_operator(call) if has_operator is None else has_operator
        has_graphs = self.has_graphs and call.kind == "cuda"
        return Caller(
            self.name,
            Settings(threads, precision),
            has_operator,
            capturing,
            has_graphs,
            self.has_one_gemm,
        )

    @abstractmethod
    def conditions(self, call: Call) -> Conditions: ...

    @abstractmethod
    def can_write(self, call: Call, out: Array, arrays: Arrays) -> bool:
        """Whether `out` is laid out as a new result would be, and is apart from these arrays."""

    @abstractmethod
    def needs_gradient(self, arrays: Arrays) -> bool: ...

    @abstractmethod
    def obstacle(self, call: Call, arrays: Arrays, out: Array) -> str:
        """Why only the framework can serve this call; empty if a kernel can."""

    @abstractmethod
    def are_plain(self, call: Call, arrays: Arrays, alignment: int) -> bool:
        """Whether a kernel can use these arrays' memory as it is."""

    @abstractmethod
    def flavour(self, value: object) -> str:
        """The name of the value's kind of array; empty if it is not one of this framework's."""

    @abstractmethod
    def describe(self, array: Array) -> Description | None:
        """None for a symbol."""

    def native(self, call: Call) -> Runner:
        return call.operator.own_fallback(call.options) or self._native(call)

    @abstractmethod
    def _native(self, call: Call) -> Runner: ...

    @abstractmethod
    def launcher(self, call: Call, launch: Launch) -> Launcher: ...

    def build_glue(self) -> list[Path]:
        """Compile now what a first call would, and return those files."""
        return [self.hook.build()] if self.hook and self.hook.load() else []

    def unrecorded(self, result: Array) -> AbstractContextManager[Array]:
        """The result's memory, to write to without autograd's knowledge."""
        raise NotImplementedError

    @abstractmethod
    def compact(self, call: Call, array: Array) -> Array:
        """A copy that `are_plain`."""

    def order(self, array: Array) -> Order:
        return "contiguous"

    @abstractmethod
    def assign(self, out: Array, result: Array) -> Array: ...

    def casts_operands(self, kind: str) -> bool:
        """Whether mixed precision is on, under which its operators take mixed dtypes."""
        return False

    def has_operator(self, call: Call) -> bool:
        return True

    def result_shape(self, array: Array, shape: Shape) -> Shape:
        """The framework's shape for a result of this shape, which differs only for scalars."""
        return shape

    # What follows serves measuring.

    @abstractmethod
    def reaches(self, device: Device) -> bool: ...

    @abstractmethod
    def from_numpy(self, array: NDArray[Any], device: Device) -> Array: ...

    @abstractmethod
    def to_numpy(self, array: Array) -> NDArray[Any]: ...

    def channels_last(self, array: Array) -> Array | None:
        """An NHWC array as NCHW in the same memory, if the framework has such a format."""
        return None

    def training_step(self, function: Runner) -> Callable[..., list[Array]]:
        """`step(dy, *arrays)` calls the function, and returns the gradient of each array."""
        raise NotImplementedError

    def require_gradient(self, array: Array) -> None:
        raise NotImplementedError

    def compiled(self, function: Runner) -> Runner | None:
        """The function through the framework's own compiler, if it has one."""
        return None

    def peers(self, call: Call) -> dict[str, Peer]:
        """By name, the call through the framework's own compilers and tuners."""
        return {}

    def opponents(self, workload: Workload, device: Device) -> dict[str, Opponent]:
        """Its other operators that compute the workload, by their names in `Settings`."""
        return {}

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
