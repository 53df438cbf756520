"""What tvmops asks of a framework's arrays."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any, NamedTuple

from tvmops.device import Device
from tvmops.frontends.call import Array, Arrays, Call
from tvmops.ir.graph import Order
from tvmops.ir.tensor import Shape

if TYPE_CHECKING:
    from numpy.typing import NDArray


class Description(NamedTuple):
    shape: Shape
    dtype: str
    kind: str  # of device, with NVIDIA GPUs as "cuda"
    device_index: int


class ArrayAdapter(ABC):
    """`signature`, `strides` and the first three methods run at every call: keep them cheap."""

    #: Equal for arrays of one kind, shape, dtype and device. Of a stranger it may raise
    #: AttributeError.
    signature: Callable[[Array], Hashable]
    #: Equal for arrays of one shape and `order`. It may raise RuntimeError for a sparse one.
    strides: Callable[[Array], Hashable]

    @abstractmethod
    def can_write(self, call: Call, out: Array, arrays: Arrays) -> bool:
        """Whether `out` is laid out as a new result would be, and is apart from these arrays."""

    @abstractmethod
    def needs_gradient(self, arrays: Arrays) -> bool: ...

    @abstractmethod
    def are_plain(self, call: Call, arrays: Arrays, alignment: int) -> bool:
        """Whether a kernel can use these arrays' memory as it is."""

    @abstractmethod
    def flavour(self, value: object) -> str:
        """The name of the value's kind of array; empty if it is not one of this framework's."""

    @abstractmethod
    def describe(self, array: Array) -> Description | None:
        """None for a symbol."""

    def order(self, array: Array) -> Order:
        return "contiguous"

    def element_strides(self, arrays: Arrays) -> tuple[Shape, ...]:
        """Empty if kernels take only its contiguous arrays."""
        return ()

    def result_shape(self, array: Array, shape: Shape) -> Shape:
        """The framework's shape for a result of this shape, which differs only for scalars."""
        return shape

    @abstractmethod
    def compact(self, call: Call, array: Array) -> Array:
        """A copy that `are_plain`."""

    @abstractmethod
    def assign(self, out: Array, result: Array) -> Array: ...

    def unrecorded(self, result: Array) -> AbstractContextManager[Array]:
        """The result's memory, to write to without autograd's knowledge."""
        raise NotImplementedError

    @abstractmethod
    def from_numpy(self, array: NDArray[Any], device: Device) -> Array: ...

    @abstractmethod
    def to_numpy(self, array: Array) -> NDArray[Any]: ...

    def channels_last(self, array: Array) -> Array | None:
        """An NHWC array as NCHW in the same memory, if the framework has such a format."""
        return None

    @abstractmethod
    def cast(self, array: Array, dtype: str) -> Array: ...
