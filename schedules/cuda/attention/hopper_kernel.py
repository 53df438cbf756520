"""The kernel of `HopperAttention`.

One thread of each block loads q, k and v into a pipeline each. Every consumer warpgroup attends
with its own 64 queries, and takes the softmax of one tile while it multiplies the one before by v.
"""

from collections.abc import Callable
from typing import Any

from tvm.tirx.script import builder as T

from tvmops.device import Device
from tvmops.schedules import script
from tvmops.schedules.attention_operands import finite
from tvmops.schedules.cuda.attention.hopper import CONSUMER_ROWS, Config, SharedLayout
from tvmops.schedules.cuda.attention.kernel import AttentionKernel, Rows
from tvmops.schedules.cuda.attention.layout import FRAGMENT, Variant
from tvmops.schedules.cuda.attention.online_softmax import OnlineSoftmax
from tvmops.schedules.cuda.attention.scores import Scores
from tvmops.schedules.cuda.attention.shared_tile import Thread
from tvmops.schedules.cuda.attention.tma_tiles import Heads, TilePipeline
from tvmops.schedules.cuda.attention.warp_gemm import Accumulators
from tvmops.schedules.cuda.attention.warpgroup_gemm import PingPong, WarpgroupGemms
from tvmops.schedules.cuda.gemm.hopper import STORE_SUBTILES, SUBTILE
from tvmops.schedules.cuda.gemm.tma_tiles import TmaSubtiles
from tvmops.schedules.cuda.gemm.variant import LINE
from tvmops.schedules.cuda.gemm.wgmma import WARPGROUP
from tvmops.schedules.cuda.primitives import ptx
from tvmops.schedules.cuda.primitives.fast_divmod import FastDivmod, fast_unravel
from tvmops.schedules.cuda.primitives.warpgroup import pin
from tvmops.schedules.script import assign, steps, variable, when

#: Takes a tile's queries, and the number of tiles of keys that they see.
_Visit = Callable[[Rows, Any], None]


def attention(config: Config, variant: Variant, device: Device) -> Any:
    return script.build(lambda: _MainLoop(config, variant, device).emit(), "cuda")


