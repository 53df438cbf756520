"""Matrices in memory, and the rows that the CPU's GEMM packs them into."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from tvm.tirx.script import builder as T

from tvmops.schedules.cpu.primitives import blocks
from tvmops.schedules.cpu.primitives.tasks import for_vectors
from tvmops.schedules.script import consecutive, divide, steps, store, variable, when, widen

#: Takes a vector's first column in a range, its width, and its index in the array.
VectorVisit = Callable[[Any, int, Any], None]


class Matrix(NamedTuple):
    """Its rows are contiguous."""

    array: Any
    start: Any
    pitch: Any

    def offset(self, row: Any, column: Any) -> Any:
        return self.start + row * self.pitch + column

    def read(self, row: Any, column: Any, width: int = 1) -> Any:
        return widen(self.array[consecutive(self.offset(row, column), width)])

    def write(self, row: Any, column: Any, value: Any) -> None:
        store(self.array, consecutive(self.offset(row, column), value.ty.dtype.lanes), value)

    def clear(self, first: Any, rows: Any, columns: Any, lanes: int) -> None:
        below = self._replace(start=self.offset(first, 0))
        blocks.copy(lambda row, column, width: _zeros(width), below.write, rows, columns, lanes)

    def copy(self, row: Any, column: Any, count: Any, packed_row: "PackedRow") -> None:
        packed_row.fill(0, count, lambda at, width: self.read(row, column + at, width))

    def for_vectors(
        self, row: Any, left: Any, count: Any, widths: Sequence[int], visit: VectorVisit
    ) -> None:
        def visit_vector(j: Any, width: int) -> None:
            visit(j, width, consecutive(variable(self.offset(row, left + j)), width))

        for_vectors(T.int64(0), count, widths, visit_vector)


class PackedRow(NamedTuple):
    """Consecutive float32 values in a scratch buffer."""

    buffer: Any
    start: Any
    lanes: int

    def fill(self, begin: Any, end: Any, value: Callable[[Any, int], Any]) -> None:
        """With `value(position, width)`. The last vector overlaps the one before it."""

        def put(at: Any, width: int) -> None:
            store(self.buffer, consecutive(self.start + at, width), value(at, width))

        with when(end - begin >= self.lanes), T.serial(steps(end - begin, self.lanes)) as step:
            put(variable(T.min(begin + step * self.lanes, end - self.lanes)), self.lanes)
        with when(end - begin < self.lanes):
            for_vectors(begin, end, (4, 1), put)

    def clear(self, begin: Any, end: Any) -> None:
        self.fill(begin, end, lambda at, width: _zeros(width))

    def for_runs(
        self,
        first: Any,
        count: Any,
        length: Any,
        visit: Callable[[Any, Any, Any, "PackedRow"], None],
    ) -> None:
        """As the function, but with the row as it would lie if the whole run were in it."""

        def visit_run(run: Any, begin: Any, end: Any, skipped: Any) -> None:
            visit(run, begin, end, self._replace(start=self.start - skipped))

        for_runs(first, count, length, visit_run)


def for_runs(
    first: Any, count: Any, length: Any, visit: Callable[[Any, Any, Any, Any], None]
) -> None:
    """Call `visit(run, begin, end, first)` for each run's part of a range, counted in that run."""
    with T.serial(variable(divide(first, length)), variable(steps(first + count, length))) as run:
        skipped = variable(first - run * length)
        begin, end = variable(T.max(skipped, 0)), variable(T.min(skipped + count, length))
        visit(run, begin, end, skipped)


def _zeros(width: int) -> Any:
    return T.Broadcast(T.float32(0), width) if width > 1 else T.float32(0)
