"""The kernel of `CpuWinograd`.

The threads transform the filters together. Then each task transforms a block of tiles of 4x4
pixels, multiplies it by each panel of filters at each of the 16 positions, and transforms the
results back to tiles of 2x2. With `apart`, a task transforms each panel of filters as it needs it.
"""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

from tvm.tirx.script import builder as T

from tvmops.ir.convolution import Convolution
from tvmops.ir.tensor import ITEM_BYTES
from tvmops.schedules import script
from tvmops.schedules.cpu.gemm.epilogue import hoist_epilogue
from tvmops.schedules.cpu.gemm.images import Images
from tvmops.schedules.cpu.gemm.matrices import Matrix, for_runs
from tvmops.schedules.cpu.gemm.winograd import Config, count_tiles
from tvmops.schedules.cpu.primitives import blocks
from tvmops.schedules.cpu.primitives.blocks import Block
from tvmops.schedules.cpu.primitives.registers import RegisterTile
from tvmops.schedules.cpu.primitives.tasks import LINE, limit_tasks, prefetch, share_of
from tvmops.schedules.cpu.primitives.vector_math import across_lanes
from tvmops.schedules.script import assign, steps, unravel, variable, when

_POSITIONS = 16
_EXPONENT = 0x7F800000  # of a float32
_CHUNK = 32  # channels whose filters one task transforms

#: Along one axis.
Transform = Callable[..., Sequence[Any]]


def _of_filter(a: Any, b: Any, c: Any) -> Sequence[Any]:
    ends = variable(a + c)
    return a, (ends + b) * 0.5, (ends - b) * 0.5, c


def _of_pixels(a: Any, b: Any, c: Any, d: Any) -> Sequence[Any]:
    return a - c, b + c, c - b, b - d


def _of_products(a: Any, b: Any, c: Any, d: Any) -> Sequence[Any]:
    return a + b + c, b - c - d


def _in_2d(transform: Transform, size: int, read: Callable[[int, int], Any]) -> list[Any]:
    """Of a square of vectors, in row-major order."""

    def along(line: Sequence[Any]) -> list[Any]:
        return list(map(variable, transform(*line)))

    columns = [along([variable(read(i, j)) for i in range(size)]) for j in range(size)]
    return [each for row in zip(*columns, strict=True) for each in along(row)]


def winograd(config: Config, variant: Convolution, lanes: int) -> Any:
    def body() -> None:
        conv = variant.symbolic(lambda name: 1 if name == "groups" else script.symbol(name))
        _Kernel(config, conv, lanes).emit()

    return script.build(body, "cpu")


