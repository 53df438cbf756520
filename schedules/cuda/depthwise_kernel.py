"""The kernel of `Depthwise`. A thread sums a column of results, which share their pixels."""

import functools
import itertools
from typing import Any

from tvm.tirx.script import builder as T

from tvmops.ops.convolution import Convolution, ConvSizes
from tvmops.schedules import script
from tvmops.schedules.cuda.activation import activate
from tvmops.schedules.cuda.blocks import Launcher
from tvmops.schedules.cuda.depthwise import Config
from tvmops.schedules.cuda.vectors import Vectors
from tvmops.schedules.script import assign, divide, steps, unravel, variable, when, widen, within

_THREADS = 128


def depthwise(config: Config, conv: Convolution, capability: int) -> Any:
    def body() -> None:
        launcher = Launcher.for_function(capability)
        sizes = conv.symbols(lambda name: T.Var(name, "int32"))._replace(channels=1, filters=1)
        arrays = script.flat_arguments(conv.operands(sizes), 16)
        vectors, bands = divide(sizes.groups, config.vector), steps(sizes.y_height, config.rows)
        # From the innermost, so that neighbouring threads read neighbouring memory.
        extents = {"vector": vectors, "column": sizes.y_width, "band": bands}
        order = ["vector", "column", "band"] if conv.channels_last else ["column", "band", "vector"]
        count = sizes.samples * vectors * sizes.y_width * bands
        with launcher.kernel(steps(count, _THREADS), _THREADS) as (block, thread):
            own = variable(block * _THREADS + thread)
            with when(own < count):
                indices = unravel(own, *map(extents.get, order))
                place = dict(zip([*order, "sample"], indices, strict=True))
                _sum_column(config, conv, sizes, arrays, **place)

    return script.build(body, "cuda")


def _sum_column(
    config: Config,
    conv: Convolution,
    sizes: ConvSizes,
    arrays: dict[str, Any],
    sample: Any,
    vector: Any,
    band: Any,
    column: Any,
) -> None:
    width, top, vectors = config.vector, band * config.rows, divide(sizes.groups, config.vector)

    def offset(image: tuple[Any, Any], y: Any, x: Any) -> Any:
        """In whole vectors."""
        axes = zip(
            conv.image(0, vectors, 1, *image), conv.image(sample, vector, 0, y, x), strict=True
        )
        return functools.reduce(lambda total, axis: total * axis[0] + axis[1], axes, 0)

    # A vector of channels has its filters side by side.
    filters = Vectors(conv.dtype, conv.taps, width)
    for step in range(conv.taps):
        filters.load(step, arrays["weight"], vector * conv.taps + step)
    weights = [variable(each) for step in range(conv.taps) for each in filters.widened(step)]
    sums = [[variable(0.0) for _ in range(width)] for _ in range(config.rows)]

    users: dict[int, list[tuple[int, int]]] = {}
    for row, tap_y in itertools.product(range(config.rows), range(conv.down.taps)):
        users.setdefault(conv.down.source(row, tap_y), []).append((row, tap_y))
    for below, tap_x in itertools.product(sorted(users), range(conv.across.taps)):
        y, x = top * conv.down.stride + below, conv.across.source(column, tap_x)
        pixel = Vectors(conv.dtype, 1, width)
        pixel.clear(0)
        with when(T.And(within(y, sizes.height), within(x, sizes.width))):
            pixel.load(0, arrays["x"], offset((sizes.height, sizes.width), y, x))
        for (row, tap_y), (lane, value) in itertools.product(
            users[below], enumerate(pixel.widened(0))
        ):
            weight = weights[lane * conv.taps + tap_y * conv.across.taps + tap_x]
            assign(sums[row][lane], sums[row][lane] + value * weight)

    bias = [
        variable(widen(arrays["bias"][vector * width + lane])) if conv.has_bias else 0.0
        for lane in range(width)
    ]
    for row, totals in enumerate(sums):
        result = Vectors(conv.dtype, 1, width)
        values = [activate(conv, total + each) for total, each in zip(totals, bias, strict=True)]
        result.fill(0, values.__getitem__)
        with when(top + row < sizes.y_height):
            result.store(0, arrays["y"], offset((sizes.y_height, sizes.y_width), top + row, column))
