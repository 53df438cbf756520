"""Attention as one kernel, for a framework whose arrays are all contiguous.

The kernel reads its operands where they lay before the nodes that split them into heads, and writes
its result as the nodes after it would have arranged it.
"""

import contextlib
import itertools
from collections.abc import Container, Iterator, Mapping
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from tvmops.errors import InputError, TvmopsError
from tvmops.fusion import gradients, scores
from tvmops.fusion.groups import Core, Group
from tvmops.ir.attention import Attention, Mask, View
from tvmops.ir.graph import Arrangement, Node, Rearrange, Reshape, Value
from tvmops.ir.layout import Layout, Mode
from tvmops.ir.tensor import ITEM_BYTES, Shape
from tvmops.ops.attention import ATTENTION, AttentionOptions
from tvmops.runtime.routing import KernelCall


class _Source(NamedTuple):
    """An array that holds an operand, and the nodes between the two."""

    array: Value
    layout: Layout
    nodes: tuple[Node, ...] = ()
    factor: float = 1


def group(softmax: Node, taken: Container[Node], needs_gradients: bool) -> Group | None:
    with contextlib.suppress(InputError, TvmopsError):
        spelling = scores.around(softmax)
        choices = _sources(spelling, taken)
        for chosen in itertools.product(*choices.values()):
            with contextlib.suppress(InputError):
                return _group(spelling, dict(zip(choices, chosen, strict=True)), needs_gradients)
    return None


def _sources(spelling: scores.Spelling, taken: Container[Node]) -> dict[str, list[_Source]]:
    """Of each operand, the farthest first."""
    first, *_, before, second = spelling.nodes
    assert first.gemm
    assert second.gemm
    (batch, queries, keys, width), (q, k) = first.gemm.sizes, first.gemm.operands
    weights, v = second.gemm.operands
    plain = Layout.contiguous(batch * queries * keys)
    are_plain = first.gemm.arrange_result(plain) == weights.arrange(plain) == plain
    softmax = next(each for each in spelling.nodes if each.softmax)
    fits = (second.gemm.sizes.batch, second.gemm.sizes.k, softmax.result.shape[-1]) == (
        batch,
        keys,
        keys,
    )
    is_own = second.inputs[weights.position] is before.result is not second.inputs[v.position]
    if not (are_plain and fits and is_own) or any(each in taken for each in spelling.nodes):
        raise InputError("the GEMMs do not meet in the softmax's rows")

    def by_key(layout: Layout) -> Layout:
        return k.arrange(layout).transposed((batch, width, keys), (0, 2, 1))

    found = {
        "q": _traced(first.inputs[q.position], q.arrange, taken, may_scale=True),
        "k": _traced(first.inputs[k.position], by_key, taken, may_scale=True),
        "v": _traced(second.inputs[v.position], v.arrange, taken),
        "y": _followed(second.result, second.gemm.arrange_result, taken),
    }
    for _, value, shape, target, fill, _ in spelling.maskings:
        if "mask" in found or fill is not None:
            raise InputError("a kernel takes one mask, and fills in nothing")
        found["mask"] = _traced(value, partial(Layout.broadcast, shape=shape, target=target), taken)
    return {name: list(each)[::-1] for name, each in found.items()}


def _traced(
    operand: Value, arrange: Arrangement, taken: Container[Node], may_scale: bool = False
) -> Iterator[_Source]:
    """Its own array, then each from which nodes only rearrange it."""
    array, steps, nodes, factor = operand, [arrange], list[Node](), 1.0
    while True:
        with contextlib.suppress(InputError):
            layout = Layout.contiguous(array.size)
            for step in reversed(steps):
                layout = step(layout)
            yield _Source(array, layout, tuple(nodes), factor)
        node = array.producer
        if not node or node in taken or not node.inputs or node.inputs[0].dtype != array.dtype:
            return
        if isinstance(node, Rearrange):
            steps.append(node.arrangements[node.outputs.index(array)])
        elif may_scale and (own := scores.factor_of(node)) is not None:
            factor *= own
        elif not isinstance(node, Reshape):
            return
        nodes.append(node)
        array = node.inputs[0]


def _followed(result: Value, arrange: Arrangement, taken: Container[Node]) -> Iterator[_Source]:
    """Its own array, then each that is only a rearrangement of the one before."""
    array, layout, nodes = result, arrange(Layout.contiguous(result.size)), list[Node]()
    with contextlib.suppress(InputError):
        while array.size == result.size:
            yield _Source(array, layout.inverse(), tuple(nodes))
            node, *others = array.users or [None]
            if not isinstance(node, Rearrange | Reshape) or others or node in taken:
                return
            if node.inputs[0] is not array or node.outputs[1:]:
                return
            layout = node.arrangements[0](layout) if isinstance(node, Rearrange) else layout
            nodes.append(node)
            array = node.result


def _group(spelling: scores.Spelling, sources: dict[str, _Source], needs_gradients: bool) -> Group:
    result, arrays = sources["y"], _array_names(sources, needs_gradients)
    inputs = {arrays[name]: each.array for name, each in sources.items() if name != "y"}
    call = _call(spelling, sources, arrays)._replace(
        arrays={name: position for position, name in enumerate([*inputs, "y"])}
    )
    nodes, gradient = [*spelling.nodes, *result.nodes], None
    if needs_gradients:
        if "mask" in inputs and not inputs["mask"].is_constant:
            raise InputError("no kernel computes a mask's gradient")
        call, gradient = gradients.with_gradient(call, {"y": _backward(call)}, len(inputs))
    core = Core(
        name="attention",
        source=None,
        inputs=list(inputs.values()),
        outputs=[result.array],
        calls={False: call},
        parts=nodes,
        constants=int("mask" in inputs),
    )
    inlined = {node for name, each in sources.items() if name != "y" for node in each.nodes}
    return Group(
        nodes,
        core,
        call,
        core.inputs,
        core.outputs,
        False,
        frozenset(),
        frozenset(inlined),
        gradient,
    )


