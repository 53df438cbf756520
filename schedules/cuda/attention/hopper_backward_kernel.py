"""The kernels of `HopperAttentionBackward`: one for dq, then one for dk and dv.

Each computes the weights again, so that one warpgroup sums every gradient in one order. A consumer
adds one tile to its results and starts the products of the next in the same turn. Its element-wise
work then overlaps its own last GEMM, and the other consumer's turn.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

from tvm.tirx.script import builder as T

from tvmops.device import Device
from tvmops.schedules import script
from tvmops.schedules.cuda.attention.corrections import CorrectionLines, Corrections
from tvmops.schedules.cuda.attention.hopper_backward import BackwardLayout
from tvmops.schedules.cuda.attention.hopper_launch import HopperLaunch
from tvmops.schedules.cuda.attention.kernel import AttentionKernel, Rows
from tvmops.schedules.cuda.attention.layout import DKV, FRAGMENT, Variant
from tvmops.schedules.cuda.attention.scores import Matrix, Scores, fma
from tvmops.schedules.cuda.attention.shared_tile import Thread
from tvmops.schedules.cuda.attention.tma_tiles import Head, Heads, StagedTiles, write_result
from tvmops.schedules.cuda.attention.warp_gemm import Accumulators
from tvmops.schedules.cuda.attention.warpgroup_gemm import (
    PingPong,
    RegisterOperand,
    finish,
    start_gemm,
)
from tvmops.schedules.cuda.gemm.hopper import STORE_SUBTILES, SUBTILE
from tvmops.schedules.cuda.gemm.tma_tiles import TmaSubtiles
from tvmops.schedules.cuda.gemm.variant import LINE
from tvmops.schedules.cuda.primitives import ptx
from tvmops.schedules.cuda.primitives.fast_divmod import fast_unravel
from tvmops.schedules.cuda.primitives.pipeline import Pipeline
from tvmops.schedules.cuda.primitives.warpgroup import pin
from tvmops.schedules.script import assign, steps, variable, when, within

#: A result sums the weights (0) or the scores' gradients (1), times a streamed operand.
_FACTORS = {"dq": (1, "k"), "dk": (1, "q"), "dv": (0, "dy")}


def attention(dq: BackwardLayout, dkv: BackwardLayout, variant: Variant, device: Device) -> Any:
    def body() -> None:
        kernel = AttentionKernel(variant, 1, device)
        _QueryGradient(kernel, dq).emit()
        _KeyAndValueGradients(kernel, dkv).emit()

    return script.build(body, "cuda")


class _MainLoop(ABC):
    """The resident operands times the streamed ones are the scores and the weights' gradients."""

    def __init__(self, kernel: AttentionKernel, layout: BackwardLayout) -> None:
        self._kernel, self._layout, self._roles = kernel, layout, layout.roles
        self._maps: dict[str, Any] = {
            name: CorrectionLines(kernel, layout.tile_n)
            if name == "corrections"
            else Heads(kernel, name, layout.rows(name))
            for name in self._roles.resident + self._roles.streamed
        }
        self._result_maps = {name: Heads(kernel, name, FRAGMENT) for name in self._roles.results}
        self._launch = HopperLaunch(kernel, layout.config, has_keys=layout.roles == DKV)

    @abstractmethod
    def _count_steps(self, rows: Rows) -> Any:
        """At least one."""

    @abstractmethod
    def _streamed(self, rows: Rows, step: Any) -> tuple[Head, Any]:
        """The head and the first row of a step's tiles."""

    @abstractmethod
    def _begin_tile(self, rows: Rows) -> None:
        """What a consumer does before it waits for the tile's first loads."""

    @abstractmethod
    def _correction(self, field: str, stage: Any) -> Matrix:
        """One of the `Corrections` for each of the thread's products, by its rows."""

    @abstractmethod
    def _is_edge(self, rows: Rows, first: Any) -> Any:
        """Whether any of the warp's rows misses a column of the tile that begins at `first`."""

    @abstractmethod
    def _seen(self, rows: Rows, row: Any) -> tuple[Any, Any]:
        """The first streamed row that a resident one meets, and the end of those."""

    def emit(self) -> None:
        layout, launch = self._layout, self._launch
        with launch.block(layout.nbytes) as shared:
            self._shared = shared
            self._tiles = {
                name: StagedTiles(layout, name, each, shared) for name, each in self._maps.items()
            }
            self._resident = Pipeline(shared, layout.offset("resident_barriers"), 1, cluster=1)
            barriers = layout.offset("streamed_barriers")
            self._stream = Pipeline(shared, barriers, layout.stages, cluster=1)
            tensor_maps = *self._maps.values(), *self._result_maps.values()
            launch.prepare([self._resident, self._stream], tensor_maps)
            launch.specialise(self._produce, self._consume)

    def _produce(self, rows: Rows) -> None:
        """A stage falls empty before the resident tiles do, so it is filled first."""
        with T.serial(self._count_steps(rows), unroll=False) as step:
            self._load(self._stream, self._roles.streamed, *self._streamed(rows, step))
            with when(step == 0):
                self._load(
                    self._resident, self._roles.resident, (rows.batch, rows.head), rows.first
                )

    def _load(self, pipeline: Pipeline, operands: tuple[str, ...], head: Head, top: Any) -> None:
        pipeline.begin_filling(sum(self._tiles[name].nbytes for name in operands))
        for name in operands:
            self._tiles[name].load(pipeline, head, top)
        pipeline.advance()

    def _consume(self, thread: Thread, warp: Any) -> None:
        start = self._layout.offset("subtiles") + warp * (STORE_SUBTILES * SUBTILE)
        # The results take turns in the same subtiles, and only their tensor maps differ.
        subtiles = TmaSubtiles(
            self._shared, start, LINE, self._result_maps[self._roles.results[0]], thread.lane
        )
        self._thread, self._warp, self._scores = thread, warp, Scores(self._kernel)
        self._scale = variable(self._kernel.scale * math.log2(math.e))
        self._turns = PingPong(self._layout.config, warp >> 2)
        self._turns.begin()

        def visit(rows: Rows) -> None:
            for name, result in self._differentiate(rows).items():
                if name != "dv":
                    result.scale([self._kernel.scale] * 2)
                subtiles.results = self._result_maps[name]
                write_result(subtiles, result, self._kernel.problem.dtype, rows, thread)

        self._launch.for_tiles(visit)
        self._turns.end()
        subtiles.wait(unsent=0)

    def _differentiate(self, rows: Rows) -> dict[str, Accumulators]:
        layout, roles, stream, lane = self._layout, self._roles, self._stream, self._thread.lane
        dtype, count = layout.problem.dtype, self._count_steps(rows)
        self._begin_tile(rows)
        resident = self._acquire_resident()
        results = {name: Accumulators(FRAGMENT, layout.columns(name)) for name in roles.results}
        s, dp = products = [Accumulators(FRAGMENT, layout.tile_n) for _ in range(2)]
        rounded = {_FACTORS[name][0]: RegisterOperand(layout.tile_n) for name in results}
        stage = variable(stream.stage)

        def start_product(i: int) -> None:
            b = self._tiles[roles.streamed[i]].describer(stage, k_major=True)
            start_gemm(products[i], resident[i], b, layout.width(roles.streamed[i]), dtype)

        def start_results() -> None:
            for name, result in results.items():
                i, operand = _FACTORS[name]
                b = self._tiles[operand].describer(stage, k_major=False)
                start_gemm(result, rounded[i].words, b, layout.tile_n, dtype, accumulates=True)

        def through_softmax(step: Any) -> None:
            finish(s, later=1)
            self._to_weights(s, rows, variable(self._streamed(rows, step)[1]), stage)
            deltas = self._correction("deltas", stage)
            finish(dp)
            for row in zip(dp.rows, s.rows, deltas, strict=True):
                for each, p, delta in zip(*row, strict=True):
                    assign(each, p * (each - delta))
            for i, each in rounded.items():
                each.round(products[i], dtype)
            for each in results.values():
                pin(each.array)

        stream.wait_until_full()
        start_product(0)
        start_product(1)
        stream.advance()
        through_softmax(0)

        with T.serial(1, count, unroll=False) as step:
            stream.wait_until_full()
            self._turns.await_turn()
            start_results()
            assign(stage, stream.stage)
            start_product(0)
            # There are no registers for the second product until the rounded ones are free.
            finish(*results.values(), later=1)
            self._turns.pass_turn()  # early, so that the next GEMM hides the barrier's latency
            stream.release_previous(lane)
            start_product(1)
            stream.advance()
            through_softmax(step)

        if not layout.in_registers:
            self._resident.release_previous(lane)
        start_results()
        finish(*results.values())
        stream.release_previous(lane)
        return results

    def _to_weights(self, s: Accumulators, rows: Rows, first: Any, stage: Any) -> None:
        """In place, for the streamed rows from `first` on."""
        for row, logsumexps in zip(s.rows, self._correction("logsumexps", stage), strict=True):
            for each, logsumexp in zip(row, logsumexps, strict=True):
                assign(each, self._scores.exp(fma(each, self._scale, -logsumexp)))
        # The mask comes last, since without a branch ptxas moves the next wait above all this.
        with when(self._is_edge(rows, first)):
            for own, row in zip(self._own_rows, s.rows, strict=True):
                begin, end = self._seen(rows, own)
                left = variable(first + self._thread.column - begin)
                count = variable(T.max(end - begin, 0))
                for each, right in zip(row, s.rights, strict=True):
                    assign(each, T.Select(within(left + right, count), each, 0.0))
        pin(s.array)

    def _acquire_resident(self) -> list[Callable[[int], list[Any]]]:
        """As A operands. If they move to registers, the next tile's can be loaded at once."""
        layout, thread, names = self._layout, self._thread, self._roles.resident
        self._resident.wait_until_full()
        self._resident.advance()
        if not layout.in_registers:
            top = (self._warp >> 2) * (4 * FRAGMENT)
            return [self._tiles[name].describer(0, k_major=True, top=top) for name in names]
        operands = [RegisterOperand(layout.width(name)) for name in names]
        for name, operand in zip(names, operands, strict=True):
            operand.load(self._tiles[name], thread)
        ptx.run("fence.proxy.async.shared::cta")  # ldmatrix must read before TMA writes again
        T.evaluate(T.cuda.warp_sync())
        self._resident.release_previous(thread.lane)
        return [each.words for each in operands]

    @property
    def _own_rows(self) -> list[Any]:
        return [self._thread.top + self._thread.row + down for down in (0, 8)]


