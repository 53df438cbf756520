"""batchnorm. Each channel is one row, through all of the samples."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

from tvmops.errors import InputError
from tvmops.ir.formula import Element, Formula, Group, RowTensor, State, WithoutReduction
from tvmops.ir.functions import ACTIVATION_SLOPES, Math, Value
from tvmops.ir.problem import Problem
from tvmops.ir.reduction import Geometry, Reduction
from tvmops.ir.tensor import Shape, spell_shape
from tvmops.ops.normalisation import KINK, Welford
from tvmops.ops.operator import Shapes, Workload
from tvmops.ops.options import ImageLayout, Options, check_layout, finite_number
from tvmops.ops.reduction import ReductionOperator, checked_eps

RUNNING = "running_mean", "running_var"
#: The outputs that a hook puts in the place of an input.
UPDATED = {f"new_{name}": name for name in (*RUNNING, "gamma")}


class BatchNormOptions(Options, frozen=True):
    gamma: bool = True
    beta: bool = True
    eps: float = 1e-5
    momentum: float = 0.1  # the batch's share in a running statistic
    layout: ImageLayout = "NCHW"
    channels_last: bool = False
    inference: bool = False  # by the running statistics, and not the batch's
    backward: bool = False

    def __post_init__(self) -> None:
        checked_eps(self.eps)
        finite_number("momentum", self.momentum)
        check_layout(self.layout)


class Convention(NamedTuple):
    """What one pass of a framework's operator does besides the workload's own arithmetic."""

    parameter_dtype: str = "float32"  # also of the running statistics
    saved_dtype: str = "float32"
    #: The variance with which it updates the running statistics, if it does.
    update: Literal["biased", "unbiased"] | None = None
    saves_in_inference: bool = False
    fixes_gamma: bool = False  # it writes ones to gamma, or zeros to its gradient


_PLAIN = Convention()


@dataclass(frozen=True)
class _Channels(Formula):
    affine: tuple[str, ...]  # of gamma and beta
    convention: Convention = _PLAIN

    row_scalars = ("momentum",)

    @property
    def is_derived(self) -> bool:
        return self.convention != _PLAIN

    def _parameters(self, *names: str) -> tuple[RowTensor, ...]:
        dtype = self.convention.parameter_dtype
        return tuple(RowTensor(name, dtype, name == "running_var") for name in names)

    def _saved(self) -> tuple[RowTensor, ...]:
        return tuple(RowTensor(name, self.convention.saved_dtype) for name in ("mean", "rstd"))

    def _to_update(self, prefix: str = "") -> tuple[RowTensor, ...]:
        return self._parameters(*(prefix + name for name in RUNNING if self.convention.update))

    def _updated(self, m: Math, row: Element, mean: Value, variance: Value) -> Element:
        if not self.convention.update:
            return {}
        if self.convention.update == "unbiased":
            variance = variance * (m.count / (m.count - 1.0))
        return {
            f"new_{name}": row[name] * (1.0 - row["momentum"]) + own * row["momentum"]
            for name, own in zip(RUNNING, (mean, variance), strict=True)
        }

    def _statistics(self, m: Math, at: Element, summary: State) -> State:
        """The mean, and 1 / sqrt(variance + eps). Compilers compute them once for a row."""
        return at["running_mean"], m.rsqrt(at["running_var"] + m.scalar)

    def _scale(self, at: Element, rstd: Value) -> Value:
        return rstd * at["gamma"] if "gamma" in self.affine else rstd

    def _reach(self, m: Math, at: Element, summary: State) -> Value:
        """The magnitude of a normalised element."""
        mean, rstd = self._statistics(m, at, summary)
        return (abs(at["x"]) + abs(mean)) * rstd + 1

    def _magnitudes(self, at: Element, mean: Value, rstd: Value) -> Element:
        spread = abs(mean) + 1 / rstd
        running = {f"new_{name}": abs(at[name]) + spread for name in RUNNING if name in at}
        return {"mean": spread, **running}


class _Forward(_Channels):
    def result(self, m: Math, at: Element, summary: State) -> Value:
        mean, rstd = self._statistics(m, at, summary)
        scaled = (at["x"] - mean) * self._scale(at, rstd)
        return scaled + at["beta"] if "beta" in self.affine else scaled

    def magnitude(self, m: Math, at: Element, summary: State) -> Value:
        return abs(self._scale(at, self._reach(m, at, summary))) + abs(at.get("beta", 0))

    def _fixed_gamma(self) -> tuple[RowTensor, ...]:
        return self._parameters("new_gamma") if self.convention.fixes_gamma else ()


class Training(_Forward, Welford):
    @property
    def row_inputs(self) -> tuple[RowTensor, ...]:
        return *self._parameters(*self.affine), *self._to_update()

    @property
    def row_outputs(self) -> tuple[RowTensor, ...]:
        return *self._saved(), *self._to_update("new_"), *self._fixed_gamma()

    def row_results(self, m: Math, row: Element, state: State) -> Element:
        mean, rstd = self.summary(m, state)
        # Welford's state may have dropped a NaN, which alone is positive with its negative.
        own = m.keep(state[2] / m.count)
        variance, rstd = (
            m.if_positive(mean, m.if_positive(mean * -1.0, mean, each), each)
            for each in (own, rstd)
        )
        updated = self._updated(m, row, mean, variance)
        return {"mean": mean, "rstd": rstd, "new_gamma": 1.0, **updated}

    def row_magnitudes(self, m: Math, at: Element, group: Group, state: State) -> Element:
        return self._magnitudes(at, *self.summary(m, state))

    def _statistics(self, m: Math, at: Element, summary: State) -> State:
        return summary


class Inference(_Forward, WithoutReduction):
    flops = 3

    @property
    def row_inputs(self) -> tuple[RowTensor, ...]:
        return self._parameters(*self.affine, *RUNNING)

    @property
    def row_outputs(self) -> tuple[RowTensor, ...]:
        return *(self._saved() if self.convention.saves_in_inference else ()), *self._fixed_gamma()

    def row_results(self, m: Math, row: Element, state: State) -> Element:
        mean, rstd = self._statistics(m, row, ())
        return {"mean": mean, "rstd": rstd, "new_gamma": 1.0}


class InferenceBackward(_Channels):
    """A state is the sum of dy, and that of dy * (x - mean)."""

    inputs = ("x", "dy")
    output = "dx"
    state_size = summary_size = reductions = 2
    flops = 8

    @property
    def forward(self) -> Formula:
        return Inference(self.affine, self.convention)

    @property
    def row_inputs(self) -> tuple[RowTensor, ...]:
        return self._parameters(*self._gamma, *RUNNING)

    @property
    def row_outputs(self) -> tuple[RowTensor, ...]:
        fixed = ("gamma",) if self.convention.fixes_gamma else ()
        return *self._parameters(*(f"d{name}" for name in fixed + self.affine)), *self._to_update(
            "new_"
        )

    @property
    def _gamma(self) -> tuple[str, ...]:
        return ("gamma",) if "gamma" in self.affine else ()

    def term(self, m: Math, at: Element) -> State:
        return at["dy"], at["dy"] * (at["x"] - self._statistics(m, at, ())[0])

    def result(self, m: Math, at: Element, summary: State) -> Value:
        return at["dy"] * self._scale(at, self._statistics(m, at, ())[1])

    def row_results(self, m: Math, row: Element, state: State) -> Element:
        mean, rstd = self._statistics(m, row, ())
        updated = self._updated(m, row, mean, 1.0 / (rstd * rstd) - m.scalar)
        return {"dgamma": state[1] * rstd if self._gamma else 0.0, "dbeta": state[0], **updated}

    def magnitude(self, m: Math, at: Element, summary: State) -> Value:
        scale = self._scale(at, self._statistics(m, at, ())[1])
        return (abs(at["dy"]) + 1) * self._reach(m, at, ()) * abs(scale)

    def row_magnitudes(self, m: Math, at: Element, group: Group, state: State) -> Element:
        (total,) = group.sum(lambda dy, _: abs(dy) * self._reach(m, at, ()) / 8)
        return {
            "dgamma": total,
            "dbeta": total,
            **self._magnitudes(at, *self._statistics(m, at, ())),
        }


class TrainingBackward(InferenceBackward):
    @property
    def forward(self) -> Formula:
        return Training(self.affine, self.convention)

    @property
    def row_inputs(self) -> tuple[RowTensor, ...]:
        return *self._parameters(*self._gamma), *self._saved(), *self._to_update()

    def summary(self, m: Math, state: State) -> State:
        return tuple(total * m.reciprocal(m.count) for total in state)

    def result(self, m: Math, at: Element, summary: State) -> Value:
        slope = summary[1] * at["rstd"] * at["rstd"]
        return (at["dy"] - summary[0] - (at["x"] - at["mean"]) * slope) * self._scale(
            at, at["rstd"]
        )

    def _statistics(self, m: Math, at: Element, summary: State) -> State:
        return at["mean"], at["rstd"]


@dataclass(frozen=True)
class _ActivatedBackward(TrainingBackward):
    """It computes the activation's argument again, and so reads no more than the plain one."""

    activation: str = "relu"

    is_derived = True

    @property
    def row_inputs(self) -> tuple[RowTensor, ...]:
        return *super().row_inputs, *self._parameters("beta")

    def term(self, m: Math, at: Element) -> State:
        return super().term(m, self._unwound(m, at))

    def result(self, m: Math, at: Element, summary: State) -> Value:
        return super().result(m, self._unwound(m, at), summary)

    def is_unsure(self, m: Math, at: Element, dtype: str) -> Value:
        return self.activation == "relu" and abs(self._argument(at)) < KINK

    def _argument(self, at: Element) -> Value:
        return (at["x"] - at["mean"]) * self._scale(at, at["rstd"]) + at["beta"]

    def _unwound(self, m: Math, at: Element) -> Element:
        slope = ACTIVATION_SLOPES[self.activation](m, m.keep(self._argument(at)))
        return {**at, "dy": at["dy"] * slope}