class _MainLoop:
    def __init__(self, config: Config, variant: Variant, device: Device) -> None:
        self._config, self._layout = config, SharedLayout(variant.problem, config)
        self._kernel = kernel = AttentionKernel(variant, 1, device)
        self._maps = {name: Heads(kernel, name, self._layout.rows(name)) for name in "qkv"}
        self._maps["y"] = Heads(kernel, "y", FRAGMENT)

        sizes = kernel.sizes
        tiles, stacks = steps(sizes.queries, config.tile_m), sizes.batch * sizes.heads
        self._schedule = kernel.tile_scheduler(tiles, stacks)
        self._by_heads, self._tiles = FastDivmod.of(sizes.heads), tiles * stacks
        slots = config.resident * device.multiprocessors
        self._blocks = T.min(self._tiles, slots) if config.persistent else self._tiles

    def emit(self) -> None:
        config, layout, launcher = self._config, self._layout, self._kernel.launcher
        warps, (kept, taken) = 4 * config.consumers, config.registers
        # Registers change hands only between whole warpgroups.
        shape = self._blocks, 32 * warps + WARPGROUP, 1, config.resident, layout.nbytes
        with launcher.pdl_launch(*shape) as (block, thread):
            shared = T.alloc_buffer((layout.nbytes // 2,), "uint16", scope="shared.dyn", align=1024)
            q, k, v = (TilePipeline(layout, name, self._maps[name], shared) for name in "qkv")
            with when(thread == 0):
                for each in (q, k, v):
                    each.pipeline.initialise(warps)
            with when(thread == 32 * warps):
                for tensor_map in self._maps.values():
                    tensor_map.prefetch()
            T.evaluate(T.cuda.cta_sync())
            launcher.wait_for_grid_dependency()

            # The shuffle and the election let the compiler keep addresses in uniform registers.
            warp = variable(T.tvm_warp_shuffle(ptx.ALL_LANES, thread >> 5, 0, 32, 32))
            with T.If(warp < warps):
                with T.Then():
                    ptx.run("setmaxnreg.inc.sync.aligned.u32", taken)
                    start = layout.offset("y") + warp * (STORE_SUBTILES * SUBTILE)
                    own = Thread(thread, 32 * warps, warp * FRAGMENT, 0)
                    subtiles = TmaSubtiles(shared, start, LINE, self._maps["y"], own.lane)
                    consumer = _Consumer(self._kernel, layout, own, warp >> 2, subtiles)
                    self._for_tiles(block, lambda *tile: consumer.attend(q, k, v, *tile))
                    consumer.end()
                with T.Else():
                    ptx.run("setmaxnreg.dec.sync.aligned.u32", kept)
                    with when(warp == warps), when(T.cuda.elect_sync() != 0):
                        self._for_tiles(block, lambda *tile: self._produce(q, k, v, *tile))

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

    def _for_tiles(self, block: Any, visit: _Visit) -> None:
        if not self._config.persistent:
            visit(*self._tile(block))
            return
        # Every other wave runs backwards, which evens out tiles that are sorted by their work.
        first, own = variable(T.int32(0)), variable(block)
        with T.While(first + own < self._tiles):
            visit(*self._tile(variable(first + own)))
            assign(first, first + self._blocks)
            assign(own, self._blocks - 1 - own)

    def _tile(self, number: Any) -> tuple[Rows, Any]:
        kernel, config = self._kernel, self._config
        tile, stack = self._schedule(number)
        head, batch = fast_unravel(stack, self._by_heads)
        rows = Rows(batch, head, variable(tile * config.tile_m), kernel.sizes.queries)
        return rows, variable(steps(kernel.seen_keys(rows, config.tile_m - 1), config.tile_n))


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
        gemms.finish(gemms.s)
        k.release(lane)
        softmax(0)
        acquire_keys(1)
        gemms.keep_weights()

        with T.serial(1, count, unroll=False) as step:
            self._turns.await_turn()
            gemms.start_scores(q, q_place, k, k_place)
            gemms.start_result(v, v.acquire())
            self._turns.pass_turn()
            gemms.finish(gemms.s, later=1)
            k.release(lane)
            factors = softmax(step * tile_n)
            # Without a branch here, ptxas moves the next wait above the softmax, and none overlaps.
            pin(gemms.s.array)
            acquire_keys(step + 1)
            gemms.finish(gemms.y)
            v.release(lane)
            gemms.y.scale(factors)
            gemms.keep_weights()

        q.release(lane)
        gemms.start_result(v, v.acquire())
        states = [each.finish() for each in softmaxes]
        conclusions = [self._scores.conclude(finite(top), total) for top, total in states]
        gemms.finish(gemms.y)
        v.release(lane)
        gemms.y.scale([factor for factor, *_ in conclusions])
        self._write(gemms.y, rows)
        for row, (_, *statistics) in zip(self._own_rows, conclusions, strict=True):
            with when(T.And(self._thread.column == 0, rows.has(row))):
                self._kernel.save_statistics(rows.place(row), *statistics)

    def end(self) -> None:
        self._turns.end()
        self._subtiles.wait(unsent=0)

    def _write(self, y: Accumulators, rows: Rows) -> None:
        """A line of the warp's rows at a time. TMA drops what lies outside the head."""
        subtiles, lane, dtype = self._subtiles, self._thread.lane, self._kernel.problem.dtype
        for left in range(0, y.shape[1], LINE):
            subtile = subtiles.next()
            for column in range(0, LINE, FRAGMENT):
                at = subtile + ptx.swizzled(lane & 15, column + (lane >> 4) * 8, LINE)
                operands = subtiles.shared.ptr_to([at]), *y.packed(0, left + column, dtype)
                ptx.run("stmatrix.sync.aligned.m8n8.x4.shared.b16", *operands)
            subtiles.send(subtile, (rows.batch, rows.head), rows.first + self._thread.top, left)
