"""Spelled-out attention becomes `scaled_dot_product_attention`, which the hook serves.

This reads TorchDynamo's graph, because once autograd has run, the backward pass reads the weights.
"""

import contextlib
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

from tvmops.errors import InputError
from tvmops.frontends.torch.fusing import pointwise, sdpa
from tvmops.frontends.torch.fusing.cores import hints
from tvmops.frontends.torch.fusing.dynamo_nodes import example_of, may_change, may_write, name_of
from tvmops.frontends.torch.fusing.sdpa import ABSORBING
from tvmops.fusion import scores
from tvmops.ir.expression import Expression, apply
from tvmops.ir.gemm import GemmSizes
from tvmops.ir.graph import BatchedGemm, Graph, Node, Pointwise, Reshape, RowSoftmax, Value
from tvmops.ir.tensor import ITEM_BYTES, Shape


def _dropout(x: Expression, p: float = 0.5, training: Any = True, *_: Any, **__: Any) -> Any:
    return None if p and training else x


#: By the name of a function or a method, less the underscore of its in-place form.
_EXPRESSIONS: dict[str, Callable[..., Expression | None]] = {
    **dict.fromkeys(["mul", "imul"], lambda a, b: apply("*", a, b)),
    **dict.fromkeys(["div", "truediv", "itruediv"], lambda a, b: apply("/", a, b)),
    **dict.fromkeys(["add", "iadd"], lambda a, b: apply("+", a, b)),
    **dict.fromkeys(["to", "type", "float", "half", "bfloat16"], lambda x, *_, **__: x),
    **dict.fromkeys(["type_as", "contiguous"], lambda x, *_, **__: x),
    "dropout": _dropout,
    "masked_fill": lambda x, mask, value: apply("where", mask, value, x),
}


def rewrite(module: fx.GraphModule) -> None:
    sdpa.simplify(module)
    for softmax in (each for each in _imported(module.graph).nodes if each.softmax):
        with contextlib.suppress(InputError):
            _replace(module.graph, scores.around(softmax))
    module.recompile()


def _imported(source: fx.Graph) -> Graph:
    graph, values = Graph(), dict[fx.Node, Value]()
    for node in source.nodes:
        values[node], inputs = _value(node), [values[each] for each in node.all_input_nodes]
        plain = Node(name=name_of(node), source=node, inputs=inputs, outputs=[values[node]])
        graph.add(_described(plain) if inputs and plain.is_typed else plain)
        # Later nodes may still name what it has changed.
        if plain.name.endswith("_") and may_write(node) and inputs:
            values[node.all_input_nodes[0]] = values[node]
    return graph


def _value(node: fx.Node) -> Value:
    example = example_of(node)
    if not isinstance(example, Tensor) or example.is_nested or not all(hints(example.shape)):
        return Value(node)
    return Value(node, hints(example.shape), str(example.dtype).removeprefix("torch."))


def _described(plain: Node) -> Node:
    node, x, name = plain.source, plain.inputs[0], plain.name.removesuffix("_")
    if name in ("matmul", "bmm") and len(node.args) == 2 and len(plain.result.shape) in (3, 4):
        *batch, m, n = plain.result.shape
        plain.gemm = BatchedGemm(GemmSizes(math.prod(batch), m, n, x.shape[-1]), ())
    elif name == "softmax":
        axis = node.args[1] if node.args[1:] else node.kwargs.get("dim")
        plain.softmax = RowSoftmax() if axis in (-1, len(x.shape) - 1) else None
    elif name in ("view", "reshape") and len(plain.inputs) == 1 and x.dtype == plain.result.dtype:
        return Reshape(**vars(plain))
    elif name in _EXPRESSIONS and "float" in plain.result.dtype:
        with contextlib.suppress(TypeError):  # it has arguments that change its meaning
            if expression := pointwise.applied(_EXPRESSIONS[name], node):
                plain.inputs = [x] if expression == "0" else plain.inputs
                shapes = [each.shape for each in plain.inputs]
                return Pointwise(**vars(plain), expression=expression, shapes=shapes)
    return plain


