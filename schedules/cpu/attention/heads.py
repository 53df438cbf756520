"""Reading and writing the rows of one head of an operand."""

from typing import Any

from tvm.tirx.script import builder as T

from tvmops.schedules.attention_operands import AttentionOperands
from tvmops.schedules.cpu.primitives.blocks import Reader, Writer
from tvmops.schedules.script import consecutive, store, variable, widen

#: A batch, a head and a row.
Place = tuple[Any, Any, Any]


class Rows:
    """Of keys or values, where they lie. Those past `count` repeat the last."""

    def __init__(self, operands: AttentionOperands, name: str, first: Place, count: Any) -> None:
        self._array, self._start = operands.array(name), variable(operands.start(name, *first))
        self.pitch, self.columns = operands.problem.view(name).row, operands.problem.shape(name)[3]
        self._read = reader(operands, name, first, count)

    def read(self, row: Any, column: Any, lanes: int = 1) -> Any:
        return self._read(row, column, lanes)

    def read_transposed(self, column: Any, row: Any) -> Any:
        """The row must exist."""
        return self._array[self._start + row * self.pitch + column]


def reader(
    operands: AttentionOperands, name: str, first: Place, count: Any, left: Any = 0
) -> Reader:
    """Of `count` rows, from that column on. Those past them repeat the last."""
    array, start = operands.array(name), operands.start(name, *first) + left
    pitch = operands.problem.view(name).row
    return lambda row, column, lanes: widen(
        array[consecutive(start + T.min(row, count - 1) * pitch + column, lanes)]
    )


def writer(operands: AttentionOperands, name: str, first: Place) -> Writer:
    array, start = operands.array(name), operands.start(name, *first)
    pitch = operands.problem.view(name).row
    return lambda row, column, value: store(
        array, consecutive(start + row * pitch + column, value.ty.dtype.lanes), value
    )


def scaled(read: Reader, factor: Any) -> Reader:
    return lambda row, column, lanes: read(row, column, lanes) * factor
