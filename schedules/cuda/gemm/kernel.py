"""The steps of every GEMM on tensor cores: stage the operands, multiply, reduce a split-K.

An architecture supplies the main loop. It learns here which tile a block has and what each step
multiplies, and hands its accumulators to an `Epilogue`.
"""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from tvm.tirx.script import builder as T

from tvmops.ir.convolution import WeightGradient
from tvmops.schedules import script
from tvmops.schedules.cuda.gemm.cluster_split_k import ClusterSplitK
from tvmops.schedules.cuda.gemm.destination import Destination, Phase, PhaseDestination
from tvmops.schedules.cuda.gemm.fold import Fold
from tvmops.schedules.cuda.gemm.k_loop import KLoop, KLoopOfPhase, KLoopOfRuns, Tile
from tvmops.schedules.cuda.gemm.source import Source, WgradIm2col, Windows
from tvmops.schedules.cuda.gemm.split_k import gather_splits, reduce_splits
from tvmops.schedules.cuda.gemm.staging import Copy, Staging, stage
from tvmops.schedules.cuda.gemm.subtiles import PreloadedSubtiles, StoredSubtiles
from tvmops.schedules.cuda.gemm.tensor_cores import split_k_cluster, split_k_shared_bytes
from tvmops.schedules.cuda.gemm.variant import Tiled, Variant
from tvmops.schedules.cuda.primitives.fast_divmod import FastDivmod
from tvmops.schedules.cuda.primitives.launch import Launcher
from tvmops.schedules.epilogue_inputs import epilogue_inputs, hoisted_inputs
from tvmops.schedules.hoisting import hoist
from tvmops.schedules.implicit_gemm import Operand, Result
from tvmops.schedules.script import narrow, steps, unravel, variable


class TileScheduler(NamedTuple):
    """The result in tiles. Neighbours walk down `group` of them first, to share L2."""

    tile_m: int
    tile_n: int
    group: int


