"""Any contraction as a GEMM, for the kernels of every device. Nothing here imports TVM.

| Pass  | m and n                    | k                 | The im2col matrix is of |
|-------|----------------------------|-------------------|-------------------------|
| fprop | filters and pixels of y    | taps and channels | x                       |
| dgrad | channels and pixels of dx  | taps and filters  | dy                      |
| wgrad | filters; taps and channels | pixels of y       | x                       |

The sizes may be numbers or symbols.
"""

from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple

from tvmops.ir.convolution import Convolution, ConvolutionPass, DataGradient, WeightGradient
from tvmops.ir.gemm import Contraction, Gemm, GemmSizes
from tvmops.ir.tensor import TensorSpec
from tvmops.schedules.traversal import TransposedTraversal, Traversal


class Axes(NamedTuple):
    """Sizes, strides or indices of an operand."""

    batch: Any
    row: Any
    tap: Any
    column: Any


@dataclass(frozen=True)
class Operand:
    """A stack of matrices, with one for each tap if they are a convolution's filters.

    Of images, `row` is the sample, `tap` the pixel and `column` the channel.
    """

    name: str
    sizes: Axes
    strides: Axes
    k_major: bool = True  # whether k runs along the columns
    contiguous: Literal["column", "tap", "row"] = "column"  # rows are so together with their taps
    images: ConvolutionPass | None = None  # if it stands for their im2col matrix
    has_runs: bool = (
        False  # whether `tap` is a sample, and k goes on from one's columns to the next
    )

    @property
    def run(self) -> Any:
        """The length of what is contiguous."""
        _, rows, taps, columns = self.sizes
        return {"column": columns, "tap": taps, "row": rows * taps}[self.contiguous]

    @property
    def run_strides(self) -> tuple[Any, ...]:
        """Those of the axes that are not contiguous."""
        batch, row, tap, column = self.strides
        others = {"column": (row, tap), "tap": (row, column), "row": (column,)}
        return batch, *others[self.contiguous]

    @property
    def traversals(self) -> tuple[Traversal, Traversal]:
        """Down the images, and across them."""
        assert self.images
        return traversals(self.images)

    def offset(self, index: Axes) -> Any:
        return sum(each * stride for each, stride in zip(index, self.strides, strict=True))

    def staged(self, pitch: Any) -> "Operand":
        """A copy with contiguous columns, `pitch` apart."""
        strides = _strides(self.sizes, pitch)
        return replace(self, name=f"staged_{self.name}", strides=strides, contiguous="column")


@dataclass(frozen=True)
class Result:
    """A stack of matrices, whose columns lie in contiguous runs."""

    batch_stride: Any
    row_stride: Any
    run: Any
    run_stride: Any = None  # None if a row is one run
    runs: Any = 1

    @staticmethod
    def compact(rows: Any, columns: Any) -> "Result":
        return Result(rows * columns, columns, run=columns)


class Place(NamedTuple):
    """Of an element of the result. Its column counts from the start of its run."""

    batch: Any
    row: Any
    run: Any
    column: Any


@dataclass(frozen=True)
class ImplicitGemm:
    sizes: GemmSizes  # whose k is that of one tap, and whose pixels are those of one phase
    taps: int  # along k
    a: Operand
    b: Operand
    y: Result  # with the pixels of every phase
    #: The neighbouring axes of the problem's domain that each part of a place runs over.
    axes: Place
    #: The GEMMs that share the result and the taps of a strided dgrad. See `TransposedTraversal`.
    phases: int = 1

    @property
    def im2col(self) -> Operand:
        """Of a convolution."""
        return self.a if self.a.images else self.b

    @staticmethod
    def of(problem: Contraction) -> "ImplicitGemm":
        if isinstance(problem, Convolution):
            return _of_convolution(problem)
        if isinstance(problem, DataGradient):
            return _of_data_gradient(problem)
        if isinstance(problem, WeightGradient):
            return _of_weight_gradient(problem)
        assert isinstance(problem, Gemm)
        (a, b), (_, m, n, _) = problem.operands, problem.sizes
        operands = (
            _stack(a, k_major=not problem.transpose_a),
            _stack(b, k_major=problem.transpose_b),
        )
        axes = Place(batch=(0,), row=(1,), run=(), column=(2,))
        return ImplicitGemm(problem.sizes, 1, *operands, Result.compact(m, n), axes)


def traversals(conv: ConvolutionPass) -> tuple[Traversal, Traversal]:
    """Down the images of the pass's im2col matrix, and across them."""
    kind = TransposedTraversal if isinstance(conv, DataGradient) else Traversal
    *_, height, width, y_height, y_width = conv.sizes
    return kind(conv.down, height, y_height), kind(conv.across, width, y_width)


