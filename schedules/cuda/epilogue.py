"""From a warp's float32 sums to the result: the bias, the activation, rounding and stores.

mma.sync and wgmma spread their sums over a warp alike. Of each 16 rows by 8 columns, a lane has
two neighbours in row `lane / 4` and the two that are 8 rows below.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

from tvm.tirx.script import builder as T

from tvmops.ops.products import Product
from tvmops.schedules.cuda import ptx
from tvmops.schedules.cuda.activation import activate
from tvmops.schedules.cuda.strided import Result
from tvmops.schedules.cuda.vectors import Vectors
from tvmops.schedules.script import divide, narrow, remainder, store, unravel, variable, when, widen

BAND = 16  # rows


@dataclass(frozen=True)
class Destination:
    array: Any
    result: Result
    rows: Any
    columns: Any
    vector: int  # divides the result's runs
    product: Product[Any] | None = None  # None for the parts of a split sum
    bias: Any = None

    def row_start(self, batch: Any, row: Any) -> Any:
        return batch * self.result.batch_stride + row * self.result.row_stride

    def along_row(self, column: Any) -> Any:
        if self.result.run_stride is None:
            return column
        within, run = unravel(column, narrow(self.result.run))
        return run * self.result.run_stride + within

    def bias_at(self, batch: Any, row: Any, column: Any) -> Any:
        """Past an edge it is the last one."""
        index, size = (row, self.rows) if self.result.bias_follows_rows else (column, self.columns)
        return widen(self.bias[batch * size + T.min(index, size - 1)])

    def finish(self, total: Any, bias: Callable[[], Any]) -> Any:
        if self.product is None:
            return total
        return activate(self.product, total if self.bias is None else total + bias())


class Slabs(Protocol):
    """A warp's shared memory, through which half-precision results leave a band at a time."""

    @property
    def shared(self) -> Any: ...
    @property
    def width(self) -> int: ...

    def next(self) -> Any:
        """Where a slab that is free begins."""

    def send(self, slab: Any, batch: Any, top: Any, left: Any) -> None: ...


@dataclass(frozen=True)
class StoredSlabs:
    """The lanes read the slab back along its rows, and store what they read."""

    shared: Any
    start: Any
    width: int
    destination: Destination
    lane: Any

    def next(self) -> Any:
        T.evaluate(T.cuda.warp_sync())
        return self.start

    def send(self, slab: Any, batch: Any, top: Any, left: Any) -> None:
        y, size = self.destination, self.destination.vector
        across = min(32, self.width // size)
        down, first_row = 32 // across, divide(self.lane, across)
        T.evaluate(T.cuda.warp_sync())
        for turn in range(self.width // (across * size)):
            column = variable((turn * across + remainder(self.lane, across)) * size)
            corner = variable(y.row_start(batch, top + first_row) + y.along_row(left + column))
            with T.unroll(BAND // down) as step:
                row, vector = first_row + step * down, Vectors(y.array.dtype, 1, size)
                vector.load(
                    0, self.shared, divide(slab + ptx.swizzled(row, column, self.width), size)
                )
                with when(T.And(top + row < y.rows, left + column < y.columns)):
                    vector.store(0, y.array, divide(corner + y.row_start(0, step * down), size))


@dataclass
class Epilogue:
    """Of `bands` that are `pitch` rows apart. Making it starts the bias on its way."""

    destination: Destination
    batch: Any
    top: Any
    left: Any
    bands: int
    pitch: int
    width: int
    lane: Any

    def __post_init__(self) -> None:
        y = self.destination
        if y.bias is None:
            return
        count = 2 * self.bands if y.result.bias_follows_rows else self.width // 32
        self._bias = T.alloc_local((count,), "float32")
        for i in range(count):  # a thread's own rows, or else a share of the warp's columns
            place = self._row(i // 2, i % 2), self.left + 32 * i + self.lane
            store(self._bias, i, y.bias_at(self.batch, *place))

    def write(self, sums: Any, slabs: Slabs) -> None:
        with T.unroll(self.bands) as band:
            if self.destination.array.dtype == "float32":
                self._store_directly(sums, band)
            else:
                self._store_through(slabs, sums, band)

    def _store_directly(self, sums: Any, band: Any) -> None:
        """Four lanes' pairs fill a sector."""
        y, size = self.destination, min(2, self.destination.vector)
        starts = [variable(y.row_start(self.batch, self._row(band, half))) for half in range(2)]
        with T.unroll(self.width // 8) as block:
            values = self._finished(sums, band, block)
            for first in range(0, 2, size):
                column = variable(self.left + self._column(block) + first)
                along = variable(y.along_row(column))
                for half, start in enumerate(starts):
                    vector = Vectors("float32", 1, size)
                    vector.fill(0, values[half][first:].__getitem__)
                    with when(T.And(self._row(band, half) < y.rows, column < y.columns)):
                        vector.store(0, y.array, divide(start + along, size))

    def _store_through(self, slabs: Slabs, sums: Any, band: Any) -> None:
        blocks, dtype = slabs.width // 8, str(self.destination.array.dtype)
        with T.unroll(self.width // slabs.width) as piece:
            slab = slabs.next()
            with T.unroll(blocks) as block:
                for half, pair in enumerate(self._finished(sums, band, piece * blocks + block)):
                    row = divide(self.lane, 4) + 8 * half
                    at = slab + ptx.swizzled(row, self._column(block), slabs.width)
                    word = ptx.pack_pair(variable(pair[0]), variable(pair[1]), dtype)
                    ptx.run("st.shared.b32", slabs.shared.ptr_to([at]), word)
            top = self.top + band * self.pitch
            slabs.send(slab, self.batch, top, self.left + piece * slabs.width)

    def _finished(self, sums: Any, band: Any, block: Any) -> list[list[Any]]:
        """A lane's two pairs of one block of 8 columns."""
        y, first = self.destination, band * (self.width // 2) + 4 * block
        is_shared = y.bias is not None and not y.result.bias_follows_rows
        by_column = [self._column_bias(block, own) for own in range(2)] if is_shared else []

        def finish(half: int, own: int) -> Any:
            def bias() -> Any:
                return by_column[own] if is_shared else self._bias[2 * band + half]

            return y.finish(sums[first + 2 * half + own], bias)

        return [[finish(half, own) for own in range(2)] for half in range(2)]

    def _column_bias(self, block: Any, own: int) -> Any:
        holder = self._column(block % 4) + own
        return variable(T.tvm_warp_shuffle(ptx.ALL_LANES, self._bias[block // 4], holder, 32, 32))

    def _row(self, band: Any, half: int) -> Any:
        return self.top + band * self.pitch + divide(self.lane, 4) + 8 * half

    def _column(self, block: Any) -> Any:
        return 8 * block + 2 * remainder(self.lane, 4)
