"""The main loop of `HopperGemm`.

One thread of each block loads tiles of A and B into a ring. The consumer warpgroups multiply
them and send their results out through shared memory, while the loads of the next tile go on.
"""

from collections.abc import Callable
from typing import Any

from tvm.tirx.script import builder as T

from tvmops.device import Device
from tvmops.schedules import script
from tvmops.schedules.cuda import hopper, ptx, tensor_maps
from tvmops.schedules.cuda.epilogue import BAND, Epilogue, Slabs, StoredSlabs
from tvmops.schedules.cuda.hopper_gemm import SLAB, STORE_SLABS, TILE_K, Config
from tvmops.schedules.cuda.product_kernel import Grid, ProductKernel, Tile
from tvmops.schedules.cuda.tensor_cores import LINE, VECTOR, Variant, joined_blocks
from tvmops.schedules.script import assign, divide, remainder, variable, when

_WARPGROUP, _WGMMA_ROWS, _WGMMA_K = 128, 64, 16


def hopper_gemm(config: Config, variant: Variant, device: Device) -> Any:
    def body() -> None:
        kernel = ProductKernel(variant, config, TILE_K, device.capability)
        kernel.emit(_MainLoop(kernel, config, device).emit)

    return script.build(body, "cuda")


class _MainLoop:
    def __init__(self, kernel: ProductKernel, config: Config, device: Device) -> None:
        self._kernel, self._config, variant, y = kernel, config, kernel.variant, kernel.destination
        self._cluster = config.cluster_m * config.cluster_n
        self._bands = config.tile_m // config.consumers // _WGMMA_ROWS  # of each warp
        # A tile of the grid is what a whole cluster computes at once.
        extents = config.tile_m * config.cluster_m, config.tile_n * config.cluster_n
        self._grid, self._resident = Grid(*extents, config.group), config.resident(variant, device)
        most = self._resident * device.multiprocessors // self._cluster
        tiles = kernel.count_tiles(self._grid)
        # A `ClusterSum` adds only once, so its blocks take one tile each.
        self._clusters = tiles if config.joined else T.min(tiles, most)

        b_at = config.stages * config.tile_m * TILE_K
        self._slabs_at = b_at + config.stages * config.tile_n * TILE_K
        planes = variant.planes
        self._a = hopper.FactorTiles(kernel.a, planes, 0, config.tile_m, config.cluster_n)
        self._b = hopper.FactorTiles(kernel.b, planes, b_at, config.tile_n, config.cluster_m)
        tma_stores = y.array.dtype != "float32" and y.vector == VECTOR and variant.has_whole_lines
        self._results = tensor_maps.Results(y, kernel.a.factor.sizes.batch) if tma_stores else None

    def emit(self) -> None:
        config, launcher, cluster = self._config, self._kernel.launcher, self._cluster
        producer = _WARPGROUP * config.consumers
        shape = self._clusters * cluster, producer + 32, cluster * joined_blocks(config)
        with launcher.early_kernel(*shape, self._resident, config.shared_bytes) as (block, thread):
            size, dtype = config.shared_bytes // 2, self._kernel.variant.dtype
            shared = T.alloc_buffer((size,), dtype, scope="shared.dyn", align=1024)
            ring_at = self._slabs_at + 4 * config.consumers * STORE_SLABS * SLAB
            ring = hopper.Ring(shared, ring_at, config.stages, cluster)
            with when(thread == 0):
                ring.initialise(config.consumers)
                if config.joined:
                    self._kernel.cluster_sum(shared, producer).initialise()
            with when(thread == producer):
                tensor_maps_used = self._a.tensor_map, self._b.tensor_map, self._results
                for tensor_map in filter(None, tensor_maps_used):
                    tensor_map.prefetch()
            T.evaluate(T.cuda.cta_sync())
            if cluster > 1 or config.joined:
                ptx.meet_cluster()

            # The shuffle and the election let the compiler keep addresses in uniform registers.
            warp = variable(T.tvm_warp_shuffle(ptx.ALL_LANES, divide(thread, 32), 0, 32, 32))
            with T.If(warp < producer // 32):
                with T.Then():
                    self._consume(ring, block, thread, warp)
                with T.Else(), when(T.cuda.elect_sync() != 0):
                    self._produce(ring, block)

    def _produce(self, ring: hopper.Ring, block: Any) -> None:
        config, (rank_m, rank_n) = self._config, self._ranks(block)
        same_rows = T.int32(1 + (config.cluster_n - 1) * 2**config.cluster_m) << rank_m
        same_columns = T.int32(2**config.cluster_m - 1) << (rank_n * config.cluster_m)

        def load(tile: Tile) -> None:
            load_a = self._a.loader(ring, tile.top, rank_n, same_rows)
            load_b = self._b.loader(ring, tile.left, rank_m, same_columns)
            next_step = self._kernel.walk(tile)
            with T.serial(self._kernel.steps, unroll=False):
                a_step, b_step = next_step()
                ring.begin_filling(2 * (self._a.size + self._b.size))
                load_a(a_step)
                load_b(b_step)
                ring.advance()

        self._for_tiles(block, load)
        if self._cluster > 1:
            ring.drain()

    def _consume(self, ring: hopper.Ring, block: Any, thread: Any, warp: Any) -> None:
        config, kernel, lane = self._config, self._kernel, remainder(thread, 32)
        first_row = divide(warp, 4) * self._bands * _WGMMA_ROWS
        sums = T.alloc_local((self._bands * config.tile_n // 2,), "float32")
        multiply = self._multiplier(ring, sums, first_row, remainder(thread, _WARPGROUP))
        slabs = self._slabs(ring.shared, warp, lane)
        cluster_sum = kernel.cluster_sum(ring.shared, _WARPGROUP * config.consumers)

        def compute(tile: Tile) -> None:
            top = tile.top + first_row + remainder(warp, 4) * BAND
            corner = kernel.stack_of(tile), top, tile.left
            shape = self._bands, _WGMMA_ROWS, config.tile_n
            epilogue = Epilogue(kernel.destination, *corner, *shape, lane)
            totals = kernel.accumulate(sums, multiply)
            cluster_sum.add(tile.part, thread, totals, lambda: epilogue.write(totals, slabs))

        self._for_tiles(block, compute)
        if isinstance(slabs, hopper.SentSlabs):
            slabs.wait(unsent=0)

    def _multiplier(
        self, ring: hopper.Ring, sums: Any, first_row: Any, thread: Any
    ) -> Callable[[Any], None]:
        tile_n, operand = self._config.tile_n, ptx.TYPES[self._kernel.variant.dtype]
        wgmma = f"wgmma.mma_async.sync.aligned.m64n{tile_n}k16.f32.{operand}.{operand}"
        options = 1, 1, int(not self._a.k_major), int(not self._b.k_major)
        a, b = self._a.describer(ring.shared, first_row), self._b.describer(ring.shared, 0)

        def multiply(count: Any) -> None:
            hopper.pin(sums)
            with T.serial(count, unroll=False) as step:
                stage = variable(ring.stage)
                ring.wait_until_full()
                ptx.run("wgmma.fence.sync.aligned")
                with T.unroll(TILE_K // _WGMMA_K) as j, T.unroll(self._bands) as band:
                    own = ptx.elements(sums, band * (tile_n // 2), tile_n // 2)
                    factors = a(stage, _WGMMA_ROWS * band, _WGMMA_K * j), b(stage, 0, _WGMMA_K * j)
                    adds = T.ptx.pred(T.Cast("int32", T.Or(j > 0, step > 0)))
                    ptx.run(wgmma, *own, *factors, adds, *options)
                ptx.run("wgmma.commit_group.sync.aligned")
                # This step's products stay in flight; the step before has finished with its stage.
                ptx.run("wgmma.wait_group.sync.aligned", 1)
                with when(step > 0):
                    ring.release_previous(thread)
                ring.advance()
            ptx.run("wgmma.wait_group.sync.aligned", 0)
            hopper.pin(sums)
            ring.release_previous(thread)

        return multiply

    def _slabs(self, shared: Any, warp: Any, lane: Any) -> Slabs:
        start = self._slabs_at + warp * (STORE_SLABS * SLAB)
        if self._results:
            return hopper.SentSlabs(shared, start, self._results, lane)
        return StoredSlabs(shared, start, LINE, self._kernel.destination, lane)

    def _for_tiles(self, block: Any, visit: Callable[[Tile], None]) -> None:
        config, kernel, (rank_m, rank_n) = self._config, self._kernel, self._ranks(block)
        number = variable(divide(block, self._cluster))
        with T.While(number < kernel.count_tiles(self._grid)):
            tile = kernel.tile(self._grid, number)
            top, left = tile.top + rank_m * config.tile_m, tile.left + rank_n * config.tile_n
            # All up to the first wait overlaps the stream's previous kernel.
            kernel.launcher.await_inputs()
            visit(tile._replace(top=top, left=left))
            assign(number, number + self._clusters)

    def _ranks(self, block: Any) -> tuple[Any, Any]:
        rank, cluster_m = remainder(block, self._cluster), self._config.cluster_m
        return remainder(rank, cluster_m), divide(rank, cluster_m)
