"""A call of a tvmops function, and the functions that serve one."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from tvmops.ir.elementwise import Elementwise
from tvmops.ir.graph import Order
from tvmops.ir.problem import Problem
from tvmops.ir.tensor import Shape
from tvmops.ops.operator import Operator, Workload

Array = Any
Arrays = tuple[Array, ...]
#: Called as `run(*operands)` or `run(*operands, out=out)`, so a framework's function can be one.
Runner = Callable[..., Array]
#: From a kernel's inputs, and where to put its first result or None, to its results.
Launcher = Callable[[Sequence[Array], Array], list[Array]]


@dataclass(frozen=True)
class Call:
    """A valid call's signature. Of a call on symbols, only the operator and options are known."""

    operator: Operator
    options: Any  # of the operator's `options_type`
    array_type: type
    has_out: bool
    workload: Workload | None = None
    shapes: tuple[Shape, ...] = ()
    result_shape: Shape = ()
    dtype: str = ""
    kind: str = ""
    index: int = 0
    order: Order = "contiguous"  # of the leading arrays' elements in memory
    strides: tuple[Shape, ...] = ()  # of each array, if kernels take them as they lie

    @staticmethod
    def of(workload: Workload, kind: str) -> "Call":
        """Enough of one to ask for the framework's settings, where there are no arrays."""
        return Call(
            workload.operator, workload.options, object, False, dtype=workload.dtype, kind=kind
        )

    @property
    def name(self) -> str:
        return str(self.workload or f"{self.operator.name} symbolic")

    @functools.cached_property
    def names(self) -> tuple[str, ...]:
        """Of the call's arrays."""
        return self.operator.given(self.options)

    def problem(self, workload: Workload) -> Problem:
        """Of one of its passes, with its scalars and its strides."""
        on_views = self.operator.on_views(workload, self.strides) if self.strides else None
        return workload.called_with(self.options, on_views)

    @property
    def is_elementwise(self) -> bool:
        """If so, the result has the operands' strides, and may replace one of them."""
        return self.operator.problem_type is Elementwise
