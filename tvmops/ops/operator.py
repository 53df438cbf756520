"""What the rest of tvmops knows about an operator."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from tvmops.workload import ITEM_BYTES, Shape, Workload

if TYPE_CHECKING:
    from numpy.typing import NDArray


@dataclass(frozen=True)
class Example:
    """Random inputs, their float64 result, and how far from it each element may be."""

    inputs: tuple[NDArray[Any], ...]
    reference: NDArray[Any]
    tolerance: NDArray[Any]


class Operator(ABC):
    name: str
    operands: tuple[str, ...]
    flags: tuple[str, ...]

    @abstractmethod
    def workload(self, shapes: tuple[Shape, ...], dtype: str, flags: tuple[str, ...]) -> Workload:
        """The workload that serves these operands. Raises InputError if they do not fit."""

    @abstractmethod
    def result_shape(self, shapes: tuple[Shape, ...], flags: tuple[str, ...]) -> Shape: ...

    @abstractmethod
    def flops(self, workload: Workload) -> int: ...

    @abstractmethod
    def example(self, workload: Workload) -> Example: ...

    def kernel_shapes(self, workload: Workload) -> tuple[Shape, ...]:
        """The shapes of a kernel's inputs and its output."""
        return (*workload.shapes, self.result_shape(workload.shapes, workload.flags))

    def bytes_moved(self, workload: Workload) -> int:
        """Each input read once and the output written once."""
        return sum(map(math.prod, self.kernel_shapes(workload))) * ITEM_BYTES[workload.dtype]
