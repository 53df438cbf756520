"""layernorm along one axis."""

from dataclasses import replace

from tvmops.ir.formula import Formula
from tvmops.ir.reduction import Geometry, Reduction
from tvmops.ops import normalisation
from tvmops.ops.operator import Shapes
from tvmops.ops.options import Options
from tvmops.ops.reduction import ReductionOperator, checked_eps, collapse


class LayerNormOptions(Options, frozen=True):
    axis: int = -1
    gamma: bool = True
    beta: bool = True
    eps: float = 1e-5
    channels_last: bool = False
    float32_parameters: bool = False
    backward: bool = False

    def __post_init__(self) -> None:
        checked_eps(self.eps)


class LayerNorm(ReductionOperator):
    name = "layernorm"
    optional = ("gamma", "beta")
    options_type = LayerNormOptions

    def canonical(self, shapes: Shapes, options: LayerNormOptions) -> tuple[Shapes, Options]:
        shape, axis = collapse(shapes[0], options.axis, options.channels_last)
        self.check_parameters(shapes, options, shape[axis])
        return (shape,), LayerNormOptions(
            axis,
            options.gamma,
            options.beta,
            float32_parameters=options.float32_parameters,
            backward=options.backward,
        )

    def scalars(self, options: LayerNormOptions) -> tuple[float, ...]:
        return (float(options.eps),)

    def lower(self, shapes: Shapes, dtype: str, options: LayerNormOptions) -> Reduction | None:
        problem = super().lower(shapes, dtype, options)
        if problem and dtype == "float32" and not options.backward:
            return replace(problem, formula=normalisation.PreciseForward(self.given(options)[1:]))
        return problem

    def formula(self, geometry: Geometry, options: LayerNormOptions) -> Formula:
        return normalisation.formula_of(geometry, self.given(options)[1:], options.backward)


LAYERNORM = LayerNorm()
