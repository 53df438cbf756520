"""The kernel of `PackedGemm`.

The threads pack a block of B together, into panels as wide as a register tile. Then each takes
strips of A as tall as one, packs them to stay in L1, and multiplies them by every panel.

Sizes are held in variables, not `T.let`s: TVM would inline those and simplify for minutes.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, no_type_check

from tvm.script import tirx as T

from tvmops.schedules.cpu.registers import RegisterTile
from tvmops.workload import ITEM_BYTES

if TYPE_CHECKING:
    from tvmops.ops.dot import GemmLayout
    from tvmops.schedules.cpu.packed_gemm import Config

WORK_PER_TASK = 1 << 17  # multiply-adds below which sharing out work does not pay
K_UNROLL = 8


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

    def b_row(panel: Any, k: Any) -> Any:
        """The spare row keeps the panels out of each other's cache sets."""
        return panel * (max_depth + 1) + k

    @no_type_check
    @T.inline
    def pack_b(B, packed, k0, depth, j0, panels, N):
        # Columns past the edge repeat the last one. Their sums are never stored.
        if layout.transpose_b:
            for p in T.parallel(panels):
                for k in range(depth):
                    for j in T.unroll(columns):
                        column: T.int64 = T.min(j0 + p * columns + j, N - 1)
                        packed[b_row(p, k), j] = T.float32(B[column, k0 + k])
        else:
            whole: T.int64 = T.min(panels, (N - j0) // columns)
            for k in T.parallel(depth):
                for p in range(whole):
                    for j in T.vectorized(columns):
                        packed[b_row(p, k), j] = T.float32(B[k0 + k, j0 + p * columns + j])
                for j in range((panels - whole) * columns):
                    column: T.int64 = T.min(j0 + whole * columns + j, N - 1)
                    packed[b_row(whole, k), j] = T.float32(B[k0 + k, column])

    @no_type_check
    @T.inline
    def pack_a(A, packed, i0, k0, depth, M):
        # Rows past the edge repeat the last one too.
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

    def multiply_step(sums: RegisterTile, a: Any, b: Any, p: Any, k: Any) -> None:
        sums.add_outer_product(lambda i: a[a_at(i, k)], b, b_row(p, k))

    @no_type_check
    @T.inline
    def multiply_tile(C, partial, a, b, edge, p, i0, j0, depth, first, last, M, N):
        sums = T.meta_var(RegisterTile(rows, vectors, lanes))
        for k in range(depth // K_UNROLL):
            for u in T.unroll(K_UNROLL):
                multiply_step(sums, a, b, p, k * K_UNROLL + u)
        for k in range(depth // K_UNROLL * K_UNROLL, depth):
            multiply_step(sums, a, b, p, k)

        if i0 + rows <= M and j0 + columns <= N:
            if not first:
                sums.add_from(partial, i0, j0)
            if last:
                sums.store(C, i0, j0)
            else:
                sums.store(partial, i0, j0)
        else:
            sums.store(edge, 0, 0)  # registers cannot be indexed by a variable
            for i, j in T.grid(T.min(rows, M - i0), T.min(columns, N - j0)):
                total: T.float32 = edge[i, j]
                if not first:
                    total += partial[i0 + i, j0 + j]
                if last:
                    C[i0 + i, j0 + j] = T.Cast(dtype, total)
                else:
                    partial[i0 + i, j0 + j] = total

    @no_type_check
    @T.inline
    def multiply(A, B, C, partial, M, N, K):
        strips: T.int64 = T.ceildiv(M, rows)
        panels: T.int64 = T.ceildiv(N, columns)
        work: T.int64 = strips * rows * panels * columns * K
        team: T.int64 = T.call_extern("int64", "tvmops_limit_tasks", work // WORK_PER_TASK)
        cuts: T.int64 = T.ceildiv(4 * team - 3, strips)  # of each strip, if strips are few
        b = T.alloc_buffer((b_row(max_panels, 0), columns), "float32")
        k_blocks: T.int64 = T.max(T.ceildiv(K, max_depth), 1)
        n_blocks: T.int64 = T.ceildiv(panels, max_panels)
        for n_block, k_block in T.grid(n_blocks, k_blocks):
            p0: T.int64 = share(panels, n_blocks, n_block)
            width: T.int64 = share(panels, n_blocks, n_block + 1) - p0
            k0: T.int64 = share(K, k_blocks, k_block)
            depth: T.int64 = share(K, k_blocks, k_block + 1) - k0
            first: T.bool = k_block == 0
            last: T.bool = k_block == k_blocks - 1
            pack_b(B, b, k0, depth, p0 * columns, width, N)
            for task in T.parallel(strips * cuts):
                a = T.alloc_buffer((rows * (max_depth + lanes),), "float32")
                edge = T.alloc_buffer((rows, columns), "float32")
                i0: T.int64 = task % strips * rows
                left: T.int64 = share(width, cuts, task // strips)
                right: T.int64 = share(width, cuts, task // strips + 1)
                pack_a(A, a, i0, k0, depth, M)
                for p in range(left, right):
                    j: T.int64 = (p0 + p) * columns
                    multiply_tile(C, partial, a, b, edge, p, i0, j, depth, first, last, M, N)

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
