"""cross_entropy over the last axis. Its backward pass recomputes the probabilities."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace

from msgspec.structs import replace as replace_options

from tvmops.errors import InputError
from tvmops.ir.expression import Apply
from tvmops.ir.formula import Element, Formula, Group, RowTensor, State, WithoutReduction
from tvmops.ir.functions import FUNCTIONS, Math, Value
from tvmops.ir.problem import Fusion, Input, Problem
from tvmops.ir.reduction import Geometry, Reduction
from tvmops.ir.tensor import INTEGER_BYTES, Shape, spell_shape
from tvmops.ops.operator import Shapes, Workload
from tvmops.ops.options import Options, whole_number
from tvmops.ops.reduction import ReductionOperator

#: Kernels compare labels in float32, which holds every whole number up to here.
_MOST_CLASSES = 1 << 24
#: The log-sum-exp, in two parts: their sum would round the second away beside a large logit.
_SAVED = RowTensor("top", "float32"), RowTensor("log_total", "float32")


class CrossEntropyOptions(Options, frozen=True):
    labels: bool = True
    ignore_index: int = -100
    label_dtype: str = "int64"
    backward: bool = False

    def __post_init__(self) -> None:
        if abs(whole_number("ignore_index", self.ignore_index)) >= _MOST_CLASSES:
            limit = f"{_MOST_CLASSES:,}"
            raise InputError(f"ignore_index must be within {limit} of 0, not {self.ignore_index}")
        if not self.labels:
            raise InputError("cross_entropy needs labels")
        if self.label_dtype not in INTEGER_BYTES:
            known = ", ".join(INTEGER_BYTES)
            raise InputError(f"label_dtype must be one of {known}, not {self.label_dtype}")


def _if_in_range(m: Math, label: Value, value: Value) -> Value:
    """Or else NaN."""
    return m.if_positive(label + 1.0, m.if_positive(m.count - label, value, math.nan), math.nan)


def _unless_ignored(m: Math, label: Value, value: Value) -> Value:
    distance = label - m.scalar
    return m.if_positive(distance * distance, _if_in_range(m, label, value), 0.0)


@dataclass(frozen=True)
class _Labelled(Formula):
    """A label is compared with every position, and is never an index."""

    label_dtype: str | None

    inputs = ("logits",)
    has_labels = True

    @property
    def row_inputs(self) -> tuple[RowTensor, ...]:
        return (RowTensor("labels", self.label_dtype),)


@dataclass(frozen=True)
class Forward(_Labelled):
    """A state is the largest logit, the sum of the exponentials relative to it, and the label's."""

    output: str | None = None
    state_size = reductions = 3
    summary_size = 0
    flops = 6

    @property
    def row_outputs(self) -> tuple[RowTensor, ...]:
        return RowTensor("y"), *_SAVED

    def term(self, m: Math, at: Element) -> State:
        return at["logits"], 1.0, m.if_positive(at["one_hot"], at["logits"], 0.0)

    def combine(self, m: Math, group: Group) -> State:
        top = group.max(lambda own, total, picked: own)
        return top, *group.sum(
            lambda own, total, picked: total * m.exp(own - top), lambda own, total, picked: picked
        )

    def row_results(self, m: Math, row: Element, state: State) -> Element:
        top, total, picked = state
        log_total = m.keep(m.log(total))
        loss = self._counted(m, row["labels"], m.keep(top - picked) + log_total)
        return {"y": loss, "top": top, "log_total": log_total}

    def row_magnitudes(self, m: Math, at: Element, group: Group, state: State) -> Element:
        return {"y": 1, "log_total": 1}

    def _counted(self, m: Math, label: Value, loss: Value) -> Value:
        return _unless_ignored(m, label, loss)


@dataclass(frozen=True)
class Backward(_Labelled, WithoutReduction):
    output = "dlogits"
    flops = 6

    @property
    def forward(self) -> Formula:
        return Forward(self.label_dtype)

    @property
    def row_inputs(self) -> tuple[RowTensor, ...]:
        return *super().row_inputs, RowTensor("dy"), *_SAVED

    @property
    def row_outputs(self) -> tuple[RowTensor, ...]:
        """MXNet would pass on whatever this array held."""
        return (RowTensor("dlabels", self.label_dtype),)

    def result(self, m: Math, at: Element, summary: State) -> Value:
        probability = m.exp(at["logits"] - at["top"] - at["log_total"])
        return (probability - at["one_hot"]) * _unless_ignored(m, at["labels"], at["dy"])

    def row_results(self, m: Math, row: Element, state: State) -> Element:
        return {"dlabels": 0.0}

    def magnitude(self, m: Math, at: Element, summary: State) -> Value:
        """The exponential turns its argument's rounding into a relative error."""
        exponent = at["logits"] - at["top"] - at["log_total"]
        return (m.exp(exponent) * (1 - exponent) + at["one_hot"]) * abs(at["dy"])


