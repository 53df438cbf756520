"""The kernels of `CpuDepthwise`.

A task is one sample's block of as many channels as a vector has lanes. It packs bands of the image
with their padding and with the channels innermost, so the arithmetic is the same in both layouts.
"""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from tvm.tirx.script import builder as T

from tvmops.device import VectorUnit
from tvmops.ir.convolution import ConvolutionPass, WeightGradient
from tvmops.ir.tensor import ITEM_BYTES
from tvmops.schedules import script
from tvmops.schedules.cpu.gemm.depthwise import Config, partial_sums
from tvmops.schedules.cpu.gemm.epilogue import hoist_epilogue
from tvmops.schedules.cpu.gemm.images import Images
from tvmops.schedules.cpu.gemm.matrices import Matrix
from tvmops.schedules.cpu.primitives.tasks import for_vectors, share_out
from tvmops.schedules.implicit_gemm import traversals
from tvmops.schedules.script import (
    assign,
    consecutive,
    steps,
    store,
    unravel,
    variable,
    when,
)
from tvmops.schedules.traversal import Traversal

_COLUMNS = 4  # of windows that are summed at once, to hide the latency of an FMA
_MOST_FMAS = 200  # that are worth the time that compiling them takes
_RUN = 256  # pixels summed in one chain


def depthwise(config: Config, variant: ConvolutionPass, unit: VectorUnit) -> Any:
    def body() -> None:
        conv = variant.symbolic(
            lambda name: 1 if name in ("channels", "filters") else script.symbol(name)
        )
        arrays = script.flat_arguments(
            (*conv.arguments, *partial_sums(conv)), ITEM_BYTES[conv.dtype]
        )
        conv = hoist_epilogue(conv, arrays, unit.lanes)
        samples, groups, *_ = conv.sizes
        blocks = variable(steps(groups, unit.lanes))
        share_out(sum(each.size for each in conv.operands))
        with T.parallel(samples * blocks) as task:
            block, sample = unravel(task, blocks)
            count = variable(T.min(unit.lanes, groups))
            first = variable(T.min(block * unit.lanes, groups - count))  # the last block overlaps
            own = _Block(conv, arrays, unit.lanes, sample, first, count)
            if isinstance(conv, WeightGradient):
                _sum_pixels(own, config.rows, unit.registers - 2)
            else:
                _convolve(own, config.rows)
        if isinstance(conv, WeightGradient):
            _sum_samples(arrays, samples, groups * conv.taps, unit.lanes)

    return script.build(body, "cpu")


class _Band:
    """Rows of pixels in float32, each a vector of channels."""

    def __init__(self, rows: int, width: Any, lanes: int) -> None:
        self.width, self._lanes = width, lanes
        self.buffer = T.alloc_buffer((rows * width * lanes,), "float32")

    def offset(self, row: Any, column: Any, lane: Any = 0) -> Any:
        return (row * self.width + column) * self._lanes + lane

    def row(self, row: Any) -> Matrix:
        return Matrix(self.buffer, variable(T.int64(0) + self.offset(row, 0)), self._lanes)

    def __getitem__(self, place: tuple[Any, Any]) -> Any:
        return self.buffer[self._pixel(*place)]

    def __setitem__(self, place: tuple[Any, Any], value: Any) -> None:
        store(self.buffer, self._pixel(*place), value)

    def _pixel(self, row: Any, column: Any) -> Any:
        return consecutive(T.int64(0) + self.offset(row, column), self._lanes)


@dataclass(frozen=True)
class _Block:
    conv: ConvolutionPass
    arrays: dict[str, Any]
    lanes: int
    sample: Any
    first: Any  # channel
    count: Any  # of channels

    @property
    def zeros(self) -> Any:
        return T.Broadcast(T.float32(0), self.lanes)

    def pack(
        self, band: _Band, name: str, image: tuple[Any, Any], top: Any, left: int, rows: Any
    ) -> None:
        """From a corner that may lie outside the image."""
        images = self._images(name, image)
        with T.serial(rows) as row:
            corner, target = (self.sample, top + row, left, self.first), band.row(row)
            images.read_padded(target, corner, band.width, self.count)

    def write_row(self, totals: _Band, y: Any) -> None:
        """Of the result, through the epilogue."""
        image = self.conv.image_of(self.conv.domain)
        corner = self.sample, y, 0, self.first
        self._images(self.conv.result, image).write(
            totals.row(0).read, corner, image[1], self.count
        )

    def _images(self, name: str, image: tuple[Any, Any]) -> Images:
        shape = self.conv.image(self.conv.sizes.samples, self.conv.sizes.groups, 1, *image)
        return Images(self.conv, self.arrays, self.lanes, name, shape, is_depthwise=True)


