"""From a symbol to a graph of `ir`. A node's source is its operation, and a value's its entry."""

from collections.abc import Sequence
from typing import Any

from tvmops.frontends.mxnet import builds
from tvmops.frontends.mxnet.fusing import cores, pointwise
from tvmops.frontends.mxnet.fusing.symbols import Operation, Symbol, Type
from tvmops.fusion.groups import Core
from tvmops.ir.graph import Graph, Node, Pointwise, Reshape, RowMean, Value
from tvmops.ir.tensor import Shape
from tvmops.runtime.routing import KernelCall

#: For the operators that are told where the channels are: an attribute, as in NCHW and in NHWC.
FORMAT_ATTRIBUTES: dict[str, tuple[str, Any, Any]] = {
    "BatchNorm": ("axis", 1, 3),
    "Concat": ("dim", 1, 3),
    "Pooling": ("layout", "NCHW", "NHWC"),
}
#: Their lowerings return more than a result, or they are expressions.
_NO_CORES = {"BatchNorm", "softmax_cross_entropy", *pointwise.EXPRESSIONS}


def import_graph(symbol: Symbol, inputs: Sequence[Any], on_gpu: bool) -> Graph:
    """For inference. Its last node reads the results."""
    types, graph = symbol.types(inputs), Graph()
    values: dict[Operation, dict[int, Value]] = {each: {} for each in symbol.operations}
    for entry in [*symbol.heads, *(entry for each in symbol.operations for entry in each.inputs)]:
        values[entry.operation][entry.output] = Value(entry, *types.get(entry[:2], ()))
    has_convolutions = any(each.op == "Convolution" for each in symbol.operations)
    in_onednn = has_convolutions and builds.HAS_ONEDNN and not on_gpu
    for operation in [*symbol.operations, Operation("results", inputs=symbol.heads)]:
        outputs = values.get(operation, {})
        read = [values[each.operation][each.output] for each in operation.inputs]
        plain = Node(name=operation.op, source=operation, inputs=read, outputs=[*outputs.values()])
        is_known = list(outputs) == [0] and plain.is_typed
        graph.add(
            (is_known and (_core(plain, on_gpu) or _other(plain, on_gpu, in_onednn))) or plain
        )
    return graph


def calls_in_training(
    symbol: Symbol, inputs: Sequence[Any], on_gpu: bool
) -> list[tuple[str, KernelCall]]:
    """Those that the hook is asked for in both passes, each with its operator's name."""
    types, found = symbol.types(inputs), []
    for operation in symbol.operations:
        given = [types[each[:2]] for each in operation.inputs if each[:2] in types]
        for is_backward in (False, True) if len(given) == len(operation.inputs) else ():
            calls = cores.kernel_calls(operation, given, on_gpu, is_backward)
            found += [(operation.op, each) for each in calls]
    return found


def _core(plain: Node, on_gpu: bool) -> Core | None:
    types = [Type(each.shape, each.dtype) for each in plain.inputs]
    if plain.name in _NO_CORES or any(each.dtype != plain.result.dtype for each in types):
        return None
    for call in cores.kernel_calls(plain.source, types, on_gpu):
        if calls := cores.in_both_formats(call, types[0]):
            plain.keeps_channels_last = True in calls
            return Core(**vars(plain), calls=calls)
    return None


def _other(plain: Node, on_gpu: bool, in_onednn: bool) -> Node:
    operation, result = plain.source, plain.result
    if plain.name in pointwise.RESHAPES:
        return Reshape(**vars(plain))
    if plain.name in ("mean", "_npi_mean") and _is_row_mean(plain):
        return RowMean(**vars(plain))
    build = pointwise.EXPRESSIONS.get(plain.name)
    expression = build(operation) if build else None
    if plain.name in FORMAT_ATTRIBUTES:
        name, in_nchw, _ = FORMAT_ATTRIBUTES[plain.name]
        plain.keeps_channels_last = result.is_image and operation.get(name, in_nchw) == in_nchw
    elif expression:
        plain.keeps_channels_last = all(each.is_image for each in plain.inputs)
    if not expression:
        return plain
    shapes = [each.shape for each in plain.inputs]
    if plain.name == "BatchNorm":
        shapes[1:] = [_along(operation.get("axis", 1), result.shape)] * 4
    # A GPU's executor fuses what does not broadcast. oneDNN's layouts are worth more than a fusion.
    plain.is_fused_anyway = len(set(shapes)) == 1 if on_gpu else in_onednn and result.is_image
    return Pointwise(**vars(plain), expression=expression, shapes=shapes)


def _is_row_mean(mean: Node) -> bool:
    *rows, length = mean.inputs[0].shape
    return length > 1 and mean.result.shape == (*rows, 1)


def _along(axis: int, shape: Shape) -> Shape:
    return tuple(size if own == axis % len(shape) else 1 for own, size in enumerate(shape))