def along_pixels(conv: ConvolutionPass, name: str, channels: Any) -> Operand:
    """Images of y's size as a matrix whose k is every pixel of the batch."""
    samples, groups, *_, y_height, y_width = conv.sizes
    pixels, all_channels = y_height * y_width, groups * channels
    if conv.channels_last:
        strides = Axes(channels, all_channels, all_channels, 1)
        return Operand(name, Axes(groups, samples * pixels, 1, channels), strides, k_major=False)
    strides = Axes(channels * pixels, pixels, all_channels * pixels, 1)
    return Operand(name, Axes(groups, channels, samples, pixels), strides, has_runs=True)


def _stack(matrices: TensorSpec, k_major: bool) -> Operand:
    batch, rows, columns = matrices.shape
    sizes, own = Axes(batch, rows, 1, columns), matrices.strides
    strides = Axes(own[0], own[1], own[1], 1) if own else _strides(sizes, columns)
    return Operand(matrices.name, sizes, strides, k_major)


def _of_convolution(conv: Convolution) -> ImplicitGemm:
    _, _, channels, filters, *_, y_height, y_width = conv.sizes
    x = _im2col(conv, "x", channels)
    return _onto_images(conv, x, _weight(conv), filters, y_height * y_width)


def _of_data_gradient(conv: DataGradient) -> ImplicitGemm:
    _, groups, channels, filters, height, width, *_ = conv.sizes
    weight = replace(_weight(conv), k_major=False)
    if weight.contiguous == "tap":
        batch, row, tap, column = weight.strides
        sizes = Axes(groups, channels, conv.taps, filters)
        weight = Operand("weight", sizes, Axes(batch, column, tap, row), contiguous="row")
    gemm = _onto_images(conv, _im2col(conv, "dy", filters), weight, channels, height * width)
    return replace(gemm, phases=conv.down.stride * conv.across.stride)


def _of_weight_gradient(conv: WeightGradient) -> ImplicitGemm:
    """n runs over the taps and the channels in the weight's own order."""
    sizes = conv.gemm_sizes
    dy = along_pixels(conv, "dy", conv.sizes.filters)
    x = replace(_im2col(conv, "x", conv.sizes.channels), k_major=False)
    axes = Place(batch=(0,), row=(1,), run=(), column=(2, 3, 4))
    return ImplicitGemm(sizes, 1, dy, x, Result.compact(sizes.m, sizes.n), axes)


def _im2col(conv: ConvolutionPass, name: str, channels: Any) -> Operand:
    (samples, groups, *_), (down, across) = conv.sizes, traversals(conv)
    pixels = down.size * across.size
    sizes, sample = Axes(groups, samples, pixels, channels), pixels * groups * channels
    if conv.is_channels_last(name):
        return Operand(name, sizes, Axes(channels, sample, groups * channels, 1), images=conv)
    strides = Axes(channels * pixels, sample, 1, pixels)
    return Operand(name, sizes, strides, contiguous="tap", images=conv)


def _weight(conv: ConvolutionPass) -> Operand:
    _, groups, channels, filters, *_ = conv.sizes
    sizes = Axes(groups, filters, conv.taps, channels)
    weight = Operand("weight", sizes, _strides(sizes, channels))
    if conv.is_channels_last("weight") or conv.taps == 1:
        return weight
    strides = weight.strides._replace(tap=1, column=conv.taps)
    return replace(weight, strides=strides, contiguous="tap")


def _onto_images(
    conv: ConvolutionPass, im2col: Operand, weight: Operand, channels: Any, pixels: Any
) -> ImplicitGemm:
    """The result is images, of these channels in a group and these pixels in a sample."""
    (samples, groups, *_), (down, across) = conv.sizes, im2col.traversals
    windows, k = samples * down.windows * across.windows, im2col.sizes.column
    if conv.channels_last:
        axes = Place(batch=(3,), row=(0, 1, 2), run=(), column=(4,))
        y = Result(channels, groups * channels, channels)
        sizes = GemmSizes(groups, windows, channels, k)
        return ImplicitGemm(sizes, conv.taps, im2col, weight, y, axes)
    axes = Place(batch=(1,), row=(2,), run=(0,), column=(3, 4))
    y = Result(channels * pixels, pixels, pixels, groups * channels * pixels, runs=samples)
    return ImplicitGemm(GemmSizes(groups, channels, windows, k), conv.taps, weight, im2col, y, axes)


def _strides(sizes: Axes, pitch: Any) -> Axes:
    return Axes(sizes.row * sizes.tap * pitch, sizes.tap * pitch, pitch, 1)
