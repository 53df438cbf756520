"""Functions as series, for kernels where the target's own library is too slow."""

import functools
from collections.abc import Sequence

from tvm.tirx.script import builder as T

from tvmops.ops.formula import Math, Value
from tvmops.schedules.script import variable

# Abramowitz and Stegun's formula 7.1.26, whose error is under 1.5e-7.
_ERF_SCALE = 0.3275911
_ERF_SERIES = [0.254829592, -0.284496736, 1.421413741, -1.453152027, 1.061405429]


def polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    return functools.reduce(lambda total, each: x * total + each, reversed(coefficients))


def erf(m: Math, x: Value) -> Value:
    x = variable(x)
    t = variable(m.reciprocal(T.abs(x) * _ERF_SCALE + 1.0))
    size = variable(1.0 - t * polynomial(t, _ERF_SERIES) * m.exp(x * x * -1.0))
    return m.if_positive(x, size, size * -1.0)
