"""The operators in float64, written apart from the product's own formulas."""

import math

import numpy as np

from tvmops.workload import EPSILON

ACTIVATIONS = {
    None: lambda z: z,
    "relu": lambda z: np.maximum(z, 0),
    "silu": lambda z: z / (1 + np.exp(-z)),
    "gelu": lambda z: z * (1 + np.vectorize(math.erf, [float])(z / 2**0.5)) / 2,
    "gelu_tanh": lambda z: z * (1 + np.tanh((2 / np.pi) ** 0.5 * (z + 0.044715 * z**3))) / 2,
}


def softmax(x, axis=-1, temperature=None):
    weights = np.exp((x - x.max(axis, keepdims=True)) / (temperature or 1))
    return weights / weights.sum(axis, keepdims=True)


def layernorm(x, gamma=1, beta=0, axis=-1, eps=1e-5):
    x = np.moveaxis(x, axis, -1)
    normal = (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + eps)
    return np.moveaxis(normal * gamma + beta, -1, axis)


def groupnorm(x, num_groups, gamma=1, beta=0, eps=1e-5, layout="NCHW", activation=None):
    channels = 1 if layout == "NCHW" else -1
    x = np.moveaxis(x, channels, 1)
    normal = layernorm(x.reshape(len(x), num_groups, -1), eps=eps).reshape(x.shape)
    result = ACTIVATIONS[activation](np.moveaxis(normal, 1, -1) * gamma + beta)
    return np.moveaxis(result, -1, channels)


def add(a, b):
    return a + b


def mul(a, b):
    return a * b


def copy(x):
    return x


def sum(x, axis=None):
    return x.sum(axis)


def assert_close(result, exact, dtype, floor=2e-5):
    """One rounding to the dtype, and float32's errors on the way. NaN must be where it belongs."""
    exact = np.reshape(exact, result.shape)
    np.testing.assert_allclose(result, exact, rtol=max(EPSILON[dtype], 2e-6), atol=floor)
