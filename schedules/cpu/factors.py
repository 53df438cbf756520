"""A product's factors and result as the CPU's packed kernel reads and writes them."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from tvm.tirx.script import builder as T

from tvmops.ops.convolution import Convolution, ConvSizes
from tvmops.ops.matrices import GemmLayout
from tvmops.ops.products import Product
from tvmops.schedules.cpu.packed_gemm import matrices
from tvmops.schedules.cpu.tasks import for_vectors
from tvmops.schedules.script import (
    assign,
    consecutive,
    divide,
    remainder,
    steps,
    store,
    unravel,
    variable,
    when,
    widen,
    within,
)
from tvmops.schedules.strided_operands import OperandStrides


class Matrix(NamedTuple):
    """Its rows are contiguous."""

    array: Any
    start: Any
    pitch: Any

    def offset(self, row: Any, column: Any) -> Any:
        return self.start + row * self.pitch + column

    def read(self, row: Any, column: Any, width: int = 1) -> Any:
        return widen(self.array[consecutive(self.offset(row, column), width)])

    def copy(self, row: Any, column: Any, count: Any, line: "Line") -> None:
        line.fill(0, count, lambda at, width: self.read(row, column + at, width))


class Line(NamedTuple):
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
        self.fill(
            begin, end, lambda at, width: T.Broadcast(T.float32(0), width) if width > 1 else 0.0
        )


@dataclass(frozen=True)
class Patches:
    """One group's patches as a matrix: one in each row if channels are last, else in each column.

    Either way a row is made of runs that each lie along x's memory, or in the padding.
    """

    conv: Convolution
    sizes: ConvSizes
    x: Any
    batch: Any

    def copy(self, row: Any, column: Any, count: Any, line: Line) -> None:
        copy = self._copy_patch if self.conv.channels_last else self._copy_tap
        copy(row, column, count, line)

    def _copy_patch(self, patch: Any, first: Any, count: Any, line: Line) -> None:
        conv, sizes = self.conv, self.sizes
        stop_x, stop_y, sample = unravel(patch, sizes.y_width, sizes.y_height)

        def copy_channels(tap: Any, begin: Any, end: Any, run: Line) -> None:
            tap_x, tap_y = unravel(tap, conv.across.taps)
            x, y = conv.across.source(stop_x, tap_x), conv.down.source(stop_y, tap_y)
            is_inside = variable(T.And(within(x, sizes.width), within(y, sizes.height)))
            pixel = (sample * sizes.height + y) * sizes.width + x
            channels = Matrix(
                self.x, variable((pixel * sizes.groups + self.batch) * sizes.channels), 0
            )
            with when(is_inside):
                run.fill(begin, end, lambda at, width: channels.read(0, at, width))
            with when(T.Not(is_inside)):
                run.clear(begin, end)

        _for_runs(first, count, sizes.channels, line, copy_channels)

    def _copy_tap(self, k: Any, first: Any, count: Any, line: Line) -> None:
        conv, sizes, stride = self.conv, self.sizes, self.conv.across.stride
        tap_x, tap_y, channel = unravel(k, conv.across.taps, conv.down.taps)
        plane = variable((self.batch * sizes.channels + channel) * sizes.height)
        left = variable(conv.across.source(0, tap_x))
        # The stops at which this tap is inside a row.
        inside = [variable(steps(T.max(edge - left, 0), stride)) for edge in (0, sizes.width)]

        def copy_row(stop_y: Any, begin: Any, end: Any, run: Line) -> None:
            y = variable(conv.down.source(stop_y, tap_y))
            low, high = (variable(T.min(T.max(each, begin), end)) for each in inside)
            assign(high, T.Select(within(y, sizes.height), high, low))
            start = variable((plane + y) * sizes.width + left)

            def read(at: Any, width: int) -> Any:
                index = start + at * stride
                return widen(self.x[T.Ramp(index, T.int64(stride), width) if width > 1 else index])

            run.clear(begin, low)
            run.fill(low, high, read)
            run.clear(high, end)

        _for_runs(first, count, sizes.y_width, line, copy_row)


@dataclass(frozen=True)
class Factors:
    """One of a batch's products. A transposed factor is always a `Matrix`."""

    a: Matrix | Patches
    b: Matrix | Patches
    y: Matrix
    bias: Matrix  # of one row, or else of one column
    transpose_a: bool = False
    transpose_b: bool = False
    bias_follows_rows: bool = False

    @staticmethod
    def of(
        product: Product[Any],
        sizes: Any,
        strides: OperandStrides,
        arrays: Mapping[str, Any],
        batch: Any,
    ) -> "Factors":
        (_, m, n, k), bias = matrices(product, sizes), arrays.get("bias")

        def matrix(name: str, number: Any, rows: Any, columns: Any) -> Matrix:
            return Matrix(arrays[name], variable(number * rows * columns), columns)

        if isinstance(product, GemmLayout):
            if strides:
                views = zip("ab", strides, strict=True)
                a, b = (Matrix(arrays[x], variable(batch * own.batch), own.row) for x, own in views)
            else:
                a, b = matrix("a", batch, *product.a(m, k)), matrix("b", batch, *product.b(k, n))
            flags = product.transpose_a, product.transpose_b
            return Factors(a, b, matrix("y", batch, m, n), Matrix(bias, 0, 0), *flags)
        assert isinstance(product, Convolution)
        group = variable(remainder(batch, sizes.groups))
        patches = Patches(product, sizes, arrays["x"], batch)
        weight, own_bias = matrix("weight", group, sizes.filters, k), group * sizes.filters
        if product.channels_last:
            y = Matrix(arrays["y"], own_bias, sizes.groups * n)
            return Factors(patches, weight, y, Matrix(bias, own_bias, 0), transpose_b=True)
        y = matrix("y", batch, m, n)
        return Factors(weight, patches, y, Matrix(bias, own_bias, 1), bias_follows_rows=True)

    def bias_at(self, row: Any, column: Any, width: int) -> Any:
        return (
            self.bias.read(row, 0) if self.bias_follows_rows else self.bias.read(0, column, width)
        )


def _for_runs(
    first: Any, count: Any, length: Any, line: Line, visit: Callable[[Any, Any, Any, Line], None]
) -> None:
    """Call `visit(run, begin, end, line)` for the part of each run that the line covers."""
    with T.serial(variable(divide(first, length)), variable(steps(first + count, length))) as run:
        skipped = variable(first - run * length)
        begin, end = variable(T.max(skipped, 0)), variable(T.min(skipped + count, length))
        visit(run, begin, end, line._replace(start=line.start - skipped))
