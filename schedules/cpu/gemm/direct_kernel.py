"""The kernel of `CpuDirectConv`.

A task multiplies a block of pixels by some panels of filters. It packs a slice of one panel at a
time, which stays in L1, and broadcasts the pixels' values from where they lie. A table says how far
each of a filter's weights reads from the corner of a window.
"""

from typing import Any

from tvm.tirx.script import builder as T

from tvmops.ir.convolution import Convolution
from tvmops.ir.tensor import ITEM_BYTES
from tvmops.schedules import script
from tvmops.schedules.cpu.gemm.direct import Config, count_pixels
from tvmops.schedules.cpu.gemm.epilogue import hoist_epilogue
from tvmops.schedules.cpu.gemm.images import Images
from tvmops.schedules.cpu.gemm.matrices import Matrix, for_runs
from tvmops.schedules.cpu.primitives import blocks
from tvmops.schedules.cpu.primitives.registers import RegisterTile
from tvmops.schedules.cpu.primitives.tasks import (
    LINE,
    WORK_PER_TASK,
    for_vectors,
    limit_tasks,
    prefetch,
    share_of,
)
from tvmops.schedules.script import consecutive, divide, steps, store, unravel, variable, when

_DEPTH = 128  # of a slice, whose terms are summed in one chain: a longer one is less accurate
#: By a vector's lanes. With more, LLVM hoists so many loads that it spills accumulators.
_UNROLLS = {4: (1,), 8: (4, 1), 16: (4, 1)}
_PREFETCHING_STRIPS = 8  # that together fetch the next slice


def direct_conv(config: Config, variant: Convolution, lanes: int) -> Any:
    def body() -> None:
        conv = variant.symbolic(lambda name: 1 if name == "groups" else script.symbol(name))
        arrays = script.flat_arguments(conv.arguments, ITEM_BYTES[conv.dtype])
        _Kernel(config, hoist_epilogue(conv, arrays, lanes), arrays, lanes).emit()

    return script.build(body, "cpu")


class _Windows:
    """The images in float32, channels-last and padded. If they are not so, they are copied."""

    def __init__(self, conv: Convolution, arrays: dict[str, Any], lanes: int) -> None:
        self._conv = conv
        _, _, channels, _, height, width, *_ = conv.sizes
        self._height, self._width = height + 2 * conv.down.padding, width + 2 * conv.across.padding
        self._pixels = Matrix(arrays["x"], 0, channels)
        is_padded = conv.down.padding or conv.across.padding
        if is_padded or not conv.channels_last or conv.dtype != "float32":
            self._stage(Images(conv, arrays, lanes, "x", conv.x_shape))
        if conv.taps > 1:
            self._tabulate()

    def corner(self, pixel: Any) -> Any:
        """The offset of the window of one of the result's pixels."""
        conv = self._conv
        x, y, sample = unravel(pixel, conv.sizes.y_width, conv.sizes.y_height)
        return self._offset(sample * self._height + y * conv.down.stride, x * conv.across.stride, 0)

    def reach(self, k: Any) -> Any:
        return variable(self._table[k]) if self._conv.taps > 1 else k

    def read(self, offset: Any) -> Any:
        return self._pixels.array[offset]

    def prefetch(self, offset: Any, pixels: int) -> None:
        """The line that is that many of the result's pixels on, if they lie in one row."""
        ahead = pixels * self._conv.across.stride * self._pixels.pitch
        prefetch(self._pixels.array, offset + ahead, 1, for_writing=False)

    def _offset(self, row: Any, column: Any, channel: Any) -> Any:
        return self._pixels.offset(row * self._width + column, channel)

    def _stage(self, images: Images) -> None:
        conv, channels = self._conv, self._conv.sizes.channels
        # A spare line keeps the pixels of a window out of each other's cache sets.
        pitch = channels + T.Select(channels % (8 * LINE) == 0, T.int64(LINE), T.int64(0))
        rows = conv.sizes.samples * self._height
        self._pixels = Matrix(T.alloc_buffer((rows * self._width * pitch,), "float32"), 0, pitch)
        with T.parallel(rows) as row:
            y, sample = unravel(row, self._height)
            target = self._pixels._replace(start=variable(self._offset(row, 0, 0)))
            corner = sample, y - conv.down.padding, -conv.across.padding, 0
            images.read_padded(target, corner, self._width, channels)

    def _tabulate(self) -> None:
        conv, down, across = self._conv, self._conv.down, self._conv.across
        self._table = T.alloc_buffer((conv.sizes.channels * conv.taps,), "int64")
        with (
            T.serial(T.int64(down.taps)) as y,
            T.serial(T.int64(across.taps)) as x,
            T.serial(conv.sizes.channels) as channel,
        ):
            k = conv.weight_position(channel, y, x)
            store(self._table, k, self._offset(y * down.dilation, x * across.dilation, channel))