def _convolve(block: _Block, rows: int) -> None:
    """fprop, or dgrad, in which a window has a result for each phase."""
    conv, (down, across) = block.conv, traversals(block.conv)
    filters = _Band(1, conv.taps, block.lanes)
    with T.serial(T.int64(conv.taps)) as tap, T.serial(T.int64(block.lanes)) as lane:
        channel = block.first + T.min(lane, block.count - 1)
        store(
            filters.buffer,
            filters.offset(0, tap, lane),
            block.arrays["weight"][channel * conv.taps + tap],
        )
    columns = max(1, min(_COLUMNS // len(across.phases), _MOST_FMAS // conv.taps))
    runs = steps(across.windows, columns)
    totals = _Band(1, runs * columns * len(across.phases), block.lanes)

    def convolve_run(band: _Band, row: Any, left: Any, taps_y: Sequence[int]) -> None:
        for phase_x, taps_x in enumerate(across.phases):
            sums = [variable(block.zeros) for _ in range(columns)]
            for tap_y, tap_x in itertools.product(taps_y, taps_x):
                weight = variable(filters[0, tap_y * conv.across.taps + tap_x])
                for i, total in enumerate(sums):
                    assign(total, total + _under(band, conv, row, left + i, tap_y, tap_x) * weight)
            for i, total in enumerate(sums):
                totals[0, (left + i) * len(across.phases) + phase_x] = total

    def convolve_band(band: _Band, top: Any, count: Any) -> None:
        with T.serial(count) as row:
            for phase_y, taps_y in enumerate(down.phases):
                y = variable((top + row) * len(down.phases) + phase_y)
                with when(y < conv.image_of(conv.domain)[0]):
                    with T.serial(runs) as run:
                        convolve_run(band, row, run * columns, taps_y)
                    block.write_row(totals, y)

    _for_bands(block, conv.operands[0].name, rows, convolve_band)


def _sum_pixels(block: _Block, rows: int, registers: int) -> None:
    """wgrad, of one sample."""
    conv, image = block.conv, block.conv.sizes[-2:]
    taps = list(itertools.product(range(conv.down.taps), range(conv.across.taps)))
    totals, dy = _Band(1, conv.taps, block.lanes), _Band(rows, image[1], block.lanes)
    for tap in range(conv.taps):
        totals[0, tap] = block.zeros

    def sum_band(band: _Band, top: Any, count: Any) -> None:
        block.pack(dy, "dy", image, top, 0, count)
        for first in range(0, conv.taps, registers):
            some = taps[first : first + registers]
            with T.serial(count) as row, T.serial(steps(dy.width, _RUN)) as run:
                sums = [variable(block.zeros) for _ in some]
                with T.serial(run * _RUN, T.min((run + 1) * _RUN, dy.width)) as column:
                    value = variable(dy[row, column])
                    for total, tap in zip(sums, some, strict=True):
                        assign(total, total + value * _under(band, conv, row, column, *tap))
                for position, total in enumerate(sums, first):
                    totals[0, position] += total

    _for_bands(block, "x", rows, sum_band)
    with T.serial(block.count) as lane, T.serial(T.int64(conv.taps)) as tap:
        channel = block.sample * conv.sizes.groups + block.first + lane
        value = totals.buffer[totals.offset(0, tap, lane)]
        store(block.arrays["partials"], channel * conv.taps + tap, value)


def _sum_samples(arrays: dict[str, Any], samples: Any, weights: Any, lanes: int) -> None:
    def add_up(at: Any, width: int) -> None:
        total = variable(arrays["partials"][consecutive(at, width)])
        with T.serial(T.int64(1), samples) as sample:
            assign(total, total + arrays["partials"][consecutive(sample * weights + at, width)])
        store(arrays["dweight"], consecutive(at, width), total)

    for_vectors(T.int64(0), weights, (lanes, 1), add_up)


def _for_bands(
    block: _Block, name: str, rows: int, visit: Callable[[_Band, Any, Any], None]
) -> None:
    """Call `visit(band, its first row of windows, their count)` with each band packed."""
    down, across = traversals(block.conv)
    band = _Band(_span(down, rows), _span(across, across.windows + _COLUMNS - 1), block.lanes)
    with T.serial(steps(down.windows, rows)) as step:
        top = variable(step * rows)
        count = variable(T.min(rows, down.windows - top))
        image = down.size, across.size
        block.pack(band, name, image, down.origin(top), across.origin(0), _span(down, count))
        visit(band, top, count)


def _span(traversal: Traversal, windows: Any) -> Any:
    """The pixels that so many neighbouring windows read."""
    farthest = max(map(traversal.shift, range(traversal.window.taps)))
    return (windows - 1) * traversal.stride + farthest + 1


def _under(band: _Band, conv: ConvolutionPass, row: Any, column: Any, *tap: int) -> Any:
    """The pixel that a tap of one of the band's windows reads."""
    axes = zip(traversals(conv), (row, column), tap, strict=True)
    y, x = (window * each.stride + each.shift(own) for each, window, own in axes)
    return band[y, x]
