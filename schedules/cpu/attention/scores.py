"""The scores of a block of queries, as both passes of `TiledAttention` compute them.

They are transposed: a row belongs to a key, and a column to a query.
"""

import contextlib
import math
from collections.abc import Iterator
from typing import Any

from tvm.tirx.script import builder as T

from tvmops.ir.compute.values import like
from tvmops.schedules.attention_operands import AttentionOperands
from tvmops.schedules.cpu.attention import heads
from tvmops.schedules.cpu.attention.families import TiledConfig
from tvmops.schedules.cpu.attention.heads import Place, Rows
from tvmops.schedules.cpu.primitives import blocks
from tvmops.schedules.cpu.primitives.blocks import Block, Reader, Writer
from tvmops.schedules.cpu.primitives.vector_math import VectorMath
from tvmops.schedules.script import consecutive, divide, steps, variable, when, widen


class QueryBlock:
    def __init__(
        self, operands: AttentionOperands, config: TiledConfig, lanes: int, first: Place
    ) -> None:
        self._operands, self._problem, self._config = operands, operands.problem, config
        self.first, self.lanes, self.size = first, lanes, config.vectors * lanes
        #: Where each of a row's vectors begins.
        self.columns = range(0, self.size, lanes)
        self.count = variable(T.min(operands.sizes.queries - first[2], self.size))
        self.read_scaled_q = heads.scaled(self.reader("q"), operands.scale)
        self._q = self.transposed(self.read_scaled_q, self._problem.width)
        self.scores = self.new_block(config.keys)

    def new_block(self, rows: int) -> Block:
        """With a column for each query."""
        return Block(rows, self.size, self.lanes)

    def reader(self, operand: str, left: Any = 0) -> Reader:
        return heads.reader(self._operands, operand, self.first, self.count, left)

    def transposed(self, read: Reader, width: int) -> Block:
        block = self.new_block(width)
        blocks.copy_transposed(read, block.write, self.size, width, self.lanes)
        return block

    def store(self, result: str, read: Reader) -> None:
        """From its transpose."""
        write, width = (
            heads.writer(self._operands, result, self.first),
            self._problem.shape(result)[3],
        )
        blocks.copy_transposed(read, write, width, self.count, self.lanes)

    def multiply(self, a: Block | Rows, b: Block, write: Writer, rows: Any, depth: Any) -> None:
        blocks.multiply(a.read, b, write, (rows, depth), self._tile)

    def multiply_transposed(self, a: Block | Rows, b: Block, write: Writer, keys: Any) -> None:
        """Sums over the keys."""

        def multiply(own: Block | Rows) -> None:
            blocks.multiply(own.read_transposed, b, write, (a.columns, keys), self._tile)

        if isinstance(a, Block):
            multiply(a)
            return
        with when(a.pitch == a.columns):
            multiply(a)
        with when(a.pitch != a.columns):  # rows that lie far apart may share the cache's sets
            multiply(self._copied(a, keys))

    @contextlib.contextmanager
    def key_blocks(self) -> Iterator[tuple[Any, Any]]:
        """Loop over those that it sees, with `k`, `v` and `scores` ready for each.

        Yields the block's first key and its number of keys.
        """
        (batch, head, query), size, end = self.first, self._config.keys, self._problem.sizes.keys
        end = variable(T.min(end, query + self.count) if self._problem.causal else end)
        key_head = variable(divide(head, self._operands.group))
        with T.serial(steps(end, size)) as number:
            key = variable(number * size)
            keys = variable(T.min(end - key, size))
            self.k, self.v = (self._rows(name, (batch, key_head, key), keys) for name in "kv")
            self.multiply(self.k, self._q, self.scores.write, keys, self._problem.width)
            self._add_mask(key, keys)
            if self._problem.causal:
                self._hide_later_keys(key, keys)
            yield key, keys

    def padded(self, keys: Any) -> Any:
        """To whole register tiles."""
        return variable(steps(keys, self._config.rows) * self._config.rows)

    def _rows(self, operand: str, first: Place, keys: Any) -> Block | Rows:
        """In float32."""
        rows = Rows(self._operands, operand, first, keys)
        return rows if self._problem.dtype == "float32" else self._copied(rows, keys)

    def _copied(self, rows: Rows, keys: Any) -> Block:
        block = Block(self._config.keys, rows.columns, self.lanes)
        blocks.copy(rows.read, block.write, self.padded(keys), rows.columns, self.lanes)
        return block

    @property
    def _tile(self) -> tuple[int, int]:
        return self._config.rows, self._config.vectors

    def _add_mask(self, first_key: Any, keys: Any) -> None:
        if not (mask := self._problem.mask):
            return
        read = self.reader("mask", first_key if mask.follows_keys else 0)
        if mask.follows_queries:
            rows = self._config.keys if mask.follows_keys else 1
            elements, columns = self.new_block(rows), keys if mask.follows_keys else 1
            blocks.copy_transposed(read, elements.write, self.size, columns, self.lanes)
        with T.serial(keys) as key:
            row = key if mask.follows_keys else T.int64(0)
            for column in self.columns:
                element = elements[row, column] if mask.follows_queries else read(0, row, 1)
                self.scores.add(
                    key, column, mask.bias(VectorMath(), element, widen(first_key + key))
                )

    def _hide_later_keys(self, first_key: Any, keys: Any) -> None:
        diagonal = variable(self.first[2] - first_key)
        with when(diagonal < keys), T.serial(T.max(diagonal, 0), keys) as key:
            hidden = variable(T.Cast("int32", key - diagonal))  # queries
            for column in self.columns:
                score = self.scores[key, column]
                is_hidden = consecutive(column, self.lanes) < hidden
                self.scores[key, column] = T.Select(is_hidden, like(score, -math.inf), score)
