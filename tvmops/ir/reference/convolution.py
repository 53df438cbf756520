"""Convolutions and their gradients in float64, as one GEMM for each tap."""

import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tvmops.ir.convolution import Convolution, ConvolutionPass, DataGradient, WeightGradient
from tvmops.ir.numpy_math import NumpyMath
from tvmops.ir.reference import gemm, sampling
from tvmops.ir.reference.sampling import Example, Pool
from tvmops.ir.reference.values import Bounded
from tvmops.ir.tensor import TensorSpec

#: Examples draw their samples from a pool of this many, so that the reference stays cheap.
_DISTINCT_SAMPLES = 3


def evaluate(conv: Convolution, *arrays: NDArray[Any]) -> NDArray[Any]:
    """From the inputs to `y`, all in a kernel's order of elements."""
    named = zip(conv.inputs, arrays, strict=True)
    exact = {each.name: array.reshape(each.shape).astype(np.float64) for each, array in named}
    others = sampling.broadcast(conv.fusion.inputs, exact, conv.domain)
    with np.errstate(all="ignore"):
        totals = _convolve(conv, exact["x"], exact["weight"])
        y: NDArray[Any] = conv.fusion.after(NumpyMath(), totals, others)
        return y.astype(conv.dtype, order="C")


def example(conv: Convolution | DataGradient) -> Example:
    """Of a pass that makes each sample's result from that sample and the weight."""
    (images_spec, weight_spec), picks = conv.operands, _picks(conv)
    pool, weight = _draw(_pooled(images_spec), 1), _draw(weight_spec, conv.gemm_sizes.k**-0.5)
    images, w = pool.astype(np.float64), weight.astype(np.float64)

    # The weight's axes: the one that the result's channels run along, and those that are summed.
    filter_, channel = (conv.weight(*range(5)).index(axis) for axis in (1, 2))
    contract, kept = (_convolve, filter_) if isinstance(conv, Convolution) else (_dgrad, channel)
    summed = tuple(axis for axis in range(1, 5) if axis != kept)
    weight_squares = (w * w).sum(summed).reshape(conv.image(1, len(w), -1, 1, 1))
    image_squares = contract(conv, images * images, np.ones_like(w.take([0], kept)))
    totals, norms = contract(conv, images, w), np.sqrt(image_squares * weight_squares)
    errors = gemm.error_bound(conv, totals, norms, lambda: contract(conv, images * images, w * w))

    operands = {images_spec.name: pool[picks], "weight": weight}
    return gemm.with_epilogue(
        conv, operands, lambda chunk: Bounded(totals[chunk], errors[chunk]), Pool(0, picks)
    )


def wgrad_example(conv: WeightGradient) -> Example:
    """Only x has a pool. The samples of dy that meet the same one of x are added up first."""
    (dy_spec, x_spec), picks = conv.operands, _picks(conv)
    pool, dy = _draw(_pooled(x_spec), 1), sampling.normal(dy_spec)
    x, (dy_sums, dy_squares) = pool.astype(np.float64), np.zeros((2, *_pooled(dy_spec).shape))
    for pick, sample in zip(picks, dy, strict=True):
        exact = sample.astype(np.float64)
        dy_sums[pick] += exact
        dy_squares[pick] += exact * exact

    channel = conv.image(*range(5)).index(2)
    counts = np.bincount(picks, minlength=len(x)).reshape(-1, 1, 1, 1, 1)
    x_squares = _wgrad(conv, counts * np.ones_like(dy_sums.take([0], channel)), x * x)
    by_filter = _images(conv, dy_squares).sum((0, 3, 4))[..., None, None, None]
    totals, norms = _wgrad(conv, dy_sums, x), np.sqrt(x_squares * by_filter)
    errors = gemm.error_bound(conv, totals, norms, lambda: _wgrad(conv, dy_squares, x * x))
    operands = {"dy": dy, "x": pool[picks]}
    return gemm.with_epilogue(conv, operands, lambda chunk: Bounded(totals[chunk], errors[chunk]))