class _QueryGradient(_MainLoop):
    """It also leaves each query's corrections for the next kernel."""

    def _count_steps(self, rows: Rows) -> Any:
        keys = self._kernel.seen_keys(rows, self._layout.config.tile_m - 1)
        return variable(steps(keys, self._layout.tile_n))

    def _streamed(self, rows: Rows, step: Any) -> tuple[Head, Any]:
        by_group = self._kernel.by_group
        head = by_group.quotient(rows.head) if by_group else rows.head
        return (rows.batch, head), step * self._layout.tile_n

    def _begin_tile(self, rows: Rows) -> None:
        kernel, thread = self._kernel, self._thread
        queries = [rows.nearest(row) for row in self._own_rows]
        self._corrections = Corrections.of(kernel, self._scores, queries, thread.lane)
        self._corrections.save(kernel, rows, thread)
        self._seen_by_all = kernel.seen_keys(rows, thread.top)

    def _correction(self, field: str, stage: Any) -> Matrix:
        return [[each] * (self._layout.tile_n // 4) for each in getattr(self._corrections, field)]

    def _is_edge(self, rows: Rows, first: Any) -> Any:
        return first + self._layout.tile_n > self._seen_by_all

    def _seen(self, rows: Rows, row: Any) -> tuple[Any, Any]:
        return 0, self._kernel.seen_keys(rows, row)


class _KeyAndValueGradients(_MainLoop):
    """Its rows are keys, so its products are transposed. It streams every head of the group."""

    def _count_steps(self, rows: Rows) -> Any:
        """Keys that no query sees take one tile of zeros."""
        queries = T.max(self._kernel.sizes.queries - self._first_query(rows), 1)
        return variable(steps(queries, self._layout.tile_n) * self._kernel.group)

    def _streamed(self, rows: Rows, step: Any) -> tuple[Head, Any]:
        kernel = self._kernel
        member, tile = fast_unravel(step, kernel.by_group) if kernel.by_group else (0, step)
        head = rows.batch, rows.head * kernel.group + member
        return head, self._first_query(rows) + tile * self._layout.tile_n

    def _begin_tile(self, rows: Rows) -> None:
        pass

    def _correction(self, field: str, stage: Any) -> Matrix:
        box = self._tiles["corrections"].address(stage)
        return [self._maps["corrections"].read(box, self._thread.lane, field)] * 2

    def _is_edge(self, rows: Rows, first: Any) -> Any:
        begin, end = self._seen(rows, self._thread.top + FRAGMENT - 1)
        return T.Or(first < begin, first + self._layout.tile_n > end)

    def _seen(self, rows: Rows, row: Any) -> tuple[Any, Any]:
        return rows.first + row if self._kernel.problem.causal else 0, self._kernel.sizes.queries

    def _first_query(self, rows: Rows) -> Any:
        return rows.first if self._kernel.problem.causal else 0
