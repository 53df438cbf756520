"""The keys that a block of queries sees, which it streams in the forward pass and for dq."""

from collections.abc import Callable
from typing import Any

from tvm.tirx.script import builder as T

from tvmops.schedules.cuda.attention.block import Block, Tiles
from tvmops.schedules.cuda.attention.kernel import Rows
from tvmops.schedules.cuda.attention.warp_gemm import Accumulators
from tvmops.schedules.script import divide, steps, variable

#: Takes the tiles, their products, the numbers of the thread's keys, and whether it is an edge.
Visit = Callable[[Tiles, list[Accumulators], list[Any], Any], None]


class KeyStream:
    """Making one starts the first copies of a split's share of the keys."""

    def __init__(self, block: Block, split: Any) -> None:
        self._block, kernel, rows, tiling = block, block.kernel, block.rows, block.layout.tiling
        tiles = variable(steps(self._seen_by(tiling.tile_m - 1), tiling.tile_n))
        first, end = (variable(divide(tiles * (split + i), kernel.split)) for i in range(2))

        def rows_of(step: Any) -> Rows:
            top = variable((first + step) * tiling.tile_n)
            return Rows(rows.batch, rows.head, top, kernel.sizes.keys)

        block.prefetch(end - first, rows_of)
        #: Those of the thread's rows.
        self.queries = [rows.nearest(row) for row in block.own_rows]

    def run(self, visit: Visit) -> None:
        block, (top, count) = self._block, self._block.lockstep_rows
        seen_by_all = self._seen_by(top)
        seen_by_any = variable(T.Select(block.rows.has(top), self._seen_by(top + count - 1), 0))

        def visit_tile(keys: Rows, tiles: Tiles, columns: int) -> None:
            products, first = block.products(tiles, columns), keys.first + block.thread.column
            numbers = [first + right for right in products[0].rights]
            visit(tiles, products, numbers, keys.first + columns > seen_by_all)

        block.stream(lambda keys: seen_by_any - keys.first, visit_tile)

    def _seen_by(self, row: Any) -> Any:
        return self._block.kernel.seen_keys(self._block.rows, row)