def _replace(graph: fx.Graph, spelling: scores.Spelling) -> None:
    first, *between, second = (each.source for each in spelling.nodes)
    (q, k), (weights, v), maskings = first.args, second.args, spelling.maskings[::-1]
    if weights is not between[-1] or v is weights or not _fits(spelling, [q, k, v]):
        return
    operands = q, k, v, *(each.value.source for each in maskings)
    others = (each for each in graph.nodes if first < each < second and each not in between)
    if any(may_change(each, operands) for each in others):
        return
    whole = spelling.nodes[0].result.shape
    masks = [
        (
            each.value.source,
            each.fill,
            each.is_inverted,
            () if each.scores == whole else each.scores,
        )
        for each in maskings
    ]
    with graph.inserting_before(second):
        y = graph.call_function(_attention, (q, k, v, spelling.scale, masks))
    second.replace_all_uses_with(y, propagate_meta=True)
    spelling.nodes[-1].result.source = y
    for node in (second, *reversed(between), first):
        graph.erase_node(node)


def _fits(spelling: scores.Spelling, operands: Sequence[fx.Node]) -> bool:
    """PyTorch would compute any other attention as it is spelled, or more slowly."""
    q, k, v = tensors = [example_of(each) for each in operands]
    own, result = spelling.nodes[0].result, spelling.nodes[-1].result
    masks = [example_of(each.value.source) for each in spelling.maskings]
    shapes = [each.result.shape for each in spelling.nodes[:-1]]
    is_static = all(isinstance(size, int) for size in (*q.shape, *k.shape))
    return (
        hints(q.shape[:-2]) == hints(k.shape[:-2]) == hints(v.shape[:-2])
        and hints(q.shape) == result.shape
        and {each[-2:] for each in shapes} == {own.shape[-2:]}
        and shapes[-1] == own.shape
        and (is_static or set(shapes) == {own.shape})
        and own.dtype == result.dtype in ITEM_BYTES
        and len({each.device for each in tensors + masks}) == 1
        and (q.is_cpu or (q.is_cuda and result.dtype != "float32" and result.shape[-1] % 8 == 0))
        and not (torch.is_grad_enabled() and any(each.requires_grad for each in masks))
    )


def _attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    scale: float,
    masks: Sequence[tuple[Tensor, float | None, bool, Shape]],
) -> Tensor:
    """k is transposed.

    Each mask has its `fill`, its `is_inverted`, and the scores' shape if that was another.
    """
    bias = q.new_zeros([1] * q.ndim, dtype=torch.float32)
    is_filled = torch.zeros_like(bias, dtype=torch.bool)
    for given, fill, is_inverted, view in masks:
        mask = given.expand(view).reshape(*q.shape[:-1], -1) if view else given
        if fill is None:
            bias = bias + mask.float()
        else:
            is_hidden = mask if is_inverted else ~mask
            bias, is_filled = torch.where(is_hidden, fill, bias), is_filled | is_hidden
    if masks:
        # A query that sees no key gets what it did: equal weights, or from -inf, NaN.
        top = bias.amax(-1, keepdim=True)
        bias, q = bias - top, q.masked_fill(is_filled.all(-1, keepdim=True) | (top < ABSORBING), 0)
    has_heads = q.ndim == 4
    q, k, v, bias = (each if has_heads else each[:, None] for each in (q, k.mT, v, bias))
    if masks and q.is_cuda:
        y = _with_bias_on_gpu(q, k, v, bias, scale)
    else:
        y = functional.scaled_dot_product_attention(q, k, v, bias if masks else None, scale=scale)
    return (y if has_heads else y[:, 0]).contiguous()


def _with_bias_on_gpu(q: Tensor, k: Tensor, v: Tensor, bias: Tensor, scale: float) -> Tensor:
    """cuDNN's kernel misreads a bias of a wider dtype, and is slow with any on short heads."""
    dtype = torch.get_autocast_dtype("cuda") if torch.is_autocast_enabled("cuda") else q.dtype
    # The kernels need a bias whose rows are contiguous.
    bias = bias.to(dtype).expand(*bias.shape[:-1], k.shape[-2]).contiguous()
    with sdpa_kernel([SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]):
        return functional.scaled_dot_product_attention(q, k, v, bias, scale=scale)