def _array_names(sources: Mapping[str, _Source], needs_gradients: bool) -> dict[str, str]:
    """For a gradient, the slices of a packed array must be one argument, which they fill."""
    names = {name: name for name in sources}
    for name in "qkv" * needs_gradients:
        array, layout, *_ = sources[name]
        stored = Layout.of((each for each in layout.modes if each.stride), layout.offset)
        packed = name
        if stored.size < array.size:
            packed = "".join(each for each in "qkv" if sources[each].array is array)
        first, *others = sorted((sources[each].layout for each in packed), key=lambda x: x.offset)
        step = others[0].offset - first.offset if others else 0
        are_even = all(each == first._replace(offset=i * step) for i, each in enumerate(others, 1))
        whole = Layout((Mode(len(packed), step), *stored.modes)[not others :], first.offset)
        if not are_even or whole.inverse().size != array.size:
            raise InputError("the gradients would not fill their array")
        names[name] = packed
    return names


def _call(
    spelling: scores.Spelling, sources: Mapping[str, _Source], arrays: Mapping[str, str]
) -> KernelCall:
    first, second = spelling.nodes[0].gemm, spelling.nodes[-1].gemm
    assert first
    assert second
    dtypes = {each.array.dtype for name, each in sources.items() if name != "mask"}
    if len(dtypes) > 1 or not dtypes <= ITEM_BYTES.keys() or second.scale != 1:
        raise InputError("no kernel takes these dtypes")
    shapes, strides = _by_head(first.sizes, second.sizes.n, sources)
    options, mask = AttentionOptions(), None
    if "mask" in sources:
        kind, dtype = spelling.maskings[0].kind, sources["mask"].array.dtype
        axes = zip(shapes["mask"], strides["mask"], strict=True)
        shape = tuple(size if stride else 1 for size, stride in axes)
        options = AttentionOptions(True, shape, dtype if kind == "additive" else "bool")
        mask = Mask(kind, dtype, shape[2] > 1, shape[3] > 1)
    workload = ATTENTION.workload(tuple(shapes[each] for each in "qkv"), dtypes.pop(), options)
    assert isinstance(workload.problem, Attention)
    views = {
        name: View(arrays[name], each.array.size, each.layout.offset, *strides[name][:3])
        for name, each in sources.items()
    }
    # MXNet's masked softmaxes give zeros where a plain one gives NaN.
    zeroes = bool(mask and mask.kind != "additive")
    problem = replace(workload.problem, mask=mask, zeroes_masked_rows=zeroes).with_views(**views)
    scale = spelling.scale * first.scale * sources["q"].factor * sources["k"].factor
    return KernelCall(workload, {}, AttentionOptions(scale=scale), problem)


def _by_head(
    sizes: Shape, value_width: int, sources: Mapping[str, _Source]
) -> tuple[dict[str, Shape], dict[str, Shape]]:
    """The operands' shapes of four axes, and their strides. The GEMMs have one axis for two."""
    count, rows, keys, width = sizes
    layouts = {name: each.layout for name, each in sources.items()}
    leading = [each.by_axis((count, each.size // count))[0] for each in layouts.values()]
    # Keys that are repeated for a group of heads, or else those heads as rows of one matrix.
    innermost = leading[1][-1] if leading[1] else Mode(1, 0)
    repeats = 1 if innermost.stride else innermost.size
    mask = layouts.get("mask")
    folded = mask.by_axis((count, rows, mask.size // count // rows))[1][:-1] if mask else []
    fold = folded[0].size if folded else 1
    heads = max((count // modes[0].size for modes in leading if modes[1:]), default=count)
    heads = heads if heads % repeats == 0 else count

    query_rows = count // heads, heads * fold, rows // fold
    key_rows = count // heads, heads // repeats, keys
    shapes: dict[str, Shape] = {"q": (*query_rows, width), "y": (*query_rows, value_width)}
    shapes |= {"k": (*key_rows, width), "v": (*key_rows, value_width)}
    shapes |= {"mask": (*query_rows, mask.size // count // rows)} if mask else {}
    strides: dict[str, Shape] = {}
    for name, shape in shapes.items():
        copies = repeats if name in ("k", "v") else 1
        batch, head, copy, row, step = layouts[name].strides((*shape[:2], copies, *shape[2:]))
        is_repeated = name != "mask" and any(
            size > 1 and not stride
            for size, stride in zip(shape, (batch, head, row, step), strict=True)
        )
        if copy or step > 1 or is_repeated:
            raise InputError("no kernel reads it as it lies")
        strides[name] = batch, head, row, step
    return shapes, strides


def _backward(forward: KernelCall) -> KernelCall:
    """Each gradient lies as its operand does."""
    problem = forward.variant
    assert isinstance(problem, Attention)
    own = dict(zip(problem.operands, problem.views, strict=True))
    own |= {f"d{name}": own[name]._replace(array=f"d{own[name].array}") for name in "qkvy"}
    variant = replace(problem, backward=True).with_views(**own)
    return forward._replace(workload=forward.workload.backward(), variant=variant)
