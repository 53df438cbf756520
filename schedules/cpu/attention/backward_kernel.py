"""The backward kernel of `TiledAttention`.

A task owns the dk and dv of one key head, so every sum has a fixed order. If there are few key
heads, their queries are split, and a second loop adds up the splits.
"""

from typing import Any

from tvm.tirx.script import builder as T

from tvmops.ir.attention import Attention
from tvmops.ir.tensor import ITEM_BYTES
from tvmops.schedules import script
from tvmops.schedules.attention_operands import AttentionOperands, weight
from tvmops.schedules.cpu.attention import heads
from tvmops.schedules.cpu.attention.families import TiledConfig, partial_gradients
from tvmops.schedules.cpu.attention.heads import Place
from tvmops.schedules.cpu.attention.scores import QueryBlock
from tvmops.schedules.cpu.primitives import blocks
from tvmops.schedules.cpu.primitives.blocks import Block, Reader, Writer
from tvmops.schedules.cpu.primitives.tasks import for_vectors, share_out
from tvmops.schedules.cpu.primitives.vector_math import VectorMath
from tvmops.schedules.script import consecutive, steps, store, unravel, variable, when

#: The rows of what is known of each query. The last is the sum of its dy * y.
_TOP, _LOG_TOTAL, _DELTA = range(3)


def attention(config: TiledConfig, variant: Attention, lanes: int) -> Any:
    def body() -> None:
        _Kernel(config, variant.symbolic(script.symbol), lanes).emit()

    return script.build(body, "cpu")


class _Kernel:
    def __init__(self, config: TiledConfig, problem: Attention, lanes: int) -> None:
        self._config, self._problem, self._lanes = config, problem, lanes
        self._splits = script.symbol("splits")
        partials = partial_gradients(problem, self._splits)
        self._operands = AttentionOperands(problem, [partials], ITEM_BYTES[problem.dtype])
        self._partials = self._operands.arrays[partials.name]
        self._widths = {"dk": problem.width, "dv": problem.value_width}

    def emit(self) -> None:
        batch, heads, key_heads, queries, keys = self._problem.sizes
        splits = variable(T.max(self._splits, 1))
        share_out(batch * heads * queries * keys * 8)
        with T.parallel(batch * key_heads * splits) as task:
            split, key_head, sample = unravel(task, splits, key_heads)
            self._differentiate_split((sample, key_head, 0), split, splits)
        with when(self._splits > 0), T.parallel(batch * key_heads * keys) as task:
            key, key_head, sample = unravel(task, keys, key_heads)
            for name in self._widths:
                self._add_splits(name, (sample, key_head, key))

    def _differentiate_split(self, first_key: Place, split: Any, splits: Any) -> None:
        config, operands, sizes = self._config, self._operands, self._problem.sizes
        (sample, key_head, _), size = first_key, config.vectors * self._lanes
        gradients = {
            name: Block(sizes.keys + config.rows, width, self._lanes).fill(0.0)
            for name, width in self._widths.items()
        }
        # Splits take turns, since a causal head's later blocks are longer.
        per_head = variable(steps(sizes.queries, size))
        with T.serial(steps(operands.group * per_head - split, splits)) as turn:
            block, member = unravel(turn * splits + split, per_head)
            first = sample, variable(key_head * operands.group + member), variable(block * size)
            self._differentiate(QueryBlock(operands, config, self._lanes, first), **gradients)
        for name, block in gradients.items():
            with when(self._splits == 0):
                write = heads.writer(operands, name, first_key)
                blocks.copy(block.read, write, sizes.keys, block.columns, self._lanes)
            with when(self._splits > 0):
                write = self._partial_writer(name, split, first_key)
                blocks.copy(block.read, write, sizes.keys, block.columns, self._lanes)

    def _differentiate(self, queries: QueryBlock, dk: Block, dv: Block) -> None:
        read_dy, m = queries.reader("dy"), VectorMath()
        scaled_q = self._rows(queries, queries.read_scaled_q, dk.columns)
        dy = self._rows(queries, read_dy, dv.columns)
        dy_transposed = queries.transposed(read_dy, dv.columns)
        known = self._known_of(queries, dy_transposed)
        dq = queries.new_block(dk.columns).fill(0.0)
        p, ds = queries.scores, queries.new_block(self._config.keys)

        with queries.key_blocks() as (first, keys):
            queries.multiply(queries.v, dy_transposed, ds.write, keys, dv.columns)
            with T.serial(keys) as key:
                for column in queries.columns:
                    statistics = known[_TOP, column], known[_LOG_TOTAL, column]
                    p[key, column] = own = weight(m, p[key, column], statistics)
                    ds[key, column] = own * (ds[key, column] - known[_DELTA, column])
            for a, b, total in [(p, dy, dv), (ds, scaled_q, dk)]:
                a.fill(0.0, keys, queries.padded(keys))
                queries.multiply(a, b, _adding_from(first, total), keys, queries.count)
            queries.multiply_transposed(queries.k, ds, dq.add, keys)
        queries.store("dq", heads.scaled(dq.read, self._operands.scale))

    def _rows(self, queries: QueryBlock, read: Reader, width: int) -> Block:
        block = Block(queries.size, width, self._lanes)
        if width % self._lanes:
            block.fill(0.0)  # or the padding might hold subnormal numbers, which are slow
        blocks.copy(read, block.write, queries.count, width, self._lanes)
        return block

    def _known_of(self, queries: QueryBlock, dy: Block) -> Block:
        known, (batch, head, first) = queries.new_block(3).fill(0.0), queries.first
        with T.serial(T.int64(queries.size)) as i:
            query = batch, head, first + T.min(i, queries.count - 1)
            known[_TOP, i], known[_LOG_TOTAL, i] = self._operands.statistics(query)
        y = queries.transposed(queries.reader("y"), dy.rows)
        with T.serial(dy.rows) as row:
            for column in queries.columns:
                known.add(_DELTA, column, dy[row, column] * y[row, column])
        return known

    def _partial_start(self, name: str, split: Any, key: Place) -> Any:
        (batch, _, key_heads, _, keys), (sample, key_head, row) = self._problem.sizes, key
        rows = ((split * batch + sample) * key_heads + key_head) * keys + row
        return rows * sum(self._widths.values()) + (name == "dv") * self._problem.width

    def _partial_writer(self, name: str, split: Any, first: Place) -> Writer:
        def write(row: Any, column: Any, value: Any) -> None:
            start = self._partial_start(name, split, (*first[:2], row))
            store(self._partials, consecutive(start + column, value.ty.dtype.lanes), value)

        return write

    def _add_splits(self, name: str, key: Place) -> None:
        write = heads.writer(self._operands, name, key)

        def add(column: Any, lanes: int) -> None:
            def term(split: Any) -> Any:
                start = self._partial_start(name, split, key)
                return self._partials[consecutive(start + column, lanes)]

            total = variable(term(0))
            with T.serial(T.int64(1), self._splits) as split:
                script.assign(total, total + term(split))
            write(0, column, total)

        for_vectors(T.int64(0), T.int64(self._widths[name]), (self._lanes, 1), add)


def _adding_from(first_row: Any, total: Block) -> Writer:
    return lambda row, column, vector: total.add(first_row + row, column, vector)
