"""The main loop and the epilogue of `FmaGemm`.

Two double buffers run at once: global memory to shared memory, one k tile ahead, and shared memory
to registers, one k ahead.
"""

import itertools
from typing import Any

from tvm.tirx.script import builder as T

from tvmops.schedules import script
from tvmops.schedules.cuda.gemm.destination import Destination
from tvmops.schedules.cuda.gemm.fma_layout import (
    LANES_M,
    LANES_N,
    Config,
    Piece,
    ThreadMap,
    Variant,
    pieces,
)
from tvmops.schedules.cuda.gemm.fma_operands import Im2col, Matrices, TileCopy
from tvmops.schedules.cuda.gemm.split_k import reduce_splits
from tvmops.schedules.cuda.primitives import ptx
from tvmops.schedules.cuda.primitives.fragment import RegisterFragment
from tvmops.schedules.cuda.primitives.launch import Launcher
from tvmops.schedules.epilogue_inputs import epilogue_inputs, hoisted_inputs
from tvmops.schedules.hoisting import hoist
from tvmops.schedules.implicit_gemm import ImplicitGemm, Result
from tvmops.schedules.script import assign, divide, narrow, steps, store, unravel, variable, when


def fma_gemm(config: Config, variant: Variant, capability: int) -> Any:
    def body() -> None:
        launcher, problem = (
            Launcher.for_function(capability),
            variant.problem.symbolic(script.symbol),
        )
        arguments = *problem.arguments, *config.workspaces(problem)
        arrays = script.flat_arguments(arguments, 16, integers=problem.integers)
        gemm, (batches, m, n, k) = ImplicitGemm.of(problem), map(narrow, problem.gemm_sizes)
        a, b = (
            (Im2col if loads.is_im2col else Matrices)(operand, arrays[operand.name], loads)
            for operand, loads in ((gemm.a, variant.a), (gemm.b, variant.b))
        )
        hoisted = hoist(problem.fusion)
        inputs = hoisted_inputs(hoisted, epilogue_inputs(problem, arrays, narrow))
        y = Destination(arrays["y"], gemm.y, m, n, variant.y_vector, hoisted.fusion, inputs)
        destination = y
        if config.split > 1:
            layout = Result.compact(gemm.sizes.m, gemm.sizes.n)
            destination = Destination(arrays["partials"], layout, m, n, variant.y_vector)

        rows, columns = steps(m, config.tile_m), steps(n, config.tile_n)
        blocks = config.split * batches * rows * columns
        shape = blocks, config.threads, 1, config.resident, config.shared_bytes
        with launcher.pdl_launch(*shape) as (number, thread):
            column, row, stack = unravel(number, columns, rows)
            batch, split = unravel(stack, batches) if config.split > 1 else (stack, 0)
            top, left = row * config.tile_m, column * config.tile_n
            a_map, b_map = variant.thread_maps(config)
            copies = (
                TileCopy(a, a_map, thread, batch, top, m),
                TileCopy(b, b_map, thread, batch, left, n),
            )
            block = _Block(config, (a_map, b_map), thread)
            launcher.wait_for_grid_dependency()
            block.accumulate(copies, split, k)
            block.write(destination, stack, top, left)
        if config.split > 1:
            reduce_splits(launcher, destination, y, batches, config.split)

    return script.build(body, "cuda")


