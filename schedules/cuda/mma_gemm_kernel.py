"""The kernel of `MmaGemm`.

Two pipelines run at once: global memory to shared memory, several tiles ahead, and shared memory
to registers, one fragment ahead.
"""

from dataclasses import dataclass
from typing import Any, no_type_check

from tvm.script import tirx as T

from tvmops.ops.dot import GemmLayout
from tvmops.schedules.cuda import ptx
from tvmops.schedules.cuda.mma_gemm import Config
from tvmops.schedules.cuda.tiling import grouped_order

_GROUP = 8


@dataclass(frozen=True)
class SharedTile:
    """A swizzled piece of a matrix, in the matrix's own order, that a block copies together."""

    offset: int
    rows: int
    width: int
    vector: int  # elements in one copy
    threads: int

    @property
    def size(self) -> int:
        return self.rows * self.width

    @property
    def passes(self) -> int:
        return self.size // (self.threads * self.vector)

    def at(self, stage: Any, row: Any, column: Any) -> Any:
        return self.offset + stage * self.size + ptx.swizzled(row, column, self.width)

    def piece(self, index: Any, thread: Any) -> tuple[Any, Any]:
        """The row and column that a thread copies in one pass."""
        element = (index * self.threads + thread) * self.vector
        return element // self.width, element % self.width

    @no_type_check
    @T.inline
    def load(self, shared, stage, matrix, top, left, thread):
        """Start the copy into a stage. What lies outside the matrix reads as zero."""
        size = T.meta_var(2 * self.vector)
        for index in T.unroll(self.passes):
            row, column = T.meta_var(self.piece(index, thread))
            inside: T.let = top + row < matrix.shape[0] and left + column < matrix.shape[1]
            at = T.meta_var(self.at(stage, row, column))
            if self.vector == 1:  # cp.async moves four bytes or more
                zero = T.meta_var(T.Cast(matrix.dtype, 0))
                shared[at] = T.if_then_else(inside, matrix[top + row, left + column], zero)
            else:
                T.ptx[f"cp.async.{'cg' if size == 16 else 'ca'}.shared.global"](
                    shared.ptr_to([at]),
                    matrix.ptr_to([top + row, left + column]),
                    size,
                    T.Select(inside, T.uint32(size), T.uint32(0)),
                )

    @no_type_check
    @T.inline
    def store(self, shared, matrix, top, left, thread):
        for index in T.serial(self.passes):
            row, column = T.meta_var(self.piece(index, thread))
            if top + row < matrix.shape[0] and left + column < matrix.shape[1]:
                for e in T.vectorized(self.vector):
                    matrix[top + row, left + column + e] = shared[self.at(0, row, column) + e]

    @no_type_check
    @T.inline
    def load_fragment(self, words, first, shared, stage, start, k, lane, k_major):
        """Four 8x8 matrices; each eight lanes name their own `start` (along m or n) and `k`."""
        row, column = T.meta_var((start + lane % 8, k) if k_major else (k + lane % 8, start))
        T.ptx[f"ldmatrix.sync.aligned.m8n8.x4{'' if k_major else '.trans'}.shared.b16"](
            *ptx.elements(words, first, 4), shared.ptr_to([self.at(stage, row, column)])
        )


