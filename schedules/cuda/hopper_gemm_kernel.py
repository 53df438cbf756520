"""The kernel of `HopperGemm`.

One thread of each block loads tiles of A and B into a ring. The consumer warpgroups multiply
them and send their results out through shared memory, while the loads of the next tile go on.
TMA reads zeros past an edge and writes nothing there, so edges need no code.
"""

from typing import Any, no_type_check

from tvm.script import tirx as T

from tvmops.ops.dot import GemmLayout
from tvmops.schedules.cuda import hopper, ptx
from tvmops.schedules.cuda.hopper_gemm import SLAB, STORE_SLABS, TILE_K, Config
from tvmops.schedules.cuda.tiling import grouped_order

_STORE = "cp.async.bulk.tensor.2d.global.shared::cta.tile.bulk_group"


def hopper_gemm(config: Config, layout: GemmLayout, multiprocessors: int) -> Any:
    tile_m, tile_n, consumers = config.tile_m, config.tile_n, config.consumers
    cluster_m, cluster_n = config.cluster_m, config.cluster_n
    cluster, dtype = cluster_m * cluster_n, layout.dtype
    bands = tile_m // consumers // 64  # of 64 rows, wgmma's height, for each consumer
    band_sums = tile_n // 2

    a_tiles = hopper.OperandTiles(0, tile_m, not layout.transpose_a, sharers=cluster_n)
    b_at = config.stages * a_tiles.size
    b_tiles = hopper.OperandTiles(b_at, tile_n, layout.transpose_b, sharers=cluster_m)
    slabs_at = b_at + config.stages * b_tiles.size
    ring_at = slabs_at + consumers * STORE_SLABS * SLAB
    operand = ptx.TYPES[dtype]
    wgmma = f"wgmma.mma_async.sync.aligned.m64n{tile_n}k16.f32.{operand}.{operand}"
    wgmma_options = (1, 1, int(not a_tiles.k_major), int(not b_tiles.k_major))

    @no_type_check
    @T.inline
    def load_tile(ring, step, a_map, b_map, m0, n0, rank, K):
        rank_m, rank_n = T.meta_var((rank % cluster_m, rank // cluster_m))
        same_rows: T.let = (1 + (cluster_n - 1) * 2**cluster_m) << rank_m
        same_columns: T.let = (2**cluster_m - 1) << (rank_n * cluster_m)
        for k in T.serial(T.ceildiv(K, TILE_K), unroll=False):
            ring.begin_filling(step[0], 2 * (a_tiles.size + b_tiles.size))
            a_tiles.load(ring, step[0], a_map, m0, k * TILE_K, rank_n, same_rows)
            b_tiles.load(ring, step[0], b_map, n0, k * TILE_K, rank_m, same_columns)
            step[0] += T.uint32(1)

    @no_type_check
    @T.inline
    def multiply_tile(sums, ring, step, a_first, b_first, thread, K):
        for i in T.unroll(bands * band_sums):
            sums[i] = T.float32(0)
        hopper.pin(sums, bands * band_sums)
        for k in T.serial(T.ceildiv(K, TILE_K), unroll=False):
            stage: T.let = ring.stage(step[0])
            ring.wait_until_full(step[0])
            T.ptx.wgmma.fence.sync.aligned()
            for j in T.unroll(TILE_K // 16):
                for band in T.unroll(bands):
                    a = T.meta_var(a_tiles.advance(a_first, stage, 64 * band, 16 * j))
                    b = T.meta_var(b_tiles.advance(b_first, stage, 0, 16 * j))
                    registers = T.meta_var(ptx.elements(sums, band * band_sums, band_sums))
                    T.ptx[wgmma](*registers, a, b, T.ptx.pred(1), *wgmma_options)
            T.ptx.wgmma.commit_group.sync.aligned()
            # This step's products stay in flight; the step before has finished with its stage.
            T.ptx.wgmma.wait_group.sync.aligned(1)
            if k > 0:
                ring.release(step[0] - T.uint32(1), thread)
            step[0] += T.uint32(1)
        T.ptx.wgmma.wait_group.sync.aligned(0)
        hopper.pin(sums, bands * band_sums)
        ring.release(step[0] - T.uint32(1), thread)

    @no_type_check
    @T.inline
    def store_slab(sums, first, shared, stored, c_map, m0, n0, consumer, thread):
        slab: T.let = slabs_at + (consumer * STORE_SLABS + stored[0] % STORE_SLABS) * SLAB
        words = T.alloc_local((4,), "uint32")
        for j in T.unroll(4):
            for w in T.unroll(4):
                ptx.pack_pair(words[w], *ptx.elements(sums, first + 8 * j + 2 * w, 2), dtype)
            row, column = T.meta_var(
                (thread // 32 * 16 + thread % 16, 16 * j + thread // 16 % 2 * 8)
            )
            address = T.meta_var(shared.ptr_to([slab + ptx.swizzled(row, column, 64)]))
            T.ptx["stmatrix.sync.aligned.m8n8.x4.shared.b16"](address, *ptx.elements(words, 0, 4))
        T.ptx.fence.proxy.async_.shared__cta()
        # Past this barrier the slab is complete, and the next one is free to be filled.
        if thread == 0:
            T.ptx["cp.async.bulk.wait_group.read"](STORE_SLABS - 2)
        T.ptx.bar.sync(T.uint32(consumer + 1), T.uint32(128))
        if thread == 0:
            T.ptx[_STORE](T.address_of(c_map), n0, m0, shared.ptr_to([slab]))
            T.ptx["cp.async.bulk.commit_group"]()
        stored[0] += 1

    def tile_origin(tile: Any, rank: Any, rows: Any, columns: Any) -> tuple[Any, Any]:
        row, column = grouped_order(tile, rows, columns, config.group)
        m0 = (row * cluster_m + rank % cluster_m) * tile_m
        return m0, (column * cluster_n + rank // cluster_m) * tile_n

    @no_type_check
    @T.prim_func
    def main(a: T.handle, b: T.handle, c: T.handle):
        T.func_attr({"tirx.kernel_launch_params": ["tirx.use_programtic_dependent_launch"]})
        M, N, K = T.int32(), T.int32(), T.int32()
        A = T.match_buffer(a, layout.a(M, K), dtype, align=16)
        B = T.match_buffer(b, layout.b(K, N), dtype, align=16)
        C = T.match_buffer(c, (M, N), dtype, align=16)
        a_map: T.let[T.handle("tensormap")] = T.tvm_stack_alloca("tensormap", 1)
        b_map: T.let[T.handle("tensormap")] = T.tvm_stack_alloca("tensormap", 1)
        c_map: T.let[T.handle("tensormap")] = T.tvm_stack_alloca("tensormap", 1)
        hopper.encode_tensor_map(a_map, A, a_tiles.box_rows)
        hopper.encode_tensor_map(b_map, B, b_tiles.box_rows)
        hopper.encode_tensor_map(c_map, C, 64)
        # From here on a "tile" is what a whole cluster computes at once.
        rows: T.let = T.ceildiv(M, tile_m * cluster_m)
        columns: T.let = T.ceildiv(N, tile_n * cluster_n)
        clusters: T.let = T.min(rows * columns, multiprocessors // cluster)

        T.device_entry()
        T.attr({"tirx.launch_bounds_min_blocks_per_sm": 1})
        T.attr({"tirx.dyn_smem_bytes": config.shared_bytes})
        block = T.cta_id([clusters * cluster])
        rank = T.cta_id_in_cluster([cluster])
        tx = T.thread_id([128 * consumers + 32])
        shared = T.alloc_buffer((config.shared_bytes // 2,), dtype, scope="shared.dyn", align=1024)
        ring = T.meta_var(hopper.Ring(shared, ring_at, config.stages, cluster))
        step = T.alloc_local((1,), "uint32")
        step[0] = T.uint32(0)
        tile: T.int32 = block // cluster

        if tx == 0:
            ring.initialise(consumers)
        if tx == 128 * consumers:
            T.ptx.prefetch.tensormap(T.address_of(a_map))
            T.ptx.prefetch.tensormap(T.address_of(b_map))
            T.ptx.prefetch.tensormap(T.address_of(c_map))
        if cluster == 1:
            T.cuda.cta_sync()
        else:
            hopper.cluster_sync()
        # All of the above overlaps the stream's previous kernel, and ours the next one's start.
        T.ptx.griddepcontrol.wait()
        T.ptx.griddepcontrol.launch_dependents()

        if tx == 128 * consumers:
            while tile < rows * columns:
                m0, n0 = tile_origin(tile, rank, rows, columns)
                load_tile(ring, step, a_map, b_map, m0, n0, rank, K)
                tile += clusters
        elif tx < 128 * consumers:
            # The shuffle tells the compiler that the descriptors are the same across the warp.
            consumer: T.let = T.tvm_warp_shuffle(0xFFFFFFFF, tx // 128, 0, 32, 32)
            sums = T.alloc_local((bands * band_sums,), "float32")
            stored = T.alloc_local((1,), "int32")
            stored[0] = 0
            a_first: T.uint64
            b_first: T.uint64
            a_tiles.describe(a_first, shared, consumer * bands * 64)
            b_tiles.describe(b_first, shared, 0)
            while tile < rows * columns:
                m0, n0 = tile_origin(tile, rank, rows, columns)
                multiply_tile(sums, ring, step, a_first, b_first, tx % 128, K)
                for band in T.unroll(bands):
                    for j in T.unroll(tile_n // 64):
                        corner = T.meta_var((m0 + 64 * (consumer * bands + band), n0 + 64 * j))
                        first = T.meta_var(band * band_sums + 32 * j)
                        store_slab(sums, first, shared, stored, c_map, *corner, consumer, tx % 128)
                tile += clusters
            if tx % 128 == 0:
                T.ptx["cp.async.bulk.wait_group.read"](0)
        if cluster > 1:
            hopper.cluster_sync()  # the others still signal this block's barriers

    return main
