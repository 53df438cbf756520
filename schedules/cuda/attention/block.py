"""What the blocks of every attention kernel do: stream tiles past resident ones, and multiply."""

import functools
import itertools
import operator
from collections.abc import Callable
from typing import Any

from tvm.tirx.script import builder as T

from tvmops.schedules.cuda.attention.kernel import AttentionKernel, Place, Rows
from tvmops.schedules.cuda.attention.layout import FRAGMENT, LINE_BYTES, VECTOR_BYTES, Layout
from tvmops.schedules.cuda.attention.shared_tile import SharedTile, Thread, Words, split_bits
from tvmops.schedules.cuda.attention.warp_gemm import Accumulators, Tf32x3WarpGemm, WarpGemm
from tvmops.schedules.cuda.primitives import ptx
from tvmops.schedules.script import assign, remainder, variable, when

Tiles = dict[str, SharedTile]


class Block:
    """Making one starts the copies of its resident rows."""

    def __init__(self, kernel: AttentionKernel, layout: Layout, rows: Rows, thread: Any) -> None:
        self.kernel, self.layout, self.rows, tiling = kernel, layout, rows, layout.tiling
        top, own_slice = split_bits(_uniform(thread >> 5), tiling.warps_m)
        own_slice = own_slice if tiling.warps_n > 1 else 0
        self.thread = Thread(thread, tiling.threads, top * tiling.warp_rows, own_slice)
        #: The thread's rows of the tile.
        self.own_rows = [
            self.thread.top + self.thread.row + i for i in range(0, tiling.warp_rows, 8)
        ]
        is_float32 = kernel.problem.dtype == "float32"
        capability = kernel.device.capability
        self.gemm = Tf32x3WarpGemm(capability) if is_float32 else WarpGemm(kernel.problem.dtype)

        size = layout.shared_bytes
        self._shared = T.alloc_buffer((size,), "uint8", scope="shared.dyn", align=LINE_BYTES)
        resident = self._tiles(layout.roles.resident, 0).values()
        for tile in resident:
            tile.copy_in(kernel, rows)
        ptx.run("cp.async.commit_group")
        self._resident: list[Callable[[int, int], Words]] = [each.a_fragment for each in resident]
        if tiling.in_registers:
            _await_copies(unfinished=0)
            self._resident = [self._held(each) for each in resident]
            T.evaluate(T.cuda.cta_sync())

    @property
    def lockstep_rows(self) -> tuple[Any, int]:
        """The first and the count of those that must skip the same tiles. Slices share barriers."""
        tiling = self.layout.tiling
        return (0, tiling.tile_m) if tiling.warps_n > 1 else (self.thread.top, tiling.warp_rows)

    def zeros(self, result: str) -> Accumulators:
        shape = self.layout.shape(result)
        return Accumulators(self.layout.tiling.warp_rows, min(shape.slice, shape.width))

    def prefetch(self, count: Any, rows_of: Callable[[Any], Rows]) -> None:
        """Start to stream the tiles of `count` steps."""
        self._count, self._rows_of = variable(count), rows_of
        with T.serial(self.layout.tiling.stages - 1, unroll=False) as step:
            self._load(step)

    def stream(
        self, needed: Callable[[Rows], Any], visit: Callable[[Rows, Tiles, int], None]
    ) -> None:
        """Visit each tile with the number of its rows to multiply, which covers those `needed`."""
        stages, tile_n = self.layout.tiling.stages, self.layout.tiling.tile_n
        with T.serial(self._count, unroll=False) as step:
            if stages == 1:
                T.evaluate(T.cuda.cta_sync())
                self._load(step)
                _await_copies(unfinished=0)
            else:
                # Past this barrier the stage has arrived, and nobody reads the one before it.
                _await_copies(unfinished=stages - 2)
                self._load(step + (stages - 1))
            rows, tiles = self._rows_of(step), self._stage(step)
            count = variable(needed(rows))
            if tile_n == FRAGMENT:
                with when(count > 0):
                    visit(rows, tiles, FRAGMENT)
            else:
                with T.If(count > FRAGMENT):
                    with T.Then():
                        visit(rows, tiles, tile_n)
                    with T.Else(), when(count > 0):  # such as the last 5 of 197 keys
                        visit(rows, tiles, FRAGMENT)
        # Or else the rows' addresses would be kept in registers all through the loop.
        self.rows = self.rows._replace(first=_uniform(self.rows.first))

    def products(self, tiles: Tiles, columns: int) -> list[Accumulators]:
        """Of each resident operand and the transpose of its streamed one."""
        pairs = zip(self._resident, tiles.values(), strict=False)
        products = [self.gemm.scores(a, self.layout.tiling.warp_rows, b, columns) for a, b in pairs]
        if self.layout.tiling.warps_n > 1:
            self._add_slices([register for each in products for register in each.registers])
        return products

    def for_each_row(self, visit: Callable[[int, Place], None]) -> None:
        """In the one thread that speaks for it, with its position among that thread's rows."""
        is_first = T.And(self.thread.column == 0, self.thread.slice == 0)
        for i, row in enumerate(self.own_rows):
            with when(T.And(is_first, self.rows.has(row))):
                visit(i, self.rows.place(row))

    def write(self, *results: Accumulators) -> None:
        """Half precision goes through shared memory, to leave in whole vectors."""
        names, dtype = self.layout.roles.results, self.kernel.problem.dtype
        _await_copies(unfinished=0)
        if dtype == "float32":
            for name, result in zip(names, results, strict=True):
                self.write_float32(name, result, self.rows)
            return
        tiles = self._tiles(names, 0).values()
        for tile, result in zip(tiles, results, strict=True):
            for down, right in itertools.product(result.downs, result.rights[::2]):
                pair = ptx.pack_pair(result.at(down, right), result.at(down, right + 1), dtype)
                tile.store_pair(pair, down, right)
        T.evaluate(T.cuda.cta_sync())
        for tile in tiles:
            tile.copy_out(self.kernel, self.rows)

    def write_float32(self, name: str, result: Accumulators, rows: Rows) -> None:
        """Straight from the accumulators, in which four lanes fill a sector."""
        shape = self.layout.shape(self.layout.roles.results[0] if name == "partial_y" else name)
        column = self.thread.slice * shape.slice + self.thread.column
        for row, down in zip(self.own_rows, result.downs, strict=True):
            start = self.kernel.start(name, *rows.place(row)) + column
            for right in result.rights[::2]:
                with when(T.And(rows.has(row), column < shape.width - right)):
                    pair = result.at(down, right), result.at(down, right + 1)
                    ptx.run(
                        "st.global.v2.f32", self.kernel.array(name).ptr_to([start + right]), *pair
                    )

    def _tiles(self, operands: tuple[str, ...], offset: Any) -> Tiles:
        """One after another."""
        tiles = {}
        for name in operands:
            shape = self.layout.shape(name)
            tiles[name] = SharedTile(name, shape, self._shared, offset, self.thread)
            offset = offset + shape.nbytes
        return tiles

    def _stage(self, step: Any) -> Tiles:
        layout, streamed = self.layout, self.layout.roles.streamed
        offset = variable(remainder(step, layout.tiling.stages) * layout.nbytes(streamed))
        return self._tiles(streamed, offset + layout.stages_offset)

    def _load(self, step: Any) -> None:
        with when(step < self._count):
            rows = self._rows_of(step)
            for tile in self._stage(step).values():
                tile.copy_in(self.kernel, rows)
        ptx.run("cp.async.commit_group")

    def _held(self, tile: SharedTile) -> Callable[[int, int], Words]:
        """Its fragments, read once."""
        sizes = self.layout.tiling.warp_rows, tile.shape.slice
        corners = itertools.product(*(range(0, size, FRAGMENT) for size in sizes))
        fragments = {corner: tile.a_fragment(*corner) for corner in corners}
        return lambda row, column: fragments[row, column]

    def _add_slices(self, registers: list[Any]) -> None:
        """In one order, so that all get the same sums. The next step's barrier frees the memory."""
        tiling, thread = self.layout.tiling, self.thread.index
        vectors = [registers[i : i + 4] for i in range(0, len(registers), 4)]
        slice_threads = 32 * tiling.warps_m

        def address(vector: int, owner: Any) -> Any:
            offset = (vector * tiling.threads + owner) * VECTOR_BYTES
            return self._shared.ptr_to([self.layout.partial_scores_offset + offset])

        for i, vector in enumerate(vectors):
            ptx.run("st.shared.v4.f32", address(i, thread), *vector)
        T.evaluate(T.cuda.cta_sync())
        for i, vector in enumerate(vectors):
            terms = [ptx.registers(4, "float32") for _ in range(tiling.warps_n)]
            for j, term in enumerate(terms):
                owner = (thread & slice_threads - 1) + j * slice_threads
                ptx.run("ld.shared.v4.f32", *term, address(i, owner))
            for total, *own in zip(vector, *terms, strict=True):
                assign(total, functools.reduce(operator.add, own))


def across_row(value: Any, join: Callable[[Any, Any], Any]) -> Any:
    """Joins the values of the four lanes that share a row of accumulators."""
    for bit in (1, 2):
        value = variable(value)
        value = join(value, variable(T.tvm_warp_shuffle_xor(ptx.ALL_LANES, value, bit, 32, 32)))
    return variable(value)


def _uniform(value: Any) -> Any:
    """Of a value that a warp's lanes share. The compiler learns that, and nothing else of it."""
    return variable(T.tvm_warp_shuffle(ptx.ALL_LANES, value, 0, 32, 32))


def _await_copies(unfinished: int) -> None:
    ptx.run("cp.async.wait_group", unfinished)
    T.evaluate(T.cuda.cta_sync())
