"""The rows of a convolution's images, for kernels that keep channels in their lanes."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from tvm.tirx.script import builder as T

from tvmops.ir.convolution import ConvolutionPass
from tvmops.ir.problem import Input
from tvmops.schedules.cpu.gemm.matrices import Matrix
from tvmops.schedules.cpu.primitives import blocks
from tvmops.schedules.cpu.primitives.blocks import Reader, Writer
from tvmops.schedules.cpu.primitives.vector_math import VectorMath
from tvmops.schedules.script import assign, consecutive, store, variable, widen, within


@dataclass(frozen=True)
class Images:
    """Each method copies some pixels of a row, to or from a matrix with a row for each.

    A corner is the sample, the row, and the first pixel and channel.
    """

    conv: ConvolutionPass
    arrays: Mapping[str, Any]
    lanes: int
    name: str  # of the operand
    shape: tuple[Any, ...]
    is_depthwise: bool = False  # if so, a channel is a group. If not, there is one group.

    def read_padded(self, row: Matrix, corner: tuple[Any, ...], pixels: Any, channels: Any) -> None:
        """Pixels outside the image are zeros."""
        (sample, y, left, first), (height, width) = corner, self.conv.image_of(self.shape)
        low, high = (variable(T.min(T.max(edge - left, 0), pixels)) for edge in (T.int64(0), width))
        assign(high, T.Select(within(y, height), high, low))
        inside, count = row._replace(start=row.offset(low, 0)), variable(high - low)
        self._read(inside.write, (sample, y, left + low, first), count, channels)
        for begin, end in (0, low), (high, pixels):
            row.clear(begin, end - begin, channels, self.lanes)

    def _read(self, write: Writer, corner: tuple[Any, ...], pixels: Any, channels: Any) -> None:
        array = self.arrays[self.name]

        def read(pixel: Any, channel: Any, lanes: int) -> Any:
            return widen(array[consecutive(self._offset(corner, pixel, channel), lanes)])

        if self.conv.channels_last:
            blocks.copy(read, write, pixels, channels, self.lanes)
        else:
            blocks.copy_transposed(
                lambda channel, pixel, lanes: read(pixel, channel, lanes),
                write,
                channels,
                pixels,
                self.lanes,
            )

    def write(self, read: Reader, corner: tuple[Any, ...], pixels: Any, channels: Any) -> None:
        """Through the epilogue."""
        if self.conv.channels_last:
            blocks.copy(read, lambda *own: self.store(corner, *own), pixels, channels, self.lanes)
        else:
            blocks.copy_transposed(
                read,
                lambda channel, pixel, total: self.store(corner, pixel, channel, total),
                pixels,
                channels,
                self.lanes,
            )

    def store(self, corner: tuple[Any, ...], pixel: Any, channel: Any, total: Any) -> None:
        """A vector that runs along the memory."""
        conv, lanes = self.conv, total.ty.dtype.lanes
        index, last = self._index(corner, pixel, channel), conv.channels_last
        along = conv.image(
            False, last and self.is_depthwise, last and not self.is_depthwise, False, not last
        )

        def read(tensor: Input) -> Any:
            start = T.int64(0) + tensor.offset(self.shape, index)
            width = lanes if any(tensor.followed(along)) else 1
            return widen(self.arrays[tensor.name][consecutive(start, width)])

        inputs = {each.name: read(each) for each in conv.fusion.inputs}
        at = consecutive(self._offset(corner, pixel, channel), lanes)
        store(self.arrays[self.name], at, conv.fusion.after(VectorMath(), variable(total), inputs))

    def _index(self, corner: tuple[Any, ...], pixel: Any, channel: Any) -> tuple[Any, ...]:
        sample, row, left, first = corner
        group, own = (first + channel, 0) if self.is_depthwise else (0, first + channel)
        return self.conv.image(sample, group, own, row, left + pixel)

    def _offset(self, corner: tuple[Any, ...], pixel: Any, channel: Any) -> Any:
        whole = Input(self.name, "", (True,) * len(self.shape))
        return whole.offset(self.shape, self._index(corner, pixel, channel))
