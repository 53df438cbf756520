"""What the dispatcher, the tuner and the benchmarks need from a framework."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

from tvmops.device import Device
from tvmops.workload import Shape, Workload

if TYPE_CHECKING:
    from numpy.typing import NDArray

    from tvmops.runtime.launch import Launch

Array = Any
Arrays = tuple[Array, ...]
#: Called as `run(*operands)` or `run(*operands, out=out)`, so a framework's function can be one.
Runner = Callable[..., Array]
#: The threads, the precision setting, and whether a CUDA graph is being captured.
Conditions = tuple[int, str, bool]


class Description(NamedTuple):
    shape: Shape
    dtype: str
    kind: str  # of device, with NVIDIA GPUs as "cuda"
    device_index: int


@dataclass(frozen=True)
class Call:
    """A valid call's signature. Of a call on symbols, only the operator and flags are known."""

    operator: str
    flags: tuple[str, ...]
    array_type: type
    has_out: bool
    workload: Workload | None = None
    shapes: tuple[Shape, ...] = ()
    result_shape: Shape = ()
    dtype: str = ""
    kind: str = ""
    index: int = 0

    @property
    def name(self) -> str:
        return str(self.workload or f"{self.operator} symbolic")


class Framework(ABC):
    """`signature` and the first four methods are on the path of every call: keep them cheap."""

    name: str
    version: str
    #: Whether its CPU operators run on the OpenMP threads that kernels use.
    uses_openmp = True
    #: Equal for arrays of one kind, shape, dtype and device. Of a stranger it may raise
    #: AttributeError.
    signature: Callable[[Array], Hashable]

    @abstractmethod
    def conditions(self, call: Call) -> Conditions: ...

    @abstractmethod
    def can_write(self, out: Array, arrays: Arrays) -> bool:
        """Whether `out` is contiguous and apart from the operands."""

    @abstractmethod
    def obstacle(self, call: Call, arrays: Arrays, out: Array) -> str:
        """Why only the framework can serve this call; empty if a kernel can."""

    @abstractmethod
    def are_plain(self, arrays: Arrays, alignment: int) -> bool:
        """Whether a kernel can use these arrays' memory as it is."""

    @abstractmethod
    def flavour(self, value: object) -> str:
        """The name of the value's kind of array; empty if it is not one of this framework's."""

    @abstractmethod
    def describe(self, array: Array) -> Description | None:
        """None for a symbol."""

    @abstractmethod
    def native(self, call: Call) -> Runner: ...

    @abstractmethod
    def tuned(self, call: Call, launch: Launch) -> Runner: ...

    @abstractmethod
    def compact(self, array: Array) -> Array:
        """A contiguous, aligned copy."""

    @abstractmethod
    def assign(self, out: Array, result: Array) -> Array: ...

    def capture_test(self, call: Call) -> Callable[[], object] | None:
        """A function that is true while a CUDA graph is captured, if this framework can do that."""
        return None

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

    def waiter(self, device: Device) -> Callable[[], object] | None:
        """A function that waits for all queued work; None if calls finish before they return."""
        return None

    def graph_timer(self, calls: Sequence[Callable[[], Array]]) -> Callable[[int], float] | None:
        """Captures the calls in a CUDA graph. The function returns the seconds of n replays."""
        return None

    def set_precision(self, precision: str, device: Device) -> None:  # noqa: B027
        """Reproduce a caller's precision setting, where the environment does not carry it."""
