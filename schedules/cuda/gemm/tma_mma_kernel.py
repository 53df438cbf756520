"""The main loop of `TmaMmaGemm`.

Every warp multiplies, and one thread of the first also issues the loads. A producer warp would
leave the others 168 registers each, since plain sm_120 has no setmaxnreg.

The stages may fill shared memory, so a tile's result leaves through the last stage that it read.
Meanwhile the other stages fill with the first steps of the block's next tile.
"""

import math
from collections.abc import Callable
from typing import Any

from tvm.tirx.script import builder as T

from tvmops.device import Device
from tvmops.schedules import script
from tvmops.schedules.cuda.gemm import tensor_maps
from tvmops.schedules.cuda.gemm.epilogue import Epilogue
from tvmops.schedules.cuda.gemm.hopper import STORE_SUBTILES, SUBTILE, TILE_K
from tvmops.schedules.cuda.gemm.k_loop import KLoop, Tile
from tvmops.schedules.cuda.gemm.kernel import GemmKernel, TileScheduler
from tvmops.schedules.cuda.gemm.subtiles import BAND, Subtiles
from tvmops.schedules.cuda.gemm.tma_mma import Config
from tvmops.schedules.cuda.gemm.tma_tiles import OperandTiles, TmaSubtiles
from tvmops.schedules.cuda.gemm.variant import VECTOR, Variant
from tvmops.schedules.cuda.gemm.warp_mma import MMA_K, WarpMma
from tvmops.schedules.cuda.primitives import ptx
from tvmops.schedules.cuda.primitives.pipeline import Pipeline
from tvmops.schedules.script import assign, divide, remainder, variable, when

_SLICES = TILE_K // MMA_K


def tma_mma_gemm(config: Config, variant: Variant, device: Device) -> Any:
    def body() -> None:
        kernel = GemmKernel(variant, config, TILE_K, device.capability)
        kernel.emit(_Grid(kernel, config, device).emit)

    return script.build(body, "cuda")


class _Grid:
    """What the host works out: the tensor maps and the number of blocks."""

    def __init__(self, kernel: GemmKernel, config: Config, device: Device) -> None:
        self.kernel, self.config, variant, y = kernel, config, kernel.variant, kernel.destination
        self.scheduler = TileScheduler(*config.extents, config.group)
        self.resident = config.resident(device)
        most = self.resident * device.multiprocessors
        while math.gcd(most, variant.phases) > 1:  # or some blocks would get only the deep phases
            most -= 1
        self.tiles = kernel.count_tiles(self.scheduler)
        self.blocks = T.min(self.tiles, most)

        pitch = config.stage_size
        self.a = OperandTiles(kernel.a, 0, config.tile_m, sharers=1, pitch=pitch)
        self.b = OperandTiles(kernel.b, self.a.size, config.tile_n, sharers=1, pitch=pitch)
        # On sm_120, a load that may be for another block compiles to a call into the driver.
        self.a.tensor_map.scope = self.b.tensor_map.scope = "cta"
        self.subtile_width = min(config.warp_tile[1], 8 * y.widest)
        is_a_box = y.vector == y.widest and self.subtile_width == 8 * y.widest
        tma_stores = kernel.has_subtiles and variant.has_whole_lines and is_a_box
        self.results = tensor_maps.Results(y, kernel.stacks) if tma_stores else None

    def emit(self) -> None:
        shape = self.blocks, 32 * self.config.warps, 1, self.resident, self.config.shared_bytes
        with self.kernel.launcher.pdl_launch(*shape) as (block, thread):
            _Block(self, thread).run(block)


