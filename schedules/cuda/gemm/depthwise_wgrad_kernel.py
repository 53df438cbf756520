"""The kernels of `DepthwiseWgrad`.

A thread sums all the taps of a vector of channels, over tiles of dy. Its block adds up the threads
that have the same channels, and a second kernel adds up the blocks.
"""

import functools
import itertools
from typing import Any

from tvm.tirx.script import builder as T

from tvmops.ir.convolution import ConvolutionPass
from tvmops.ir.formula import State
from tvmops.schedules import script
from tvmops.schedules.cuda.gemm.depthwise_wgrad import THREADS, Config, Grid
from tvmops.schedules.cuda.gemm.planes import Plane, at_any_size, readers
from tvmops.schedules.cuda.primitives.lanes import Lanes
from tvmops.schedules.cuda.primitives.launch import Launcher
from tvmops.schedules.cuda.primitives.reduction_group import ReductionGroup
from tvmops.schedules.implicit_gemm import traversals
from tvmops.schedules.script import assign, divide, steps, store, unravel, variable, when

_PITCH = THREADS + 1  # in shared memory, so that neighbouring taps are in different banks
_SUMS_AT_ONCE = 50  # of a thread, that pass through shared memory together
_JOINING_THREADS, _JOINED = 256, 8  # a block of the second kernel takes one sector of each split
_LOADS_IN_FLIGHT = 8


def depthwise_wgrad(config: Config, variant: ConvolutionPass, capability: int) -> Any:
    def body() -> None:
        launcher, conv = Launcher.for_function(capability), at_any_size(variant)
        splits, slices, lanes = (T.Var(name, "int32") for name in Grid._fields)
        grid = Grid(splits, slices, lanes if conv.channels_last else 1)
        partials = grid.partials(config.vector * conv.taps)
        arrays = script.flat_arguments((*conv.arguments, partials), 16)
        with launcher.kernel(splits * slices, THREADS, registers=config.registers) as (
            block,
            thread,
        ):
            accumulators = _accumulate(config, conv, arrays, grid, block, thread)
            _sum_threads(accumulators, arrays["partials"], grid.lanes, block, thread)
        weights, per_split = conv.outputs[0].size, slices * grid.lanes * partials.shape[-1]
        with launcher.kernel(steps(weights, _JOINED), _JOINING_THREADS) as (block, thread):
            _sum_splits(arrays, splits, per_split, weights, block, thread)

    return script.build(body, "cuda")


def _accumulate(
    config: Config,
    conv: ConvolutionPass,
    arrays: dict[str, Any],
    grid: Grid,
    block: Any,
    thread: Any,
) -> list[Any]:
    """By channel and tap."""
    sizes, accumulators = conv.sizes, [variable(0.0) for _ in range(config.vector * conv.taps)]
    (slice_, split), (lane, peer) = unravel(block, grid.slices), unravel(thread, grid.lanes)
    vector, peers = variable(slice_ * grid.lanes + lane), variable(divide(THREADS, grid.lanes))
    strips = variable(divide(sizes.y_width, config.columns))
    bands = variable(divide(sizes.y_height, config.rows))
    tile, tiles = variable(split * peers + peer), variable(sizes.samples * bands * strips)
    is_working = T.And(peer < peers, vector * config.vector < sizes.groups)
    with when(is_working), T.While(tile < tiles):
        strip, band, sample = unravel(tile, strips, bands)
        plane = functools.partial(
            Plane,
            conv,
            sample=sample,
            vector=vector,
            channels=config.vector,
            columns=config.columns,
        )
        x, dy = plane(sizes.height, sizes.width), plane(sizes.y_height, sizes.y_width)
        top, left = band * config.rows, strip * (config.columns // dy.pixels)
        _add_tile(accumulators, config, arrays, x, dy, top, left)
        assign(tile, tile + grid.splits * peers)
    return accumulators


def _add_tile(
    accumulators: list[Any],
    config: Config,
    arrays: dict[str, Any],
    x: Plane,
    dy: Plane,
    top: Any,
    left: Any,
) -> None:
    conv, (down, across) = x.conv, traversals(x.conv)
    tile = [
        dict(dy.read_row(arrays["dy"], top + row, left, range(config.columns), is_inside=True))
        for row in range(config.rows)
    ]
    in_row = readers(across, config.columns)
    for below, in_column in readers(down, config.rows).items():
        y = top * down.stride + below
        for shift, pixel in x.read_row(arrays["x"], y, left * across.stride, in_row):
            for (row, tap_y), (column, tap_x), (lane, value) in itertools.product(
                in_column, in_row[shift], enumerate(pixel)
            ):
                total = accumulators[lane * conv.taps + tap_y * conv.across.taps + tap_x]
                assign(total, total + value * tile[row][column][lane])


def _sum_threads(
    accumulators: list[Any], partials: Any, lanes: Any, block: Any, thread: Any
) -> None:
    """Through shared memory, since the threads with the same channels are any distance apart."""
    count, peers = len(accumulators), variable(divide(THREADS, lanes))
    shared = T.alloc_buffer((min(count, _SUMS_AT_ONCE) * _PITCH,), "float32", scope="shared")
    for first in range(0, count, _SUMS_AT_ONCE):
        some = accumulators[first : first + _SUMS_AT_ONCE]
        if first:
            T.evaluate(T.cuda.cta_sync())
        for position, value in enumerate(some):
            store(shared, position * _PITCH + thread, value)
        T.evaluate(T.cuda.cta_sync())
        own = variable(thread)
        with T.While(own < lanes * len(some)):
            (position, lane), total = unravel(own, len(some)), variable(0.0)
            with T.serial(peers) as peer:
                assign(total, total + shared[position * _PITCH + peer * lanes + lane])
            store(partials, (block * lanes + lane) * count + first + position, total)
            assign(own, own + THREADS)


def _sum_splits(
    arrays: dict[str, Any], splits: Any, per_split: Any, weights: Any, block: Any, thread: Any
) -> None:
    (lane, peer), peers = unravel(thread, _JOINED), _JOINING_THREADS // _JOINED
    own = variable(block * _JOINED + lane)
    column = variable(T.min(own, weights - 1))
    group = ReductionGroup(thread, _JOINING_THREADS, mask=_JOINING_THREADS - _JOINED)

    def sweep(visit: Any) -> None:
        with (
            T.serial(steps(splits, peers * _LOADS_IN_FLIGHT)) as turn,
            T.unroll(_LOADS_IN_FLIGHT) as step,
        ):
            split = variable((turn * _LOADS_IN_FLIGHT + step) * peers + peer)
            value = variable(arrays["partials"][T.min(split, splits - 1) * per_split + column])
            visit(split < splits, 1, (Lanes([value]),))

    def write(state: State) -> None:
        with when(T.And(group.is_leader, own < weights)):
            store(arrays["dweight"], own, state[0].values[0])

    group.reduce(lambda members: members.sum(lambda value: value), sweep, write, for_everyone=False)