@dataclass(frozen=True)
class _Total(Forward):
    most_loss: float = math.inf

    sums_rows = is_derived = True
    has_scalar = False

    @property
    def row_outputs(self) -> tuple[RowTensor, ...]:
        return (RowTensor("y"),)

    def _counted(self, m: Math, label: Value, loss: Value) -> Value:
        if math.isfinite(self.most_loss):
            loss = FUNCTIONS["min"](m, m.keep(loss), self.most_loss)
        return _if_in_range(m, label, loss)


@dataclass(frozen=True)
class _TotalBackward(Forward):
    """Nothing was saved, so it reduces the row again."""

    output: str | None = "dlogits"
    is_derived = True
    has_scalar = False
    summary_size = 2

    @property
    def row_outputs(self) -> tuple[RowTensor, ...]:
        return ()

    def summary(self, m: Math, state: State) -> State:
        return state[0], m.reciprocal(state[1])

    def result(self, m: Math, at: Element, summary: State) -> Value:
        top, share = summary
        return m.exp(at["logits"] - top) * _if_in_range(m, at["labels"], share) - at["one_hot"]

    def row_results(self, m: Math, row: Element, state: State) -> Element:
        return {}

    def magnitude(self, m: Math, at: Element, summary: State) -> Value:
        return abs(at["dlogits"]) + at["one_hot"]


@dataclass(frozen=True)
class _Picked(Forward):
    is_derived = True

    def _counted(self, m: Math, label: Value, loss: Value) -> Value:
        return 0.0 - loss


@dataclass(frozen=True)
class _PickedBackward(Backward):
    is_derived = True

    @property
    def forward(self) -> Formula:
        return _Picked(self.label_dtype)

    def result(self, m: Math, at: Element, summary: State) -> Value:
        return (at["one_hot"] - m.exp(at["logits"] - at["top"] - at["log_total"])) * at["dy"]


def as_picked(workload: Workload, label_dtype: str) -> Problem:
    """`log_softmax(logits)[label]`, from labels of any dtype that are all in range."""
    problem = workload.problem
    assert isinstance(problem, Reduction)
    return replace(
        problem, formula=(_PickedBackward if workload.is_backward else _Picked)(label_dtype)
    )


def as_total(workload: Workload, most_loss: float) -> Problem:
    """MXNet's form: one sum of capped losses, from labels in the logits' dtype, none ignored."""
    problem = workload.problem
    assert isinstance(problem, Reduction)
    if not workload.is_backward:
        return replace(problem, formula=_Total(None, most_loss=most_loss), scalars=())
    dy = Input("dy", problem.dtype, (False,) * len(problem.domain))
    scaled = Fusion(epilogue=Apply("*", ("y", "dy")), inputs=(dy,))
    return replace(problem, formula=_TotalBackward(None), scalars=()).fused(scaled)


class CrossEntropy(ReductionOperator):
    name = "cross_entropy"
    required = ("logits",)
    optional = constants = ("labels",)  # which every call has, but no workload's text
    options_type = CrossEntropyOptions

    def canonical(self, shapes: Shapes, options: CrossEntropyOptions) -> tuple[Shapes, Options]:
        logits, *labels = shapes
        if not logits or not logits[-1]:
            raise InputError(f"the last axis needs a class, but logits is {spell_shape(logits)}")
        if labels not in ([], [logits[:-1]]):
            operands = f"logits is {spell_shape(logits)} and labels is {spell_shape(labels[0])}"
            raise InputError(f"labels must be {spell_shape(logits[:-1])}, but {operands}")
        matrix = math.prod(logits[:-1]), logits[-1]
        return (matrix,), CrossEntropyOptions(
            label_dtype=options.label_dtype, backward=options.backward
        )

    def result_shape(self, shapes: Shapes, options: CrossEntropyOptions) -> Shape:
        return shapes[0][:-1]

    def scalars(self, options: CrossEntropyOptions) -> tuple[float, ...]:
        return (float(options.ignore_index),)

    def with_dtypes(self, options: CrossEntropyOptions, dtypes: Mapping[str, str]) -> Options:
        if "float" not in dtypes["logits"]:
            raise TypeError(f"logits must have a floating dtype, not {dtypes['logits']}")
        if dtypes["labels"] not in INTEGER_BYTES:
            known = ", ".join(INTEGER_BYTES)
            raise TypeError(f"labels must be integers ({known}), not {dtypes['labels']}")
        return replace_options(options, label_dtype=dtypes["labels"])

    def own_dtypes(self, options: CrossEntropyOptions) -> dict[str, str]:
        return {"labels": options.label_dtype}

    def geometry(self, shape: Shape, options: CrossEntropyOptions) -> Geometry | None:
        return Geometry.along(shape, 1) if shape[1] <= _MOST_CLASSES else None

    def formula(self, geometry: Geometry, options: CrossEntropyOptions) -> Formula:
        return (Backward if options.backward else Forward)(options.label_dtype)

    def keeps_channels_last(self, shapes: Shapes, options: CrossEntropyOptions) -> bool:
        return False


CROSS_ENTROPY = CrossEntropy()
