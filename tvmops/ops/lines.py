"""What softmax, the normalisations and sum share: each applies a formula to lines of an array."""

from __future__ import annotations

import math
from abc import abstractmethod
from dataclasses import dataclass
from typing import Any

from tvmops.ops.formula import STATISTICS, Formula
from tvmops.ops.operator import SATURATING, Definition, Example, Operand, Operator
from tvmops.ops.options import axis_of
from tvmops.workload import Options, Shape, Workload


@dataclass(frozen=True)
class Geometry:
    """An array as `outer` slabs of lines. Each `pool` neighbouring lines are reduced together.

    The lines are rows, which run along memory, or else columns. The sizes may be symbolic.
    """

    outer: Any
    groups: Any
    pool: Any
    length: Any
    rows: bool

    @staticmethod
    def along(shape: Shape, axis: int) -> Geometry:
        before, after = math.prod(shape[:axis]), math.prod(shape[axis + 1 :])
        if after == 1:
            return Geometry(1, before, 1, shape[axis], rows=True)
        return Geometry(before, after, 1, shape[axis], rows=False)

    @property
    def width(self) -> Any:
        """The lines in a slab."""
        return self.groups * self.pool

    @property
    def shape(self) -> tuple[Any, ...]:
        return self.index(self.outer, self.groups, self.pool, self.length)

    def crossed(self) -> Geometry:
        """The same memory, with a line across each position of these lines."""
        return Geometry(self.outer, self.length, 1, self.width, not self.rows)

    def index(self, outer: Any, group: Any, member: Any, position: Any) -> tuple[Any, ...]:
        """These four in the order of memory."""
        return (outer, group, member, position) if self.rows else (outer, position, group, member)


@dataclass(frozen=True)
class Lines:
    """A formula on a geometry: all that a kernel computes."""

    formula: Formula
    geometry: Geometry
    dtype: str

    @property
    def inputs(self) -> tuple[Operand, ...]:
        formula = self.formula
        return (
            *(Operand(name, self.geometry.shape, self.dtype) for name in formula.inputs),
            *map(self._parameter, formula.parameters),
            *(self._summaries("statistics", 2) if formula.reads_statistics else ()),
        )

    @property
    def outputs(self) -> tuple[Operand, ...]:
        formula, summary = self.formula, self.formula.summary_output
        return (
            *([Operand(formula.output, self.geometry.shape, self.dtype)] if formula.output else []),
            *(self._summaries(summary, formula.summary_size) if summary else ()),
            *map(self._parameter, formula.parameter_gradients),
        )

    def _parameter(self, name: str) -> Operand:
        size = self.geometry.width if self.formula.per_channel else self.geometry.length
        return Operand(name, (size,), self.dtype)

    def _summaries(self, name: str, count: int) -> tuple[Operand, ...]:
        shape = self.geometry.outer, self.geometry.groups
        if saved := self.formula.saved:
            return tuple(Operand(each, shape, saved.dtype) for each in STATISTICS)
        return (Operand(name, (count, *shape), "float32" if name == "statistics" else self.dtype),)


class LineOperator(Operator):
    required = ("x",)

    @abstractmethod
    def formula(self, workload: Workload) -> Formula: ...

    def geometry(self, workload: Workload) -> Geometry | None:
        """None if the reduced elements do not form lines."""
        (shape,) = workload.shapes
        return Geometry.along(shape, workload.get("axis", len(shape) - 1))

    def lines(self, workload: Workload) -> Lines:
        geometry = self.geometry(workload)
        assert geometry
        return Lines(self.formula(workload), geometry, workload.dtype)

    def result_shape(self, shapes: tuple[Shape, ...], options: Options) -> Shape:
        return shapes[0]

    def inputs(self, workload: Workload) -> tuple[Operand, ...]:
        return self.lines(workload).inputs

    def outputs(self, workload: Workload) -> tuple[Operand, ...]:
        return self.lines(workload).outputs

    def example(self, workload: Workload) -> Example:
        from tvmops.ops.lines_reference import example

        return example(self.lines(workload), *self.scalars({}))

    def definition(self, workload: Workload) -> Definition | None:
        geometry = self.geometry(workload)
        if geometry is None:
            return None
        return LinesDefinition(self.formula(workload), workload.dtype, geometry.rows)

    def intermediates(self, workload: Workload) -> tuple[Operand, ...]:
        """Every reduction's result."""
        lines = self.lines(workload)
        formula, per_group = lines.formula, (lines.geometry.outer, lines.geometry.groups)
        sums = [each.shape for each in lines.outputs if each.name in formula.parameter_gradients]
        if formula.saved and sums:  # stacked, or a launch would have too many operands
            sums = [(len(sums), *sums[0])]
        shapes = [per_group] * formula.reductions + sums
        return tuple(Operand("total", shape, "float64") for shape in shapes)

    def extents(self, workload: Workload) -> Shape:
        geometry = self.lines(workload).geometry
        return min(math.prod(geometry.shape), SATURATING), geometry.pool * geometry.length

    def runs(self, workload: Workload) -> Shape:
        geometry = self.lines(workload).geometry
        return (geometry.length if geometry.rows else geometry.width,)

    def keeps_channels_last(self, shapes: tuple[Shape, ...], options: Options) -> bool:
        return True


@dataclass(frozen=True)
class LinesDefinition(Definition):
    formula: Formula
    dtype: str
    rows: bool

    @property
    def works_in_place(self) -> bool:
        return self.formula.works_in_place

    def prim_func(self) -> Any:
        from tvmops.ops.lines_compute import compute

        return compute(self)


def collapse(shape: Shape, options: Options) -> tuple[Shape, tuple[tuple[str, int], ...]]:
    """The shape and the `axis` option of the simplest array with the same lines in memory."""
    axis = axis_of(shape, options.get("axis", -1))
    if options.get("channels_last") and len(shape) > 2:
        order = [0, *range(2, len(shape)), 1]
        shape, axis = tuple(shape[each] for each in order), order.index(axis)
    geometry = Geometry.along(shape, axis)
    if geometry.rows:
        return (geometry.groups, geometry.length), ()
    if geometry.outer == 1:
        return (geometry.length, geometry.groups), (("axis", 0),)
    return (geometry.outer, geometry.length, geometry.groups), (("axis", 1),)
