"""softmax along one axis."""

import math
from dataclasses import dataclass

from tvmops.errors import InputError
from tvmops.ops import options as read
from tvmops.ops.formula import Element, Formula, Group, Math, State, Value
from tvmops.ops.lines import LineOperator, collapse
from tvmops.workload import Options, Shape, Workload


@dataclass(frozen=True)
class Forward(Formula):
    """A state is the largest element, and the sum of the exponentials relative to it."""

    state_size = summary_size = reductions = 2
    repeats_exponential = True

    def term(self, m: Math, at: Element) -> State:
        return at["x"], 1.0

    def combine(self, m: Math, group: Group) -> State:
        top = group.max(lambda own, total: own)
        return top, *group.sum(lambda own, total: total * m.exp((own - top) * m.scalar))

    def summary(self, m: Math, state: State) -> State:
        top, total = state
        return top, m.reciprocal(total)

    def result(self, m: Math, at: Element, summary: State) -> Value:
        top, share = summary
        return m.exp((at["x"] - top) * m.scalar) * share

    def magnitude(self, m: Math, at: Element, summary: State) -> Value:
        return at["y"]


@dataclass(frozen=True)
class Backward(Formula):
    inputs = ("y", "dy")
    output = "dx"
    state_size = summary_size = reductions = 1

    def term(self, m: Math, at: Element) -> State:
        return (at["y"] * at["dy"],)

    def result(self, m: Math, at: Element, summary: State) -> Value:
        return at["y"] * (at["dy"] - summary[0]) * m.scalar

    def magnitude(self, m: Math, at: Element, summary: State) -> Value:
        return at["y"] * (abs(at["dy"]) + 2)


class Softmax(LineOperator):
    name = "softmax"
    options = ("axis", "temperature")
    readers = {
        "axis": read.read_integer,
        "temperature": read.read_number,
        "channels_last": read.read_switch,
        "backward": read.read_switch,
    }
    has_backward = True

    def workload(self, shapes: tuple[Shape, ...], dtype: str, options: Options) -> Workload:
        shape, axis = collapse(shapes[0], options)
        return Workload(self.name, (shape,), dtype, (*axis, *read.switches(options, "backward")))

    def scalars(self, options: Options) -> tuple[float, ...]:
        if options.get("temperature") is None:
            return (1.0,)
        temperature = read.finite_number("temperature", options["temperature"])
        if not 1e-37 <= temperature <= 1e37:  # its inverse must be a float32
            raise InputError(f"temperature must be from 1e-37 to 1e37, not {temperature}")
        return (1 / temperature,)

    def formula(self, workload: Workload) -> Formula:
        return Backward() if workload.is_backward else Forward()

    def flops(self, workload: Workload) -> int:
        return 5 * math.prod(workload.shapes[0])


SOFTMAX = Softmax()
