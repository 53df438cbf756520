"""The forward pass, as in FlashAttention-2: an online softmax between two GEMMs."""

import functools
import math
import operator
from typing import Any

from tvm.tirx.script import builder as T

from tvmops.device import Device
from tvmops.schedules import script
from tvmops.schedules.attention_operands import finite
from tvmops.schedules.cuda.attention import split_k
from tvmops.schedules.cuda.attention.block import Block, Tiles, across_row
from tvmops.schedules.cuda.attention.kernel import AttentionKernel
from tvmops.schedules.cuda.attention.key_stream import KeyStream
from tvmops.schedules.cuda.attention.layout import Layout, Variant
from tvmops.schedules.cuda.attention.scores import Scores, fma
from tvmops.schedules.cuda.attention.warp_gemm import Accumulators
from tvmops.schedules.script import assign, variable


def attention(layout: Layout, split: int, variant: Variant, device: Device) -> Any:
    def body() -> None:
        kernel = AttentionKernel(variant, split, device)
        with kernel.launch(layout) as (work, thread):
            _attend(Block(kernel, layout, work.rows, thread), work.split)
        if split > 1:
            split_k.combine(kernel)

    return script.build(body, "cuda")


def _attend(block: Block, split: Any) -> None:
    kernel, stream = block.kernel, KeyStream(block, split)
    scores, y = Scores(kernel), block.zeros("y")
    softmaxes = [_OnlineSoftmax(scores) for _ in block.own_rows]

    def visit(tiles: Tiles, products: list[Accumulators], keys: list[Any], is_edge: Any) -> None:
        (p,) = products
        scores.to_scores(p.rows, stream.queries, keys, is_edge)
        y.scale([each.update(row) for each, row in zip(softmaxes, p.rows, strict=True)])
        block.gemm.accumulate(y, p, tiles["v"])

    stream.run(visit)

    states = [(each.top, across_row(each.total, operator.add)) for each in softmaxes]
    if kernel.split > 1:
        split_k.write_partials(block, split, y, states)
        return
    conclusions = [scores.conclude(finite(top), total) for top, total in states]
    y.scale([factor for factor, *_ in conclusions])
    block.write(y)
    block.for_each_row(lambda i, query: kernel.save_statistics(query, *conclusions[i][1:]))


class _OnlineSoftmax:
    """Of one query. Each lane keeps the total of its own columns until the end."""

    def __init__(self, scores: Scores) -> None:
        self._exp, self.top, self.total = scores.exp, variable(-math.inf), variable(0.0)

    def update(self, row: list[Any]) -> Any:
        """Turns scores into exponentials. Returns the factor that rescales the earlier ones."""
        top = across_row(functools.reduce(T.max, row, self.top), T.max)
        shift = finite(top)
        factor = variable(self._exp(self.top - shift))
        assign(self.top, top)
        assign(self.total, self.total * factor)
        for first in range(0, len(row), 4):
            own = row[first : first + 4]
            for each in own:
                assign(each, self._exp(each - shift))
            assign(self.total, self.total + functools.reduce(operator.add, own))
            # This adds nothing, but ptxas would put off the sums, and spill their terms.
            shift = variable(fma(self.total, 0.0, shift))
        return factor
