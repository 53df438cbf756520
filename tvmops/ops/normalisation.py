"""The arithmetic of layernorm and groupnorm, which differ only in their geometry."""

import math
from dataclasses import dataclass

from tvmops.errors import InputError
from tvmops.ops.activations import ACTIVATIONS
from tvmops.ops.formula import Element, Formula, Group, Math, State, Value
from tvmops.ops.lines import LineOperator
from tvmops.ops.options import finite_number
from tvmops.workload import Options, Shape, Workload, spell_shape


@dataclass(frozen=True)
class _Affine(Formula):
    given: tuple[str, ...]  # of gamma and beta
    per_channel: bool = False
    activation: str | None = None

    @property
    def parameters(self) -> tuple[str, ...]:
        return self.given

    def _scale(self, at: Element, value: Value) -> Value:
        return value * at["gamma"] if "gamma" in self.given else value

    def _affine(self, at: Element, normal: Value) -> Value:
        scaled = self._scale(at, normal)
        return scaled + at["beta"] if "beta" in self.given else scaled


@dataclass(frozen=True)
class Forward(_Affine):
    """A state is a count, a mean, and the sum of the squared distances from that mean."""

    summary_output = "statistics"
    state_size, summary_size, reductions = 3, 2, 4

    def term(self, m: Math, at: Element) -> State:
        return 1.0, at["x"], 0.0

    def combine(self, m: Math, group: Group) -> State:
        count, total = group.sum(lambda n, mean, _: n, lambda n, mean, _: n * mean)
        share = m.reciprocal(m.maximum(count, 1.0))
        # Distances from a first guess neither cancel nor keep the guess's rounding error.
        guess = total * share
        offset, squares = group.sum(
            lambda n, mean, _: n * (mean - guess),
            lambda n, mean, own: n * (mean - guess) * (mean - guess) + own,
        )
        shift = offset * share
        return count, guess + shift, m.maximum(squares - offset * shift, 0.0)

    def summary(self, m: Math, state: State) -> State:
        _, mean, squares = state
        return mean, m.rsqrt(squares * m.reciprocal(m.count) + m.scalar)

    def result(self, m: Math, at: Element, summary: State) -> Value:
        mean, rstd = summary
        return ACTIVATIONS[self.activation].value(m, self._affine(at, (at["x"] - mean) * rstd))

    def magnitude(self, at: Element, summary: State) -> Value:
        mean, rstd = summary
        return abs(self._scale(at, (abs(at["x"]) + abs(mean)) * rstd + 1)) + abs(at.get("beta", 0))

    def summary_magnitude(self, at: Element, group: Group, summary: State) -> State:
        mean, rstd = summary
        return abs(mean) + 1 / rstd, rstd


@dataclass(frozen=True)
class Backward(_Affine):
    inputs = ("x", "dy")
    output = "dx"
    reads_statistics = True
    state_size = summary_size = reductions = 2

    @property
    def parameter_gradients(self) -> tuple[str, ...]:
        return tuple(f"d{name}" for name in self.given)

    def term(self, m: Math, at: Element) -> State:
        normal, gradient = self._unwind(m, at)
        return self._scale(at, gradient), self._scale(at, gradient) * normal

    def summary(self, m: Math, state: State) -> State:
        return tuple(total * m.reciprocal(m.count) for total in state)

    def result(self, m: Math, at: Element, summary: State) -> Value:
        normal, gradient = self._unwind(m, at)
        return (self._scale(at, gradient) - summary[0] - normal * summary[1]) * at["rstd"]

    def parameter_terms(self, m: Math, at: Element) -> State:
        normal, gradient = self._unwind(m, at)
        return tuple(gradient * normal if name == "gamma" else gradient for name in self.given)

    def magnitude(self, at: Element, summary: State) -> Value:
        reach = (abs(at["x"]) + abs(at["mean"])) * at["rstd"] + 1
        return (abs(self._scale(at, at["dy"])) + 1) * reach * at["rstd"]

    def before_activation(self, at: Element) -> Value:
        return self._affine(at, (at["x"] - at["mean"]) * at["rstd"])

    def _unwind(self, m: Math, at: Element) -> tuple[Value, Value]:
        """The normalised element, and the gradient as it was before the activation."""
        slope = ACTIVATIONS[self.activation].slope(m, self.before_activation(at))
        return (at["x"] - at["mean"]) * at["rstd"], at["dy"] * slope


class Normalisation(LineOperator):
    optional = ("gamma", "beta")
    has_backward = True
    per_channel: bool

    def scalars(self, options: Options) -> tuple[float, ...]:
        eps = finite_number("eps", options.get("eps", 1e-5))
        if eps < 0:
            raise InputError(f"eps must not be negative, but it is {eps}")
        return (eps,)

    def formula(self, workload: Workload) -> Formula:
        given = self.given(dict(workload.options))[1:]
        direction = Backward if workload.is_backward else Forward
        return direction(given, self.per_channel, workload.get("activation"))

    def flops(self, workload: Workload) -> int:
        return (16 if workload.is_backward else 8) * math.prod(workload.shapes[0])

    def absent_parameters(
        self, shapes: tuple[Shape, ...], options: Options, size: int
    ) -> tuple[tuple[str, bool], ...]:
        """As a workload holds them. Those that are given must have this size."""
        for name, shape in zip(self.given(options)[1:], shapes[1:], strict=False):
            if shape != (size,):
                operands = f"x is {spell_shape(shapes[0])} and {name} is {spell_shape(shape)}"
                raise InputError(f"{name} must be a vector of {size}, but {operands}")
        return tuple((name, False) for name in self.optional if name not in self.given(options))
