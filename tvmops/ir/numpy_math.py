"""Formulas and expressions on NumPy's arrays."""

from dataclasses import dataclass

import numpy as np

from tvmops.ir.functions import Value


@dataclass
class NumpyMath:
    scalar: Value = None
    count: Value = None
    exp = staticmethod(np.exp)
    log = staticmethod(np.log)
    tanh = staticmethod(np.tanh)
    sqrt = staticmethod(np.sqrt)
    maximum = staticmethod(np.maximum)
    reciprocal = staticmethod(np.reciprocal)

    def erf(self, x: Value) -> Value:
        from scipy.special import erf

        return erf(x)

    def rsqrt(self, x: Value) -> Value:
        return x**-0.5

    def if_positive(self, x: Value, then: Value, otherwise: Value) -> Value:
        return np.where(x <= 0, otherwise, then)

    def keep(self, x: Value) -> Value:
        return x
