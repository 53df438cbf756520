"""The kernel of `DirectConv`.

A persistent block keeps the patch of the image that one tile reads in shared memory, and fetches
the next patch into registers meanwhile. The order along k is free, as is that of the filters. So a
thread's share of a fragment is one chunk of channels, and its results are neighbouring filters.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

from tvm.tirx.script import builder as T

from tvmops.device import Device
from tvmops.ir.convolution import Convolution
from tvmops.schedules import script
from tvmops.schedules.cuda.gemm.column_epilogue import write_column
from tvmops.schedules.cuda.gemm.direct import CHUNK, STRIP, Block, Variant
from tvmops.schedules.cuda.gemm.planes import Plane
from tvmops.schedules.cuda.primitives import ptx
from tvmops.schedules.cuda.primitives.fast_divmod import FastDivmod, fast_unravel
from tvmops.schedules.cuda.primitives.fragment import RegisterFragment
from tvmops.schedules.cuda.primitives.launch import Launcher
from tvmops.schedules.script import assign, steps, unravel, variable, when, within


def direct_conv(block: Block, device: Device) -> Any:
    def body() -> None:
        launcher, conv = Launcher.for_function(device.capability), _at_any_size(block.variant)
        arrays, sizes = script.flat_arguments(conv.arguments, 16), conv.sizes
        across = steps(sizes.y_width, block.config.strips * STRIP)
        down = steps(sizes.y_height, block.config.rows)
        tiles, grid = sizes.samples * down * across, device.multiprocessors * block.resident
        divisors = FastDivmod.of(across), FastDivmod.of(down)
        shape = T.min(tiles, grid), block.threads, 1, block.resident
        with launcher.pdl_launch(*shape) as (first, thread):
            launcher.wait_for_grid_dependency()
            own, index = _Thread(block, conv, arrays, thread), variable(first)

            def tile_at(index: Any) -> _Tile:
                strip, band, sample = fast_unravel(index, *divisors)
                return _Tile(sample, band * block.config.rows, strip * block.config.strips * STRIP)

            own.fetch_patch(tile_at(index))
            with T.While(index < tiles):
                own.share_patch()
                with when(index + grid < tiles):
                    own.fetch_patch(tile_at(index + grid))
                own.compute(tile_at(index))
                assign(index, index + grid)

    return script.build(body, "cuda")


def _at_any_size(variant: Variant) -> Convolution:
    fixed = {"groups": 1, "channels": variant.channels, "filters": variant.filters}
    return variant.conv.symbolic(lambda name: fixed.get(name) or T.Var(name, "int32"))


class _Tile(NamedTuple):
    sample: Any
    top: Any
    left: Any


class _Chunks:
    """Some chunks of x or of the weight. Nothing waits for their loads until they are packed."""

    def __init__(self, variant: Variant, operand: str, array: Any, size: Any, count: int) -> None:
        self._variant, self._array, (self._height, self._width) = variant, array, size
        self._is_last, self._vector = (
            variant.conv.is_channels_last(operand),
            variant.vector(operand),
        )
        self._loaded = [
            RegisterFragment(variant.conv.dtype, CHUNK // self._vector, self._vector)
            for _ in range(count)
        ]

    def load(self, slot: int, image: Any, y: Any, x: Any, chunk: Any, exists: Any) -> None:
        """An image of the weight is a filter. What does not exist is zeros."""
        channels, loaded, pieces = self._variant.channels, self._loaded[slot], CHUNK // self._vector
        pixels, pixel = self._height * self._width, y * self._width + x
        if self._is_last:
            first, step = (image * pixels + pixel) * (channels // self._vector) + chunk * pieces, 1
        else:
            first, step = (image * channels + chunk * CHUNK) * pixels + pixel, pixels
        first = variable(first)
        for piece in range(pieces):
            loaded.clear(piece)
            if piece * self._vector < channels:
                with when(T.And(exists, chunk * CHUNK + piece * self._vector < channels)):
                    loaded.load(piece, self._array, first + piece * step)

    def packed(self, slot: int) -> RegisterFragment:
        chunk, loaded = RegisterFragment(self._variant.conv.dtype, 1, CHUNK), self._loaded[slot]
        chunk.fill(0, lambda lane: loaded[lane // self._vector][lane % self._vector])
        return chunk


class _Thread:
    def __init__(self, block: Block, conv: Convolution, arrays: dict[str, Any], own: Any) -> None:
        self._block, self._conv, self._arrays, self._thread = block, conv, arrays, own
        self._lanes = block.config.filters // 4  # its own filters
        self._member, self._column, strip, self._slice = unravel(own, 4, STRIP, block.config.strips)
        self._x = variable(strip * STRIP + self._column)  # of its results, in a tile
        self._patch = T.alloc_buffer(
            (block.patch_chunks * CHUNK,), conv.dtype, scope="shared", align=16
        )
        size = conv.sizes.height, conv.sizes.width
        self._fetched = _Chunks(block.variant, "x", arrays["x"], size, block.loads)
        self._weights = [self._load_weights(step) for step in range(block.variant.steps)]
        self._offsets = [self._offset_in_patch(step) for step in range(block.variant.steps)]

    def fetch_patch(self, tile: _Tile) -> None:
        block, conv = self._block, self._conv
        top, left = (
            variable(conv.down.source(tile.top, 0)),
            variable(conv.across.source(tile.left, 0)),
        )
        for slot, index in self._own_chunks():
            chunk, column, row = self._unravel_chunk(index, block.patch[1])
            y, x = variable(top + row), variable(left + column)
            is_inside = T.And(within(y, conv.sizes.height), within(x, conv.sizes.width))
            exists = variable(T.And(is_inside, index < block.patch_chunks))
            self._fetched.load(slot, tile.sample, y, x, chunk, exists)

    def share_patch(self) -> None:
        T.evaluate(T.cuda.cta_sync())
        for slot, index in self._own_chunks():
            with when(index < self._block.patch_chunks):
                self._fetched.packed(slot).store(0, self._patch, index)
        T.evaluate(T.cuda.cta_sync())

    def compute(self, tile: _Tile) -> None:
        sizes, x = self._conv.sizes, variable(tile.left + self._x)
        vector, vectors = self._slice * 4 + self._member, sizes.filters // self._lanes
        exists = variable(T.And(x < sizes.y_width, vector < vectors))
        vector, x = variable(T.min(vector, vectors - 1)), variable(T.min(x, sizes.y_width - 1))
        size = sizes.y_height, sizes.y_width
        result = Plane(self._conv, *size, tile.sample, vector, self._lanes, columns=1)
        rows = self._block.config.rows
        column = (each for top in range(0, rows, 2) for each in self._multiply(top))
        write_column(column, rows, result, self._arrays, tile.top, x, exists)

    def _multiply(self, row: int) -> tuple[list[Any], list[Any]]:
        """Its results in this row of the tile, and in the next."""
        accumulators = [[variable(0.0) for _ in range(4)] for _ in range(self._lanes // 2)]
        for step, weights in enumerate(self._weights):
            upper, lower = (self._read_patch(step, each) for each in (row, row + 1))
            pixels = upper[0], lower[0], upper[1], lower[1]
            for own, filters in zip(accumulators, weights, strict=True):
                ptx.mma_sync(self._conv.dtype, own, pixels, filters)
        first, second = (
            [each[i] for each in accumulators for i in own] for own in ((0, 1), (2, 3))
        )
        return first, second

    def _read_patch(self, step: int, row: int) -> list[Any]:
        """Past the last tap it is zeros, since a zero weight times an infinite pixel is NaN."""
        pitch = self._conv.down.stride * self._block.patch[1] * self._block.variant.chunks
        chunk = RegisterFragment(self._conv.dtype, 1, CHUNK)
        chunk.clear(0)
        with when(self._has_tap(step)):
            chunk.load(0, self._patch, self._offsets[step] + row * pitch)
        return chunk.words(0)

    def _load_weights(self, step: int) -> list[list[Any]]:
        """A fragment for each pair of a thread's filters."""
        conv, pairs = self._conv, range(self._lanes // 2)
        size = conv.down.taps, conv.across.taps
        loaded = _Chunks(self._block.variant, "weight", self._arrays["weight"], size, len(pairs))
        chunk, tap_x, tap_y = self._tap(step)
        lane, owner = unravel(self._column, 2)  # the member that gets this column's results
        for pair in pairs:
            filter_ = (self._slice * 4 + owner) * self._lanes + 2 * pair + lane
            exists = variable(T.And(self._has_tap(step), filter_ < conv.sizes.filters))
            loaded.load(pair, filter_, tap_y, tap_x, chunk, exists)
        return [list(map(variable, loaded.packed(pair).words(0))) for pair in pairs]

    def _offset_in_patch(self, step: int) -> Any:
        """In chunks, for the tile's first row."""
        down, across, (chunk, tap_x, tap_y) = self._conv.down, self._conv.across, self._tap(step)
        y, x = tap_y * down.dilation, self._x * across.stride + tap_x * across.dilation
        return variable((y * self._block.patch[1] + x) * self._block.variant.chunks + chunk)

    def _tap(self, step: int) -> list[Any]:
        return self._unravel_chunk(4 * step + self._member, self._conv.across.taps)

    def _has_tap(self, step: int) -> Any:
        left = self._conv.taps * self._block.variant.chunks - 4 * step
        return self._member < left if left < 4 else T.bool(True)

    def _unravel_chunk(self, index: Any, width: int) -> list[Any]:
        """Which chunk of which column and row."""
        return unravel(index, self._block.variant.chunks, width)

    def _own_chunks(self) -> Iterator[tuple[int, Any]]:
        """Each slot's index in a patch."""
        return (
            (slot, self._thread + slot * self._block.threads) for slot in range(self._block.loads)
        )