class _Kernel:
    def __init__(
        self, config: Config, conv: Convolution, arrays: dict[str, Any], lanes: int
    ) -> None:
        self._config, self._conv, self._arrays, self._lanes = config, conv, arrays, lanes
        self._panel = config.vectors * lanes
        self._weight = Matrix(arrays["weight"], 0, conv.sizes.channels * conv.taps)
        self._y = Images(conv, arrays, lanes, conv.result, conv.y_shape)

    def emit(self) -> None:
        conv, rows = self._conv, self._config.rows
        pixels, panels = count_pixels(conv), variable(steps(conv.sizes.filters, self._panel))
        tasks = divide(pixels * conv.sizes.filters * self._weight.pitch, WORK_PER_TASK)
        threads = limit_tasks(tasks)
        self._windows = _Windows(conv, self._arrays, self._lanes)
        strips = variable(steps(pixels, rows))
        count = variable(steps(strips, self._config.pixels // rows))
        count = variable(T.Select(count > threads, steps(count, threads) * threads, count))
        wanted = T.Select(threads > 1, 2 * threads, T.int64(1))  # each cut reads the pixels again
        cuts = variable(T.min(steps(wanted, T.max(count, 1)), panels))
        limit_tasks(count * cuts)  # so a thread gets the same part of the image in every layer
        with T.parallel(count * cuts) as task:
            cut, block = unravel(task, cuts)
            first, size = (variable(each * rows) for each in share_of(strips, count, block))
            self._convolve(
                first, variable(T.min(size, pixels - first)), *share_of(panels, cuts, cut)
            )

    def _convolve(self, first: Any, pixels: Any, first_panel: Any, panels: Any) -> None:
        """Spare rows of the last register tile repeat the last pixel."""
        config, k = self._config, self._weight.pitch
        self._corners = T.alloc_buffer((config.pixels,), "int64")
        strips = variable(steps(pixels, config.rows))
        with T.serial(strips * config.rows) as i:
            store(self._corners, i, self._windows.corner(first + T.min(i, pixels - 1)))
        self._slice = T.alloc_buffer((_DEPTH, self._panel), "float32")
        self._totals = blocks.Block(config.pixels, self._panel, self._lanes)
        with T.serial(first_panel, first_panel + panels) as panel:
            left = variable(panel * self._panel)
            with T.serial(steps(k, _DEPTH)) as step:
                start = variable(step * _DEPTH)
                depth = variable(T.min(_DEPTH, k - start))
                self._pack(left, start, depth)
                is_last = start + depth == k
                next_left, next_start = T.Select(is_last, left + self._panel, left), start + depth
                ahead = self._weight.offset(next_left, T.Select(is_last, T.int64(0), next_start))
                with T.serial(strips) as strip:
                    top = variable(strip * config.rows)
                    with when(is_last):
                        self._prefetch_results(first + top, left)
                    self._multiply(strip, start, depth, ahead)
                    if self._conv.channels_last:
                        with when(is_last):  # while the totals are in L1
                            self._write(first, top, T.min(config.rows, pixels - top), left)
            if not self._conv.channels_last:  # a strip is too short to transpose
                self._write(first, 0, pixels, left)

    def _pack(self, left: Any, start: Any, depth: Any) -> None:
        """Spare filters repeat the last."""
        last = self._conv.sizes.filters - 1

        def write(k: Any, j: Any, value: Any) -> None:
            T.buffer_store(self._slice, value, [k, consecutive(j, value.ty.dtype.lanes)])

        def read(j: Any, k: Any, width: int) -> Any:
            return self._weight.read(T.min(left + j, last), start + k, width)

        blocks.copy_transposed(read, write, self._panel, depth, self._lanes)

    def _multiply(self, strip: Any, start: Any, depth: Any, ahead: Any) -> None:
        config, windows, top = self._config, self._windows, variable(strip * self._config.rows)
        corners = [variable(self._corners[top + i]) for i in range(config.rows)]
        accumulators = RegisterTile(config.rows, config.vectors, self._lanes)
        share = self._panel // _PREFETCHING_STRIPS
        own = T.min(strip, _PREFETCHING_STRIPS - 1) * share * self._weight.pitch
        next_slice = self._weight._replace(start=variable(ahead + own))

        def multiply(first: Any, count: int) -> None:
            with T.unroll(count) as u:
                reach = windows.reach(start + first + u)
                accumulators.add_outer_product(
                    lambda i: windows.read(corners[i] + reach), self._slice, first + u
                )

        with T.serial(steps(depth, LINE)) as line:
            k = variable(line * LINE)
            for j in range(share):
                prefetch(next_slice.array, next_slice.offset(j, k), 1, for_writing=False)
            for corner in corners if self._conv.taps == 1 else ():
                windows.prefetch(corner + start + k, config.rows)
            for_vectors(k, variable(T.min(k + LINE, depth)), _UNROLLS[self._lanes], multiply)
        with when(start == 0):
            for i, j, vector in accumulators:
                self._totals[top + i, j] = vector
        with when(start > 0):
            for i, j, vector in accumulators:
                self._totals.add(top + i, j, vector)

    def _prefetch_results(self, top: Any, left: Any) -> None:
        conv = self._conv
        residuals = [each.name for each in conv.fusion.inputs if each.is_full]
        for name in (conv.result, *residuals) if conv.channels_last else ():
            with T.unroll(self._config.rows) as i:
                start = (top + i) * conv.sizes.filters + left
                prefetch(self._arrays[name], start, self._panel, name == conv.result)

    def _write(self, first: Any, top: Any, pixels: Any, left: Any) -> None:
        """That many rows of the totals, from `top` on. Row 0 is that of the pixel `first`."""
        *_, filters, _, _, height, width = self._conv.sizes

        def write(channels: Any) -> None:
            def write_row(row: Any, begin: Any, end: Any, skipped: Any) -> None:
                y, sample = unravel(row, height)
                self._y.write(
                    lambda pixel, *place: self._totals.read(top + begin - skipped + pixel, *place),
                    (sample, y, begin, left),
                    variable(end - begin),
                    channels,
                )

            for_runs(first + top, variable(pixels), width, write_row)

        with when(left + self._panel <= filters):
            write(self._panel)
        with when(left + self._panel > filters):
            write(variable(filters - left))
