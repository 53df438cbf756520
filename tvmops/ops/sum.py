"""sum over all axes, or over some."""

import itertools
import math
from dataclasses import dataclass

from tvmops.errors import InputError
from tvmops.ops import options as read
from tvmops.ops.formula import Element, Formula, Group, Math, State
from tvmops.ops.lines import Geometry, LineOperator
from tvmops.workload import Options, Shape, Workload


@dataclass(frozen=True)
class Total(Formula):
    output = None
    summary_output = "y"
    has_scalar = False
    state_size = summary_size = reductions = 1

    def term(self, m: Math, at: Element) -> State:
        return (at["x"],)

    def summary_magnitude(self, at: Element, group: Group, summary: State) -> State:
        return group.sum(lambda x: abs(x) / 8)


class Sum(LineOperator):
    name = "sum"
    options = ("axis",)
    readers = {"axis": read.read_axes}

    def workload(self, shapes: tuple[Shape, ...], dtype: str, options: Options) -> Workload:
        """Neighbouring axes that are all summed, or all kept, are one axis in memory."""
        axes = summed_axes(shapes[0], options)
        sizes = [(axis in axes, size) for axis, size in enumerate(shapes[0]) if size != 1]
        if not any(is_summed for is_summed, _ in sizes):
            sizes.append((True, 1))
        runs = [
            (is_summed, math.prod(size for _, size in run))
            for is_summed, run in itertools.groupby(sizes, lambda pair: pair[0])
        ]
        axis = tuple(position for position, (is_summed, _) in enumerate(runs) if is_summed)
        words = (("axis", axis),) if len(runs) > 1 else ()
        return Workload(self.name, (tuple(size for _, size in runs),), dtype, words)

    def result_shape(self, shapes: tuple[Shape, ...], options: Options) -> Shape:
        axes = summed_axes(shapes[0], options)
        return tuple(size for axis, size in enumerate(shapes[0]) if axis not in axes)

    def geometry(self, workload: Workload) -> Geometry | None:
        axis, *others = workload.get("axis", (0,))
        return None if others else Geometry.along(workload.shapes[0], axis)

    def formula(self, workload: Workload) -> Formula:
        return Total()

    def flops(self, workload: Workload) -> int:
        return math.prod(workload.shapes[0])

    def keeps_channels_last(self, shapes: tuple[Shape, ...], options: Options) -> bool:
        return False


def summed_axes(shape: Shape, options: Options) -> tuple[int, ...]:
    axis = options.get("axis")
    if axis is None:
        return tuple(range(len(shape)))
    axes = [read.axis_of(shape, each) for each in (axis if isinstance(axis, tuple) else [axis])]
    if not axes or len(set(axes)) < len(axes):
        raise InputError(f"axis must name one or more different axes, not {axis}")
    return tuple(sorted(axes))


SUM = Sum()
