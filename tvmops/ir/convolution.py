"""Two-dimensional convolutions, and their gradients."""

import math
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

from tvmops.ir.gemm import Contraction, GemmSizes
from tvmops.ir.problem import Variable
from tvmops.ir.tensor import Shape, TensorSpec


class Window(NamedTuple):
    """How the kernel moves along one axis of the image."""

    taps: int
    stride: int
    padding: int
    dilation: int

    @property
    def reach(self) -> int:
        """From the first tap to the last, both included."""
        return (self.taps - 1) * self.dilation + 1

    def output_size(self, size: int) -> int:
        return (size + 2 * self.padding - self.reach) // self.stride + 1

    def source(self, output: Any, tap: Any) -> Any:
        """Where a tap reads. It is outside the image in the padding."""
        return output * self.stride + tap * self.dilation - self.padding


class ConvSizes(NamedTuple):
    """They may be symbolic."""

    samples: Any
    groups: Any
    channels: Any  # of x, in one group
    filters: Any  # channels of y, in one group
    height: Any
    width: Any
    y_height: Any
    y_width: Any


@dataclass(frozen=True)
class ConvolutionPass(Contraction):
    """One of the three contractions of x, the weight and y, which share a geometry."""

    sizes: ConvSizes
    down: Window
    across: Window
    channels_last: bool
    #: The operands that lie as in NCHW though the result is channels-last. No workload has any.
    in_nchw: tuple[str, ...] = ()

    def is_channels_last(self, operand: str) -> bool:
        return self.channels_last and operand not in self.in_nchw

    @property
    def taps(self) -> int:
        return self.down.taps * self.across.taps

    def image(
        self, sample: Any, group: Any, channel: Any, row: Any, column: Any
    ) -> tuple[Any, ...]:
        """The sizes or indices of x or y, in the order in which they are stored."""
        if self.channels_last:
            return sample, row, column, group, channel
        return sample, group, channel, row, column

    def image_of(self, stored: tuple[Any, ...]) -> tuple[Any, ...]:
        """The height and the width, from the shape of x or y."""
        return stored[1:3] if self.channels_last else stored[3:]

    def weight(
        self, group: Any, filter_: Any, channel: Any, row: Any, column: Any
    ) -> tuple[Any, ...]:
        if self.is_channels_last("weight"):
            return group, filter_, row, column, channel
        return group, filter_, channel, row, column

    def weight_position(self, channel: Any, row: Any, column: Any) -> Any:
        """Within one filter."""
        index, sizes = self.weight(0, 0, channel, row, column)[2:], self.weight_shape[2:]
        return (index[0] * sizes[1] + index[1]) * sizes[2] + index[2]

    @property
    def x_shape(self) -> tuple[Any, ...]:
        samples, groups, channels, _, height, width, *_ = self.sizes
        shape = samples, groups, channels, height, width
        return self.image(*shape) if self.is_channels_last("x") else shape

    @property
    def weight_shape(self) -> tuple[Any, ...]:
        _, groups, channels, filters, *_ = self.sizes
        return self.weight(groups, filters, channels, self.down.taps, self.across.taps)

    @property
    def y_shape(self) -> tuple[Any, ...]:
        samples, groups, _, filters, *_, y_height, y_width = self.sizes
        return self.image(samples, groups, filters, y_height, y_width)

    @property
    def flops(self) -> int:
        return int(2 * math.prod(self.y_shape) * self.sizes.channels * self.taps)

    @property
    def is_depthwise(self) -> bool:
        return bool(self.sizes.groups > 1 and self.sizes.channels == self.sizes.filters == 1)

    @property
    def runs(self) -> Shape:
        return self.sizes.channels, self.sizes.filters

    def symbolic(self, variable: Variable) -> Self:
        return replace(self, sizes=ConvSizes(*map(variable, ConvSizes._fields)))

    def _tensor(self, name: str, shape: tuple[Any, ...]) -> TensorSpec:
        return TensorSpec(name, shape, self.dtype)

    def _onto_images(self, height: Any, width: Any, channels: Any, k: Any) -> GemmSizes:
        """A group's filters by an im2col matrix, or the reverse: n runs along the memory."""
        pixels = self.sizes.samples * height * width
        m, n = (pixels, channels) if self.channels_last else (channels, pixels)
        return GemmSizes(self.sizes.groups, m, n, k)


@dataclass(frozen=True)
class Convolution(ConvolutionPass):
    """The forward pass, or fprop."""

    @property
    def operands(self) -> tuple[TensorSpec, TensorSpec]:
        return self._tensor("x", self.x_shape), self._tensor("weight", self.weight_shape)

    @property
    def domain(self) -> tuple[Any, ...]:
        return self.y_shape

    @property
    def gemm_sizes(self) -> GemmSizes:
        _, _, channels, filters, *_, y_height, y_width = self.sizes
        return self._onto_images(y_height, y_width, filters, channels * self.taps)


@dataclass(frozen=True)
class DataGradient(ConvolutionPass):
    """dgrad: the gradient of x."""

    result = "dx"

    @property
    def operands(self) -> tuple[TensorSpec, TensorSpec]:
        return self._tensor("dy", self.y_shape), self._tensor("weight", self.weight_shape)

    @property
    def domain(self) -> tuple[Any, ...]:
        return self.x_shape

    @property
    def gemm_sizes(self) -> GemmSizes:
        _, _, channels, filters, height, width, *_ = self.sizes
        return self._onto_images(height, width, channels, filters * self.taps)


@dataclass(frozen=True)
class WeightGradient(ConvolutionPass):
    """wgrad: the gradient of the weight, which sums over every pixel of the batch."""

    result = "dweight"

    @property
    def operands(self) -> tuple[TensorSpec, TensorSpec]:
        return self._tensor("dy", self.y_shape), self._tensor("x", self.x_shape)

    @property
    def domain(self) -> tuple[Any, ...]:
        return self.weight_shape

    @property
    def gemm_sizes(self) -> GemmSizes:
        samples, groups, channels, filters, *_, y_height, y_width = self.sizes
        return GemmSizes(groups, filters, channels * self.taps, samples * y_height * y_width)
