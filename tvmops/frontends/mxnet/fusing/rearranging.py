"""MXNet's operators that only move elements, and its batched GEMMs, as changes of layout."""

import math
from collections.abc import Callable
from functools import partial

from tvmops.ir.gemm import GemmSizes
from tvmops.ir.graph import Arrangement, BatchedGemm, GemmOperand, Node, Value
from tvmops.ir.layout import Layout
from tvmops.ir.tensor import Shape


def _transposing(shape: Shape, *order: int) -> Arrangement:
    return partial(Layout.transposed, shape=shape, order=[axis % len(shape) for axis in order])


def _transpose(node: Node, result: Value) -> Arrangement:
    shape = node.inputs[0].shape
    return _transposing(shape, *node.source.get("axes", range(len(shape))[::-1]))


def _swap_axes(node: Node, result: Value) -> Arrangement:
    order, (a, b) = list(range(len(result.shape))), (node.source.get(f"dim{i}", 0) for i in "12")
    order[a], order[b] = order[b], order[a]
    return _transposing(node.inputs[0].shape, *order)


def _slicing(node: Node, result: Value, axis: int, start: int) -> Arrangement:
    x = node.inputs[0]
    first, size = (
        slice(start, None).indices(x.shape[axis])[0],
        x.shape[axis] * result.size // x.size,
    )
    return lambda layout: layout.sliced(x.shape, axis % len(x.shape), first, size)


def _slice_axis(node: Node, result: Value) -> Arrangement:
    return _slicing(node, result, node.source.get("axis"), node.source.get("begin", 0))


def _slice(node: Node, result: Value) -> Arrangement | None:
    cut = [i for i, size in enumerate(node.inputs[0].shape) if size != result.shape[i]]
    if len(cut) != 1 or any(each not in (1, None) for each in node.source.get("step", ())):
        return None
    return _slicing(node, result, cut[0], node.source.get("begin")[cut[0]] or 0)


def _split(node: Node, result: Value) -> Arrangement | None:
    x, axis = node.inputs[0], node.source.get("axis", 1)
    parts = node.source.get("num_outputs") or node.source.get("sections")
    if not parts or x.shape[axis] % parts:
        return None
    return _slicing(node, result, axis, result.source.output * x.shape[axis] // parts)


def _broadcast(node: Node, result: Value) -> Arrangement:
    return partial(Layout.broadcast, shape=node.inputs[0].shape, target=result.shape)


def _repeat(node: Node, result: Value) -> Arrangement | None:
    shape, axis = node.inputs[0].shape, node.source.get("axis")
    repeats = node.source.get("repeats")
    if axis is None or not isinstance(repeats, int):
        return None
    outer = math.prod(shape[: axis % len(shape) + 1])
    inner = math.prod(shape) // outer
    return partial(Layout.broadcast, shape=(outer, 1, inner), target=(outer, repeats, inner))


#: Each gives the arrangement of one output, or None.
REARRANGEMENTS: dict[str, Callable[[Node, Value], Arrangement | None]] = {
    **dict.fromkeys(["transpose", "_np_transpose", "_npi_transpose"], _transpose),
    **dict.fromkeys(["SliceChannel", "_split_v2", "_npi_split"], _split),
    **dict.fromkeys(["broadcast_to", "broadcast_axis", "broadcast_like"], _broadcast),
    "_npi_broadcast_to": _broadcast,
    "SwapAxis": _swap_axes,
    "repeat": _repeat,
    "reshape_like": lambda node, result: lambda layout: layout,
    "slice": _slice,
    "slice_axis": _slice_axis,
}


def _stacks(node: Node, scale: float = 1) -> BatchedGemm | None:
    a, b = (each.shape for each in node.inputs)
    if len(a) < 3 or a[:-2] != b[:-2]:
        return None
    batch, (m, n), operands = math.prod(a[:-2]), node.result.shape[-2:], []
    for position, (name, shape) in enumerate({"a": a, "b": b}.items()):
        order = (0, 2, 1) if node.source.get(f"transpose_{name}") else (0, 1, 2)
        operands.append(GemmOperand(position, _transposing((batch, *shape[-2:]), *order)))
    return BatchedGemm(GemmSizes(batch, m, n, a[-2] * a[-1] // m), operands, scale)


def _gemm2(node: Node) -> BatchedGemm | None:
    is_usual = node.source.get("axis", -2) == -2
    return _stacks(node, float(node.source.get("alpha", 1))) if is_usual else None


def _interleaved(
    node: Node, position: int, part: int, parts: int, transpose: bool = False
) -> tuple[GemmOperand, Shape]:
    """Of an input of (length, batch, heads * parts * width). With its matrices' shape."""
    length, batch, row = node.inputs[position].shape
    count = batch * node.source.get("heads")
    width = batch * row // count // parts

    def arrange(layout: Layout) -> Layout:
        own = layout.sliced((length, count, parts, width), 2, part, 1)
        return own.transposed((length, count, width), (1, 2, 0) if transpose else (1, 0, 2))

    return GemmOperand(position, arrange), (count, length, width)


def _interleaved_scores(node: Node, q: Shape, k: Shape) -> BatchedGemm:
    """Each is an input's position, the part in it, and its number of parts."""
    a, (count, queries, width) = _interleaved(node, q[0], q[1], q[2])
    b, (_, keys, _) = _interleaved(node, k[0], k[1], k[2], transpose=True)
    return BatchedGemm(GemmSizes(count, queries, keys, width), [a, b], width**-0.5)


def _interleaved_values(node: Node, parts: int) -> BatchedGemm:
    b, (count, keys, width) = _interleaved(node, 0, parts - 1, parts)
    queries = node.result.shape[0]
    sizes, a = GemmSizes(count, queries, width, keys), GemmOperand(1, lambda layout: layout)
    return BatchedGemm(sizes, [a, b], 1, _transposing((count, queries, width), 1, 0, 2))


_INTERLEAVED = "_contrib_interleaved_matmul"
GEMMS: dict[str, Callable[[Node], BatchedGemm | None]] = {
    "batch_dot": _stacks,
    "_npi_matmul": _stacks,
    "_linalg_gemm2": _gemm2,
    f"{_INTERLEAVED}_selfatt_qk": partial(_interleaved_scores, q=(0, 0, 3), k=(0, 1, 3)),
    f"{_INTERLEAVED}_encdec_qk": partial(_interleaved_scores, q=(0, 0, 1), k=(1, 0, 2)),
    f"{_INTERLEAVED}_selfatt_valatt": partial(_interleaved_values, parts=3),
    f"{_INTERLEAVED}_encdec_valatt": partial(_interleaved_values, parts=2),
}
