"""A convolution in float64, as one matrix product for each tap."""

import itertools
from typing import Any

import ml_dtypes  # noqa: F401  (gives NumPy its bfloat16)
import numpy as np
from numpy.typing import NDArray

from tvmops.ops.convolution import Convolution, ConvSizes
from tvmops.ops.lines_reference import NumpyMath
from tvmops.ops.operator import Example, Expected

#: Examples draw their samples from a pool of this many, so that the reference stays cheap.
_DISTINCT_SAMPLES = 3


def evaluate(conv: Convolution, sizes: ConvSizes, *arrays: NDArray[Any]) -> NDArray[Any]:
    """From the inputs to `y`, all in a kernel's order of elements."""
    named = zip(arrays, conv.operands(sizes), strict=False)
    x, weight, *bias = (array.reshape(each.shape).astype(np.float64) for array, each in named)
    with np.errstate(all="ignore"):
        totals = _convolve(conv, sizes, x, weight)
        y: NDArray[Any] = conv.finish(NumpyMath(), totals, lambda: _by_filter(conv, bias[0]))
        return y.astype(conv.dtype, order="C")


def example(conv: Convolution, sizes: ConvSizes) -> Example:
    rng, k = np.random.default_rng(), conv.gemm(sizes).k
    pooled = sizes._replace(samples=min(sizes.samples, _DISTINCT_SAMPLES))
    inputs = {
        name: (rng.standard_normal(shape, np.float32) * scale).astype(dtype)
        for (name, shape, dtype), scale in zip(
            conv.operands(pooled)[:-1], (1, k**-0.5, 1), strict=False
        )
    }
    x, weight, *bias = (each.astype(np.float64) for each in inputs.values())
    patch_squares = _convolve(conv, pooled, x * x, np.ones_like(weight[:, :1]))
    norms = np.sqrt(patch_squares * _by_filter(conv, (weight * weight).sum((2, 3, 4))))
    totals = _convolve(conv, pooled, x, weight)
    expected = conv.expect(totals, norms, _by_filter(conv, bias[0]) if bias else 0, k)
    picks = rng.permutation(sizes.samples) % _DISTINCT_SAMPLES
    y = Expected(*(np.ascontiguousarray(each)[picks] for each in expected))
    return Example(inputs | {"x": inputs["x"][picks]}, {"y": y})


def _convolve(conv: Convolution, sizes: ConvSizes, x: Any, weight: Any) -> NDArray[Any]:
    x = np.moveaxis(x, range(5), conv.image(*range(5)))
    weight = np.moveaxis(weight, range(5), conv.weight(*range(5)))
    slides, stops = (conv.down, conv.across), (sizes.y_height, sizes.y_width)
    padded = np.pad(x, [(0, 0)] * 3 + [(slide.padding,) * 2 for slide in slides])
    totals = np.zeros((len(x), *weight.shape[:2], stops[0] * stops[1]))
    for tap in itertools.product(*(range(slide.taps) for slide in slides)):
        seen = [
            slice(own * slide.dilation, own * slide.dilation + count * slide.stride, slide.stride)
            for own, slide, count in zip(tap, slides, stops, strict=True)
        ]
        pixels = padded[..., *seen].reshape(*x.shape[:3], totals.shape[-1])
        totals += np.ascontiguousarray(weight[..., *tap]) @ pixels
    return totals.reshape(*totals.shape[:3], *stops).transpose(conv.image(*range(5)))


def _by_filter(conv: Convolution, values: NDArray[Any]) -> NDArray[Any]:
    groups, filters = values.shape
    return values.reshape(conv.image(1, groups, filters, 1, 1))
