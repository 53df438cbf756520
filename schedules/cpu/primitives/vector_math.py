"""Functions and reductions on vectors. LLVM would call the C library for each lane."""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from tvm.tirx.script import builder as T

from tvmops.ir.compute.values import ExactMath, constant, like
from tvmops.ir.formula import State
from tvmops.ir.functions import Value
from tvmops.schedules import series
from tvmops.schedules.folding import FoldingGroup
from tvmops.schedules.script import assign, consecutive, variable

_ROUNDER = 1.5 * 2**23  # adding it leaves the nearest integer in a float's lowest bits
_LN2_HIGH = 355 / 512  # few bits, so that its multiples are exact
_EXP_SERIES = [1 / math.factorial(n) for n in range(8)]
_ROOT_HALF_BITS = 0x3F3504F3
_LOG_SERIES = [2 / n for n in range(1, 11, 2)]

Visit = Callable[[int, State], None]
Pause = Callable[[], None] | None
#: Calls `visit(width, state)` in a loop over a group's members, `width` of them at a time. Between
#: short runs of the widest, and after the last, it calls `pause`.
Sweep = Callable[[Visit, Pause], None]


class VectorMath(ExactMath):
    def exp(self, x: Value) -> Value:
        """2^n e^r, with r near zero. The limits make 2^n zero or infinite, and let NaN through."""
        x = variable(x)
        x = variable(T.Select(x < -88.0, like(x, -88.0), x))
        x = variable(T.Select(x > 89.0, like(x, 89.0), x))
        rounded = variable(x * math.log2(math.e) + _ROUNDER)
        n = variable(rounded - _ROUNDER)
        r = variable(n * (_LN2_HIGH - math.log(2)) + (n * -_LN2_HIGH + x))
        bits = T.reinterpret(str(x.ty.dtype).replace("float", "uint"), rounded)
        power = T.reinterpret(x.ty.dtype, (bits + 127) * 2**23)
        return variable(series.polynomial(r, _EXP_SERIES) * power)

    def log(self, x: Value) -> Value:
        """Of 2^n f, with f near one, it is n log 2 + 2 atanh((f - 1) / (f + 1))."""
        if x.ty.dtype.lanes == 1:
            return super().log(x)
        x, integers = variable(x), str(x.ty.dtype).replace("float", "int")
        is_subnormal = x < 2.0**-126
        normal = variable(T.Select(is_subnormal, x * 2.0**23, x))
        bits = variable(T.reinterpret(integers, normal) - _ROOT_HALF_BITS)
        n = (bits >> 23).astype(x.ty.dtype) - T.Select(is_subnormal, like(x, 23.0), like(x, 0.0))
        f = variable(T.reinterpret(x.ty.dtype, (bits & (2**23 - 1)) + _ROOT_HALF_BITS))
        s = variable((f - 1.0) / (f + 1.0))
        found = variable(n * math.log(2) + s * series.polynomial(variable(s * s), _LOG_SERIES))
        special = T.Select(x == 0.0, like(x, -math.inf), T.sqrt(x))  # infinity, or else NaN
        return variable(T.Select(T.And(x > 0.0, x < math.inf), found, special))

    def erf(self, x: Value) -> Value:
        return series.erf(self, x)

    def tanh(self, x: Value) -> Value:
        return series.tanh(self, x)

    def keep(self, x: Value) -> Value:
        return variable(x)


@dataclass
class VectorGroup(FoldingGroup):
    """If `is_one_row`, all lanes are members. Otherwise each lane is a group of its own."""

    widths: Sequence[int]
    sweep: Sweep
    is_one_row: bool

    def _fold(self, join: Any, nothing: float, terms: Sequence[Callable[..., Value]]) -> State:
        def empty(width: int) -> Value:
            return T.Broadcast(constant(nothing), width) if width > 1 else constant(nothing)

        # Short sums go into a long one, where single small terms would be rounded away.
        totals = [{width: variable(empty(width)) for width in self.widths} for _ in terms]
        widest, *narrower = self.widths
        long_totals = [variable(empty(widest)) for _ in terms]

        def add(width: int, state: State) -> None:
            for term, total in zip(terms, totals, strict=True):
                assign(total[width], join(total[width], term(*state)))

        def pass_on() -> None:
            for long_total, total in zip(long_totals, totals, strict=True):
                assign(long_total, join(long_total, total[widest]))
                assign(total[widest], empty(widest))

        def join_lanes(vector: Value, total: dict[int, Value]) -> Value:
            return across_lanes(join, vector, {width: total[width] for width in narrower})

        self.sweep(add, pass_on)
        return tuple(map(join_lanes, long_totals, totals) if self.is_one_row else long_totals)


def across_lanes(join: Any, vector: Value, narrower: Mapping[int, Value] | None = None) -> Value:
    """Halve a variable until one lane is left, and take in the narrower ones on the way."""
    while half := vector.ty.dtype.lanes // 2:
        low, high = (vector.source[consecutive(start, half)] for start in (0, half))
        parts = [low, high, narrower[half]] if narrower and half in narrower else [low, high]
        vector = variable(functools.reduce(join, parts))
    return vector
