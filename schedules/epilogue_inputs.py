"""The tensors that a GEMM's epilogue reads, addressed by the place of an accumulator."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from tvmops.ir.expression import Expression, names_in
from tvmops.ir.gemm import Contraction
from tvmops.ir.problem import Input
from tvmops.schedules.hoisting import Hoisted
from tvmops.schedules.implicit_gemm import ImplicitGemm, Place
from tvmops.schedules.script import divide, remainder


@dataclass(frozen=True)
class EpilogueInput:
    name: str
    array: Any
    #: For each part of a place, its axes' sizes and strides. A broadcast axis has no stride.
    axes: Place
    #: If it is hoisted, it is this expression of those inputs, and its array is the first one's.
    expression: Expression | None = None
    sources: Sequence["EpilogueInput"] = ()

    @property
    def is_full(self) -> bool:
        """If so, it is laid out as the result is."""
        return all(stride is not None for part in self.axes for _, stride in part)

    @property
    def follows_rows(self) -> bool:
        return any(_followed(self.axes.row))

    @property
    def follows_columns(self) -> bool:
        return any(_followed(self.axes.run)) or self.varies_in_run

    @property
    def varies_in_run(self) -> bool:
        return any(_followed(self.axes.column))

    @property
    def is_contiguous_in_run(self) -> bool:
        return all(_followed(self.axes.column))

    def offset(self, place: Place) -> Any:
        return sum(map(_offset_along, self.axes, place))


def epilogue_inputs(
    problem: Contraction,
    arrays: Mapping[str, Any],
    narrow: Callable[[Any], Any] = lambda size: size,
    parts: Place | None = None,
) -> list[EpilogueInput]:
    """`narrow` shortens the sizes, and the strides of inputs that are smaller than the result.

    `parts` replaces the axes of the problem's implicit GEMM.
    """
    domain, parts = problem.domain, parts or ImplicitGemm.of(problem).axes

    def addressed(tensor: Input) -> EpilogueInput:
        # A lone matrix's inputs name no batch axis. Its index is zero.
        follows = (True,) * (len(domain) - len(tensor.follows)) + tensor.follows
        sizes = domain if tensor.is_full else [narrow(size) for size in domain]
        own = [size if is_followed else 1 for size, is_followed in zip(sizes, follows, strict=True)]
        axes = [
            (narrow(size), math.prod(own[axis + 1 :]) if follows[axis] else None)
            for axis, size in enumerate(domain)
        ]
        by_part = Place(*([axes[axis] for axis in part] for part in parts))
        return EpilogueInput(tensor.name, arrays[tensor.name], by_part)

    return list(map(addressed, problem.fusion.inputs))


def hoisted_inputs(hoisted: Hoisted, inputs: Sequence[EpilogueInput]) -> list[EpilogueInput]:
    """Those of the hoisted fusion, from the original's."""
    by_name = {each.name: each for each in inputs}
    for name, expression in hoisted.derived.items():
        sources = [by_name[each] for each in names_in(expression)]
        by_name[name] = replace(sources[0], name=name, expression=expression, sources=sources)
    return [by_name[each.name] for each in hoisted.fusion.inputs]


def _followed(axes: Sequence[tuple[Any, Any]]) -> list[bool]:
    return [stride is not None for _, stride in axes]


def _offset_along(axes: Sequence[tuple[Any, Any]], index: Any) -> Any:
    followed = _followed(axes)
    if not any(followed):
        return 0
    *outer, (size, stride) = axes
    if all(followed):
        return index * stride
    own = 0 if stride is None else remainder(index, size) * stride
    return own + _offset_along(outer, divide(index, size))