def _picks(conv: ConvolutionPass) -> NDArray[Any]:
    """Each sample's place in the pool."""
    return np.random.default_rng().permutation(conv.sizes.samples) % _DISTINCT_SAMPLES


def _pooled(images: TensorSpec) -> TensorSpec:
    samples, *others = images.shape
    return images._replace(shape=(min(samples, _DISTINCT_SAMPLES), *others))


def _draw(spec: TensorSpec, scale: float) -> NDArray[Any]:
    values = np.random.default_rng().standard_normal(spec.shape, np.float32)
    return (values * scale).astype(spec.dtype)


def _convolve(conv: ConvolutionPass, x: Any, weight: Any) -> NDArray[Any]:
    padded, weight = _padded(conv, _images(conv, x)), _filters(conv, weight)
    y_image = conv.sizes.y_height, conv.sizes.y_width
    totals = np.zeros((len(x), *weight.shape[:2], y_image[0] * y_image[1]))
    for tap, seen in _taps(conv):
        totals += np.ascontiguousarray(weight[..., *tap]) @ _matrices(padded[..., *seen])
    return totals.reshape(*totals.shape[:3], *y_image).transpose(conv.image(*range(5)))


def _dgrad(conv: ConvolutionPass, dy: Any, weight: Any) -> NDArray[Any]:
    dy, weight = _matrices(_images(conv, dy)), _filters(conv, weight).swapaxes(1, 2)
    (top, left), (*_, height, width, _, _) = (conv.down.padding, conv.across.padding), conv.sizes
    padded = _padded(conv, np.zeros((len(dy), *weight.shape[:2], height, width)))
    for tap, seen in _taps(conv):
        pixels = padded[..., *seen]
        pixels += (np.ascontiguousarray(weight[..., *tap]) @ dy).reshape(pixels.shape)
    return padded[..., top : top + height, left : left + width].transpose(conv.image(*range(5)))


def _wgrad(conv: ConvolutionPass, dy: Any, x: Any) -> NDArray[Any]:
    dy, padded = _matrices(_images(conv, dy)), _padded(conv, _images(conv, x))
    totals = np.zeros((*dy.shape[1:3], padded.shape[2], conv.down.taps, conv.across.taps))
    for tap, seen in _taps(conv):
        totals[..., *tap] = (dy @ _matrices(padded[..., *seen]).swapaxes(2, 3)).sum(0)
    return totals.transpose(conv.weight(*range(5)))


def _images(conv: ConvolutionPass, stored: Any) -> NDArray[Any]:
    """By sample, group, channel, row and column."""
    return np.moveaxis(stored, range(5), conv.image(*range(5)))


def _filters(conv: ConvolutionPass, stored: Any) -> NDArray[Any]:
    """By group, filter, channel, row and column."""
    return np.moveaxis(stored, range(5), conv.weight(*range(5)))


def _padded(conv: ConvolutionPass, images: Any) -> NDArray[Any]:
    return np.pad(images, [(0, 0)] * 3 + [(each.padding,) * 2 for each in (conv.down, conv.across)])


def _matrices(images: NDArray[Any]) -> NDArray[Any]:
    """With a row for each channel."""
    *stack, height, width = images.shape
    return np.ascontiguousarray(images).reshape(*stack, height * width)


def _taps(conv: ConvolutionPass) -> Iterator[tuple[tuple[int, ...], list[slice]]]:
    """Each with the rows and the columns of the padded image that it reads."""
    windows, y_image = (conv.down, conv.across), (conv.sizes.y_height, conv.sizes.y_width)
    for tap in itertools.product(*(range(window.taps) for window in windows)):
        starts = [own * window.dilation for own, window in zip(tap, windows, strict=True)]
        axes = zip(starts, y_image, windows, strict=True)
        yield tap, [slice(at, at + count * each.stride, each.stride) for at, count, each in axes]
