"""The arithmetic of layernorm and groupnorm, which differ only in their geometry."""

import math
from dataclasses import dataclass, replace

from tvmops.errors import InputError
from tvmops.ops.activations import ACTIVATIONS
from tvmops.ops.formula import Element, Formula, Group, Math, SavedStatistics, State, Value
from tvmops.ops.lines import LineOperator
from tvmops.ops.options import finite_number
from tvmops.workload import ITEM_BYTES, Options, Shape, Workload, spell_shape

#: What frameworks save beside the mean: 1 / sqrt(variance + eps), its inverse, or the variance.
SPREADS = ("rstd", "std", "variance")


@dataclass(frozen=True)
class _Affine(Formula):
    given: tuple[str, ...]  # of gamma and beta
    per_channel: bool = False
    activation: str | None = None
    saved: SavedStatistics | None = None

    @property
    def spread(self) -> str:
        return self.saved.spread if self.saved else "rstd"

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

    def to_save(self, m: Math, state: State, summary: State) -> State:
        if self.spread == "rstd":
            return summary
        _, mean, squares = state
        variance = squares * m.reciprocal(m.count)
        return mean, m.sqrt(variance + m.scalar) if self.spread == "std" else variance

    def result(self, m: Math, at: Element, summary: State) -> Value:
        mean, rstd = summary
        return ACTIVATIONS[self.activation].value(m, self._affine(at, (at["x"] - mean) * rstd))

    def magnitude(self, m: Math, at: Element, summary: State) -> Value:
        mean, rstd = summary
        return abs(self._scale(at, (abs(at["x"]) + abs(mean)) * rstd + 1)) + abs(at.get("beta", 0))

    def summary_magnitude(self, at: Element, group: Group, summary: State) -> State:
        mean, rstd = summary
        return abs(mean) + 1 / rstd, rstd ** {"rstd": 1, "std": -1, "variance": -2}[self.spread]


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
        return (self._scale(at, gradient) - summary[0] - normal * summary[1]) * self._rstd(m, at)

    def parameter_terms(self, m: Math, at: Element) -> State:
        normal, gradient = self._unwind(m, at)
        return tuple(gradient * normal if name == "gamma" else gradient for name in self.given)

    def magnitude(self, m: Math, at: Element, summary: State) -> Value:
        rstd = self._rstd(m, at)
        reach = (abs(at["x"]) + abs(at["mean"])) * rstd + 1
        return (abs(self._scale(at, at["dy"])) + 1) * reach * rstd

    def before_activation(self, m: Math, at: Element) -> Value:
        return self._affine(at, self._normal(m, at))

    def _normal(self, m: Math, at: Element) -> Value:
        return (at["x"] - at["mean"]) * self._rstd(m, at)

    def _rstd(self, m: Math, at: Element) -> Value:
        """It is the same along a line, so compilers compute it once."""
        if self.spread == "variance":
            return m.rsqrt(at["spread"] + m.scalar)
        return m.reciprocal(at["spread"]) if self.spread == "std" else at["spread"]

    def _unwind(self, m: Math, at: Element) -> tuple[Value, Value]:
        """The normalised element, and the gradient as it was before the activation."""
        normal = self._normal(m, at)
        return normal, at["dy"] * ACTIVATIONS[self.activation].slope(m, self._affine(at, normal))


@dataclass(frozen=True)
class SingleElementBackward(Backward):
    """For groups of one element, whose dx is zero.

    The general formula leaves the rounding error of a fused multiply-add, which rstd magnifies.
    """

    def result(self, m: Math, at: Element, summary: State) -> Value:
        zero = m.count - 1.0  # TVM would fold a constant, and lose NaN and infinity
        return summary[0] * zero + at["x"] * zero


class Normalisation(LineOperator):
    optional = ("gamma", "beta")
    private_options = ("saved",)
    has_backward = True
    per_channel: bool

    def scalars(self, options: Options) -> tuple[float, ...]:
        eps = finite_number("eps", options.get("eps", 1e-5))
        if eps < 0:
            raise InputError(f"eps must not be negative, but it is {eps}")
        return (eps,)

    def formula(self, workload: Workload) -> Formula:
        given = self.given(dict(workload.options))[1:]
        fields = given, self.per_channel, workload.get("activation"), workload.get("saved")
        if not workload.is_backward:
            return Forward(*fields)
        geometry = self.geometry(workload)
        assert geometry
        is_single = geometry.pool * geometry.length == 1
        return SingleElementBackward(*fields) if is_single else Backward(*fields)

    def saving(self, workload: Workload, spread: str, dtype: str) -> Workload:
        """The same problem, with a framework's arrays `mean` and `spread` for `statistics`."""
        if spread not in SPREADS or dtype not in (*ITEM_BYTES, workload.dtype):
            raise ValueError(f"no kernel saves a spread {spread!r} in {dtype}")
        plain = workload.without("saved").without("backward")
        derived = replace(
            plain, options=(*plain.options, ("saved", SavedStatistics(spread, dtype)))
        )
        return derived.backward() if workload.is_backward else derived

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
