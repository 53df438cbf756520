"""The backward pass: one kernel for dq, then one for dk and dv.

Each computes the weights again. That takes seven GEMMs where five would do, but every gradient is
summed by one warp in one order, with no atomics.
"""

import operator
from typing import Any

from tvm.tirx.script import builder as T

from tvmops.device import Device
from tvmops.ir.tensor import ITEM_BYTES
from tvmops.schedules import script
from tvmops.schedules.cuda.attention.block import Block, Tiles, across_row
from tvmops.schedules.cuda.attention.kernel import AttentionKernel, Place, Rows
from tvmops.schedules.cuda.attention.key_stream import KeyStream
from tvmops.schedules.cuda.attention.layout import CORRECTIONS, VECTOR_BYTES, Layout, Variant
from tvmops.schedules.cuda.attention.scores import Matrix, Scores
from tvmops.schedules.cuda.attention.warp_gemm import Accumulators
from tvmops.schedules.cuda.primitives import ptx
from tvmops.schedules.cuda.primitives.fast_divmod import fast_unravel
from tvmops.schedules.cuda.primitives.fragment import RegisterFragment
from tvmops.schedules.script import assign, divide, remainder, steps, variable, when


def attention(dq: Layout, dkv: Layout, variant: Variant, device: Device) -> Any:
    def body() -> None:
        kernel = AttentionKernel(variant, 1, device)
        for layout, differentiate in (dq, _query_gradient), (dkv, _key_and_value_gradients):
            with kernel.launch(layout) as (work, thread):
                differentiate(Block(kernel, layout, work.rows, thread))

    return script.build(body, "cuda")


def _query_gradient(block: Block) -> None:
    """It also leaves each query's corrections for the next kernel."""
    kernel, stream, scores = block.kernel, KeyStream(block, 0), Scores(block.kernel)
    corrections = [[_delta(block, query), *scores.statistics(query)] for query in stream.queries]

    def save(i: int, query: Place) -> None:
        target = kernel.array("corrections").ptr_to([kernel.start("corrections", *query)])
        padding = [T.float32(0)] * (CORRECTIONS - len(corrections[i]))
        ptx.run("st.global.v4.f32", target, *corrections[i], *padding)

    block.for_each_row(save)
    dq = block.zeros("dq")

    def visit(tiles: Tiles, products: list[Accumulators], keys: list[Any], is_edge: Any) -> None:
        p, ds = products
        scores.to_weights(p.rows, stream.queries, keys, is_edge, [own[1:] for own in corrections])
        _through_softmax(ds.rows, p.rows, corrections)
        block.gemm.accumulate(dq, ds, tiles["k"])

    stream.run(visit)
    dq.scale([kernel.scale] * len(dq.rows))
    block.write(dq)


def _key_and_value_gradients(block: Block) -> None:
    """Its rows are keys, so its products are transposed. It streams every head of the group."""
    kernel, own, tile_n = block.kernel, block.rows, block.layout.tiling.tile_n
    sizes, is_causal = kernel.sizes, kernel.problem.causal
    skipped = variable(divide(own.first, tile_n)) if is_causal else 0

    def rows_of(step: Any) -> Rows:
        member, tile = fast_unravel(step, kernel.by_group) if kernel.by_group else (0, step)
        first = variable((skipped + tile) * tile_n)
        return Rows(own.batch, own.head * kernel.group + member, first, sizes.queries)

    block.prefetch(T.max(steps(sizes.queries, tile_n) - skipped, 0) * kernel.group, rows_of)
    scores, dk, dv = Scores(kernel), block.zeros("dk"), block.zeros("dv")
    keys, (top, count) = [own.nearest(row)[2] for row in block.own_rows], block.lockstep_rows

    def needed(rows: Rows) -> Any:
        is_seen = own.first + top < rows.first + tile_n if is_causal else T.bool(True)
        return T.Select(T.And(own.has(top), is_seen), sizes.queries - rows.first, 0)

    def visit(rows: Rows, tiles: Tiles, columns: int) -> None:
        p, ds = block.products(tiles, columns)
        queries = [rows.place(block.thread.column + right) for right in p.rights]
        corrections = [ptx.registers(CORRECTIONS, "float32") for _ in queries]
        for right, each in zip(p.rights, corrections, strict=True):
            address = tiles["corrections"].address(block.thread.column, 0, right, 0)
            ptx.run("ld.shared.v4.f32", *each, address)
        is_edge = rows.first + columns > sizes.queries
        if is_causal:
            is_edge = T.Or(is_edge, rows.first < own.first + top + count - 1)
        scores.to_weights(p.columns, queries, keys, is_edge, [each[1:] for each in corrections])
        _through_softmax(ds.columns, p.columns, corrections)
        block.gemm.accumulate(dv, p, tiles["dy"])
        block.gemm.accumulate(dk, ds, tiles["q"])

    block.stream(needed, visit)
    dk.scale([kernel.scale] * len(dk.rows))
    block.write(dk, dv)


def _through_softmax(gradients: Matrix, weights: Matrix, corrections: Matrix) -> None:
    """In place, from those of the weights to those of the scores."""
    for row, own, (delta, *_) in zip(gradients, weights, corrections, strict=True):
        for each, p in zip(row, own, strict=True):
            assign(each, p * (each - delta))


def _delta(block: Block, query: Place) -> Any:
    """The sum of y * dy, which the four lanes of the query's row share."""
    kernel, dtype = block.kernel, block.kernel.problem.dtype
    size, total = VECTOR_BYTES // ITEM_BYTES[dtype], variable(0.0)
    starts = {name: variable(divide(kernel.start(name, *query), size)) for name in ("y", "dy")}
    vectors = kernel.problem.value_width // size
    with T.serial(steps(vectors, 4)) as turn:
        vector, both = 4 * turn + remainder(block.thread.lane, 4), RegisterFragment(dtype, 2, size)
        with when(vector < vectors):
            for step, (name, start) in enumerate(starts.items()):
                both.load(step, kernel.array(name), start + vector)
            assign(total, sum(map(operator.mul, both.widened(0), both.widened(1)), total))
    return across_row(total, operator.add)
