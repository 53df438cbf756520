"""The main loop of `MmaGemm`.

Two pipelines run at once: global memory to shared memory, several tiles ahead, and shared memory
to registers, one fragment ahead.
"""

from typing import Any

from tvm.tirx.script import builder as T

from tvmops.device import Device
from tvmops.schedules import script
from tvmops.schedules.cuda.gemm.copied_tiles import CopiedTiles
from tvmops.schedules.cuda.gemm.destination import Destination
from tvmops.schedules.cuda.gemm.epilogue import Epilogue
from tvmops.schedules.cuda.gemm.k_loop import Tile
from tvmops.schedules.cuda.gemm.kernel import GemmKernel, TileScheduler
from tvmops.schedules.cuda.gemm.mma import Config
from tvmops.schedules.cuda.gemm.subtiles import BAND, StoredSubtiles
from tvmops.schedules.cuda.gemm.tensor_cores import split_k_cluster
from tvmops.schedules.cuda.gemm.variant import Variant
from tvmops.schedules.cuda.gemm.warp_mma import MMA_K, LoadFragment, WarpMma
from tvmops.schedules.cuda.primitives import ptx
from tvmops.schedules.script import assign, divide, remainder, variable, when

_GROUP = 8
_PAST_ANY_K = 2**30


def mma_gemm(config: Config, variant: Variant, device: Device) -> Any:
    def body() -> None:
        kernel = GemmKernel(variant, config, config.tile_k, device.capability)
        scheduler = TileScheduler(config.tile_m, config.tile_n, _GROUP)

        def main_loop() -> None:
            # Without a bound, the compiler would spill a wgrad's registers to fit more blocks.
            cluster, resident = split_k_cluster(config), 1 if variant.is_wgrad else None
            blocks = kernel.count_tiles(scheduler)
            shape = blocks, config.threads, cluster, resident, config.shared_bytes
            with kernel.launcher.pdl_launch(*shape) as (block, thread):
                _Block(kernel, config, kernel.tile(scheduler, block), thread).run()

        kernel.emit(main_loop)

    return script.build(body, "cuda")


class _Block:
    def __init__(self, kernel: GemmKernel, config: Config, tile: Tile, thread: Any) -> None:
        self._kernel, self._config, self._tile, self._thread = kernel, config, tile, thread
        self._warp, self._lane = divide(thread, 32), remainder(thread, 32)
        rows, self._columns = config.tile_m // config.warps_m, config.tile_n // config.warps_n
        self._top = divide(self._warp, config.warps_n) * rows
        self._left = remainder(self._warp, config.warps_n) * self._columns
        self._bands = rows // BAND

        self._shared = kernel.allocate_shared(config.shared_bytes, alignment=128)
        b_at = config.stages * config.tile_m * config.tile_k
        self._a = CopiedTiles(kernel.a, self._shared, 0, config.tile_m, config.tile_k)
        self._b = CopiedTiles(kernel.b, self._shared, b_at, config.tile_n, config.tile_k)
        starts = [(self._a, tile.top), (self._b, tile.left)]
        self._loaders = [tiles.loader(start, thread, config.threads) for tiles, start in starts]
        self._k_loop = kernel.k_loop(tile)
        self._next_step = self._k_loop.walk()
        self._mma = WarpMma(kernel.variant, rows, self._columns)
        self._loaded, self._reading, self._writing = (variable(T.int32(0)) for _ in range(3))

    def run(self) -> None:
        kernel, tile, width = self._kernel, self._tile, self._columns
        cluster_split_k = kernel.cluster_split_k(self._shared, self._config.threads)
        if self._config.joined:
            with when(self._thread == 0):
                cluster_split_k.initialise()
            T.evaluate(T.cuda.cta_sync())
            ptx.meet_cluster()
        kernel.launcher.wait_for_grid_dependency()
        with T.serial(self._config.stages - 1, unroll=False):
            self._load_stage()
            assign(self._writing, self._writing + 1)
        y = kernel.destination_of(tile)
        subtiles = self._subtiles(y) if kernel.has_subtiles else None
        corner = kernel.stack_of(tile), tile.top + self._top, tile.left + self._left
        epilogue = Epilogue(y, *corner, self._bands, BAND, width, self._lane, subtiles)
        self._await_stages(unfinished=self._config.stages - 2)
        self._load_fragments(0)

        totals = self._k_loop.accumulate(self._mma.accumulators, self._multiply)

        self._await_stages(unfinished=0)  # the result leaves through their memory
        cluster_split_k.add(tile.split, self._thread, totals, lambda: epilogue.write(totals))

    def _subtiles(self, y: Destination) -> StoredSubtiles:
        shared, width = self._kernel.for_subtiles(self._shared), min(self._columns, 8 * y.widest)
        return self._kernel.stored_subtiles(
            shared, self._warp * (BAND * width), width, y, self._lane
        )

    def _multiply(self, count: Any) -> None:
        stages, slices = self._config.stages, self._config.tile_k // MMA_K
        self._mma.clear()
        with T.serial(count, unroll=False):
            for index in range(slices):
                if index == slices - 1:
                    # Past this barrier the next stage has arrived and nobody reads this one.
                    self._await_stages(unfinished=stages - 2)
                    assign(self._writing, self._reading)
                    assign(
                        self._reading, T.Select(self._reading == stages - 1, 0, self._reading + 1)
                    )
                self._load_fragments((index + 1) % slices)
                if index == 0:
                    self._load_stage()
                if self._kernel.variant.problem.tf32:
                    self._mma.round_to_tf32(index, self._kernel.capability)
                self._mma.multiply(index)

    def _load_stage(self) -> None:
        # A branch would keep the copies from mixing with the MMAs.
        beyond = variable(T.Select(self._loaded < self._k_loop.steps, 0, _PAST_ANY_K))
        for load, step in zip(self._loaders, self._next_step(), strict=True):
            load(self._writing, step._replace(k=T.max(step.k, beyond)))
        ptx.run("cp.async.commit_group")
        assign(self._loaded, self._loaded + 1)

    def _await_stages(self, unfinished: int) -> None:
        ptx.run("cp.async.wait_group", unfinished)
        T.evaluate(T.cuda.cta_sync())

    def _load_fragments(self, index: int) -> None:
        def loader(tiles: CopiedTiles, start: Any, is_k_first: bool) -> LoadFragment:
            return lambda words, further, k: tiles.load_fragment(
                words, self._reading, start + further, k, self._lane, is_k_first
            )

        self._mma.load(index, loader(self._a, self._top, False), loader(self._b, self._left, True))
