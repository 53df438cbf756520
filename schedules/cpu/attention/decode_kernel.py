"""The kernel of `DecodeAttention`.

A task takes a split of one key head's keys, for all the queries of its group. A second loop
combines each query's splits, as softmax combines its states.
"""

import functools
import math
from typing import Any

from tvm.tirx.script import builder as T

from tvmops.ir.attention import Attention
from tvmops.ir.compute.values import like
from tvmops.ir.tensor import ITEM_BYTES
from tvmops.schedules import script
from tvmops.schedules.attention_operands import AttentionOperands, finite
from tvmops.schedules.cpu.attention import heads
from tvmops.schedules.cpu.attention.families import DecodeConfig, partial_results
from tvmops.schedules.cpu.attention.heads import Place
from tvmops.schedules.cpu.primitives import blocks
from tvmops.schedules.cpu.primitives.blocks import Block
from tvmops.schedules.cpu.primitives.tasks import for_vectors, share_out
from tvmops.schedules.cpu.primitives.vector_math import VectorMath, across_lanes
from tvmops.schedules.script import assign, consecutive, steps, store, unravel, variable, widen

#: The columns of what each query keeps between blocks of keys.
_TOP, _TOTAL, _CORRECTION = range(3)


def attention(config: DecodeConfig, variant: Attention, lanes: int) -> Any:
    def body() -> None:
        _Kernel(config, variant.symbolic(script.symbol), lanes).emit()

    return script.build(body, "cpu")