def through_activation(backward: Problem, activation: str) -> Reduction:
    """The backward pass of training, with beta, where dy is of the activation's result."""
    assert isinstance(backward, Reduction)
    own = backward.formula
    assert isinstance(own, TrainingBackward)
    return replace(backward, formula=_ActivatedBackward(own.affine, own.convention, activation))


def by_convention(workload: Workload, convention: Convention) -> Reduction:
    problem = workload.problem
    assert isinstance(problem, Reduction)
    assert isinstance(problem.formula, _Channels)
    return replace(problem, formula=replace(problem.formula, convention=convention))


class BatchNorm(ReductionOperator):
    name = "batchnorm"
    optional = ("gamma", "beta")
    constants = RUNNING
    options_type = BatchNormOptions

    def given(self, options: Options) -> tuple[str, ...]:
        assert isinstance(options, BatchNormOptions)
        return *super().given(options), *(RUNNING if options.inference else ())

    def canonical(self, shapes: Shapes, options: BatchNormOptions) -> tuple[Shapes, Options]:
        shape, is_nhwc = shapes[0], options.layout == "NHWC"
        if len(shape) < 2:
            raise InputError(f"batchnorm needs samples and channels, but x is {spell_shape(shape)}")
        if is_nhwc:  # the same memory as channels-last
            shape = shape[0], shape[-1], *shape[1:-1]
        self.check_parameters(shapes, options, shape[1])
        return (shape,), BatchNormOptions(
            options.gamma,
            options.beta,
            channels_last=(is_nhwc or options.channels_last) and math.prod(shape[2:]) > 1,
            inference=options.inference,
            backward=options.backward,
        )

    def scalars(self, options: BatchNormOptions) -> tuple[float, ...]:
        return float(options.eps), float(options.momentum)

    def with_dtypes(self, options: BatchNormOptions, dtypes: Mapping[str, str]) -> Options:
        return options

    def own_dtypes(self, options: BatchNormOptions) -> dict[str, str]:
        return dict.fromkeys(self.given(options)[1:], "float32")

    def geometry(self, shape: Shape, options: BatchNormOptions) -> Geometry:
        samples, channels, image = shape[0], shape[1], math.prod(shape[2:])
        if options.channels_last or image == 1:
            return Geometry.along((samples * image, channels), 0)
        return Geometry.alternating((samples, channels, image)[samples == 1 :], is_contiguous=True)

    def formula(self, geometry: Geometry, options: BatchNormOptions) -> Formula:
        affine = tuple(name for name in self.optional if getattr(options, name))
        if options.inference:
            return InferenceBackward(affine) if options.backward else Inference(affine)
        return TrainingBackward(affine) if options.backward else Training(affine)

    def keeps_channels_last(self, shapes: Shapes, options: BatchNormOptions) -> bool:
        return options.layout == "NCHW"


BATCHNORM = BatchNorm()