class GemmKernel:
    """Making one declares the function's arguments. `tile_k` counts half-precision elements."""

    def __init__(self, variant: Variant, config: Tiled, tile_k: int, capability: int) -> None:
        self.variant, self._config, self._tile_k = variant, config, tile_k // variant.halves
        self.capability, self.launcher = capability, Launcher.for_function(capability)
        self._problem = problem = variant.problem.symbolic(script.symbol)
        self.gemm = gemm = variant.lowering.gemm(problem)
        pitches = {each.name: script.symbol(f"{each.name}_pitch") for each in (gemm.a, gemm.b)}
        splits = script.symbol("splits") if variant.is_wgrad else config.split
        workspaces = variant.workspaces(problem, config, lambda each: pitches[each.name], splits)
        arguments = *problem.arguments, *workspaces
        arrays = script.flat_arguments(arguments, 16, integers=problem.integers)

        self._copies: list[Staging] = []
        self.a, self.b = (
            self._source(side, operand, arrays, pitches[operand.name])
            for side, operand in enumerate((gemm.a, gemm.b))
        )
        if isinstance(problem, WeightGradient) and self.b.operand.images:
            im2col = WgradIm2col(self.b.operand, variant.lowering.tap_columns(problem))
            self.b = replace(self.b, wgrad_im2col=im2col)
        self._phases = Windows(gemm.im2col) if gemm.phases > 1 else None
        chunks = steps(gemm.a.sizes.column, self._tile_k)
        self._chunks_of_run = FastDivmod.of(chunks) if self.a.operand.has_runs else None
        self._splits, (self._batch, self._m, self._n) = narrow(splits), map(narrow, gemm.sizes[:3])
        hoisted = hoist(problem.fusion)
        inputs = hoisted_inputs(hoisted, epilogue_inputs(problem, arrays, narrow, gemm.axes))
        y, (rows, columns) = arrays[problem.result], map(narrow, self._result_shape)
        self._y = Destination(y, gemm.y, rows, columns, variant.y_vector, hoisted.fusion, inputs)
        #: Where the main loop's accumulators go.
        self.destination = self._y
        if variant.has_split_k_workspace(config):
            layout = Result.compact(gemm.sizes.m, gemm.sizes.n)
            vector = 4 if variant.is_wgrad else min(4, variant.y_vector)
            self.destination = Destination(arrays["partials"], layout, self._m, self._n, vector)

    def emit(self, main_loop: Callable[[], None]) -> None:
        if self._copies:
            stage(self.launcher, self._copies)
        main_loop()
        sums = self.launcher, self.destination, self._y, self._batch, self._splits
        if self.variant.is_wgrad:
            gather_splits(*sums, self._partial_column)
        elif self.variant.has_split_k_workspace(self._config):
            reduce_splits(*sums)

    def allocate_shared(self, size: int, alignment: int) -> Any:
        """Of `size` bytes. Whatever it holds, it is addressed in half-precision elements."""
        dtype = self.variant.dtype if self.variant.halves == 1 else "float16"
        return T.alloc_buffer((size // 2,), dtype, scope="shared.dyn", align=alignment)

    def count_tiles(self, scheduler: TileScheduler) -> Any:
        rows, columns = self._extents(scheduler)
        return rows * columns * self._batch * self._splits * self.gemm.phases

    def tile(self, scheduler: TileScheduler, number: Any) -> Tile:
        """The phases of the same pixels are neighbours, since they share cache lines."""
        (rows, columns), phase = self._extents(scheduler), None
        split, number = unravel(number, self._splits)
        if self._phases:
            down, across = self._phases.down.window, self._phases.across.window
            x, y, number = unravel(number, across.stride, down.stride)
            phase = y, x
        within, batch = unravel(number, rows * columns)
        within_group, group = unravel(within, scheduler.group * columns)
        row, column = unravel(within_group, T.min(scheduler.group, rows - group * scheduler.group))
        top = variable((group * scheduler.group + row) * scheduler.tile_m)
        return Tile(split, batch, top, variable(column * scheduler.tile_n), phase)

    def k_loop(self, tile: Tile) -> KLoop:
        loop = self.gemm, (self.a, self.b), tile, self._tile_k, self._splits
        if self._chunks_of_run:
            return KLoopOfRuns(self._chunks_of_run, *loop)
        return KLoopOfPhase(*loop) if tile.phase else KLoop(*loop)

    def destination_of(self, tile: Tile) -> Destination:
        if not (self._phases and tile.phase):
            return self.destination
        phase = Phase(self._phases, *tile.phase, is_along_rows=bool(self.gemm.a.images))
        return PhaseDestination.of(self.destination, phase)

    @property
    def stacks(self) -> Any:
        """The matrices of the destination."""
        has_partials = self.variant.has_split_k_workspace(self._config)
        return self.gemm.sizes.batch * (self._splits if has_partials else 1)

    def stack_of(self, tile: Tile) -> Any:
        """The tile's matrix in the destination."""
        if self.variant.has_split_k_workspace(self._config):
            return tile.split * self._batch + tile.batch
        return tile.batch

    @property
    def has_subtiles(self) -> bool:
        """If not, results leave straight from the accumulators."""
        return bool(self.destination.array.dtype != "float32" or self.variant.is_for_training)

    def for_subtiles(self, shared: Any) -> Any:
        """Shared memory as an array of the destination's dtype."""
        if not self.has_subtiles or self.destination.array.dtype != "float32":
            return shared
        size = int(shared.shape[0]) // 2
        return T.decl_buffer((size,), "float32", data=shared.data, scope="shared.dyn")

    def stored_subtiles(
        self, shared: Any, start: Any, width: int, y: Destination, lane: Any
    ) -> StoredSubtiles:
        kind = PreloadedSubtiles if self.variant.is_for_training else StoredSubtiles
        return kind(shared, start, width, y, lane)

    def cluster_split_k(self, shared: Any, threads: int) -> ClusterSplitK:
        """At the end of the block's shared memory."""
        config = self._config
        offset = int(shared.shape[0]) - split_k_shared_bytes(config) // 2
        size = config.tile_m * config.tile_n // threads
        return ClusterSplitK(shared, offset, split_k_cluster(config), threads, size)

    def _source(self, side: int, operand: Operand, arrays: Mapping[str, Any], pitch: Any) -> Source:
        """What the main loop reads of an operand. Any copy that it needs joins the others."""
        variant, problem, lowering = self.variant, self._problem, self.variant.lowering
        own, vector = Source(operand, arrays[operand.name]), variant.vectors[side]
        if not variant.staged[side]:
            return replace(own, ends_mid_vector=vector < variant.vector)
        staged = lowering.staged(problem, operand, variant.terms, pitch).operand
        copy = Source(staged, arrays[staged.name], variant.terms)
        if folded := lowering.folded(problem, operand):
            self._copies.append(Fold(own, copy, folded))
        else:
            self._copies.append(Copy.of(own, copy, vector, variant.is_for_training))
        return copy

    @property
    def _result_shape(self) -> tuple[Any, Any]:
        """With every phase's pixels, and with no padding between a wgrad's taps."""
        is_whole = self.gemm.phases == 1 and not self.variant.is_wgrad
        sizes = self.gemm.sizes if is_whole else self._problem.gemm_sizes
        return sizes.m, sizes.n

    def _extents(self, scheduler: TileScheduler) -> tuple[Any, Any]:
        return steps(self._m, scheduler.tile_m), steps(self._n, scheduler.tile_n)

    def _partial_column(self, column: Any) -> Any:
        """Where a wgrad's main loop leaves a column of the result."""
        conv = self._problem
        assert isinstance(conv, WeightGradient)
        if conv.channels_last:
            channel, tap = unravel(column, narrow(conv.sizes.channels))
        else:
            tap, channel = unravel(column, conv.taps)
        return narrow(self.variant.lowering.column_of(conv, tap, channel))
