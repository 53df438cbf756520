"""The forward kernel of `TiledAttention`: an online softmax for each block of queries."""

import math
from typing import Any

from tvm.tirx.script import builder as T

from tvmops.ir.attention import Attention
from tvmops.ir.compute.values import like
from tvmops.ir.tensor import ITEM_BYTES
from tvmops.schedules import script
from tvmops.schedules.attention_operands import AttentionOperands, finite
from tvmops.schedules.cpu.attention.families import TiledConfig
from tvmops.schedules.cpu.attention.scores import QueryBlock
from tvmops.schedules.cpu.primitives.blocks import Block
from tvmops.schedules.cpu.primitives.tasks import share_out
from tvmops.schedules.cpu.primitives.vector_math import VectorMath
from tvmops.schedules.script import assign, steps, unravel, variable

#: The rows of what each query keeps between blocks of keys.
_TOP, _TOTAL, _CORRECTION = range(3)


def attention(config: TiledConfig, variant: Attention, lanes: int) -> Any:
    def body() -> None:
        operands = AttentionOperands(variant.symbolic(script.symbol), (), ITEM_BYTES[variant.dtype])
        (batch, heads, _, queries, keys), size = operands.sizes, config.vectors * lanes
        blocks = variable(steps(queries, size))
        share_out(batch * heads * blocks * size * (keys + variant.width) * 4)
        with T.parallel(batch * heads * blocks) as task:
            block, head, sample = unravel(task, blocks, heads)
            first = sample, head, variable((blocks - 1 - block) * size)  # a causal one's longest
            _attend(operands, QueryBlock(operands, config, lanes, first))

    return script.build(body, "cpu")


def _attend(operands: AttentionOperands, queries: QueryBlock) -> None:
    y = queries.new_block(operands.problem.value_width).fill(0.0)
    state = queries.new_block(3).fill(0.0).fill(-math.inf, _TOP, _TOP + 1)

    def accumulate(row: Any, column: Any, vector: Any) -> None:
        y[row, column] = y[row, column] * state[_CORRECTION, column] + vector

    with queries.key_blocks() as (_, keys):
        _exponentiate(queries, keys, state)
        queries.multiply_transposed(queries.v, queries.scores, accumulate, keys)

    for column in queries.columns:
        divisor = operands.divisor(state[_TOTAL, column])
        state[_CORRECTION, column] = 1.0 / divisor
        state[_TOTAL, column] = VectorMath().log(divisor)
        state[_TOP, column] = finite(state[_TOP, column])
    queries.store("y", lambda row, *place: y.read(row, *place) * state.read(_CORRECTION, *place))
    batch, head, first = queries.first
    with T.serial(queries.count) as i:
        statistics = state.read(_TOP, i), state.read(_TOTAL, i)
        operands.save_statistics((batch, head, first + i), *statistics)


def _exponentiate(queries: QueryBlock, keys: Any, state: Block) -> None:
    """The scores, relative to each query's largest so far."""
    m, scores = VectorMath(), queries.scores
    tops = {column: variable(state[_TOP, column]) for column in queries.columns}
    with T.serial(keys) as key:
        for column, top in tops.items():
            assign(top, T.Select(top > scores[key, column], top, scores[key, column]))
    bases = {column: finite(top) for column, top in tops.items()}
    totals = {column: variable(like(top, 0.0)) for column, top in tops.items()}
    with T.serial(keys) as key:
        for column, total in totals.items():
            scores[key, column] = exponential = m.exp(scores[key, column] - bases[column])
            assign(total, total + exponential)
    for column, top in tops.items():
        state[_CORRECTION, column] = correction = m.exp(state[_TOP, column] - bases[column])
        state[_TOTAL, column] = state[_TOTAL, column] * correction + totals[column]
        state[_TOP, column] = top
