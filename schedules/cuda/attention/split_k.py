"""A forward pass that is split along the keys: its partial results, and their sum in order."""

import math
from typing import Any

from tvm.tirx.script import builder as T

from tvmops.schedules.attention_operands import finite
from tvmops.schedules.cuda.attention.block import Block
from tvmops.schedules.cuda.attention.kernel import AttentionKernel, Place
from tvmops.schedules.cuda.attention.scores import Scores
from tvmops.schedules.cuda.attention.warp_gemm import Accumulators
from tvmops.schedules.cuda.primitives.fragment import RegisterFragment
from tvmops.schedules.script import assign, divide, steps, store, unravel, variable, when

_THREADS = 128
_COLUMNS = 4  # of one thread


def write_partials(
    block: Block, split: Any, y: Accumulators, states: list[tuple[Any, Any]]
) -> None:
    """A state is a query's top and its total."""
    kernel = block.kernel
    batch = split * kernel.sizes.batch + block.rows.batch
    block.write_float32("partial_y", y, block.rows._replace(batch=batch))

    def write_state(i: int, query: Place) -> None:
        start = kernel.start("partial_statistics", batch, *query[1:])
        for position, value in enumerate(states[i]):
            store(kernel.array("partial_statistics"), start + position, value)

    block.for_each_row(write_state)


def combine(kernel: AttentionKernel) -> None:
    sizes, across = kernel.sizes, kernel.problem.value_width // _COLUMNS
    count = sizes.batch * sizes.heads * sizes.queries * across
    with kernel.launcher.kernel(steps(count, _THREADS), _THREADS) as (block, thread):
        own = variable(block * _THREADS + thread)
        vector, row, head, batch = unravel(own, across, sizes.queries, sizes.heads)
        with when(own < count):
            _combine_vector(kernel, (batch, head, row), vector)


def _combine_vector(kernel: AttentionKernel, query: Place, vector: Any) -> None:
    scores, states = Scores(kernel), kernel.array("partial_statistics")

    def start(workspace: str, split: Any) -> Any:
        return kernel.start(workspace, split * kernel.sizes.batch + query[0], *query[1:])

    top, total, sums = variable(-math.inf), variable(0.0), [variable(0.0) for _ in range(_COLUMNS)]
    with T.serial(kernel.split) as split:
        assign(top, T.max(top, states[start("partial_statistics", split)]))
    top = finite(top)
    with T.serial(kernel.split) as split:
        state, partial = (
            start("partial_statistics", split),
            RegisterFragment("float32", 1, _COLUMNS),
        )
        partial.load(
            0, kernel.array("partial_y"), divide(start("partial_y", split), _COLUMNS) + vector
        )
        share = variable(scores.exp(states[state] - top))
        for running, term in zip((total, *sums), (states[state + 1], *partial[0]), strict=True):
            assign(running, running + share * term)

    factor, *statistics = scores.conclude(top, total)
    y = RegisterFragment(kernel.problem.dtype, 1, _COLUMNS)
    y.fill(0, lambda column: sums[column] * factor)
    y.store(0, kernel.array("y"), divide(kernel.start("y", *query), _COLUMNS) + vector)
    with when(vector == 0):
        kernel.save_statistics(query, *statistics)