class _Kernel:
    def __init__(self, config: DecodeConfig, problem: Attention, lanes: int) -> None:
        self._config, self._problem, self._lanes, self._m = config, problem, lanes, VectorMath()
        self._splits = script.symbol("splits")
        partials = partial_results(problem, self._splits)
        self._operands = AttentionOperands(problem, [partials], ITEM_BYTES[problem.dtype])
        self._partials = self._operands.arrays[partials.name]
        # Few rows need many vectors, to have enough independent sums.
        self._tile = config.rows, max(2, min(4, lanes // config.rows))

    def emit(self) -> None:
        batch, heads, key_heads, queries, keys = self._problem.sizes
        share_out(batch * heads * keys * self._problem.width)
        with T.parallel(batch * key_heads * self._splits) as task:
            split, key_head, sample = unravel(task, self._splits, key_heads)
            self._attend(sample, key_head, split)
        share_out(batch * heads * queries * self._splits * self._problem.value_width)
        with T.parallel(batch * heads * queries) as task:
            query, head, sample = unravel(task, queries, heads)
            self._combine((sample, head, query))

    def _attend(self, sample: Any, key_head: Any, split: Any) -> None:
        operands, problem, lanes, size = (
            self._operands,
            self._problem,
            self._lanes,
            self._config.keys,
        )
        rows = operands.group * problem.sizes.queries
        padded = rows + self._config.rows  # TVM cannot size a buffer by a variable
        q, scores, y, state = (
            Block(padded, columns, lanes).fill(0.0)
            for columns in (problem.width, size, problem.value_width, 3)
        )
        k, v = Block(problem.width, size, lanes), Block(size, problem.value_width, lanes).fill(0.0)

        def query_at(row: Any) -> Place:
            query, member = unravel(row, problem.sizes.queries)
            return sample, key_head * operands.group + member, query

        def accumulate(row: Any, column: Any, vector: Any) -> None:
            y[row, column] = y[row, column] * state.read(row, _CORRECTION) + vector

        with T.serial(rows) as row:
            read = heads.scaled(heads.reader(operands, "q", query_at(row), 1), operands.scale)
            blocks.copy(read, lambda _, *place: q.write(row, *place), 1, problem.width, lanes)
            state[row, _TOP] = T.float32(-math.inf)

        end = T.min(*problem.sizes[3:]) if problem.causal else problem.sizes.keys
        each = variable(steps(steps(end, size), self._splits))
        with T.serial(split * each, T.min((split + 1) * each, steps(end, size))) as number:
            first = variable(number * size)
            keys = variable(T.min(end - first, size))
            read_k, read_v = (
                heads.reader(operands, name, (sample, key_head, first), keys) for name in "kv"
            )
            blocks.copy_transposed(read_k, k.write, size, problem.width, lanes)
            blocks.multiply(q.read, k, scores.write, (rows, problem.width), self._tile)
            with T.serial(rows) as row:
                self._add_mask(scores, row, query_at(row), first, keys)
                self._exponentiate(scores, row, state)
            blocks.copy(read_v, v.write, keys, problem.value_width, lanes)
            blocks.multiply(scores.read, v, accumulate, (rows, keys), self._tile)

        with T.serial(rows) as row:
            start = variable(self._partial_start(split, query_at(row)))
            with T.serial(problem.value_width) as column:
                store(self._partials, start + column, y.read(row, column))
            for column in (_TOP, _TOTAL):
                store(self._partials, start + problem.value_width + column, state.read(row, column))

    def _add_mask(self, scores: Block, row: Any, query: Place, first: Any, keys: Any) -> None:
        """And hide the keys past the last, or past a causal query's own."""
        lanes, mask = self._lanes, self._problem.mask
        if mask:
            read = heads.reader(self._operands, "mask", query, 1, first * mask.follows_keys)

            def add(column: Any, width: int) -> None:
                element = read(0, column, width) if mask.follows_keys else read(0, 0, 1)
                key = widen(consecutive(T.Cast("int32", first + column), width))
                scores[row, column] = scores.read(row, column, width) + mask.bias(
                    self._m, element, key
                )

            for_vectors(T.int64(0), keys, (lanes, 1), add)
        seen = T.min(keys, T.max(query[2] + 1 - first, 0)) if self._problem.causal else keys
        with T.serial(seen, T.int64(self._config.keys)) as column:
            scores[row, column] = T.float32(-math.inf)

    def _exponentiate(self, scores: Block, row: Any, state: Block) -> None:
        """One query's, relative to its largest so far."""
        m, columns = self._m, range(0, self._config.keys, self._lanes)
        largest = variable(functools.reduce(T.max, (scores[row, each] for each in columns)))
        top = variable(T.max(across_lanes(T.max, largest), state.read(row, _TOP)))
        base, total = finite(top), variable(like(largest, 0.0))
        for column in columns:
            scores[row, column] = exponential = m.exp(scores[row, column] - base)
            assign(total, total + exponential)
        state[row, _CORRECTION] = correction = m.exp(state.read(row, _TOP) - base)
        state[row, _TOTAL] = state.read(row, _TOTAL) * correction + across_lanes(T.Add, total)
        state[row, _TOP] = top

    def _combine(self, query: Place) -> None:
        width, m = self._problem.value_width, self._m

        def partial(split: Any, column: Any, lanes: int = 1) -> Any:
            return self._partials[consecutive(self._partial_start(split, query) + column, lanes)]

        top, total, y = variable(-math.inf), variable(0.0), Block(1, width, self._lanes).fill(0.0)
        with T.serial(self._splits) as split:
            assign(top, T.max(top, partial(split, width + _TOP)))
        top = finite(top)
        with T.serial(self._splits) as split:
            share = m.exp(partial(split, width + _TOP) - top)
            assign(total, total + share * partial(split, width + _TOTAL))

            def add(column: Any, lanes: int) -> None:
                y[0, column] = y.read(0, column, lanes) + share * partial(split, column, lanes)

            for_vectors(T.int64(0), T.int64(width), (self._lanes, 1), add)
        divisor, write = self._operands.divisor(total), heads.writer(self._operands, "y", query)
        blocks.copy(heads.scaled(y.read, variable(1.0 / divisor)), write, 1, width, self._lanes)
        self._operands.save_statistics(query, top, m.log(divisor))

    def _partial_start(self, split: Any, query: Place) -> Any:
        (batch, heads, _, queries, _), (sample, head, row) = self._problem.sizes, query
        rows = ((split * batch + sample) * heads + head) * queries + row
        return rows * (self._problem.value_width + 2)