def mma_gemm(config: Config, layout: GemmLayout) -> Any:
    tile_m, tile_n, tile_k, stages = config.tile_m, config.tile_n, config.tile_k, config.stages
    warp_m, warp_n = tile_m // config.warps_m, tile_n // config.warps_n
    down, across, slices = warp_m // 16, warp_n // 8, tile_k // 16  # a warp's grid of mma.sync
    dtype, align, copying = layout.dtype, 2 * layout.vector, (layout.vector, config.threads)
    size_type = getattr(T, layout.index)

    a_tile = SharedTile(0, *layout.a(tile_m, tile_k), *copying)
    b_tile = SharedTile(stages * a_tile.size, *layout.b(tile_k, tile_n), *copying)
    c_tile = SharedTile(0, tile_m, tile_n, *copying)
    a_k_major, b_k_major = not layout.transpose_a, layout.transpose_b
    mma = f"mma.sync.aligned.m16n8k16.row.col.f32.{ptx.TYPES[dtype]}.{ptx.TYPES[dtype]}.f32"

    def warp_origin(tx: Any) -> tuple[Any, Any]:
        return tx // 32 // config.warps_n * warp_m, tx // 32 % config.warps_n * warp_n

    @no_type_check
    @T.inline
    def load_stage(shared, stage, A, B, m0, n0, k0, tx):
        a_tile.load(shared, stage, A, *layout.a(m0, size_type(k0)), tx)
        b_tile.load(shared, stage, B, *layout.b(size_type(k0), n0), tx)
        T.ptx.cp.async_.commit_group()

    @no_type_check
    @T.inline
    def load_fragments(a, b, shared, stage, index, tx):
        """Slice `index` of a stage, into the half of the registers that is not in use."""
        top, left = T.meta_var(warp_origin(tx))
        low, high = T.meta_var((tx // 8 % 2 * 8, tx // 16 % 2 * 8))
        for i in T.unroll(down):
            first, m = T.meta_var((4 * (index % 2 * down + i), top + 16 * i + low))
            a_tile.load_fragment(a, first, shared, stage, m, 16 * index + high, tx, a_k_major)
        for j in T.unroll(across // 2):
            first, n = T.meta_var((2 * (index % 2 * across + 2 * j), left + 16 * j + high))
            b_tile.load_fragment(b, first, shared, stage, n, 16 * index + low, tx, b_k_major)

    @no_type_check
    @T.inline
    def multiply_fragments(sums, a, b, index):
        for i in T.unroll(down):
            for j in T.unroll(across):
                own = T.meta_var(ptx.elements(sums, 4 * (i * across + j), 4))
                a_words = T.meta_var(ptx.elements(a, 4 * (index % 2 * down + i), 4))
                b_words = T.meta_var(ptx.elements(b, 2 * (index % 2 * across + j), 2))
                T.ptx[mma](*own, *a_words, *b_words, *own)

    @no_type_check
    @T.inline
    def round_into_shared(shared, sums, tx):
        top, left = T.meta_var(warp_origin(tx))
        word: T.uint32
        for i in T.unroll(down):
            for j in T.unroll(across):
                for half in T.unroll(2):
                    pair = T.meta_var(ptx.elements(sums, 4 * (i * across + j) + 2 * half, 2))
                    row = T.meta_var(top + 16 * i + 8 * half + tx % 32 // 4)
                    at = T.meta_var(c_tile.at(0, row, left + 8 * j + tx % 4 * 2))
                    ptx.pack_pair(word, *pair, dtype)
                    T.ptx.st.shared.b32(shared.ptr_to([at]), word)

    @no_type_check
    @T.prim_func
    def main(a: T.handle, b: T.handle, c: T.handle):
        M, N, K = size_type(), size_type(), size_type()
        A = T.match_buffer(a, layout.a(M, K), dtype, align=align)
        B = T.match_buffer(b, layout.b(K, N), dtype, align=align)
        C = T.match_buffer(c, (M, N), dtype, align=align)
        rows: T.let = T.int32(T.ceildiv(M, tile_m))
        columns: T.let = T.int32(T.ceildiv(N, tile_n))

        T.device_entry()
        T.attr({"tirx.dyn_smem_bytes": config.shared_bytes})
        block = T.cta_id([rows * columns])
        tx = T.thread_id([config.threads])
        shared = T.alloc_buffer((config.shared_bytes // 2,), dtype, scope="shared.dyn", align=128)
        sums = T.alloc_local((4 * down * across,), "float32")
        a_words = T.alloc_local((2 * 4 * down,), "uint32")
        b_words = T.alloc_local((2 * 2 * across,), "uint32")
        row, column = grouped_order(block, rows, columns, _GROUP)
        m0 = size_type(row) * tile_m
        n0 = size_type(column) * tile_n

        for ahead in T.serial(stages - 1, unroll=False):
            load_stage(shared, ahead, A, B, m0, n0, ahead * tile_k, tx)
        for i in T.unroll(4 * down * across):
            sums[i] = T.float32(0)
        T.ptx.cp.async_.wait_group(stages - 2)
        T.cuda.cta_sync()
        load_fragments(a_words, b_words, shared, 0, 0, tx)

        reading: T.int32 = 0
        writing: T.int32 = stages - 1
        for k in T.serial(T.ceildiv(K, tile_k), unroll=False):
            for index in T.unroll(slices):
                if index == slices - 1:
                    # Past this barrier the next stage has arrived and nobody reads this one.
                    T.ptx.cp.async_.wait_group(stages - 2)
                    T.cuda.cta_sync()
                    writing = reading
                    reading = T.Select(reading == stages - 1, 0, reading + 1)
                load_fragments(a_words, b_words, shared, reading, (index + 1) % slices, tx)
                if index == 0:
                    load_stage(shared, writing, A, B, m0, n0, (k + stages - 1) * tile_k, tx)
                multiply_fragments(sums, a_words, b_words, index)

        T.ptx.cp.async_.wait_group(0)
        T.cuda.cta_sync()
        round_into_shared(shared, sums, tx)
        T.cuda.cta_sync()
        c_tile.store(shared, C, m0, n0, tx)

    return main
