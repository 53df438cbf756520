"""The activations that operators can fuse, with their derivatives."""

import math
from collections.abc import Callable
from typing import NamedTuple

from tvmops.errors import InputError
from tvmops.ops.formula import Math, Value

#: gelu_tanh(z) is z * sigmoid(GELU_LINEAR * z + GELU_CUBIC * z³).
GELU_LINEAR = 2 * math.sqrt(2 / math.pi)
GELU_CUBIC = 0.044715 * GELU_LINEAR


class Activation(NamedTuple):
    value: Callable[[Math, Value], Value]
    slope: Callable[[Math, Value], Value]


def _sigmoid(m: Math, z: Value) -> Value:
    return m.reciprocal(m.exp(z * -1.0) + 1.0)


def _gate_slope(z: Value, gate: Value, inner_slope: Value) -> Value:
    """Of z * gate, where the gate is the sigmoid of something with that slope."""
    return gate + gate * (1.0 - gate) * z * inner_slope


def _tanh_gate(m: Math, z: Value) -> Value:
    return _sigmoid(m, z * (z * z * GELU_CUBIC + GELU_LINEAR))


def _normal_cdf(m: Math, z: Value) -> Value:
    return m.erf(z * math.sqrt(0.5)) * 0.5 + 0.5


ACTIVATIONS = {
    None: Activation(lambda m, z: z, lambda m, z: 1.0),
    "relu": Activation(
        lambda m, z: m.if_positive(z, z, 0.0), lambda m, z: m.if_positive(z, 1.0, 0.0)
    ),
    "silu": Activation(
        lambda m, z: z * _sigmoid(m, z), lambda m, z: _gate_slope(z, _sigmoid(m, z), 1.0)
    ),
    "gelu": Activation(
        lambda m, z: z * _normal_cdf(m, z),
        lambda m, z: _normal_cdf(m, z) + z * m.exp(z * z * -0.5) * (2 * math.pi) ** -0.5,
    ),
    "gelu_tanh": Activation(
        lambda m, z: z * _tanh_gate(m, z),
        lambda m, z: _gate_slope(z, _tanh_gate(m, z), z * z * (3 * GELU_CUBIC) + GELU_LINEAR),
    ),
}


def check_activation(name: str | None) -> None:
    if name is not None and name not in list(ACTIVATIONS):
        known = ", ".join(filter(None, ACTIVATIONS))
        raise InputError(f"unknown activation {name!r}; the activations are {known}")
