"""The kernel of `HopperAttention`.

One thread of each block loads q, k and v into a pipeline each. Every consumer warpgroup attends
with its own 64 queries, and takes the softmax of one tile while it multiplies the one before by v.
"""

from typing import Any

from tvm.tirx.script import builder as T

from tvmops.device import Device
from tvmops.schedules import script
from tvmops.schedules.attention_operands import finite
from tvmops.schedules.cuda.attention.hopper import CONSUMER_ROWS, Config, SharedLayout
from tvmops.schedules.cuda.attention.hopper_launch import HopperLaunch
from tvmops.schedules.cuda.attention.kernel import AttentionKernel, Rows
from tvmops.schedules.cuda.attention.layout import FRAGMENT, Variant
from tvmops.schedules.cuda.attention.online_softmax import OnlineSoftmax
from tvmops.schedules.cuda.attention.scores import Scores
from tvmops.schedules.cuda.attention.shared_tile import Thread
from tvmops.schedules.cuda.attention.tma_tiles import Heads, TilePipeline, write_result
from tvmops.schedules.cuda.attention.warpgroup_gemm import PingPong, WarpgroupGemms, finish
from tvmops.schedules.cuda.gemm.hopper import STORE_SUBTILES, SUBTILE
from tvmops.schedules.cuda.gemm.tma_tiles import TmaSubtiles
from tvmops.schedules.cuda.gemm.variant import LINE
from tvmops.schedules.cuda.primitives.warpgroup import pin
from tvmops.schedules.script import assign, steps, variable, when


def attention(config: Config, variant: Variant, device: Device) -> Any:
    return script.build(lambda: _MainLoop(config, variant, device).emit(), "cuda")


class _MainLoop:
    def __init__(self, config: Config, variant: Variant, device: Device) -> None:
        self._config, self._layout = config, SharedLayout(variant.problem, config)
        self._kernel = kernel = AttentionKernel(variant, 1, device)
        self._maps = {name: Heads(kernel, name, self._layout.rows(name)) for name in "qkv"}
        self._maps["y"] = Heads(kernel, "y", FRAGMENT)
        self._launch = HopperLaunch(kernel, config)

    def emit(self) -> None:
        layout, launch = self._layout, self._launch
        with launch.block(layout.nbytes) as shared:
            q, k, v = (TilePipeline(layout, name, self._maps[name], shared) for name in "qkv")
            launch.prepare([each.pipeline for each in (q, k, v)], self._maps.values())

            def consume(thread: Thread, warp: Any) -> None:
                start = layout.offset("y") + warp * (STORE_SUBTILES * SUBTILE)
                subtiles = TmaSubtiles(shared, start, LINE, self._maps["y"], thread.lane)
                consumer = _Consumer(self._kernel, layout, thread, warp >> 2, subtiles)
                launch.for_tiles(lambda rows: consumer.attend(q, k, v, rows, self._count(rows)))
                consumer.end()

            launch.specialise(lambda rows: self._produce(q, k, v, rows, self._count(rows)), consume)

    def _produce(
        self, q: TilePipeline, k: TilePipeline, v: TilePipeline, rows: Rows, count: Any
    ) -> None:
        """In the order in which the stages fall empty, so k is a tile ahead of v."""
        by_group, tile_n = self._kernel.by_group, self._config.tile_n
        key_head = rows.batch, variable(by_group.quotient(rows.head)) if by_group else rows.head
        k.load(key_head, 0)
        q.load((rows.batch, rows.head), rows.first)
        with T.serial(count, unroll=False) as step:
            with when(step + 1 < count):
                k.load(key_head, (step + 1) * tile_n)
            v.load(key_head, step * tile_n)

    def _count(self, rows: Rows) -> Any:
        """The tiles of keys that these queries see."""
        config = self._config
        return variable(steps(self._kernel.seen_keys(rows, config.tile_m - 1), config.tile_n))


class _Consumer:
    def __init__(
        self,
        kernel: AttentionKernel,
        layout: SharedLayout,
        thread: Thread,
        number: Any,
        subtiles: TmaSubtiles,
    ) -> None:
        self._kernel, self._layout, self._thread, self._number = kernel, layout, thread, number
        self._subtiles, self._scores = subtiles, Scores(kernel)
        self._own_rows = [thread.top + thread.row + down for down in (0, 8)]
        self._turns = PingPong(layout.config, number)
        self._turns.begin()

    def attend(
        self, q: TilePipeline, k: TilePipeline, v: TilePipeline, rows: Rows, count: Any
    ) -> None:
        gemms, lane, tile_n = (
            WarpgroupGemms(self._layout),
            self._thread.lane,
            self._layout.rows("k"),
        )
        softmaxes = [OnlineSoftmax(self._scores, sums_at_once=False) for _ in self._own_rows]
        queries = [rows.place(row) for row in self._own_rows]
        seen_by_all = self._kernel.seen_keys(rows, self._thread.top)

        def softmax(first_key: Any) -> list[Any]:
            keys = [first_key + self._thread.column + right for right in gemms.s.rights]
            self._scores.to_scores(gemms.s.rows, queries, keys, first_key + tile_n > seen_by_all)
            return [each.update(row) for each, row in zip(softmaxes, gemms.s.rows, strict=True)]

        def acquire_keys(step: Any) -> None:
            with when(step < count):
                assign(k_place, k.acquire())

        q_place, k_place = q.acquire(self._number * CONSUMER_ROWS), k.acquire()
        gemms.start_scores(q, q_place, k, k_place)
        finish(gemms.s)
        k.release(lane)
        softmax(0)
        acquire_keys(1)
        gemms.keep_weights()

        with T.serial(1, count, unroll=False) as step:
            self._turns.await_turn()
            gemms.start_scores(q, q_place, k, k_place)
            gemms.start_result(v, v.acquire())
            self._turns.pass_turn()
            finish(gemms.s, later=1)
            k.release(lane)
            factors = softmax(step * tile_n)
            # Without a branch here, ptxas moves the next wait above the softmax, and none overlaps.
            pin(gemms.s.array)
            acquire_keys(step + 1)
            finish(gemms.y)
            v.release(lane)
            gemms.y.scale(factors)
            gemms.keep_weights()

        q.release(lane)
        gemms.start_result(v, v.acquire())
        states = [each.finish() for each in softmaxes]
        conclusions = [self._scores.conclude(finite(top), total) for top, total in states]
        finish(gemms.y)
        v.release(lane)
        gemms.y.scale([factor for factor, *_ in conclusions])
        write_result(self._subtiles, gemms.y, self._kernel.problem.dtype, rows, self._thread)
        for row, (_, *statistics) in zip(self._own_rows, conclusions, strict=True):
            with when(T.And(self._thread.column == 0, rows.has(row))):
                self._kernel.save_statistics(rows.place(row), *statistics)

    def end(self) -> None:
        self._turns.end()
        self._subtiles.wait(unsent=0)
