"""Any product as the tensor cores' kernels see it. Nothing here imports TVM.

The sizes may be numbers or symbols.
"""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from tvmops.ops.convolution import Convolution, ConvSizes, Slide
from tvmops.ops.matrices import GemmLayout
from tvmops.ops.products import Gemm, Product
from tvmops.ops.strides import Strides
from tvmops.schedules.strided_operands import OperandStrides


class Axes(NamedTuple):
    """Sizes, strides or indices of a factor."""

    batch: Any
    row: Any
    tap: Any
    column: Any


@dataclass(frozen=True)
class Factor:
    """A stack of matrices, with one for each tap if they are a convolution's filters.

    Of images, `row` is the sample, `tap` the pixel and `column` the channel.
    """

    name: str
    sizes: Axes
    strides: Axes
    k_major: bool = True  # whether k runs along the columns
    is_transposed: bool = False  # whether the taps are contiguous, in place of the columns
    images: tuple[Convolution, ConvSizes] | None = None

    @property
    def run(self) -> Any:
        """The length of what is contiguous."""
        return self.sizes.tap if self.is_transposed else self.sizes.column

    @property
    def run_strides(self) -> tuple[Any, Any, Any]:
        """Those of the axes that are not contiguous."""
        batch, row, tap, column = self.strides
        return batch, row, column if self.is_transposed else tap

    @property
    def slides(self) -> tuple[Slide, Slide]:
        assert self.images
        return self.images[0].down, self.images[0].across

    def offset(self, index: Axes) -> Any:
        return sum(each * stride for each, stride in zip(index, self.strides, strict=True))

    def staged(self, pitch: Any) -> "Factor":
        """A copy with contiguous columns, `pitch` apart."""
        strides = _strides(self.sizes, pitch)
        return replace(self, name=f"staged_{self.name}", strides=strides, is_transposed=False)


@dataclass(frozen=True)
class Result:
    """A stack of matrices, whose columns lie in contiguous runs."""

    batch_stride: Any
    row_stride: Any
    run: Any
    run_stride: Any = None  # None if a row is one run
    bias_follows_rows: bool = False


@dataclass(frozen=True)
class StridedProduct:
    gemm: Gemm  # whose k is that of one tap
    taps: int
    a: Factor
    b: Factor
    y: Result

    @staticmethod
    def of(product: Product[Any], sizes: Any, strides: OperandStrides) -> "StridedProduct":
        if isinstance(product, Convolution):
            return _of_convolution(product, sizes)
        assert isinstance(product, GemmLayout)
        batch, m, n, k = sizes

        def stack(name: str, rows: Any, columns: Any, k_major: bool, own: Strides | None) -> Factor:
            axes = Axes(batch, rows, 1, columns)
            apart = Axes(own.batch, own.row, own.row, 1) if own else _strides(axes, columns)
            return Factor(name, axes, apart, k_major)

        a_strides, b_strides = strides or (None, None)
        a = stack("a", *product.a(m, k), not product.transpose_a, a_strides)
        b = stack("b", *product.b(k, n), product.transpose_b, b_strides)
        return StridedProduct(sizes, 1, a, b, Result(m * n, n, run=n))


def _of_convolution(conv: Convolution, sizes: ConvSizes) -> StridedProduct:
    groups, channels, filters = sizes.groups, sizes.channels, sizes.filters
    pixels, stops = sizes.height * sizes.width, sizes.y_height * sizes.y_width
    gemm, sample = conv.gemm(sizes)._replace(k=channels), pixels * groups * channels
    x_sizes = Axes(groups, sizes.samples, pixels, channels)
    weight_sizes = Axes(groups, filters, conv.taps, channels)
    weight = Factor("weight", weight_sizes, _strides(weight_sizes, channels))
    if conv.channels_last:
        x = Factor("x", x_sizes, Axes(channels, sample, groups * channels, 1), images=(conv, sizes))
        return StridedProduct(
            gemm, conv.taps, x, weight, Result(filters, groups * filters, filters)
        )

    x_strides = Axes(channels * pixels, sample, 1, pixels)
    x = Factor("x", x_sizes, x_strides, is_transposed=True, images=(conv, sizes))
    if conv.taps > 1:
        strides = weight.strides._replace(tap=1, column=conv.taps)
        weight = replace(weight, strides=strides, is_transposed=True)
    y = Result(filters * stops, stops, stops, groups * filters * stops, bias_follows_rows=True)
    return StridedProduct(gemm, conv.taps, weight, x, y)


def _strides(sizes: Axes, pitch: Any) -> Axes:
    return Axes(sizes.row * sizes.tap * pitch, sizes.tap * pitch, pitch, 1)
