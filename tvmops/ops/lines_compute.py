"""A formula as a TVM compute definition. Every reduction is a stage, and sums in float64."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from tvm import te, tirx

from tvmops.ops.formula import LOWEST, STATISTICS, Element, State, Value
from tvmops.ops.lines import Geometry, Lines, LinesDefinition


def constant(value: Value) -> Value:
    return tirx.const(value, "float32") if isinstance(value, float) else value


def like(model: Value, value: Value) -> Value:
    """The value as an expression with as many lanes as the model."""
    lanes, value = model.ty.dtype.lanes, constant(value)
    return value if value.ty.dtype.lanes == lanes else tirx.Broadcast(value, lanes)


@dataclass
class ExactMath:
    """On TVM's expressions, with the target's own library."""

    scalar: Value = None
    count: Value = None

    def exp(self, x: Value) -> Value:
        return tirx.exp(x)

    def erf(self, x: Value) -> Value:
        return tirx.erf(x)

    def sqrt(self, x: Value) -> Value:
        return tirx.sqrt(x)

    def rsqrt(self, x: Value) -> Value:
        return 1.0 / tirx.sqrt(x)

    def reciprocal(self, x: Value) -> Value:
        return 1.0 / x

    def maximum(self, a: Value, b: Value) -> Value:
        return tirx.max(a, b)

    def if_positive(self, x: Value, then: Value, otherwise: Value) -> Value:
        return tirx.Select(x <= 0.0, like(x, otherwise), like(x, then))


@dataclass
class _Replay:
    """A whole line as a group. It notes the reductions that are asked of it, and answers with the
    stages that exist so far."""

    totals: list[Any]
    line: tuple[Any, Any]
    asked: list[tuple[Any, Callable[..., Value]]] = field(default_factory=list)

    def sum(self, *terms: Callable[..., Value]) -> State:
        return tuple(self._answer(te.sum, term) for term in terms)

    def max(self, term: Callable[..., Value]) -> Value:
        return tirx.max(self._answer(te.max, term), LOWEST)

    def _answer(self, reducer: Any, term: Callable[..., Value]) -> Value:
        self.asked.append((reducer, term))
        if len(self.asked) > len(self.totals):
            return constant(1.0)
        return self.totals[len(self.asked) - 1][self.line].astype("float32")


def _pick(which: Any, values: State) -> Value:
    """One of at most two values, by an index that may be symbolic."""
    if isinstance(which, int):
        return values[which]
    return tirx.Select(which == 0, values[0], values[-1])


def compute(definition: LinesDefinition) -> Any:
    formula, dtype = definition.formula, definition.dtype
    names = "outer", "groups", "pool", "length"
    outer, groups, pool, length = (te.var(name, "int64") for name in names)
    geometry = Geometry(outer, groups, pool, length, definition.rows)
    lines, scalar = Lines(formula, geometry, dtype), te.var("scalar", "float32")
    inputs = {name: te.placeholder(shape, dtype, name) for name, shape, dtype in lines.inputs}
    m = ExactMath(scalar, (pool * length).astype("float32"))

    def element(slab: Any, group: Any, member: Any, position: Any) -> Element:
        index = geometry.index(slab, group, member, position)
        parameter = group * pool + member if formula.per_channel else position
        at = {name: inputs[name][index] for name in formula.inputs}
        at |= {name: inputs[name][parameter] for name in formula.parameters}
        for i, name in enumerate(STATISTICS if formula.reads_statistics else ()):
            is_packed = formula.saved is None
            at[name] = (
                inputs["statistics"][i, slab, group] if is_packed else inputs[name][slab, group]
            )
        return {name: value.astype("float32") for name, value in at.items()}

    totals: list[Any] = []

    def next_total(slab: Any, group: Any) -> Any:
        formula.combine(m, replay := _Replay(totals, (slab, group)))
        reducer, term = replay.asked[len(totals)]
        within = te.reduce_axis((0, pool)), te.reduce_axis((0, length))
        state = formula.term(m, element(slab, group, *(axis.var for axis in within)))
        return reducer(constant(term(*state)).astype("float64"), within)

    for stage in range(formula.reductions):
        totals.append(te.compute((outer, groups), next_total, f"total{stage}"))

    def summary(slab: Any, group: Any) -> State:
        return formula.summary(m, formula.combine(m, _Replay(totals, (slab, group))))

    def result(*index: Any) -> Value:
        where = index if geometry.rows else (index[0], index[2], index[3], index[1])
        return formula.result(m, element(*where), summary(*where[:2]))

    def saved(which: Any, slab: Any, group: Any) -> Value:
        state = formula.combine(m, _Replay(totals, (slab, group)))
        return _pick(which, formula.to_save(m, state, formula.summary(m, state)))

    def parameter_total(which: Any, i: Any) -> Any:
        slabs = te.reduce_axis((0, outer))
        others = te.reduce_axis((0, length if formula.per_channel else groups))
        by_channel = slabs, i // pool, i % pool, others
        where = by_channel if formula.per_channel else (slabs, others, 0, i)
        term = _pick(which, formula.parameter_terms(m, element(*where)))
        return te.sum(term.astype("float64"), (slabs, others))

    def parameter_sum(name: str, size: Any) -> Any:
        names = formula.parameter_gradients
        which = names.index(name)
        if not formula.saved:
            totals.append(te.compute((size,), lambda i: parameter_total(which, i), f"total_{name}"))
            return totals[-1]
        if which == 0:  # one stage for both, as in `LineOperator.intermediates`
            # With extents of mixed widths, TVM would let a block's threads race for each sum.
            shape = tirx.const(len(names), "int64"), size
            totals.append(te.compute(shape, parameter_total, "total_parameters"))
        return functools.partial(totals[-1], which)

    def output(name: str, shape: Any, dtype: str) -> Any:
        by_name: dict[str | None, Callable[..., Value]] = {
            formula.output: result,
            formula.summary_output: saved,
            **{each: functools.partial(saved, i) for i, each in enumerate(STATISTICS)},
        }
        value = by_name.get(name) or parameter_sum(name, *shape)
        return te.compute(shape, lambda *i: value(*i).astype("float32").astype(dtype), name)

    outputs = [output(*each) for each in lines.outputs]
    scalars = [scalar] if formula.has_scalar else []
    return te.create_prim_func([*inputs.values(), *outputs, *totals, *scalars])
