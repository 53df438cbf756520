"""Means and variances, and the arithmetic of layernorm and groupnorm, which differ in geometry."""

from dataclasses import dataclass

from tvmops.ir.formula import Element, Formula, Group, SavedStatistics, State
from tvmops.ir.functions import ACTIVATION_SLOPES, FUNCTIONS, Math, Value
from tvmops.ir.reduction import Geometry

KINK = 1e-3  # nearer to relu's kink than this, rounding decides the slope


@dataclass(frozen=True)
class _Affine(Formula):
    parameters: tuple[str, ...] = ()  # of gamma and beta
    per_channel: bool = False
    activation: str | None = None
    saved: SavedStatistics | None = None

    statistics = ("mean", "spread")

    @property
    def spread(self) -> str:
        """1 / sqrt(variance + eps), unless a framework saves its inverse, or the variance."""
        return self.saved.spread if self.saved else "rstd"

    def _scale(self, at: Element, value: Value) -> Value:
        return value * at["gamma"] if "gamma" in self.parameters else value

    def _affine(self, at: Element, normal: Value) -> Value:
        scaled = self._scale(at, normal)
        return scaled + at["beta"] if "beta" in self.parameters else scaled


class Welford(Formula):
    """A state is a count, a mean, and the sum of the squared distances from that mean."""

    state_size, summary_size, reductions = 3, 2, 4
    flops = 8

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


@dataclass(frozen=True)
class Forward(_Affine, Welford):
    summary_output = "statistics"

    def to_save(self, m: Math, state: State, summary: State) -> State:
        if self.spread == "rstd":
            return summary
        _, mean, squares = state
        variance = squares * m.reciprocal(m.count)
        return mean, m.sqrt(variance + m.scalar) if self.spread == "std" else variance

    def result(self, m: Math, at: Element, summary: State) -> Value:
        z = self._affine(at, self._normal(m, at["x"], *summary))
        return FUNCTIONS[self.activation](m, z) if self.activation else z

    def magnitude(self, m: Math, at: Element, summary: State) -> Value:
        mean, rstd = summary
        return abs(self._scale(at, (abs(at["x"]) + abs(mean)) * rstd + 1)) + abs(at.get("beta", 0))

    def summary_magnitude(self, at: Element, group: Group, summary: State) -> State:
        mean, rstd = summary
        return abs(mean) + 1 / rstd, rstd ** {"rstd": 1, "std": -1, "variance": -2}[self.spread]

    def _normal(self, m: Math, x: Value, mean: Value, rstd: Value) -> Value:
        return (x - mean) * rstd


@dataclass(frozen=True)
class PreciseForward(Forward):
    """With fewer roundings, for float32, which MXNet's layernorm computes in float64."""

    def summary(self, m: Math, state: State) -> State:
        _, mean, squares = state
        return mean, m.sqrt(m.count / (m.count * m.scalar + squares))  # a GPU's rsqrt is inexact

    def _normal(self, m: Math, x: Value, mean: Value, rstd: Value) -> Value:
        """A small mean is subtracted within the multiply-add. A large one would cancel there."""
        small = m.if_positive((mean * rstd) * (mean * rstd) - 1.0, 0.0, mean)
        return (x - (mean - small)) * rstd + small * (rstd * -1.0)


@dataclass(frozen=True)
class Backward(_Affine):
    inputs = ("x", "dy")
    output = "dx"
    reads_statistics = True
    state_size = summary_size = reductions = 2
    flops = 16

    @property
    def forward(self) -> Formula:
        return Forward(self.parameters, self.per_channel, None, self.saved)

    @property
    def parameter_gradients(self) -> tuple[str, ...]:
        return tuple(f"d{name}" for name in self.parameters)

    def term(self, m: Math, at: Element) -> State:
        normal, gradient = self._unwind(m, at)
        return self._scale(at, gradient), self._scale(at, gradient) * normal

    def summary(self, m: Math, state: State) -> State:
        return tuple(total * m.reciprocal(m.count) for total in state)

    def result(self, m: Math, at: Element, summary: State) -> Value:
        normal, gradient = self._unwind(m, at)
        return (self._scale(at, gradient) - summary[0] - normal * summary[1]) * self._rstd(m, at)

    def parameter_terms(self, m: Math, at: Element) -> State:
        normal, gradient = self._unwind(m, at)
        return tuple(gradient * normal if name == "gamma" else gradient for name in self.parameters)

    def magnitude(self, m: Math, at: Element, summary: State) -> Value:
        rstd = self._rstd(m, at)
        reach = (abs(at["x"]) + abs(at["mean"])) * rstd + 1
        return (abs(self._scale(at, at["dy"])) + 1) * reach * rstd

    def is_unsure(self, m: Math, at: Element, dtype: str) -> Value:
        return self.activation == "relu" and abs(self._affine(at, self._normal(m, at))) < KINK

    def _normal(self, m: Math, at: Element) -> Value:
        return (at["x"] - at["mean"]) * self._rstd(m, at)

    def _rstd(self, m: Math, at: Element) -> Value:
        """It is the same along a row, so compilers compute it once."""
        if self.spread == "variance":
            return m.rsqrt(at["spread"] + m.scalar)
        return m.reciprocal(at["spread"]) if self.spread == "std" else at["spread"]

    def _unwind(self, m: Math, at: Element) -> tuple[Value, Value]:
        """The normalised element, and the gradient as it was before the activation."""
        normal = self._normal(m, at)
        if not self.activation:
            return normal, at["dy"]
        return normal, at["dy"] * ACTIVATION_SLOPES[self.activation](m, self._affine(at, normal))


@dataclass(frozen=True)
class SingleElementBackward(Backward):
    """For groups of one element, whose dx is zero.

    The general formula leaves the rounding error of a fused multiply-add, which rstd magnifies.
    """

    def result(self, m: Math, at: Element, summary: State) -> Value:
        zero = m.count - 1.0  # TVM would fold a constant, and lose NaN and infinity
        return summary[0] * zero + at["x"] * zero


def formula_of(
    geometry: Geometry,
    parameters: tuple[str, ...],
    backward: bool,
    per_channel: bool = False,
    activation: str | None = None,
) -> Formula:
    if not backward:
        return Forward(parameters, per_channel, activation)
    kind = SingleElementBackward if geometry.pool * geometry.length == 1 else Backward
    return kind(parameters, per_channel, activation)
