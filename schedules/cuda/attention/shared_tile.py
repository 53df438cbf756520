"""An operand's rows in shared memory: how a block copies them, and how a warp reads them."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from tvm.tirx.script import builder as T

from tvmops.schedules.cuda.attention.kernel import AttentionKernel, Rows
from tvmops.schedules.cuda.attention.layout import FRAGMENT, LINE_BYTES, VECTOR_BYTES, TileShape
from tvmops.schedules.cuda.primitives import ptx
from tvmops.schedules.script import when

Words = list[Any]


@dataclass(frozen=True)
class Thread:
    """Where a thread is in its block."""

    index: Any
    count: int  # of the block's threads
    top: Any  # its warp's first row of the resident tile
    slice: Any  # which of the width its warp takes

    @property
    def lane(self) -> Any:
        return self.index & 31

    @property
    def row(self) -> Any:
        """Its first in an mma.sync's accumulators."""
        return self.lane >> 2

    @property
    def column(self) -> Any:
        """Likewise. It holds the next one too."""
        return 2 * (self.lane & 3)


@dataclass(frozen=True)
class SharedTile:
    """A warp's fragments count their columns from the start of its slice."""

    operand: str
    shape: TileShape
    shared: Any  # of bytes
    offset: Any
    thread: Thread

    def copy_in(self, kernel: AttentionKernel, rows: Rows) -> None:
        """With cp.async. What lies outside the operand is zero."""

        def copy(shared: Any, source: Any, is_inside: Any) -> None:
            size = T.Select(is_inside, T.uint32(VECTOR_BYTES), T.uint32(0))
            ptx.run("cp.async.cg.shared.global", shared, source, VECTOR_BYTES, size)

        self._for_vectors(kernel, rows, copy)

    def copy_out(self, kernel: AttentionKernel, rows: Rows) -> None:
        def copy(shared: Any, target: Any, is_inside: Any) -> None:
            words = ptx.registers(4, "uint32")
            ptx.run("ld.shared.v4.b32", *words, shared)
            with when(is_inside):
                ptx.run("st.global.v4.b32", target, *words)

        self._for_vectors(kernel, rows, copy)

    def a_fragment(self, row: int, column: int) -> Words:
        """Of the warp's own rows: four words for each mma.sync along the depth."""
        lane = self.thread.lane
        return self._matrices(self.thread.top + (lane & 15), lane >> 4, row, column)

    def b_fragments(self, row: int, column: int) -> tuple[Words, Words]:
        """Of eight rows each, for a product with the tile's transpose."""
        lane = self.thread.lane
        own = (lane & 7) + (lane >> 4) * 8, lane >> 3 & 1
        words = self._matrices(*own, row, column)
        return words[:2] + words[4:6], words[2:4] + words[6:]

    def transposed_b_fragments(self, row: int, column: int) -> tuple[Words, Words]:
        """Of eight columns each, for a product with the tile itself."""
        thread = self.thread
        if self.shape.item_bytes == 2:
            own = thread.lane & 15, thread.lane >> 4
            words = self._matrices(*own, row, column, ".trans")
            return words[:2], words[2:]
        # ldmatrix transposes only 16-bit elements. A lane takes the rows whose weights it holds.
        words = ptx.registers(8, "uint32")
        places = ((down, right) for right in (0, 8) for down in (0, 1, 8, 9))
        for word, (down, right) in zip(words, places, strict=True):
            address = self.address(
                thread.column, self._left + thread.row, row + down, column + right
            )
            ptx.run("ld.shared.b32", word, address)
        return words[:4], words[4:]

    def store_pair(self, word: Any, row: int, column: int) -> None:
        """Two half-precision neighbours, from the warp's accumulators."""
        thread = self.thread
        own = thread.top + thread.row, self._left + thread.column
        ptx.run("st.shared.b32", self.address(*own, row, column), word)

    def address(self, row: Any, column: Any, down: int, right: int) -> Any:
        """Of the element `down` and `right` of a thread's own.

        Adding `right` must carry no bit within a line. Most of it then becomes an immediate offset.
        """
        shape, size = self.shape, self.shape.item_bytes
        row, down, right = row + down % 8, down - down % 8, right * size
        if shape.is_swizzled:
            own = (
                (row * shape.pitch + column * size) ^ (row & 7) * VECTOR_BYTES ^ right % LINE_BYTES
            )
            right -= right % LINE_BYTES
        else:
            own = row * shape.pitch + column * size
        return self.shared.ptr_to([self.offset + own + (down * shape.pitch + right)])

    @property
    def _left(self) -> Any:
        return self.thread.slice * self.shape.slice

    def _matrices(self, row: Any, vector: Any, down: int, right: int, form: str = "") -> Words:
        """One fragment, in which each lane names a row and one of two vectors."""
        size, words = VECTOR_BYTES // self.shape.item_bytes, []
        for column in range(right, right + FRAGMENT, 2 * size):
            words += ptx.registers(4, "uint32")
            address = self.address(row, self._left + vector * size, down, column)
            ptx.run(f"ldmatrix.sync.aligned.m8n8.x4{form}.shared.b16", *words[-4:], address)
        return words

    def _for_vectors(
        self, kernel: AttentionKernel, rows: Rows, visit: Callable[[Any, Any, Any], None]
    ) -> None:
        """A thread's: the address in shared and in global memory, and whether the second exists."""
        shape, thread, threads = self.shape, self.thread.index, self.thread.count
        size, vectors = VECTOR_BYTES // shape.item_bytes, shape.row_bytes // VECTOR_BYTES
        # Neighbours share a cache line, and more of a row only if they outnumber the rows.
        across = min(_power_above(vectors), max(8, _power_above(threads // shape.rows)))
        vector, row = split_bits(thread, across)
        column = vector * size
        for down in range(0, shape.rows, threads // across):
            start = kernel.start_below(self.operand, rows, row, down) + column
            for right in range(0, vectors * size, across * size):
                is_inside = T.And(rows.has(row, down), column < shape.width - right)
                with when(T.And(row + down < shape.rows, column < vectors * size - right)):
                    element = kernel.array(self.operand).ptr_to([start + right])
                    visit(self.address(row, column, down, right), element, is_inside)


def split_bits(index: Any, size: int) -> tuple[Any, Any]:
    """`unravel` for a power of two. A division would allow for a negative index."""
    return index & size - 1, index >> size.bit_length() - 1


def _power_above(count: int) -> int:
    return 1 << (count - 1).bit_length()
