"""Float32 matrices in a thread's scratch memory, and the GEMM between them."""

import math
from collections.abc import Callable
from typing import Any

from tvm.tirx.script import builder as T

from tvmops.ir.compute.values import constant
from tvmops.schedules.cpu.primitives.registers import RegisterTile, transposed
from tvmops.schedules.cpu.primitives.tasks import for_vectors
from tvmops.schedules.script import consecutive, divide, steps, variable, when

_UNROLL = 4

#: From a row, a column and a number of lanes, to that many float32 values of the row.
Reader = Callable[[Any, Any, int], Any]
#: Takes a row, a column and a vector.
Writer = Callable[[Any, Any, Any], None]


class Block:
    """Its rows are padded to whole vectors."""

    def __init__(self, rows: Any, columns: int, lanes: int) -> None:
        self.rows, self.columns, self.lanes = rows, columns, lanes
        self.vectors = math.ceil(columns / lanes)
        # An odd number of vectors keeps the elements of a column out of each other's cache sets.
        self.buffer = T.alloc_buffer((rows, (self.vectors | 1) * lanes), "float32")

    def __getitem__(self, place: tuple[Any, Any]) -> Any:
        """The vector that begins there."""
        return self.read(*place, self.lanes)

    def __setitem__(self, place: tuple[Any, Any], value: Any) -> None:
        self.write(*place, value)

    def read(self, row: Any, column: Any, lanes: int = 1) -> Any:
        return self.buffer[T.int64(row), consecutive(T.int64(column), lanes)]

    def read_transposed(self, column: Any, row: Any) -> Any:
        return self.read(row, column)

    def write(self, row: Any, column: Any, value: Any) -> None:
        place = T.int64(row), consecutive(T.int64(column), value.ty.dtype.lanes)
        T.buffer_store(self.buffer, value, list(place))

    def add(self, row: Any, column: Any, vector: Any) -> None:
        self[row, column] += vector

    def fill(self, value: float, first: Any = 0, end: Any = None) -> "Block":
        """Those rows, or else all."""
        end = self.rows if end is None else end
        with T.serial(T.int64(first), T.int64(end)) as row, T.serial(self.vectors) as vector:
            self[row, vector * self.lanes] = T.Broadcast(constant(value), self.lanes)
        return self


def copy(read: Reader, write: Writer, rows: Any, columns: Any, lanes: int) -> None:
    with T.serial(T.int64(rows)) as row:
        _across(columns, lanes, lambda column, width: write(row, column, read(row, column, width)))


def copy_transposed(read: Reader, write: Writer, rows: Any, columns: Any, lanes: int) -> None:
    """The sizes are those of what is read."""

    def copy_band(top: Any, height: int) -> None:
        def copy_square(left: Any, width: int) -> None:
            if height == width == lanes:
                square = transposed([read(top + i, left, lanes) for i in range(lanes)])
                for j, vector in enumerate(square):
                    write(left + j, top, vector)
                return
            with T.serial(T.int64(height)) as i, T.serial(T.int64(width)) as j:
                write(left + j, top + i, read(top + i, left + j, 1))

        _across(columns, lanes, copy_square)

    _across(rows, lanes, copy_band)


def _across(count: Any, lanes: int, visit: Callable[[Any, int], None]) -> None:
    """In vectors, of which the last overlaps the one before it, or else element by element."""

    def in_steps(width: int) -> None:
        with T.serial(T.int64(steps(count, width))) as step:
            visit(variable(T.min(step * width, count - width)), width)

    if isinstance(count, int):
        in_steps(lanes if count >= lanes else 1)
        return
    with when(count >= lanes):
        in_steps(lanes)
    with when(count < lanes):
        in_steps(1)


def multiply(
    a: Callable[[Any, Any], Any],
    b: Block,
    write: Writer,
    sizes: tuple[Any, Any],
    tile: tuple[int, int],
) -> None:
    """Write each vector of the product of `a(i, k)` and b. The sizes are a's.

    The register tile has that many rows and vectors. If a's rows are not known before the kernel
    runs, they are rounded up to whole tiles.
    """
    (rows, depth), (tile_rows, tile_vectors) = sizes, tile

    def multiply_tile(top: Any, height: int, left: Any, vectors: int) -> None:
        accumulators = RegisterTile(height, vectors, b.lanes)

        def add(first: Any, count: int) -> None:
            with T.unroll(count) as u:
                accumulators.add_outer_product(
                    lambda i: a(top + i, first + u), b.buffer, first + u, left
                )

        for_vectors(T.int64(0), T.int64(depth), (_UNROLL, 1), add)
        for i, j, vector in accumulators:
            write(top + i, left + j, vector)

    def multiply_panel(first: Any, vectors: int) -> None:
        left = first * b.lanes
        _in_tiles(rows, tile_rows, lambda top, height: multiply_tile(top, height, left, vectors))

    _in_tiles(b.vectors, tile_vectors, multiply_panel)


def _in_tiles(count: Any, size: int, visit: Callable[[Any, int], None]) -> None:
    is_known = isinstance(count, int)
    if not is_known or count >= size:
        with T.serial(T.int64(divide(count, size) if is_known else steps(count, size))) as tile:
            visit(tile * size, size)
    if is_known and count % size:
        visit(T.int64(count - count % size), count % size)
