"""A convolution's geometry and compute definition."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from tvmops.ops.operator import Operand
from tvmops.ops.products import Gemm, Product


class Slide(NamedTuple):
    """How the kernel moves along one axis of the image."""

    taps: int
    stride: int
    padding: int
    dilation: int

    @property
    def reach(self) -> int:
        """From the first tap to the last, both included."""
        return (self.taps - 1) * self.dilation + 1

    def stops(self, size: int) -> int:
        return (size + 2 * self.padding - self.reach) // self.stride + 1

    def source(self, stop: Any, tap: Any) -> Any:
        """Where a tap reads. It is outside the image in the padding."""
        return stop * self.stride + tap * self.dilation - self.padding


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
class Convolution(Product[ConvSizes]):
    down: Slide
    across: Slide
    channels_last: bool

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

    def weight(
        self, group: Any, filter_: Any, channel: Any, row: Any, column: Any
    ) -> tuple[Any, ...]:
        within = (row, column, channel) if self.channels_last else (channel, row, column)
        return group, filter_, *within

    def symbols(self, variable: Callable[[str], Any]) -> ConvSizes:
        return ConvSizes(*map(variable, ConvSizes._fields))

    def operands(self, sizes: ConvSizes) -> tuple[Operand, ...]:
        samples, groups, channels, filters, height, width, *y_image = sizes
        shapes = {
            "x": self.image(samples, groups, channels, height, width),
            "weight": self.weight(groups, filters, channels, self.down.taps, self.across.taps),
            "bias": (groups, filters),
            "y": self.image(samples, groups, filters, *y_image),
        }
        return self._operands(shapes)

    def gemm(self, sizes: ConvSizes) -> Gemm:
        """A group's filters by its patches, or the reverse, so that n runs along y's memory."""
        pixels = sizes.samples * sizes.y_height * sizes.y_width
        m, n = (pixels, sizes.filters) if self.channels_last else (sizes.filters, pixels)
        return Gemm(sizes.groups, m, n, sizes.channels * self.taps)

    def stages(self, sizes: ConvSizes, *inputs: Any) -> Any:
        from tvm import te, tirx

        from tvmops.ops.lines_compute import ExactMath

        (x, weight, *bias), shape = inputs, self.operands(sizes)[-1].shape
        extents = sizes.channels, self.down.taps, self.across.taps
        axes = [te.reduce_axis((0, size), name) for size, name in zip(extents, "crs", strict=True)]
        channel, *tap = (axis.var for axis in axes)

        def logical(index: tuple[Any, ...]) -> list[Any]:
            return [index[self.image(*range(5)).index(axis)] for axis in range(5)]

        def product(*index: Any) -> Any:
            sample, group, filter_, *stop = logical(index)
            row, column = map(Slide.source, (self.down, self.across), stop, tap)
            is_inside = tirx.all(row >= 0, row < sizes.height, column >= 0, column < sizes.width)
            pixel = x[self.image(sample, group, channel, row, column)].astype("float32")
            factor = weight[self.weight(group, filter_, channel, *tap)].astype("float32")
            return te.sum(tirx.if_then_else(is_inside, pixel, 0.0) * factor, axes)

        def result(*index: Any) -> Any:
            own, m = tuple(logical(index)[1:3]), ExactMath()
            value = self.finish(m, total[index], lambda: bias[0][own].astype("float32"))
            return value.astype(self.dtype)

        total = te.compute(shape, product, "total")
        return te.compute(shape, result, "y")