class _Kernel:
    def __init__(self, config: Config, conv: Convolution, lanes: int) -> None:
        self._arrays = script.flat_arguments(conv.arguments, ITEM_BYTES[conv.dtype])
        conv = hoist_epilogue(conv, self._arrays, lanes)
        self._config, self._conv, self._lanes = config, conv, lanes
        self._x = Images(conv, self._arrays, lanes, "x", conv.x_shape)
        self._y = Images(conv, self._arrays, lanes, conv.result, conv.y_shape)
        self._channels, self._panel = conv.sizes.channels, config.vectors * lanes
        self._panels = steps(conv.sizes.filters, self._panel)
        self._size = config.rows * config.strips
        self._chunks = steps(self._channels, _CHUNK)
        #: Of rows of channels. An odd number of vectors spreads them over the cache's sets.
        self._pitch = (steps(self._channels, 2 * lanes) * 2 + 1) * lanes

    def emit(self) -> None:
        tiles, config = variable(count_tiles(self._conv)), self._config
        threads = limit_tasks(tiles * self._panels)
        if not config.apart:
            self._allocate_filters(self._panels)
            with T.parallel(self._panels * self._chunks) as task:
                self._transform_filters(*unravel(task, self._chunks))
        count = variable(steps(tiles, self._size))
        wanted = T.Select(threads > 1, (2 if config.apart else 4) * threads, T.int64(1))
        cuts = variable(T.min(steps(wanted, T.max(count, 1)), self._panels))
        limit_tasks(count * cuts)  # so a thread gets the same part of the image in every layer
        with T.parallel(count * cuts) as task:
            cut, block = unravel(task, cuts)
            first = variable(block * self._size)
            panels = share_of(self._panels, cuts, cut)
            self._convolve(first, variable(T.min(self._size, tiles - first)), *panels)

    def _allocate_filters(self, panels: Any) -> None:
        """By panel, position and channel, with a spare row to spread them over the cache's sets."""
        rows = panels * _POSITIONS * (self._channels + 1)
        self._filters = T.alloc_buffer((rows, self._panel), "float32")

    def _transform_filters(self, chunk: Any, panel: Any) -> None:
        first = variable(chunk * _CHUNK)
        taps, count = self._taps(panel, first), variable(T.min(_CHUNK, self._channels - first))
        with T.serial(count) as channel, T.serial(self._config.vectors) as vector:
            column = T.int64(vector * self._lanes)
            square = _in_2d(
                _of_filter, 3, lambda i, j: taps[self._tap_row(3 * i + j, channel), column]
            )
            for position, value in enumerate(square):
                row = self._filter_row(panel, position) + first + channel
                T.buffer_store(self._filters, value, [row, script.consecutive(column, self._lanes)])

    def _taps(self, panel: Any, first: Any) -> Block:
        """Of a chunk of channels, with a column for each filter. Spare ones repeat the last."""
        taps = Block(9 * _CHUNK, self._panel, self._lanes)
        weight = Matrix(self._arrays["weight"], 0, 9 * self._channels)
        count, last = T.min(_CHUNK, self._channels - first), self._conv.sizes.filters - 1

        def copy(start: Any, length: Any, row: Any) -> None:
            blocks.copy_transposed(
                lambda j, k, lanes: weight.read(
                    T.min(panel * self._panel + j, last), start + k, lanes
                ),
                lambda k, j, value: taps.write(row + k, j, value),
                self._panel,
                variable(length),
                self._lanes,
            )

        if self._conv.is_channels_last("weight"):
            with T.serial(T.int64(9)) as tap:
                copy(tap * self._channels + first, count, tap * _CHUNK)
        else:
            copy(9 * first, 9 * count, 0)
        return taps

    def _tap_row(self, tap: Any, channel: Any) -> Any:
        is_last = self._conv.is_channels_last("weight")
        return tap * _CHUNK + channel if is_last else channel * 9 + tap

    def _filter_row(self, panel: Any, position: Any) -> Any:
        own = 0 if self._config.apart else panel
        return (own * _POSITIONS + position) * (self._channels + 1)

    def _convolve(self, first: Any, count: Any, first_panel: Any, panels: Any) -> None:
        """Of `count` tiles."""
        tiles = self._new_matrix(_POSITIONS * (self._size + 1))
        self._gather(first, count, tiles, _of_pixels)
        products = Block(_POSITIONS * (self._size + 1), self._panel, self._lanes)
        results = Block(4 * self._size, self._panel, self._lanes)
        if self._config.apart:
            self._allocate_filters(1)
        with T.serial(first_panel, first_panel + panels) as panel:
            if self._config.apart:
                with T.serial(self._chunks) as chunk:
                    self._transform_filters(chunk, panel)
            with T.serial(T.int64(_POSITIONS)) as position:
                self._multiply(tiles, products, count, panel, position)
            with when(T.Not(self._transform_back(products, results, count))):
                self._convolve_directly(first, count, panel, results)
            self._scatter(first, count, panel, results)

    def _gather(self, first: Any, count: Any, tiles: Matrix, transform: Transform) -> None:
        """Spare rows, to the end of a register tile, are zeros."""
        conv, lanes, band = self._conv, self._lanes, self._new_matrix(4 * (2 * self._size + 2))

        def gather_run(sample: Any, top: Any, left: Any, length: Any, start: Any) -> None:
            pixels = variable(2 * length + 2)
            with T.serial(T.int64(4)) as i:
                row = band._replace(start=variable(band.offset(i * pixels, 0)))
                corner = sample, top + i - conv.down.padding, left - conv.across.padding, 0
                self._x.read_padded(row, corner, pixels, self._channels)
            with T.serial(length) as tile, T.serial(steps(self._channels, lanes)) as vector:
                channel = variable(T.min(vector * lanes, self._channels - lanes))
                square = _in_2d(
                    transform, 4, lambda i, j: band.read(i * pixels + 2 * tile + j, channel, lanes)
                )
                for position, value in enumerate(square):
                    tiles.write(self._tile_row(position, start + tile), channel, value)

        self._for_runs(first, count, gather_run)
        with T.serial(T.int64(_POSITIONS)) as position:
            spare = steps(count, self._config.rows) * self._config.rows - count
            tiles.clear(self._tile_row(position, count), spare, self._channels, lanes)

    def _multiply(
        self, tiles: Matrix, products: Block, count: Any, panel: Any, position: Any
    ) -> None:
        config, filters = self._config, variable(self._filter_row(panel, position))
        with T.serial(steps(count, config.rows)) as strip:
            top = variable(self._tile_row(position, strip * config.rows))
            accumulators = RegisterTile(config.rows, config.vectors, self._lanes)
            ahead = self._fetched_meanwhile(panel, position, strip)
            with T.serial(self._channels) as k:
                prefetch(ahead.array, ahead.offset(k, 0), 1, for_writing=False)
                accumulators.add_outer_product(
                    lambda i: tiles.read(top + i, k), self._filters, filters + k
                )
            for i, j, vector in accumulators:
                products[top + i, j] = vector

    def _fetched_meanwhile(self, panel: Any, position: Any, strip: Any) -> Matrix:
        """A row for each channel, of the next panel's weights or of the next position's filters."""
        channels, weight = self._channels, self._arrays["weight"]
        if self._config.apart:
            pitch = steps(9 * self._panel, _POSITIONS)
            start = (9 * (panel + 1) * self._panel + position * pitch) * channels
            return Matrix(weight, variable(start + T.min(strip * LINE, pitch - 1)), pitch)
        size = self._filters.shape[0] * self._panel
        filters = T.decl_buffer((size,), "float32", data=self._filters.data)
        start = self._filter_row(panel, position + 1) * self._panel + strip * channels * self._lanes
        return Matrix(filters, variable(start), self._lanes)

    def _transform_back(self, products: Block, results: Block, count: Any) -> Any:
        """Whether all are finite. If not, an infinity may have become NaN."""
        check = variable(T.Broadcast(T.float32(0), self._lanes))
        with T.serial(count) as tile, T.serial(self._config.vectors) as vector:
            column = vector * self._lanes
            square = _in_2d(
                _of_products, 4, lambda i, j: products[self._tile_row(4 * i + j, tile), column]
            )
            for (i, j), value in zip(itertools.product(range(2), repeat=2), square, strict=True):
                results[self._result_row(i, tile) + j, column] = value
            assign(check, check + variable(sum(square[1:], square[0])))
        # By its bits, since TVM would negate a comparison as if there were no NaN.
        return T.reinterpret("int32", across_lanes(T.Add, check)) & _EXPONENT != _EXPONENT

    def _convolve_directly(self, first: Any, count: Any, panel: Any, results: Block) -> None:
        tiles = self._new_matrix(_POSITIONS * (self._size + 1))
        self._gather(first, count, tiles, lambda *pixels: pixels)
        results.fill(0.0)
        with T.serial(self._chunks) as chunk:
            start = variable(chunk * _CHUNK)
            taps, depth = self._taps(panel, start), variable(T.min(_CHUNK, self._channels - start))
            with T.serial(count) as tile, T.serial(T.int64(2)) as y, T.serial(T.int64(9)) as tap:
                tap_x, tap_y = unravel(tap, 3)
                rows = [self._tile_row(4 * (y + tap_y) + x + tap_x, tile) for x in range(2)]
                accumulators = RegisterTile(2, self._config.vectors, self._lanes)
                with T.serial(depth) as k:
                    accumulators.add_outer_product(
                        lambda x: tiles.read(rows[x], start + k), taps.buffer, self._tap_row(tap, k)
                    )
                for x, j, vector in accumulators:
                    results.add(self._result_row(y, tile) + x, j, vector)

    def _scatter(self, first: Any, count: Any, panel: Any, results: Block) -> None:
        *_, filters, _, _, height, width = self._conv.sizes
        channel = variable(panel * self._panel)

        def scatter_run(sample: Any, top: Any, left: Any, length: Any, start: Any) -> None:
            with T.serial(T.min(2, height - top)) as i:
                row = variable(self._result_row(i, start))
                self._y.write(
                    lambda pixel, *place: results.read(row + pixel, *place),
                    (sample, top + i, left, channel),
                    variable(T.min(2 * length, width - left)),
                    variable(T.min(self._panel, filters - channel)),
                )

        self._for_runs(first, count, scatter_run)

    def _for_runs(self, first: Any, count: Any, visit: Callable[..., None]) -> None:
        """Call `visit(sample, top, left, tiles, the first's number in the block)` for each row."""
        down, across = (variable(steps(each, 2)) for each in self._conv.sizes[-2:])

        def visit_run(run: Any, begin: Any, end: Any, skipped: Any) -> None:
            row, sample = unravel(run, down)
            visit(sample, *map(variable, (2 * row, 2 * begin, end - begin, begin - skipped)))

        for_runs(first, count, across, visit_run)

    def _new_matrix(self, rows: int) -> Matrix:
        return Matrix(T.alloc_buffer((rows * self._pitch,), "float32"), 0, self._pitch)

    def _tile_row(self, position: Any, tile: Any) -> Any:
        return position * (self._size + 1) + tile

    def _result_row(self, i: Any, tile: Any) -> Any:
        """Of the left pixel in that row of a tile."""
        return 2 * (i * self._size + tile)
