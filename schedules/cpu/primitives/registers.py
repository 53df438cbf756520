"""Vectors that LLVM keeps in registers: a tile of accumulators, and a square's transpose."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

from tvm.tirx.script import builder as T

from tvmops.schedules.script import variable


class RegisterTile:
    def __init__(self, rows: int, vectors: int, lanes: int) -> None:
        self._lanes = lanes
        # One buffer for each vector, because TVM puts any buffer of 1 KB or more on the heap.
        self._vectors = {
            (i, v * lanes): T.alloc_buffer((lanes,), "float32")
            for i in range(rows)
            for v in range(vectors)
        }
        for vector in self._vectors.values():
            T.buffer_store(vector, T.Broadcast(T.float32(0), lanes), [self._span(0)])

    def __iter__(self) -> Iterator[tuple[int, int, Any]]:
        """Each vector, after its row and its first column."""
        return ((i, j, vector[self._span(0)]) for (i, j), vector in self._vectors.items())

    def add_outer_product(
        self, column: Callable[[int], Any], matrix: Any, row: Any, left: Any = 0
    ) -> None:
        """Add `column(i) * matrix[row, left + j]` to each accumulator."""
        self._add(
            lambda i, j: T.Broadcast(column(i), self._lanes) * matrix[row, self._span(left + j)]
        )

    def add_from(self, tile: Any) -> None:
        self._add(lambda i, j: tile[i, self._span(j)])

    def store(self, tile: Any) -> None:
        for i, j, vector in self:
            T.buffer_store(tile, vector, [i, self._span(j)])

    def _add(self, term: Callable[[int, int], Any]) -> None:
        for (i, j), vector in self._vectors.items():
            T.buffer_store(vector, vector[self._span(0)] + term(i, j), [self._span(0)])

    def _span(self, start: Any) -> Any:
        return T.Ramp(T.int64(start), T.int64(1), self._lanes)


def transposed(rows: Sequence[Any]) -> list[Any]:
    """Of as many vectors as each has lanes. Each round swaps blocks across the diagonal."""
    vectors, lanes, size = list(map(variable, rows)), len(rows), 1
    while size < lanes:
        upper = [lanes + j - size if j & size else j for j in range(lanes)]
        lower = [each + size for each in upper]
        vectors = [
            variable(
                T.Shuffle([vectors[i & ~size], vectors[i | size]], lower if i & size else upper)
            )
            for i in range(lanes)
        ]
        size *= 2
    return vectors
