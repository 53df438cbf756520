"""What the operators that apply a formula to rows share."""

from abc import abstractmethod
from collections.abc import Mapping
from typing import Any

from msgspec.structs import replace

from tvmops.errors import InputError
from tvmops.ir.formula import Formula
from tvmops.ir.reduction import Geometry, Reduction
from tvmops.ir.tensor import Shape, spell_shape
from tvmops.ops.operator import Operator, Shapes, Workload
from tvmops.ops.options import Options, axis_of, finite_number


class ReductionOperator(Operator):
    required = ("x",)
    problem_type = Reduction

    @abstractmethod
    def formula(self, geometry: Geometry, options: Any) -> Formula: ...

    def geometry(self, shape: Shape, options: Any) -> Geometry | None:
        """None if no kernel can address the rows."""
        return Geometry.along(shape, options.axis % len(shape))

    def lower(self, shapes: Shapes, dtype: str, options: Any) -> Reduction | None:
        if geometry := self.geometry(shapes[0], options):
            formula = self.formula(geometry, options)
            own = "float32" if getattr(options, "float32_parameters", False) else None
            return Reduction(formula, geometry, own, dtype=dtype, scalars=self.scalars(options))
        return None

    def with_dtypes(self, options: Any, dtypes: Mapping[str, str]) -> Options:
        first, *parameters = (dtypes[name] for name in self.given(options))
        is_mixed = first in ("float16", "bfloat16") and set(parameters) == {"float32"}
        stored: Options = replace(options, float32_parameters=True) if is_mixed else options
        return stored

    def own_dtypes(self, options: Any) -> dict[str, str]:
        is_mixed = getattr(options, "float32_parameters", False)
        return dict.fromkeys(self.given(options)[1:], "float32") if is_mixed else {}

    def workload(self, shapes: Shapes, dtype: str, options: Any = None) -> Workload:
        workload = super().workload(shapes, dtype, options)
        is_mixed = dtype != "float32" and self.given(workload.options)[1:]
        if getattr(workload.options, "float32_parameters", False) and not is_mixed:
            return workload.with_options(float32_parameters=False)
        return workload

    def result_shape(self, shapes: Shapes, options: Any) -> Shape:
        return shapes[0]

    def domain(self, shapes: Shapes, options: Any) -> Shape:
        return shapes[0]

    def keeps_channels_last(self, shapes: Shapes, options: Any) -> bool:
        return True

    def check_parameters(self, shapes: Shapes, options: Options, size: int) -> None:
        for name, shape in zip(self.given(options)[1:], shapes[1:], strict=False):
            if shape != (size,):
                operands = f"x is {spell_shape(shapes[0])} and {name} is {spell_shape(shape)}"
                raise InputError(f"{name} must be a vector of {size}, but {operands}")


def collapse(shape: Shape, axis: int, channels_last: bool) -> tuple[Shape, int]:
    """The shape and the axis of the simplest array with the same rows in memory."""
    axis = axis_of(shape, axis)
    if channels_last and len(shape) > 2:
        order = [0, *range(2, len(shape)), 1]
        shape, axis = tuple(shape[each] for each in order), order.index(axis)
    geometry = Geometry.along(shape, axis)
    if geometry.is_contiguous:
        return (geometry.groups, geometry.length), -1
    if geometry.outer == 1:
        return (geometry.length, geometry.groups), 0
    return (geometry.outer, geometry.length, geometry.groups), 1


def checked_eps(eps: object) -> float:
    number = finite_number("eps", eps)
    if number < 0:
        raise InputError(f"eps must not be negative, but it is {number}")
    return number