class _Block:
    def __init__(self, grid: _Grid, thread: Any) -> None:
        self._grid, self._kernel, self._config = grid, grid.kernel, grid.config
        config, self._thread, self._lane = grid.config, thread, remainder(thread, 32)
        self._shared = shared = grid.kernel.allocate_shared(config.shared_bytes, alignment=1024)
        # The two ends of one pipeline, each with its own count of steps.
        self._producer, self._consumer = (
            Pipeline(shared, config.stages * config.stage_size, config.stages, cluster=1)
            for _ in range(2)
        )
        self._stage = variable(T.int32(0))  # that the warp reads

        # The shuffle and the election let the compiler keep addresses in uniform registers.
        self._warp = variable(T.tvm_warp_shuffle(ptx.ALL_LANES, divide(thread, 32), 0, 32, 32))
        rows, columns = config.warp_tile
        self._top = divide(self._warp, config.warps_n) * rows
        self._left = remainder(self._warp, config.warps_n) * columns
        self._mma = WarpMma(grid.kernel.variant, rows, columns)
        self._fragment_loaders = (
            grid.a.fragment_loader(shared, self._stage, self._top, self._lane, is_k_first=False),
            grid.b.fragment_loader(shared, self._stage, self._left, self._lane, is_k_first=True),
        )

    def run(self, block: Any) -> None:
        grid, kernel = self._grid, self._kernel
        with when(self._thread == 0):
            self._consumer.initialise(self._config.warps)
            for tensor_map in filter(None, (grid.a.tensor_map, grid.b.tensor_map, grid.results)):
                tensor_map.prefetch()
        T.evaluate(T.cuda.cta_sync())
        kernel.launcher.wait_for_grid_dependency()

        number = variable(block)
        self._load_first_steps(number)
        with T.While(number < grid.tiles):
            tile = kernel.tile(grid.scheduler, number)
            k_loop = kernel.k_loop(tile)
            load_next = self._loader(tile, k_loop, skipped=self._config.stages - 1)
            load_next()  # into the stage that the last epilogue borrowed
            epilogue = self._epilogue(tile)
            self._multiply(variable(k_loop.steps), load_next)

            T.evaluate(T.cuda.cta_sync())  # now nobody reads the last stage
            assign(number, number + grid.blocks)
            self._load_first_steps(number)
            epilogue.write(self._mma.accumulators)
            if isinstance(epilogue.subtiles, TmaSubtiles):
                epilogue.subtiles.wait(unsent=0)
            self._release()

    def _load_first_steps(self, number: Any) -> None:
        """Of a tile, if there is one. A load into every stage would wait for the borrowed one."""
        with when(number < self._grid.tiles):
            tile = self._kernel.tile(self._grid.scheduler, number)
            load_next = self._loader(tile, self._kernel.k_loop(tile), skipped=0)
            with T.serial(self._config.stages - 1, unroll=False):
                load_next()

    def _loader(self, tile: Tile, k_loop: KLoop, skipped: int) -> Callable[[], None]:
        """A function that loads the tile's next step, if it has any left.

        It waits until the stage is empty, so its own warp must have released that already.
        """
        a, b, pipeline = self._grid.a, self._grid.b, self._producer
        loaders = a.loader(pipeline, tile.top, 0, None), b.loader(pipeline, tile.left, 0, None)
        next_step, remaining = k_loop.walk(skipped), variable(k_loop.steps - skipped)

        def load_next() -> None:
            with when(T.And(self._warp == 0, remaining > 0)):
                steps = next_step()
                with when(T.cuda.elect_sync() != 0):
                    pipeline.begin_filling(2 * self._config.stage_size)
                    for load, step in zip(loaders, steps, strict=True):
                        load(step)
                T.evaluate(T.cuda.warp_sync())
                pipeline.advance()
                assign(remaining, remaining - 1)

        return load_next

    def _multiply(self, count: Any, load_next: Callable[[], None]) -> None:
        """Set the accumulators to the sum of the next `count` stages, and keep the last stage."""
        mma = self._mma
        mma.clear()
        self._acquire()
        mma.load(0, *self._fragment_loaders)
        with T.serial(count, unroll=False) as step:
            for index in range(_SLICES):
                if index == _SLICES - 1:
                    # The last step loads fragments in vain, so that they can mix with the MMAs.
                    with when(step + 1 < count):
                        self._release()
                        load_next()
                        self._acquire()
                mma.load((index + 1) % _SLICES, *self._fragment_loaders)
                mma.multiply(index)

    def _acquire(self) -> None:
        self._consumer.wait_until_full()
        assign(self._stage, self._consumer.stage)

    def _release(self) -> None:
        """The fence orders each lane's ldmatrix and stmatrix before TMA's next write."""
        ptx.run("fence.proxy.async.shared::cta")
        T.evaluate(T.cuda.warp_sync())
        self._consumer.advance()
        self._consumer.release_previous(self._lane)

    def _epilogue(self, tile: Tile) -> Epilogue:
        grid, kernel, config, lane = self._grid, self._kernel, self._config, self._lane
        y, (rows, columns) = kernel.destination_of(tile), config.warp_tile
        # This reads `_stage` when it is used, which is after the main loop.
        start = self._stage * config.stage_size + self._warp * (STORE_SUBTILES * SUBTILE)
        halves = VECTOR // y.widest
        memory = kernel.for_subtiles(self._shared), divide(start, halves), grid.subtile_width
        subtiles: Subtiles | None = None
        if grid.results:
            subtiles = TmaSubtiles(*memory, grid.results, lane)
        elif kernel.has_subtiles:
            subtiles = kernel.stored_subtiles(*memory, y, lane)
        corner = kernel.stack_of(tile), tile.top + self._top, tile.left + self._left
        shape, spare = (rows // BAND, BAND, columns), config.spare_registers(grid.resident)
        return Epilogue(y, *corner, *shape, lane, subtiles, spare, uses_stmatrix=True)
