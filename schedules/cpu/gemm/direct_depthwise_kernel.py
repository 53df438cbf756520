"""The kernel of `CpuDirectDepthwise`. A task is a row of the result."""

import itertools
from typing import Any

from tvm.tirx.script import builder as T

from tvmops.ir.convolution import Convolution
from tvmops.ir.tensor import ITEM_BYTES
from tvmops.schedules import script
from tvmops.schedules.cpu.gemm.depthwise import DirectConfig
from tvmops.schedules.cpu.gemm.epilogue import hoist_epilogue
from tvmops.schedules.cpu.gemm.images import Images
from tvmops.schedules.cpu.gemm.matrices import Matrix
from tvmops.schedules.cpu.primitives import blocks
from tvmops.schedules.cpu.primitives.tasks import share_out
from tvmops.schedules.script import assign, divide, steps, unravel, variable, when


def direct_depthwise(config: DirectConfig, variant: Convolution, lanes: int) -> Any:
    def body() -> None:
        conv = variant.symbolic(
            lambda name: 1 if name in ("channels", "filters") else script.symbol(name)
        )
        arrays = script.flat_arguments(conv.arguments, ITEM_BYTES[conv.dtype])
        conv = hoist_epilogue(conv, arrays, lanes)
        samples, channels, *_, y_height, y_width = conv.sizes
        filters = Matrix(T.alloc_buffer((conv.taps * channels,), "float32"), 0, channels)
        weight = Matrix(arrays["weight"], 0, conv.taps)
        blocks.copy_transposed(weight.read, filters.write, channels, conv.taps, lanes)
        share_out(samples * channels * y_height * y_width * 2)
        with T.parallel(samples * y_height) as task:
            y, sample = unravel(task, y_height)
            _Row(conv, arrays, lanes, filters, sample, y).convolve(config.pixels)

    return script.build(body, "cpu")


class _Row:
    def __init__(
        self,
        conv: Convolution,
        arrays: dict[str, Any],
        lanes: int,
        filters: Matrix,
        sample: Any,
        y: Any,
    ) -> None:
        self._conv, self._lanes, self._filters = conv, lanes, filters
        self._corner = sample, y, 0, 0
        self._y = Images(conv, arrays, lanes, conv.result, conv.y_shape, is_depthwise=True)
        _, channels, _, _, height, width, *_ = conv.sizes
        top = variable(conv.down.source(y, 0))
        #: From the row of the first tap on, which may be in the padding.
        self._x = Matrix(
            arrays["x"], variable((sample * height + top) * width * channels), channels
        )
        self._taps_down = _taps_inside(conv.down, top, height)

    def convolve(self, pixels: int) -> None:
        """In runs of that many pixels, but one by one where a window reaches into the padding."""
        across, (*_, width, _, y_width) = self._conv.across, self._conv.sizes
        first = variable(T.min(T.int64(steps(across.padding, across.stride)), y_width))
        end = divide(T.max(width + across.padding - across.reach + across.stride, 0), across.stride)
        runs = variable(steps(end - first, pixels) * T.Cast("int64", end - first >= pixels))
        with T.serial(runs) as run:
            self._convolve_run(variable(T.min(first + run * pixels, end - pixels)), pixels)
        with T.serial(y_width) as x, when(T.Or(runs == 0, T.Or(x < first, x >= end))):
            self._convolve_at_edge(x)

    def _convolve_run(self, x: Any, pixels: int) -> None:
        """Each pixel of x is loaded once, for all the windows that hold it."""
        across, left = self._conv.across, variable(self._conv.across.source(x, 0))

        def accumulate(totals: list[Any], tap_y: Any, channel: Any) -> None:
            weights = [variable(self._weight(tap_y, tap, channel)) for tap in range(across.taps)]
            terms = itertools.product(range(pixels), range(across.taps))
            by_column = sorted((across.source(i, tap) + across.padding, i, tap) for i, tap in terms)
            for column, own in itertools.groupby(by_column, lambda term: term[0]):
                pixel = variable(self._pixel(tap_y, left + column, channel))
                for _, i, tap in own:
                    assign(totals[i], totals[i] + pixel * weights[tap])

        self._for_channels(x, pixels, accumulate)

    def _convolve_at_edge(self, x: Any) -> None:
        across = self._conv.across
        left = variable(across.source(x, 0))
        taps = _taps_inside(across, left, self._conv.sizes.width)

        def accumulate(totals: list[Any], tap_y: Any, channel: Any) -> None:
            with T.serial(*taps) as tap:
                pixel = self._pixel(tap_y, left + tap * across.dilation, channel)
                assign(totals[0], totals[0] + pixel * self._weight(tap_y, tap, channel))

        self._for_channels(x, 1, accumulate)

    def _for_channels(self, x: Any, pixels: int, accumulate: Any) -> None:
        """The last vector overlaps the one before it."""
        channels, lanes = self._conv.sizes.groups, self._lanes
        with T.serial(steps(channels, lanes)) as vector:
            channel = variable(T.min(vector * lanes, channels - lanes))
            totals = [variable(T.Broadcast(T.float32(0), lanes)) for _ in range(pixels)]
            with T.serial(*self._taps_down) as tap_y:
                accumulate(totals, tap_y, channel)
            for i, total in enumerate(totals):
                self._y.store(self._corner, x + i, channel, total)

    def _pixel(self, tap_y: Any, column: Any, channel: Any) -> Any:
        row = tap_y * self._conv.down.dilation
        return self._x.read(row * self._conv.sizes.width + column, channel, self._lanes)

    def _weight(self, tap_y: Any, tap_x: Any, channel: Any) -> Any:
        return self._filters.read(tap_y * self._conv.across.taps + tap_x, channel, self._lanes)


def _taps_inside(window: Any, origin: Any, size: Any) -> tuple[Any, Any]:
    """The first that reads the image, and the one after the last."""
    low, high = (steps(T.max(edge - origin, 0), window.dilation) for edge in (0, size))
    return variable(T.min(low, window.taps)), variable(T.min(high, window.taps))
