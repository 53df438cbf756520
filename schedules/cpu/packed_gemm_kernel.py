"""The kernel of `PackedGemm`.

The threads pack a block of B together, into panels as wide as a register tile. Then each takes
bands of A, packs them into strips as tall as one, and multiplies every strip by every panel.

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
RUN = 384  # products summed in one chain; longer ones would be less accurate than a BLAS
LINE = 16  # float32 values in a cache line


def share(total: Any, parts: Any, index: Any) -> Any:
    """Where part `index` begins when `total` is cut into nearly equal parts."""
    return total * index // parts


def prefetch_tile(matrix: Any, top: Any, left: Any, rows: int, columns: int) -> None:
    """For writing. It is harmless outside the matrix."""
    for i in range(rows):
        for j in (*range(0, columns, LINE), columns - 1):
            address = T.address_of(matrix[top + i, left + j])
            T.evaluate(T.call_intrin("void", "tirx.prefetch", address, 1, 3, 1))


def packed_gemm(config: Config, layout: GemmLayout, lanes: int) -> Any:
    rows, vectors, max_depth = config.rows, config.vectors, config.depth
    columns = vectors * lanes
    max_panels = max(1, config.width // columns)
    dtype, align = layout.dtype, ITEM_BYTES[layout.dtype]
    band_rows, strip_size = config.strips * rows, rows * (max_depth + lanes)

    def a_at(strip: Any, i: Any, k: Any) -> Any:
        """Packed A keeps A's own order, so that packing it is a plain copy."""
        within = k * rows + i if layout.transpose_a else i * (max_depth + lanes) + k
        return strip * strip_size + within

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
    def pack_a(A, packed, strip, i0, k0, depth, M):
        # Rows past the edge repeat the last one too.
        if layout.transpose_a:
            for k in range(depth):
                for i in T.unroll(rows):
                    packed[a_at(strip, i, k)] = T.float32(A[k0 + k, T.min(i0 + i, M - 1)])
        else:
            for v in range(depth // lanes):
                for i in T.unroll(rows):
                    row: T.int64 = T.min(i0 + i, M - 1)
                    for e in T.vectorized(lanes):
                        packed[a_at(strip, i, v * lanes + e)] = T.float32(
                            A[row, k0 + v * lanes + e]
                        )
            for k in range(depth // lanes * lanes, depth):
                for i in T.unroll(rows):
                    packed[a_at(strip, i, k)] = T.float32(A[T.min(i0 + i, M - 1), k0 + k])

    def multiply_step(sums: RegisterTile, a: Any, b: Any, strip: Any, panel: Any, k: Any) -> None:
        sums.add_outer_product(lambda i: a[a_at(strip, i, k)], b, b_row(panel, k))

    @no_type_check
    @T.inline
    def multiply_tile(tile, a, b, strip, panel, depth):
        for run in range(T.max(T.ceildiv(depth, RUN), 1)):
            start: T.int64 = run * RUN
            length: T.int64 = T.min(RUN, depth - start)
            sums = T.meta_var(RegisterTile(rows, vectors, lanes))
            for k in range(length // K_UNROLL):
                for u in T.unroll(K_UNROLL):
                    multiply_step(sums, a, b, strip, panel, start + k * K_UNROLL + u)
            for k in range(length // K_UNROLL * K_UNROLL, length):
                multiply_step(sums, a, b, strip, panel, start + k)
            if run > 0:
                sums.add_from(tile)
            sums.store(tile)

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
    def store_tile(C, partial, tile, i0, j0, first, last, M, N):
        for i in range(T.min(rows, M - i0)):
            if j0 + columns <= N:
                for j in T.vectorized(columns):
                    store(C, partial, i0 + i, j0 + j, tile[i, j], first, last)
            else:
                for j in range(N - j0):
                    store(C, partial, i0 + i, j0 + j, tile[i, j], first, last)

    @no_type_check
    @T.inline
    def multiply_block(A, b, C, partial, j0, panels, k0, depth, team, M, N, K):
        """Every band of A by one packed block of B. Few bands are cut up, to occupy the team."""
        first: T.bool = k0 == 0
        last: T.bool = k0 + depth == K
        bands: T.int64 = T.ceildiv(M, band_rows)
        cuts: T.int64 = T.ceildiv(4 * team - 3, bands)
        for task in T.parallel(bands * cuts):
            a = T.alloc_buffer((config.strips * strip_size,), "float32")
            tile = T.alloc_buffer((rows, columns), "float32")
            top: T.int64 = task % bands * band_rows
            strips: T.int64 = T.min(config.strips, T.ceildiv(M - top, rows))
            left: T.int64 = share(panels, cuts, task // bands)
            right: T.int64 = share(panels, cuts, task // bands + 1)
            for strip in range(strips):
                pack_a(A, a, strip, top + strip * rows, k0, depth, M)
            for panel in range(left, right):
                for strip in range(strips):
                    i: T.int64 = top + strip * rows
                    j: T.int64 = j0 + panel * columns
                    prefetch_tile(partial, i, j, rows, columns)
                    multiply_tile(tile, a, b, strip, panel, depth)
                    store_tile(C, partial, tile, i, j, first, last, M, N)

    @no_type_check
    @T.inline
    def multiply(A, B, C, partial, M, N, K):
        panels: T.int64 = T.ceildiv(N, columns)
        work: T.int64 = T.max(M, rows) * panels * columns * K
        team: T.int64 = T.call_extern("int64", "tvmops_limit_tasks", work // WORK_PER_TASK)
        b = T.alloc_buffer((b_row(max_panels, 0), columns), "float32")
        k_blocks: T.int64 = T.max(T.ceildiv(K, max_depth), 1)
        n_blocks: T.int64 = T.ceildiv(panels, max_panels)
        for n_block, k_block in T.grid(n_blocks, k_blocks):
            j0: T.int64 = share(panels, n_blocks, n_block) * columns
            width: T.int64 = share(panels, n_blocks, n_block + 1) - j0 // columns
            k0: T.int64 = share(K, k_blocks, k_block)
            depth: T.int64 = share(K, k_blocks, k_block + 1) - k0
            pack_b(B, b, k0, depth, j0, width, N)
            multiply_block(A, b, C, partial, j0, width, k0, depth, team, M, N, K)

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
