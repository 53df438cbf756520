"""The forward pass, as in FlashAttention-2: an online softmax between two GEMMs."""

from typing import Any

from tvmops.device import Device
from tvmops.schedules import script
from tvmops.schedules.attention_operands import finite
from tvmops.schedules.cuda.attention import split_k
from tvmops.schedules.cuda.attention.block import Block, Tiles
from tvmops.schedules.cuda.attention.kernel import AttentionKernel
from tvmops.schedules.cuda.attention.key_stream import KeyStream
from tvmops.schedules.cuda.attention.layout import Layout, Variant
from tvmops.schedules.cuda.attention.online_softmax import OnlineSoftmax
from tvmops.schedules.cuda.attention.scores import Scores
from tvmops.schedules.cuda.attention.warp_gemm import Accumulators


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
    softmaxes = [OnlineSoftmax(scores, sums_at_once=True) for _ in block.own_rows]

    def visit(tiles: Tiles, products: list[Accumulators], keys: list[Any], is_edge: Any) -> None:
        (p,) = products
        scores.to_scores(p.rows, stream.queries, keys, is_edge)
        y.scale([each.update(row) for each, row in zip(softmaxes, p.rows, strict=True)])
        block.gemm.accumulate(y, p, tiles["v"])

    stream.run(visit)

    states = [each.finish() for each in softmaxes]
    if kernel.split > 1:
        split_k.write_partials(block, split, y, states)
        return
    conclusions = [scores.conclude(finite(top), total) for top, total in states]
    y.scale([factor for factor, *_ in conclusions])
    block.write(y)
    block.for_each_row(lambda i, query: kernel.save_statistics(query, *conclusions[i][1:]))
