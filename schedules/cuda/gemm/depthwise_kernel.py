"""The kernel of `Depthwise`. A thread sums a tile of results, which share their pixels."""

import functools
import itertools
from typing import Any

from tvmops.ir.convolution import ConvolutionPass
from tvmops.schedules import script
from tvmops.schedules.cuda.gemm.column_epilogue import write_column
from tvmops.schedules.cuda.gemm.depthwise import Config
from tvmops.schedules.cuda.gemm.planes import Plane, at_any_size, readers
from tvmops.schedules.cuda.primitives.fragment import RegisterFragment
from tvmops.schedules.cuda.primitives.launch import Launcher
from tvmops.schedules.implicit_gemm import traversals
from tvmops.schedules.script import assign, divide, steps, unravel, variable, when

_THREADS = 128

#: By row, column and channel.
Tile = list[list[list[Any]]]


def depthwise(config: Config, variant: ConvolutionPass, capability: int) -> Any:
    def body() -> None:
        launcher, conv = Launcher.for_function(capability), at_any_size(variant)
        arrays, (down, across) = script.flat_arguments(conv.arguments, 16), traversals(conv)
        vectors, bands = divide(conv.sizes.groups, config.vector), steps(down.windows, config.rows)
        strips = steps(across.windows, config.columns) if config.columns > 1 else across.windows
        # From the innermost, so that neighbouring threads read neighbouring memory.
        extents = {"vector": vectors, "strip": strips, "band": bands}
        order = ["vector", "strip", "band"] if conv.channels_last else ["strip", "band", "vector"]
        count = conv.sizes.samples * vectors * strips * bands
        with launcher.kernel(steps(count, _THREADS), _THREADS) as (block, thread):
            own = variable(block * _THREADS + thread)
            with when(own < count):
                indices = unravel(own, *map(extents.get, order))
                place = dict(zip([*order, "sample"], indices, strict=True))
                _compute_tile(config, conv, arrays, **place)

    return script.build(body, "cuda")


def _compute_tile(
    config: Config,
    conv: ConvolutionPass,
    arrays: dict[str, Any],
    sample: Any,
    vector: Any,
    band: Any,
    strip: Any,
) -> None:
    down, across = traversals(conv)
    plane = functools.partial(
        Plane, conv, sample=sample, vector=vector, channels=config.vector, columns=config.columns
    )
    source, result = plane(down.size, across.size), plane(*conv.image_of(conv.domain))
    top, left = band * config.rows, strip * (config.columns // source.pixels)
    tile = _accumulate(config, source, arrays, top * down.stride, left * across.stride)
    _write(tile, result, arrays, top * len(down.phases), left * len(across.phases))


def _accumulate(config: Config, source: Plane, arrays: dict[str, Any], top: Any, left: Any) -> Tile:
    conv, (down, across) = source.conv, traversals(source.conv)
    # A vector of channels has its filters side by side.
    filters = RegisterFragment(conv.dtype, conv.taps, config.vector)
    for step in range(conv.taps):
        filters.load(step, arrays["weight"], source.vector * conv.taps + step)
    weights = [variable(each) for step in range(conv.taps) for each in filters.widened(step)]
    rows, columns = config.rows * len(down.phases), config.columns * len(across.phases)
    tile = [
        [[variable(0.0) for _ in range(config.vector)] for _ in range(columns)] for _ in range(rows)
    ]

    images, in_row = arrays[conv.operands[0].name], readers(across, config.columns)
    for below, in_column in readers(down, config.rows).items():
        for shift, pixel in source.read_row(images, top + below, left, in_row):
            for (row, tap_y), (column, tap_x), (lane, value) in itertools.product(
                in_column, in_row[shift], enumerate(pixel)
            ):
                weight = weights[lane * conv.taps + tap_y * conv.across.taps + tap_x]
                assign(tile[row][column][lane], tile[row][column][lane] + value * weight)
    return tile


def _write(tile: Tile, result: Plane, arrays: dict[str, Any], top: Any, left: Any) -> None:
    """A column of accesses at a time. The first is always inside the image."""
    first, *others = (
        [list(itertools.chain(*row[start : start + result.pixels])) for row in tile]
        for start in range(0, len(tile[0]), result.pixels)
    )
    write_column(first, len(tile), result, arrays, top, left)
    for step, column in enumerate(others, 1):
        with when(left + step < result.accesses):
            write_column(column, len(tile), result, arrays, top, left + step)
