"""The kernel of `PackedGemm`.

Each thread owns a rectangle of C, so threads never wait for each other. It packs a block of B to
stay in L2, then a few rows of A at a time to stay in L1, and multiplies the two tile by tile.

Sizes are held in variables, not `T.let`s: TVM would inline those and simplify for minutes.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, no_type_check

from tvm.script import tirx as T

from tvmops.workload import ITEM_BYTES

if TYPE_CHECKING:
    from tvmops.ops.dot import GemmLayout
    from tvmops.schedules.cpu.packed_gemm import Config

WORK_PER_THREAD = 1 << 17  # multiply-adds below which waking another thread does not pay
PACKING_COST = 32  # of one element of B, in multiply-adds
K_UNROLL = 4


def share(total: Any, parts: Any, index: Any) -> Any:
    """Where part `index` begins when `total` is cut into nearly equal parts."""
    return total * index // parts


def packed_gemm(config: Config, layout: GemmLayout, lanes: int) -> Any:
    rows, vectors, max_depth = config.rows, config.vectors, config.depth
    columns = vectors * lanes
    max_panels = max(1, config.width // columns)
    dtype, align = layout.dtype, ITEM_BYTES[layout.dtype]

    def a_at(i: Any, k: Any) -> Any:
        """Packed A keeps A's own order, so that packing it is a plain copy."""
        return k * rows + i if layout.transpose_a else i * (max_depth + lanes) + k

    @no_type_check
    @T.inline
    def pack_b(B, packed, k0, depth, j0, panels, N):
        whole: T.int64 = T.min(panels, (N - j0) // columns)
        if layout.transpose_b:
            for p, k in T.grid(whole, depth):
                for j in T.unroll(columns):
                    packed[p, k, j] = T.float32(B[j0 + p * columns + j, k0 + k])
        else:
            for k, p in T.grid(depth, whole):
                for j in T.vectorized(columns):
                    packed[p, k, j] = T.float32(B[k0 + k, j0 + p * columns + j])
        if whole < panels:
            for k, j in T.grid(depth, columns):
                column: T.int64 = T.min(j0 + whole * columns + j, N - 1)
                packed[whole, k, j] = T.float32(B[layout.b(k0 + k, column)])

    @no_type_check
    @T.inline
    def pack_a(A, packed, i0, k0, depth, M):
        # Rows past the edge repeat the last one. Their sums are never stored.
        if layout.transpose_a:
            for k in range(depth):
                for i in T.unroll(rows):
                    packed[a_at(i, k)] = T.float32(A[k0 + k, T.min(i0 + i, M - 1)])
        else:
            for v in range(depth // lanes):
                for i in T.unroll(rows):
                    row: T.int64 = T.min(i0 + i, M - 1)
                    for e in T.vectorized(lanes):
                        packed[a_at(i, v * lanes + e)] = T.float32(A[row, k0 + v * lanes + e])
            for k in range(depth // lanes * lanes, depth):
                for i in T.unroll(rows):
                    packed[a_at(i, k)] = T.float32(A[T.min(i0 + i, M - 1), k0 + k])

    @no_type_check
    @T.inline
    def multiply_step(sums, a, b, p, k):
        for i in T.unroll(rows):
            for v in T.unroll(vectors):
                for e in T.vectorized(lanes):
                    sums[i, v * lanes + e] += a[a_at(i, k)] * b[p, k, v * lanes + e]

    @no_type_check
    @T.inline
    def store(C, partial, i, j, value, first, last):
        if first and last:
            C[i, j] = T.Cast(dtype, value)
        elif first:
            partial[i, j] = value
        elif last:
            C[i, j] = T.Cast(dtype, partial[i, j] + value)
        else:
            partial[i, j] += value

    @no_type_check
    @T.inline
    def multiply_tile(C, partial, a, b, p, i0, j0, depth, first, last, M, N):
        # A small "global" buffer stays in registers; a "local" one is stored at every step.
        sums = T.alloc_buffer((rows, columns), "float32", scope="global")
        for i in T.unroll(rows):
            for v in T.unroll(vectors):
                for e in T.vectorized(lanes):
                    sums[i, v * lanes + e] = T.float32(0)
        for k in range(depth // K_UNROLL):
            for u in T.unroll(K_UNROLL):
                multiply_step(sums, a, b, p, k * K_UNROLL + u)
        for k in range(depth // K_UNROLL * K_UNROLL, depth):
            multiply_step(sums, a, b, p, k)

        if i0 + rows <= M and j0 + columns <= N:
            for i in T.unroll(rows):
                for v in T.unroll(vectors):
                    for e in T.vectorized(lanes):
                        j = T.meta_var(v * lanes + e)
                        store(C, partial, i0 + i, j0 + j, sums[i, j], first, last)
        else:
            # Indexing the sums by a variable would force them out of their registers.
            edge = T.alloc_buffer((rows, columns), "float32", scope="local")
            for i in T.unroll(rows):
                for v in T.unroll(vectors):
                    for e in T.vectorized(lanes):
                        edge[i, v * lanes + e] = sums[i, v * lanes + e]
            for i, j in T.grid(T.min(rows, M - i0), T.min(columns, N - j0)):
                store(C, partial, i0 + i, j0 + j, edge[i, j], first, last)

    @no_type_check
    @T.inline
    def multiply_rectangle(A, B, C, partial, top, bottom, left, panels, M, N, K):
        a = T.alloc_buffer((rows * (max_depth + lanes),), "float32", scope="global")
        # The spare row keeps the panels out of each other's cache sets.
        b = T.alloc_buffer((max_panels, max_depth + 1, columns), "float32", scope="global")
        k_blocks: T.int64 = T.max(T.ceildiv(K, max_depth), 1)
        n_blocks: T.int64 = T.ceildiv(panels, max_panels)
        for n_block, k_block in T.grid(n_blocks, k_blocks):
            p0: T.int64 = share(panels, n_blocks, n_block)
            width: T.int64 = share(panels, n_blocks, n_block + 1) - p0
            j0: T.int64 = (left + p0) * columns
            k0: T.int64 = share(K, k_blocks, k_block)
            depth: T.int64 = share(K, k_blocks, k_block + 1) - k0
            first: T.bool = k_block == 0
            last: T.bool = k_block == k_blocks - 1
            pack_b(B, b, k0, depth, j0, width, N)
            for strip in range(top, bottom):
                i0: T.int64 = strip * rows
                pack_a(A, a, i0, k0, depth, M)
                for p in range(width):
                    j: T.int64 = j0 + p * columns
                    multiply_tile(C, partial, a, b, p, i0, j, depth, first, last, M, N)

    @no_type_check
    @T.inline
    def multiply(A, B, C, partial, M, N, K):
        strips: T.int64 = T.ceildiv(M, rows)
        panels: T.int64 = T.ceildiv(N, columns)
        work: T.int64 = strips * rows * panels * columns * K
        team: T.int64 = T.call_extern("int64", "tvmops_limit_threads", work // WORK_PER_THREAD)

        # Lay the team out as the grid whose largest rectangle is cheapest.
        best = T.alloc_buffer((2,), "int64", scope="local")
        best[1] = T.max_value("int64")
        for across in range(1, team + 1):
            height: T.int64 = T.ceildiv(strips, team // across) * rows
            cost: T.int64 = (height + PACKING_COST) * T.ceildiv(panels, across)
            if cost < best[1]:
                best[0] = across
                best[1] = cost
        grid_n: T.int64 = best[0]
        grid_m: T.int64 = team // grid_n

        for thread in T.parallel(grid_m * grid_n):
            top: T.int64 = share(strips, grid_m, thread // grid_n)
            bottom: T.int64 = share(strips, grid_m, thread // grid_n + 1)
            left: T.int64 = share(panels, grid_n, thread % grid_n)
            right: T.int64 = share(panels, grid_n, thread % grid_n + 1)
            multiply_rectangle(A, B, C, partial, top, bottom, left, right - left, M, N, K)

    @no_type_check
    @T.prim_func(s_tir=True)
    def summing_in_place(a: T.handle, b: T.handle, c: T.handle):
        M, N, K = T.int64(), T.int64(), T.int64()
        A = T.match_buffer(a, layout.a(M, K), dtype, align=align)
        B = T.match_buffer(b, layout.b(K, N), dtype, align=align)
        C = T.match_buffer(c, (M, N), dtype, align=align)
        multiply(A, B, C, C, M, N, K)

    @no_type_check
    @T.prim_func(s_tir=True)
    def summing_apart(a: T.handle, b: T.handle, c: T.handle, workspace: T.handle):
        M, N, K = T.int64(), T.int64(), T.int64()
        A = T.match_buffer(a, layout.a(M, K), dtype, align=align)
        B = T.match_buffer(b, layout.b(K, N), dtype, align=align)
        C = T.match_buffer(c, (M, N), dtype, align=align)
        partial = T.match_buffer(workspace, (M, N), "float32", align=4)
        multiply(A, B, C, partial, M, N, K)

    return summing_in_place if dtype == "float32" else summing_apart
