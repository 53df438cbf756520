"""Exact values that know how far float32 may stray from them."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from tvmops.ir.functions import Value
from tvmops.ir.numpy_math import NumpyMath
from tvmops.ir.tensor import EPSILON

_ROUNDING = EPSILON["float32"]
_FLUSHED = 2.0**-120  # a GPU's special-function unit makes smaller results zero
_LIBRARY_ERROR = 4 * _ROUNDING  # of the functions, as kernels compute them


@dataclass(frozen=True)
class Bounded:
    """Exact values, and a bound on the error of each. A bound of NaN means that there is none."""

    value: Any
    error: Any = 0.0

    def __add__(self, other: Value) -> "Bounded":
        other = _bounded(other)
        return _rounded(self.value + other.value, self.error + other.error)

    def __sub__(self, other: Value) -> "Bounded":
        other = _bounded(other)
        return _rounded(self.value - other.value, self.error + other.error)

    def __mul__(self, other: Value) -> "Bounded":
        other = _bounded(other)
        error = self.error * (abs(other.value) + other.error) + other.error * abs(self.value)
        return _rounded(self.value * other.value, error)

    def __truediv__(self, other: Value) -> "Bounded":
        return self * BoundedMath().reciprocal(_bounded(other))

    def __rsub__(self, other: Value) -> "Bounded":
        return _bounded(other) - self

    def __rtruediv__(self, other: Value) -> "Bounded":
        return _bounded(other) / self

    __radd__, __rmul__ = __add__, __mul__


class BoundedMath:
    scalar: Value = None
    count: Value = None

    def exp(self, x: Bounded) -> Bounded:
        """The argument is capped, so that a sigmoid's bound survives where float32 overflows."""
        value = np.exp(np.minimum(x.value, 200))
        return _computed(value, value * np.expm1(x.error + _ROUNDING * abs(x.value)))

    def log(self, x: Bounded) -> Bounded:
        return _computed(np.log(x.value), -np.log1p(-x.error / x.value))

    def erf(self, x: Bounded) -> Bounded:
        slope = 2 / math.sqrt(math.pi) * np.exp(-(np.maximum(abs(x.value) - x.error, 0) ** 2))
        return Bounded(NumpyMath().erf(x.value), slope * x.error + _LIBRARY_ERROR)

    def tanh(self, x: Bounded) -> Bounded:
        return _computed(np.tanh(x.value), x.error)

    def sqrt(self, x: Bounded) -> Bounded:
        value = np.sqrt(x.value)
        return _computed(value, value - np.sqrt(x.value - x.error))

    def rsqrt(self, x: Bounded) -> Bounded:
        return self.reciprocal(self.sqrt(x))

    def reciprocal(self, x: Bounded) -> Bounded:
        size = np.abs(x.value)
        return _computed(np.reciprocal(x.value), x.error / size / np.maximum(size - x.error, 0))

    def maximum(self, a: Value, b: Value) -> Bounded:
        a, b = _bounded(a), _bounded(b)
        return Bounded(np.maximum(a.value, b.value), np.maximum(a.error, b.error))

    def if_positive(self, x: Bounded, then: Value, otherwise: Value) -> Bounded:
        then, otherwise, choose = _bounded(then), _bounded(otherwise), NumpyMath().if_positive
        either = np.maximum(then.error, otherwise.error) + abs(then.value - otherwise.value)
        error = np.where(
            abs(x.value) > x.error, choose(x.value, then.error, otherwise.error), either
        )
        return Bounded(choose(x.value, then.value, otherwise.value), error)

    def keep(self, x: Bounded) -> Bounded:
        return x


def _bounded(value: Value) -> Bounded:
    """A constant is rounded to float32."""
    if isinstance(value, Bounded):
        return value
    return Bounded(value, abs(float(np.float32(value)) - value))


def _rounded(value: Any, error: Any) -> Bounded:
    return Bounded(value, error + _ROUNDING / 2 * (abs(value) + error))


def _computed(value: Any, error: Any) -> Bounded:
    return Bounded(value, error + _LIBRARY_ERROR * abs(value) + _FLUSHED)
