"""A warp-specialised attention kernel: its blocks' tiles, and its producer and consumers."""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from tvm.tirx.script import builder as T

from tvmops.schedules.cuda.attention import hopper, hopper_backward
from tvmops.schedules.cuda.attention.kernel import AttentionKernel, Rows
from tvmops.schedules.cuda.attention.layout import FRAGMENT
from tvmops.schedules.cuda.attention.shared_tile import Thread
from tvmops.schedules.cuda.gemm.tensor_maps import TensorMap
from tvmops.schedules.cuda.gemm.wgmma import WARPGROUP
from tvmops.schedules.cuda.primitives import ptx
from tvmops.schedules.cuda.primitives.fast_divmod import FastDivmod, fast_unravel
from tvmops.schedules.cuda.primitives.pipeline import Pipeline
from tvmops.schedules.script import assign, steps, variable, when


class HopperLaunch:
    """Its tiles are of queries, unless it `has_keys`. Make it on the host."""

    def __init__(
        self,
        kernel: AttentionKernel,
        config: hopper.Config | hopper_backward.Config,
        has_keys: bool = False,
    ) -> None:
        self._kernel, self._config, self._has_keys = kernel, config, has_keys
        self._warps, sizes = 4 * config.consumers, kernel.sizes
        heads = sizes.key_heads if has_keys else sizes.heads
        self._rows = sizes.keys if has_keys else sizes.queries
        self._head_tiles, stacks = steps(self._rows, config.tile_m), sizes.batch * heads
        self._schedule = kernel.tile_scheduler(self._head_tiles, stacks)
        self._by_heads, self._tiles = FastDivmod.of(heads), self._head_tiles * stacks
        slots = config.resident * kernel.device.multiprocessors
        self._blocks = T.min(self._tiles, slots) if config.persistent else self._tiles

    @contextlib.contextmanager
    def block(self, shared_bytes: int) -> Iterator[Any]:
        """Yields its shared memory."""
        # Registers change hands only between whole warpgroups.
        shape = self._blocks, 32 * self._warps + WARPGROUP, 1, self._config.resident, shared_bytes
        with self._kernel.pdl_launch(*shape) as (self._block, self._thread):
            yield T.alloc_buffer((shared_bytes // 2,), "uint16", scope="shared.dyn", align=1024)

    def prepare(self, pipelines: Iterable[Pipeline], tensor_maps: Iterable[TensorMap]) -> None:
        with when(self._thread == 0):
            for pipeline in pipelines:
                pipeline.initialise(self._warps)
        with when(self._thread == 32 * self._warps):
            for tensor_map in tensor_maps:
                tensor_map.prefetch()
        T.evaluate(T.cuda.cta_sync())
        self._kernel.launcher.wait_for_grid_dependency()

    def specialise(
        self, produce: Callable[[Rows], None], consume: Callable[[Thread, Any], None]
    ) -> None:
        """One thread produces each tile. A consumer also gets its warp, and calls `for_tiles`."""
        thread, warps, (kept, taken) = self._thread, self._warps, self._config.registers
        # The shuffle and the election let the compiler keep addresses in uniform registers.
        warp = variable(T.tvm_warp_shuffle(ptx.ALL_LANES, thread >> 5, 0, 32, 32))
        with T.If(warp < warps):
            with T.Then():
                ptx.run("setmaxnreg.inc.sync.aligned.u32", taken)
                consume(Thread(thread, 32 * warps, warp * FRAGMENT, 0), warp)
            with T.Else():
                ptx.run("setmaxnreg.dec.sync.aligned.u32", kept)
                with when(warp == warps), when(T.cuda.elect_sync() != 0):
                    self.for_tiles(produce)

    def for_tiles(self, visit: Callable[[Rows], None]) -> None:
        if not self._config.persistent:
            visit(self._tile(self._block))
            return
        # Every other wave runs backwards, which evens out tiles that are sorted by their work.
        first, own = variable(T.int32(0)), variable(self._block)
        with T.While(first + own < self._tiles):
            visit(self._tile(variable(first + own)))
            assign(first, first + self._blocks)
            assign(own, self._blocks - 1 - own)

    def _tile(self, number: Any) -> Rows:
        tile, stack = self._schedule(number)
        if self._has_keys and self._kernel.problem.causal:  # the most queries see the first keys
            tile = self._head_tiles - 1 - tile
        head, batch = fast_unravel(stack, self._by_heads)
        return Rows(batch, head, variable(tile * self._config.tile_m), self._rows)
