"""The steps of every product on tensor cores: stage the factors, multiply, add the parts.

An architecture supplies the main loop. It learns here which tile a block has and what each step
multiplies, and hands its sums to an `Epilogue`.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from tvm.tirx.script import builder as T

from tvmops.schedules import script
from tvmops.schedules.cuda import float_planes
from tvmops.schedules.cuda.blocks import Launcher
from tvmops.schedules.cuda.cluster_sum import ClusterSum
from tvmops.schedules.cuda.epilogue import Destination
from tvmops.schedules.cuda.staging import Copy, Source, stage
from tvmops.schedules.cuda.strided import Factor, Result, StridedProduct
from tvmops.schedules.cuda.tensor_cores import (
    VECTOR,
    Tiled,
    Variant,
    has_parts,
    joined_blocks,
    joining_bytes,
)
from tvmops.schedules.cuda.vectors import Vectors
from tvmops.schedules.script import assign, divide, narrow, steps, unravel, variable, when
from tvmops.schedules.strided_operands import kernel_arguments, stride_symbols

_ADDING_THREADS = 128


class Tile(NamedTuple):
    part: Any
    batch: Any
    top: Any
    left: Any


class Step(NamedTuple):
    """What one factor gives to one step of the main loop."""

    batch: Any
    tap: Any
    k: Any


class Grid(NamedTuple):
    """The result in tiles. Neighbours walk down `group` of them first, to share L2."""

    tile_m: int
    tile_n: int
    group: int


class ProductKernel:
    """Making one declares the function's arguments."""

    def __init__(self, variant: Variant, config: Tiled, tile_k: int, capability: int) -> None:
        self.variant, self._split, self._tile_k = variant, config.split, tile_k
        self._config, self._has_parts = config, has_parts(config)
        self.launcher = Launcher.for_function(capability)
        sizes = variant.product.symbols(script.symbol)
        strides = stride_symbols(script.symbol) if variant.is_strided else None
        self._problem = problem = StridedProduct.of(variant.product, sizes, strides)
        pitches = {
            each.name: script.symbol(f"{each.name}_pitch") for each in (problem.a, problem.b)
        }
        workspaces = variant.workspaces(problem, config, lambda factor: pitches[factor.name])
        operands = variant.product.operands(sizes)
        arguments = kernel_arguments(operands, workspaces, strides, script.symbol)
        arrays = script.flat_arguments(arguments, 16)

        def source(factor: Factor, ends_mid_vector: bool = False) -> Source:
            return Source(factor, arrays[factor.name], ends_mid_vector)

        self._copies, sources = [], []
        for factor, vector, is_staged in zip(
            (problem.a, problem.b), variant.vectors, variant.staged, strict=True
        ):
            if is_staged:
                sources.append(source(factor.staged(pitches[factor.name])))
                self._copies.append(Copy(source(factor), sources[-1], vector))
            else:
                sources.append(source(factor, ends_mid_vector=vector < VECTOR))
        self.a, self.b = sources

        self._batch, m, n, k = map(narrow, problem.gemm)
        epilogue = variant.product, arrays.get("bias")
        self._y = Destination(arrays["y"], problem.y, m, n, variant.y_vector, *epilogue)
        #: Where the main loop's sums go.
        self.destination = self._y
        if self._has_parts:
            parts = Result(problem.gemm.m * problem.gemm.n, problem.gemm.n, problem.gemm.n)
            self.destination = Destination(arrays["parts"], parts, m, n, variant.y_vector)
        # The last part may run past k, where both factors read as zero.
        self._steps_per_pair = steps(steps(k, tile_k) * problem.taps, config.split)
        self.steps = self._steps_per_pair * (len(float_planes.PAIRS) if variant.planes > 1 else 1)

    def emit(self, main_loop: Callable[[], None]) -> None:
        if self._copies:
            stage(self.launcher, self._copies)
        main_loop()
        if self._has_parts:
            self._add_parts()

    def count_tiles(self, grid: Grid) -> Any:
        rows, columns = self._extents(grid)
        return rows * columns * self._batch * self._split

    def tile(self, grid: Grid, number: Any) -> Tile:
        rows, columns = self._extents(grid)
        part, within, batch = unravel(number, self._split, rows * columns)
        within_group, group = unravel(within, grid.group * columns)
        row, column = unravel(within_group, T.min(grid.group, rows - group * grid.group))
        top = variable((group * grid.group + row) * grid.tile_m)
        return Tile(part, batch, top, variable(column * grid.tile_n))

    def walk(self, tile: Tile) -> Callable[[], tuple[Step, Step]]:
        """A function that gives the tile's next step, of A and of B, each time that it runs."""
        count = variable(self._steps_per_pair)
        end = variable((tile.part + 1) * count)
        position, pair = variable(end - count), variable(T.int32(0))

        def next_step() -> tuple[Step, Step]:
            tap, chunk = unravel(variable(position), self._problem.taps)
            planes, k = [0, 0], chunk * self._tile_k
            assign(position, position + 1)
            if self.variant.planes > 1:
                planes = [variable(plane) for plane in float_planes.planes_of(pair)]
                with when(position == end):
                    assign(position, end - count)
                    assign(pair, pair + 1)
            a, b = self.a.plane(planes[0], tile.batch), self.b.plane(planes[1], tile.batch)
            return Step(a, tap, k), Step(b, tap, k)

        return next_step

    def accumulate(self, sums: Any, multiply: Callable[[Any], None]) -> Any:
        """A tile's totals, where `multiply(n)` leaves the sum of its next n steps in `sums`."""
        if self.variant.planes > 1:
            return float_planes.accumulate(sums, self._steps_per_pair, self._tile_k, multiply)
        multiply(self.steps)
        return sums

    def cluster_sum(self, shared: Any, threads: int) -> ClusterSum:
        """At the end of the block's shared memory."""
        config = self._config
        offset = int(shared.shape[0]) - joining_bytes(config) // 2
        size = config.tile_m * config.tile_n // threads
        return ClusterSum(shared, offset, joined_blocks(config), threads, size)

    def stack_of(self, tile: Tile) -> Any:
        """The tile's matrix in the destination."""
        return tile.part * self._batch + tile.batch if self._has_parts else tile.batch

    def _extents(self, grid: Grid) -> tuple[Any, Any]:
        return steps(self._y.rows, grid.tile_m), steps(self._y.columns, grid.tile_n)

    def _add_parts(self) -> None:
        y, width = self._y, min(4, self._y.vector)
        vectors = self._batch * y.rows * divide(y.columns, width)
        blocks = steps(vectors, _ADDING_THREADS)
        with self.launcher.early_kernel(blocks, _ADDING_THREADS) as (block, thread):
            own = variable(block * _ADDING_THREADS + thread)
            column, row, batch = unravel(own * width, y.columns, y.rows)
            target = variable(y.row_start(batch, row) + y.along_row(column))
            self.launcher.await_inputs()
            with when(own < vectors):
                parts = Vectors("float32", self._split, width)
                result = Vectors(y.array.dtype, 1, width)
                for part in range(self._split):
                    parts.load(part, self.destination.array, part * vectors + own)

                def finished(lane: int) -> Any:
                    total = sum(parts[part][lane] for part in range(self._split))
                    return y.finish(total, lambda: y.bias_at(batch, row, column + lane))

                result.fill(0, finished)
                result.store(0, y.array, divide(target, width))
