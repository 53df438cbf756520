"""The operators in float64, written apart from tvmops's own formulas."""

import math

import numpy as np

from tvmops.ir.tensor import EPSILON

ACTIVATIONS = {
    None: lambda z: z,
    "relu": lambda z: np.maximum(z, 0),
    "silu": lambda z: z / (1 + np.exp(-z)),
    "gelu": lambda z: z * (1 + np.vectorize(math.erf, [float])(z / 2**0.5)) / 2,
    "gelu_tanh": lambda z: z * (1 + np.tanh((2 / np.pi) ** 0.5 * (z + 0.044715 * z**3))) / 2,
}


def batch_dot(a, b, transpose_a=False, transpose_b=False):
    left, right = "ki" if transpose_a else "ik", "jk" if transpose_b else "kj"
    return np.einsum(f"...{left},...{right}->...ij", a, b)


def dense(x, weight, bias=0, activation=None):
    return ACTIVATIONS[activation](np.einsum("...k,jk->...j", x, weight) + bias)


def conv2d(
    x, weight, bias=0, stride=1, padding=0, dilation=1, groups=1, layout="NCHW", activation=None
):
    if layout == "NHWC":
        x, weight = np.moveaxis(x, -1, 1), np.moveaxis(weight, -1, 1)
    stride, padding, dilation = (np.broadcast_to(each, 2) for each in (stride, padding, dilation))
    padded = np.pad(x, [(0, 0), (0, 0), *((each, each) for each in padding)])
    reach = (np.array(weight.shape[2:]) - 1) * dilation + 1
    windows = np.lib.stride_tricks.sliding_window_view(padded, reach, (2, 3))
    patches = windows[:, :, :: stride[0], :: stride[1], :: dilation[0], :: dilation[1]]
    grouped = zip(np.split(patches, groups, 1), np.split(weight, groups), strict=True)
    sums = np.concatenate([np.einsum("ncpqrs,ocrs->npqo", *pair) for pair in grouped], -1)
    result = ACTIVATIONS[activation](sums + bias)
    return result if layout == "NHWC" else np.moveaxis(result, -1, 1)


def softmax(x, axis=-1, temperature=None):
    weights = np.exp((x - x.max(axis, keepdims=True)) / (temperature or 1))
    return weights / weights.sum(axis, keepdims=True)


def attention(q, k, v, dy=None, *, mask=None, causal=False, scale=None):
    """A list of the result, and with a dy of the three gradients too."""
    scale, group = q.shape[-1] ** -0.5 if scale is None else scale, q.shape[1] // k.shape[1]
    k, v = k.repeat(group, 1), v.repeat(group, 1)
    scores = scale * q @ k.swapaxes(2, 3)
    if mask is not None:
        scores = np.where(mask, scores, -np.inf) if mask.dtype == bool else scores + mask
    if causal:
        scores = np.where(np.tri(*scores.shape[2:]), scores, -np.inf)
    is_masked = np.isinf(scores).all(-1, keepdims=True)
    p = softmax(np.where(is_masked, 0, scores)) * ~is_masked
    if dy is None:
        return [p @ v]
    dp = dy @ v.swapaxes(2, 3)
    ds = scale * p * (dp - (p * dp).sum(-1, keepdims=True))
    by_head = ds.swapaxes(2, 3) @ q, p.swapaxes(2, 3) @ dy
    return [p @ v, ds @ k, *(x.reshape(len(x), -1, group, *x.shape[2:]).sum(2) for x in by_head)]


def log_softmax(x, axis=-1, temperature=None):
    shifted = (x - x.max(axis, keepdims=True)) / (temperature or 1)
    return shifted - np.log(np.exp(shifted).sum(axis, keepdims=True))


def rmsnorm(x, gamma=1, axis=-1, eps=1e-6):
    x = np.moveaxis(x, axis, -1)
    return np.moveaxis(x / np.sqrt((x * x).mean(-1, keepdims=True) + eps) * gamma, -1, axis)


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


def batchnorm(x, gamma=1, beta=0, running=None, axis=1, eps=1e-5):
    """By the `running` mean and variance, or else by the batch's."""
    x = np.moveaxis(x, axis, -1)
    mean, variance = running or channel_statistics(x, -1)
    return np.moveaxis((x - mean) / np.sqrt(variance + eps) * gamma + beta, -1, axis)


def channel_statistics(x, axis=1):
    rows = np.moveaxis(x, axis, 0).reshape(x.shape[axis], -1)
    return rows.mean(1), rows.var(1)


def batchnorm_gradients(dy, x, gamma=1, running=None, axis=1, eps=1e-5):
    """Of x, gamma and beta."""
    dy, x = np.moveaxis(dy, axis, -1), np.moveaxis(x, axis, -1)
    others, (mean, variance) = tuple(range(x.ndim - 1)), running or channel_statistics(x, -1)
    normal = (x - mean) / np.sqrt(variance + eps)
    dx = dy if running else dy - dy.mean(others) - normal * (dy * normal).mean(others)
    dx = np.moveaxis(dx * gamma / np.sqrt(variance + eps), -1, axis)
    return dx, (dy * normal).sum(others), dy.sum(others)


def cross_entropy(logits, labels, ignore_index=-100):
    is_ignored = labels == ignore_index
    index = np.where(is_ignored, 0, labels).astype(int)[..., None]
    return np.where(is_ignored, 0, -np.take_along_axis(log_softmax(logits), index, -1)[..., 0])


def cross_entropy_gradient(dy, logits, labels, ignore_index=-100):
    one_hot = labels[..., None] == np.arange(logits.shape[-1])
    return (softmax(logits) - one_hot) * np.where(labels == ignore_index, 0, dy)[..., None]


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