class _Fragments:
    """A thread's elements of one operand, for two values of k."""

    def __init__(self, thread_map: ThreadMap, length: int, position: Any, first_k: Any) -> None:
        self._map, self._threads = thread_map, thread_map.extent // length
        row = thread_map.row_start(first_k)
        self._own = {size: variable(row // size + position) for _, size in pieces(length)}
        self._pieces = {each: RegisterFragment("float32", 2, each.size) for each in pieces(length)}

    def __getitem__(self, k: Any) -> list[Any]:
        return [value for registers in self._pieces.values() for value in registers[k % 2]]

    def load(self, shared: Any, stage: Any, k: Any) -> None:
        for (first, size), registers in self._pieces.items():
            own = stage // size + self._own[size]
            further = (self._map.row_start(k) + first * self._threads) // size
            registers.load(k % 2, shared, own + further)


class _Block:
    def __init__(self, config: Config, maps: tuple[ThreadMap, ThreadMap], thread: Any) -> None:
        self._config, self._thread = config, thread
        size = config.shared_bytes // 4
        self._shared = T.alloc_buffer((size,), "float32", scope="shared.dyn", align=16)
        warps = config.threads_n // LANES_N, config.threads_m // LANES_M
        # In Z-order, a pair of lanes shares each vector, and a load then takes half as many passes.
        odd, lane_n, half, warp_n, warp_m, self._slice = unravel(thread, 2, LANES_N, 2, *warps)
        self._row = variable(warp_m * LANES_M + 2 * half + odd)
        self._column = variable(warp_n * LANES_N + lane_n)
        first_k = self._slice * config.slice_k
        self._a = _Fragments(maps[0], config.thread_m, self._row, first_k)
        self._b = _Fragments(maps[1], config.thread_n, self._column, first_k)
        self._accumulators = script.private_array(config.accumulators)
        self._stage = variable(T.int32(0))

    def accumulate(self, copies: tuple[TileCopy, TileCopy], split: Any, k: Any) -> None:
        config, last = self._config, self._config.slice_k - 1
        k_tiles = steps(k, config.tile_k)
        first_tile = variable(divide(k_tiles * split, config.split))
        last_tile = variable(divide(k_tiles * (split + 1), config.split) - 1)

        def load(k_tile: Any, end: Any = None) -> None:
            for each in copies:
                each.load(variable(k_tile * config.tile_k), end)

        # The last k tile may be partial. It goes first, so that the loop's loads need no masks.
        load(last_tile, end=k)
        with T.unroll(config.accumulators) as i:
            store(self._accumulators, i, 0.0)
        self._store_stage(copies)
        load(first_tile, end=k)
        self._await_stage()
        with T.serial(last_tile - first_tile, unroll=False) as step:
            self._multiply_all_but_last()
            assign(self._stage, 1 - self._stage)
            self._store_stage(copies)
            # After the barrier, the compiler would delay these loads to save registers.
            load(T.min(first_tile + step + 1, last_tile - 1))
            self._await_stage()
            self._multiply(last)
        self._multiply_all_but_last()
        self._multiply(last)

    def write(self, y: Destination, stack: Any, top: Any, left: Any) -> None:
        """Through shared memory, which adds up the slices and makes the stores contiguous."""
        for rows in pieces(self._config.thread_m):
            T.evaluate(T.cuda.cta_sync())
            self._fill_subtile(rows)
            T.evaluate(T.cuda.cta_sync())
            height = rows.size * self._config.threads_m
            self._store_subtile(y, stack, top + rows.first * self._config.threads_m, left, height)

    @property
    def _stage_starts(self) -> tuple[Any, Any]:
        a, b = map(self._config.stage_size, (self._config.tile_m, self._config.tile_n))
        return self._stage * (a + b), self._stage * (a + b) + a

    def _store_stage(self, copies: tuple[TileCopy, TileCopy]) -> None:
        for each, start in zip(copies, self._stage_starts, strict=True):
            each.store(self._shared, start)

    def _await_stage(self) -> None:
        """Past this barrier the new stage is whole, and nobody reads the other one."""
        T.evaluate(T.cuda.cta_sync())
        self._load_fragments(0)

    def _load_fragments(self, k: Any) -> None:
        for each, start in zip((self._a, self._b), self._stage_starts, strict=True):
            each.load(self._shared, start, k)

    def _multiply_all_but_last(self) -> None:
        """The last k's FMAs wait, to hide the first loads from the next stage."""
        with T.unroll(self._config.slice_k - 1) as k:
            self._load_fragments(k + 1)
            self._multiply(k)

    def _multiply(self, k: Any) -> None:
        """In serpentine order, so that each FMA reuses an operand of the one before."""
        columns = list(enumerate(self._b[k]))
        for i, a in enumerate(self._a[k]):
            for j, b in reversed(columns) if i % 2 else columns:
                own = i * len(columns) + j
                store(self._accumulators, own, a * b + self._accumulators[own])

    def _fill_subtile(self, rows: Piece) -> None:
        config = self._config
        top = (self._slice * config.threads_m + self._row) * rows.size
        for i, (first, size) in itertools.product(range(rows.size), pieces(config.thread_n)):
            own, vector = (
                (rows.first + i) * config.thread_n + first,
                RegisterFragment("float32", 1, size),
            )
            vector.fill(0, ptx.elements(self._accumulators, own, size).__getitem__)
            start = (top + i) * (config.subtile_pitch // size) + first * config.threads_n // size
            vector.store(0, self._shared, start + self._column)

    def _store_subtile(self, y: Destination, stack: Any, top: Any, left: Any, height: int) -> None:
        config, across = self._config, self._config.tile_n // y.vector
        with T.serial(steps(height * across, config.threads), unroll=False) as turn:
            vector, own_row = unravel(turn * config.threads + self._thread, across)
            row, column = variable(top + own_row), variable(left + vector * y.vector)
            with when(T.And(own_row < height, y.has(row, column))):
                sums = RegisterFragment("float32", config.slices, y.vector)
                for i in range(config.slices):
                    start = (i * height + own_row) * (config.subtile_pitch // y.vector)
                    sums.load(i, self._shared, start + vector)

                def finished(lane: int) -> Any:
                    first, *others = (sums[i][lane] for i in range(config.slices))
                    return y.finish_at(variable(sum(others, first)), stack, row, column + lane)

                result = RegisterFragment("float32", 1, y.vector)
                result.fill(0, finished)
                target = y.row_start(stack, row) + y.along_row(column)
                result.store(0, y.array, divide(target, y.vector))
