"""A warp's two kinds of GEMM: operands into scores, and weights and an operand into a result."""

import itertools
from collections.abc import Callable
from typing import Any

from tvm.tirx.script import builder as T

from tvmops.schedules.cuda.attention.layout import FRAGMENT
from tvmops.schedules.cuda.attention.shared_tile import SharedTile, Words
from tvmops.schedules.cuda.primitives import ptx
from tvmops.schedules.script import assign, store, variable

_LOWEST = -(2.0**128 - 2.0**104)  # of float32


class Accumulators:
    """A warp's matrix of float32 zeros. A thread has every eighth row, and two columns in eight."""

    def __init__(self, rows: int, columns: int) -> None:
        self.shape = rows, columns
        self.array = array = T.alloc_local((rows * columns // 32,), "float32")
        with T.unroll(array.shape[0]) as i:
            store(array, i, 0.0)
        self.registers = ptx.elements(array, 0, rows * columns // 32)
        #: How far the thread's rows and columns are from its first.
        self.downs = range(0, rows, 8)
        self.rights = [left + i for left in range(0, columns, 8) for i in range(2)]
        self.rows = [[self.at(down, right) for right in self.rights] for down in self.downs]
        self.columns = list(zip(*self.rows, strict=True))

    def at(self, down: int, right: int) -> Any:
        return self.fragment(down, right)[down // 8 % 2 * 2 + right % 2]

    def fragment(self, row: int, column: int) -> list[Any]:
        """Those of the one mma.sync that holds this element."""
        first = 4 * (row // FRAGMENT * (self.shape[1] // 8) + column // 8)
        return self.registers[first : first + 4]

    def packed(self, row: int, column: int, dtype: str) -> Words:
        """Sixteen rows and columns in half precision, as an A operand or for stmatrix."""
        values = self.fragment(row, column) + self.fragment(row, column + 8)
        return [ptx.pack_pair(values[i], values[i + 1], dtype) for i in range(0, 8, 2)]

    def scale(self, factors: list[Any]) -> None:
        """Each of the thread's rows by its own."""
        for row, factor in zip(self.rows, factors, strict=True):
            for each in row:
                assign(each, each * factor)


class WarpGemm:
    """In half precision."""

    def __init__(self, dtype: str) -> None:
        self._dtype = dtype

    def scores(
        self, a: Callable[[int, int], Words], rows: int, b: SharedTile, columns: int
    ) -> Accumulators:
        """A Bᵀ over the warp's slice, from A's fragments and B's first `columns` rows."""
        c, tops = Accumulators(rows, columns), range(0, rows, FRAGMENT)
        for k in range(0, b.shape.slice, FRAGMENT):
            own = [self._operand(a(top, k)) for top in tops]
            for left in range(0, columns, FRAGMENT):
                self._multiply_strip(c, left, own, b.b_fragments(left, k))
        return c

    def accumulate(self, c: Accumulators, a: Accumulators, b: SharedTile) -> None:
        """C += A B, where A goes from accumulators to fragments without leaving its thread."""
        rows, depth = a.shape
        for k in range(0, depth, FRAGMENT):
            own = [self._operand(self._a_fragment(a, top, k)) for top in range(0, rows, FRAGMENT)]
            for left in range(0, c.shape[1], FRAGMENT):
                self._multiply_strip(c, left, own, b.transposed_b_fragments(k, left))

    def _multiply_strip(
        self, c: Accumulators, left: int, a: list[Words], b: tuple[Words, Words]
    ) -> None:
        for column, words in zip(range(left, c.shape[1], 8), b, strict=False):
            operand = self._operand(words)
            for i, own in enumerate(a):
                self._multiply(c.fragment(FRAGMENT * i, column), own, operand)

    def _a_fragment(self, a: Accumulators, row: int, k: int) -> Words:
        return a.packed(row, k, self._dtype)

    def _operand(self, words: Words) -> Words:
        return words

    def _multiply(self, c: list[Any], a: Words, b: Words) -> None:
        ptx.mma_sync(self._dtype, c, a, b)


class Tf32x3WarpGemm(WarpGemm):
    """3xTF32: a float32 value is a high and a low TF32 term, and low times low is left out."""

    def __init__(self, capability: int) -> None:
        super().__init__("float32")
        self._capability = capability

    def _a_fragment(self, a: Accumulators, row: int, k: int) -> Words:
        """mma.sync takes the thread's two columns to be four apart. B's rows are permuted alike."""
        values = (a.fragment(row, k + half)[i] for half in (0, 8) for i in (0, 2, 1, 3))
        return [T.reinterpret("uint32", each) for each in values]

    def _operand(self, words: Words) -> Words:
        """The high terms, then the low ones."""
        values = [T.reinterpret("float32", each) for each in words]
        highs = [
            ptx.round_to_tf32(variable(T.uint32(0)), each, self._capability) for each in values
        ]
        lows = (x - T.reinterpret("float32", high) for x, high in zip(values, highs, strict=True))
        return highs + [T.reinterpret("uint32", variable(each)) for each in lows]

    def _multiply(self, c: list[Any], a: Words, b: Words) -> None:
        """The tensor cores truncate as they add, so the ordinary units keep the running sum."""
        sums, high, low = [variable(0.0) for _ in c], 0, 1

        def add(*pairs: tuple[int, int]) -> None:
            for (a_term, b_term), half in itertools.product(pairs, range(2)):
                i, j = 4 * (2 * a_term + half), 2 * (2 * b_term + half)
                WarpGemm._multiply(self, sums, a[i : i + 4], b[j : j + 2])

        add((low, high), (high, low))
        for each in sums:  # an infinity's low term is NaN, which a maximum drops
            assign(each, T.max(each, _LOWEST))
        add((high, high))
        for total, each in zip(c, sums, strict=True):
            assign(total, total + each)
