"""A thread's several values as one, and the GPU's functions on them."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from tvm.tirx.script import builder as T

from tvmops.ir.compute.values import ExactMath
from tvmops.ir.functions import Value
from tvmops.schedules import series
from tvmops.schedules.script import variable

_APPROXIMATION = """__forceinline__ __device__ float {0}_approx(float x) {{
  asm("{0}.approx.ftz.f32 %0, %0;" : "+f"(x)); return x; }}"""


def _operators(join: Callable[[Any, Any], Any]) -> tuple[Any, Any]:
    return lambda a, b: Lanes.apply(join, a, b), lambda a, b: Lanes.apply(join, b, a)


class Lanes:
    """Beside one with more lanes, each of its values stands for several neighbours."""

    def __init__(self, values: Iterable[Any]) -> None:
        self.values = list(values)

    __add__, __radd__ = _operators(operator.add)
    __sub__, __rsub__ = _operators(operator.sub)
    __mul__, __rmul__ = _operators(operator.mul)
    __truediv__, __rtruediv__ = _operators(operator.truediv)

    @staticmethod
    def apply(function: Callable[..., Any], *operands: Value) -> Lanes:
        count = max(map(count_lanes, operands))
        return Lanes(map(function, *(spread(each, count) for each in operands)))


def count_lanes(value: Value) -> int:
    return len(value.values) if isinstance(value, Lanes) else 1


def spread(value: Value, count: int) -> list[Any]:
    values = value.values if isinstance(value, Lanes) else [value]
    return [values[lane * len(values) // count] for lane in range(count)]


@dataclass
class ScalarMath(ExactMath):
    """The special-function unit's results are within two ulps of float32."""

    is_exact: bool = True  # whether exp must be that good for large arguments too

    def exp(self, x: Value) -> Value:
        return T.exp(x) if self.is_exact else self.exp2(x * math.log2(math.e))

    def exp2(self, x: Value) -> Value:
        return _approximate("ex2", x)

    def rsqrt(self, x: Value) -> Value:
        return T.rsqrt(x)

    def reciprocal(self, x: Value) -> Value:
        return _approximate("rcp", x)

    def keep(self, x: Value) -> Value:
        return variable(x)


class _QuickMath(ScalarMath):
    def erf(self, x: Value) -> Value:
        return series.erf(self, x)


def math_for(dtype: str) -> ScalarMath:
    """Of an expression with such a result. The tensor cores idle while an epilogue is computed."""
    return ScalarMath() if dtype == "float32" else _QuickMath(is_exact=False)


class LaneMath:
    def __init__(self, m: ScalarMath) -> None:
        self.scalar, self.count = Lanes([m.scalar]), Lanes([m.count])
        self.exp, self.erf, self.rsqrt = map(_by_lane, (m.exp, m.erf, m.rsqrt))
        self.reciprocal, self.maximum = _by_lane(m.reciprocal), _by_lane(m.maximum)
        self.sqrt, self.if_positive = _by_lane(m.sqrt), _by_lane(m.if_positive)
        self.log, self.tanh, self.keep = map(_by_lane, (m.log, m.tanh, lambda x: x))


def _by_lane(function: Callable[..., Any]) -> Any:
    return lambda *operands: Lanes.apply(lambda *own: variable(function(*own)), *operands)


def _approximate(instruction: str, x: Any) -> Any:
    source = _APPROXIMATION.format(instruction)
    return T.cuda.func_call(f"{instruction}_approx", x, source_code=source, return_type="float32")
