"""Each query's logsumexp and sum of y * dy, on their way between Hopper's two backward kernels.

A line of the workspace has the logsumexps of 16 queries, then their sums. In each half, the four
columns that a thread has of a fragment are one vector.
"""

import itertools
import operator
from typing import Any, NamedTuple

from tvm.tirx.script import builder as T

from tvmops.schedules.cuda.attention.block import across_row
from tvmops.schedules.cuda.attention.kernel import AttentionKernel, Place, Rows
from tvmops.schedules.cuda.attention.layout import CORRECTIONS, FRAGMENT, LINE_BYTES, VECTOR_BYTES
from tvmops.schedules.cuda.attention.scores import Scores
from tvmops.schedules.cuda.attention.shared_tile import Thread
from tvmops.schedules.cuda.attention.tma_tiles import Head
from tvmops.schedules.cuda.gemm.tensor_maps import TensorMap
from tvmops.schedules.cuda.gemm.variant import VECTOR
from tvmops.schedules.cuda.primitives import ptx
from tvmops.schedules.cuda.primitives.fragment import RegisterFragment
from tvmops.schedules.script import divide, steps, store, variable, when

_LINE_FLOATS = 2 * FRAGMENT
_ROW_LANES = 4  # that share a row of accumulators


class Corrections(NamedTuple):
    """Of a thread's two rows."""

    logsumexps: list[Any]  # in base 2
    deltas: list[Any]

    @staticmethod
    def of(
        kernel: AttentionKernel, scores: Scores, queries: list[Place], lane: Any
    ) -> "Corrections":
        """No branch parts the loads, so all are in flight together."""
        logsumexps = [scores.statistics(query)[0] for query in queries]
        totals = [_partial_delta(kernel, query, lane) for query in queries]
        return Corrections(logsumexps, [across_row(each, operator.add) for each in totals])

    def save(self, kernel: AttentionKernel, rows: Rows, thread: Thread) -> None:
        """A warp's rows are a line. Zeros fill the last, so that absent queries add nothing."""
        array = kernel.array("corrections")
        with when(T.And(thread.column == 0, rows.has(thread.top))):
            line = kernel.start("corrections", rows.batch, rows.head, 0)
            at = line + (2 * (rows.first + thread.top) + 4 * (thread.row >> 1) + (thread.row & 1))
            for half, i in itertools.product(range(2), repeat=2):
                value = T.Select(rows.has(thread.top + thread.row, 8 * i), self[half][i], 0.0)
                store(array, at + (half * FRAGMENT + 2 * i), value)


class CorrectionLines(TensorMap):
    """The workspace, of which a box serves `queries`."""

    def __init__(self, kernel: AttentionKernel, queries: int) -> None:
        super().__init__("corrections", rounds=False)
        batch, heads, _, count, _ = kernel.problem.sizes
        self._lines = queries // FRAGMENT
        self.box_bytes = self._lines * LINE_BYTES
        sizes = [_LINE_FLOATS, steps(count, FRAGMENT), heads, batch]
        strides = [_LINE_FLOATS, count * CORRECTIONS, heads * count * CORRECTIONS]
        box = [_LINE_FLOATS, self._lines, 1, 1]
        self._describe(kernel.array("corrections"), sizes, strides, box)

    def load(self, address: Any, barrier: Any, head: Head, top: Any, left: int) -> None:
        self._load("", address, [left, divide(top, FRAGMENT), *head[::-1]], barrier, mask=None)

    def read(self, box: Any, lane: Any, field: str) -> list[Any]:
        """For each of a thread's columns, from a box in shared memory."""
        own = T.Cast("uint32", (lane & 3) * VECTOR_BYTES)
        first, values = variable(T.cuda.cvta_generic_to_shared(box) + own), []
        for line in range(self._lines):
            # Under the swizzle, a move along a line is an XOR.
            along = (_ROW_LANES * Corrections._fields.index(field) ^ line) * VECTOR_BYTES
            address = (first ^ T.uint32(along)) + T.uint32(line * LINE_BYTES)
            values += ptx.registers(4, "float32")
            ptx.run("ld.shared.v4.f32", *values[-4:], variable(address))
        return values


def _partial_delta(kernel: AttentionKernel, query: Place, lane: Any) -> Any:
    """The lanes of a row take its vectors in turn."""
    vectors, total = kernel.problem.value_width // VECTOR, variable(0.0)
    starts = {name: variable(divide(kernel.start(name, *query), VECTOR)) for name in ("y", "dy")}
    for first in range(0, vectors, _ROW_LANES):
        is_whole, vector = first + _ROW_LANES <= vectors, first + (lane & 3)
        both = RegisterFragment(kernel.problem.dtype, 2, VECTOR)
        for step, (name, start) in enumerate(starts.items()):
            nearest = vector if is_whole else T.min(vector, vectors - 1)
            both.load(step, kernel.array(name), start + nearest)
        added = sum(map(operator.mul, both.widened(0), both.widened(1)), total)
        total = variable(added if is_whole else T.Select(vector < vectors, added, total))
    return total
