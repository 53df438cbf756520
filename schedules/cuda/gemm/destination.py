"""Where a GEMM's accumulators go, and what becomes of them on the way."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any, NamedTuple

from tvm.tirx.script import builder as T

from tvmops.ir.expression import evaluate
from tvmops.ir.problem import Fusion
from tvmops.schedules.cuda.gemm.source import Windows
from tvmops.schedules.cuda.primitives.lanes import ScalarMath, math_for
from tvmops.schedules.epilogue_inputs import EpilogueInput
from tvmops.schedules.implicit_gemm import Place, Result
from tvmops.schedules.script import narrow, unravel, variable, widen


@dataclass(frozen=True)
class Destination:
    array: Any
    result: Result
    rows: Any
    columns: Any
    vector: int  # divides the result's runs
    fusion: Fusion | None = None  # None for the partial sums of a split-K
    inputs: Sequence[EpilogueInput] = ()

    @property
    def widest(self) -> int:
        """The elements in 16 bytes."""
        return 16 // int(self.array.dtype.itemsize)

    def has(self, row: Any, column: Any) -> Any:
        return T.And(self.has_row(row), self.has_column(column))

    def has_row(self, row: Any) -> Any:
        return row < self.rows

    def has_column(self, column: Any) -> Any:
        return column < self.columns

    def row_start(self, batch: Any, row: Any) -> Any:
        return batch * self.result.batch_stride + row * self.result.row_stride

    def descent(self, row: Any, count: Any) -> Any:
        """From a row's start to that of the one `count` below it."""
        return self.row_start(0, count)

    def along_row(self, column: Any) -> Any:
        if self.result.run_stride is None:
            return column
        within, run = unravel(column, narrow(self.result.run))
        return run * self.result.run_stride + within

    def offset_in(
        self, tensor: EpilogueInput, batch: Any, row: Any, column: Any, count: int = 1
    ) -> Any:
        """Of `count` neighbours. Past an edge they are the last ones, so no load needs a branch."""
        row, column, run = T.min(row, self.rows - 1), T.min(column, self.columns - count), 0
        if self.result.run_stride is not None and tensor.follows_columns:
            column, run = unravel(column, narrow(self.result.run))
        return tensor.offset(Place(batch, row, run, column))

    def read(self, tensor: EpilogueInput, batch: Any, row: Any, column: Any) -> Any:
        if tensor.expression:
            named = {each.name: self.read(each, batch, row, column) for each in tensor.sources}
            return evaluate(tensor.expression, ScalarMath(), named)
        return widen(tensor.array[self.offset_in(tensor, batch, row, column)])

    def finish(self, total: Any, inputs: Mapping[str, Any]) -> Any:
        if self.fusion is None:
            return total
        return variable(self.fusion.after(math_for(str(self.array.dtype)), total, inputs))

    def finish_at(self, total: Any, batch: Any, row: Any, column: Any) -> Any:
        inputs = {each.name: self.read(each, batch, row, column) for each in self.inputs}
        return self.finish(total, inputs)


class Phase(NamedTuple):
    """Of a strided dgrad."""

    windows: Windows
    down: Any
    across: Any
    is_along_rows: bool  # whether the result's rows are pixels, or its columns

    def pixel(self, window: Any, end: Any) -> Any:
        """Of dx, counted through the batch. One that lies past the edge of its image is `end`."""
        down, across = self.windows.down, self.windows.across
        x, y, sample = self.windows.unravel(variable(window))
        y, x = down.pixel(y, self.down), across.pixel(x, self.across)
        height, width = narrow(down.x_size), narrow(across.x_size)
        pixel = variable((sample * height + y) * width + x)
        room = variable(T.min(height - y, width - x))  # two comparisons would become a branch
        return variable(T.Select(room > 0, pixel, end))


@dataclass(frozen=True, kw_only=True)
class PhaseDestination(Destination):
    """It spreads the pixels of one phase out among those of dx."""

    phase: Phase

    @staticmethod
    def of(dx: Destination, phase: Phase) -> "PhaseDestination":
        return PhaseDestination(*(getattr(dx, each.name) for each in fields(dx)), phase=phase)

    def has_row(self, row: Any) -> Any:
        return super().has_row(self._row(row))

    def has_column(self, column: Any) -> Any:
        return super().has_column(self._column(column))

    def row_start(self, batch: Any, row: Any) -> Any:
        return super().row_start(batch, self._row(row))

    def descent(self, row: Any, count: Any) -> Any:
        return super().row_start(0, self._row(row + count) - self._row(row))

    def along_row(self, column: Any) -> Any:
        return super().along_row(self._column(column))

    def offset_in(
        self, tensor: EpilogueInput, batch: Any, row: Any, column: Any, count: int = 1
    ) -> Any:
        return super().offset_in(tensor, batch, self._row(row), self._column(column), count)

    def _row(self, row: Any) -> Any:
        return self.phase.pixel(row, self.rows) if self.phase.is_along_rows else row

    def _column(self, column: Any) -> Any:
        return column if self.phase.is_along_rows else self.phase.pixel(column, self.columns)
