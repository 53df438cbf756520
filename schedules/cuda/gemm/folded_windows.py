"""Convolutions of few channels, whose taps would each leave most of a k tile empty.

Staging stacks the rows that a window spans into the channels of one pixel. A window is then one
contiguous run of such pixels, and overlaps its neighbours: ResNet's 49 taps of 3 channels become
one of 168. Nothing but zeros multiplies the padding. This file imports no TVM.
"""

import math
from dataclasses import replace
from typing import Any, NamedTuple

from tvmops.ir.convolution import ConvolutionPass, DataGradient, Window
from tvmops.schedules.implicit_gemm import Axes, Operand

_MOST_CHANNELS = 8
_MOST_DEPTH = 256  # of a staged pixel
_ALIGNMENT = 8  # elements, which are at least 16 bytes


def can_fold(conv: ConvolutionPass) -> bool:
    is_narrow = conv.sizes.groups == 1 and conv.sizes.channels <= _MOST_CHANNELS
    is_contiguous = conv.taps > 1 and conv.across.dilation == 1
    is_shallow = conv.down.taps * conv.sizes.channels <= _MOST_DEPTH
    return is_narrow and is_shallow and is_contiguous and not isinstance(conv, DataGradient)


class Unfolded(NamedTuple):
    """Images, and the windows that are taken from them."""

    height: Any
    width: Any
    down: Window
    across: Window


class FoldedWindows(NamedTuple):
    conv: ConvolutionPass
    channels: int

    @property
    def depth(self) -> int:
        """Of a staged pixel."""
        return math.ceil(self.conv.down.taps * self.channels / _ALIGNMENT) * _ALIGNMENT

    @property
    def size(self) -> int:
        """Of a staged window."""
        return self.conv.across.taps * self.depth

    def column_of(self, tap: Any, channel: Any) -> Any:
        """Within a staged window."""
        across = self.conv.across.taps
        return tap % across * self.depth + tap // across * self.channels + channel

    def source(self, operand: Operand) -> Unfolded:
        """A filter is an image with one window."""
        conv = self.conv
        if operand.images:
            return Unfolded(conv.sizes.height, conv.sizes.width, conv.down, conv.across)
        down, across = (Window(each.taps, 1, 0, 1) for each in (conv.down, conv.across))
        return Unfolded(down.taps, across.taps, down, across)

    def shape(self, operand: Operand) -> tuple[Any, Any, Any, int]:
        """Of the staged images: the samples, rows, columns and depth."""
        conv = self.conv
        if not operand.images:
            return operand.sizes.row, 1, conv.across.taps, self.depth
        return operand.sizes.row, conv.sizes.y_height, self._width * conv.across.stride, self.depth

    def staged(self, operand: Operand) -> Operand:
        """Its pixels are whole windows, of which only the first tap is ever read."""
        conv, name, (samples, rows, columns, depth) = self.conv, operand.name, self.shape(operand)
        sample = rows * columns * depth
        if not operand.images:
            strides = Axes(samples * sample, sample, sample, 1)
            return Operand(f"staged_{name}", Axes(1, samples, 1, self.size), strides)
        sizes = conv.sizes._replace(height=rows, width=self._width)
        windows = Window(1, 1, 0, 1), Window(self._span, 1, 0, 1)
        return Operand(
            f"staged_{name}",
            Axes(1, samples, rows * self._width, self.size),
            Axes(samples * sample, sample, conv.across.stride * depth, 1),
            operand.k_major,
            images=replace(conv, sizes=sizes, down=windows[0], across=windows[1]),
        )

    @property
    def _span(self) -> int:
        """The strides that a window covers."""
        return math.ceil(self.conv.across.taps / self.conv.across.stride)

    @property
    def _width(self) -> Any:
        """Of a staged row, in strides."""
        return self.conv.sizes.y_width + self._span - 1
