"""From a symbol to a graph of `ir`. A node's source is its operation, and a value's its entry."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from tvmops.frontends.mxnet import builds
from tvmops.frontends.mxnet.fusing import cores, onednn, pointwise, rearranging
from tvmops.frontends.mxnet.fusing.symbols import VARIABLE, Entry, Operation, Symbol, Type
from tvmops.fusion.groups import Core
from tvmops.ir.convolution import DataGradient
from tvmops.ir.expression import apply
from tvmops.ir.graph import (
    Graph,
    Node,
    Pick,
    Pointwise,
    Rearrange,
    Reshape,
    RowMean,
    RowSoftmax,
    Value,
)
from tvmops.ir.tensor import Shape
from tvmops.runtime.routing import KernelCall

#: For the operators that are told where the channels are: an attribute, as in NCHW and in NHWC.
FORMAT_ATTRIBUTES: dict[str, tuple[str, Any, Any]] = {
    "BatchNorm": ("axis", 1, 3),
    "Concat": ("dim", 1, 3),
    "Pooling": ("layout", "NCHW", "NHWC"),
}
#: The first does not return one result for each row, and the others are expressions.
_NO_CORES = {"softmax_cross_entropy", *pointwise.EXPRESSIONS}
_DIV_SQRT_DIM = "_contrib_div_sqrt_dim"  # whose expression depends on the last axis
_ONLY_IN_INFERENCE = "BatchNorm", "Dropout"  # are they expressions
_MOST_IMAGE_CHANNELS = 4
#: Of the names of the operators whose results pass no gradient back.
_CONSTANT = re.compile("BlockGrad|(zeros|ones|full|arange)_like|equal|greater|less|logical")


@dataclass(frozen=True)
class Importer:
    on_gpu: bool
    is_training: bool
    is_recording: bool

    def graph(self, symbol: Symbol, inputs: Sequence[Any]) -> Graph:
        """Its last node reads the results."""
        types, graph = (
            symbol.types(inputs),
            Graph(needs_gradients=self.is_training or self.is_recording),
        )
        values: dict[Operation, dict[int, Value]] = {each: {} for each in symbol.operations}
        for entry in symbol.entries:
            values[entry.operation][entry.output] = Value(entry, *types.get(entry[:2], ()))
        has_convolutions = any(each.op == "Convolution" for each in symbol.operations)
        in_onednn = has_convolutions and builds.HAS_ONEDNN and not self.on_gpu
        for operation in [*symbol.operations, Operation("results", inputs=symbol.heads)]:
            outputs = values.get(operation, {})
            read = [values[each.operation][each.output] for each in operation.inputs]
            node = Node(
                name=operation.op, source=operation, inputs=read, outputs=[*outputs.values()]
            )
            for each in node.outputs:
                each.is_constant = _is_constant(each, node)
            if node.name in rearranging.REARRANGEMENTS and outputs and node.is_typed:
                node = _rearrange(node)
            elif list(outputs) == [0] and node.is_typed:
                node.gemm = (
                    rearranging.GEMMS[node.name](node) if node.name in rearranging.GEMMS else None
                )
                node.softmax = _row_softmax(node)
                if _picks_from_rows(node):
                    graph.add(clip := _clipped_labels(node))
                    node = Pick(**vars(replace(node, inputs=[read[0], clip.result])))
                else:
                    node = self._core(node, in_onednn) or self._other(node, in_onednn)
            graph.add(node)
        if in_onednn and not graph.needs_gradients:
            onednn.free_convolutions(graph)
        return graph

    def calls_of_the_hook(self, nodes: Iterable[Node]) -> list[tuple[str, KernelCall]]:
        """Those that these operators make, in the passes that will run, each with its name."""
        return [
            (node.name, call)
            for node in nodes
            if node.is_typed
            for is_backward in (False, True)[: 1 + self.is_recording]
            for call in self._kernel_calls(node, is_backward)
            if not _is_dgrad_of_input_image(call, node)
        ]

    def _kernel_calls(self, node: Node, is_backward: bool = False) -> list[KernelCall]:
        types = [Type(each.shape, each.dtype) for each in node.inputs]
        return cores.kernel_calls(node.source, types, self.on_gpu, self.is_training, is_backward)

    def _core(self, plain: Node, in_onednn: bool) -> Core | None:
        if plain.name == "BatchNorm" and self.is_training:
            passes = [
                each
                for is_backward in (False, True)
                for each in self._kernel_calls(plain, is_backward)
            ]
            return cores.batch_norm(plain, passes, in_onednn)
        if plain.name in _NO_CORES or any(
            each.dtype != plain.result.dtype for each in plain.inputs
        ):
            return None
        for call in self._kernel_calls(plain):
            if calls := cores.in_both_formats(call, plain.inputs[0]):
                plain.keeps_channels_last = True in calls
                return Core(**vars(plain), calls=calls)
        return None

    def _other(self, plain: Node, in_onednn: bool) -> Node:
        operation, result = plain.source, plain.result
        if plain.name in pointwise.RESHAPES:
            return Reshape(**vars(plain))
        if plain.name in ("mean", "_npi_mean") and _keeps_one_of_each_row(plain):
            return RowMean(**vars(plain))
        build = pointwise.EXPRESSIONS.get(plain.name)
        is_idle = plain.name == "Dropout" and not operation.get("p", 0.5)
        is_expression = is_idle or not (self.is_training and plain.name in _ONLY_IN_INFERENCE)
        expression = build(operation) if build and is_expression else None
        if plain.name == _DIV_SQRT_DIM:
            expression = apply("*", "0", result.shape[-1] ** -0.5)
        if plain.name in FORMAT_ATTRIBUTES:
            name, in_nchw, _ = FORMAT_ATTRIBUTES[plain.name]
            plain.keeps_channels_last = result.is_image and operation.get(name, in_nchw) == in_nchw
        elif expression and plain.name != _DIV_SQRT_DIM:
            plain.keeps_channels_last = all(each.is_image for each in plain.inputs)
        if not expression:
            return plain
        shapes = [each.shape for each in plain.inputs]
        if plain.name == "BatchNorm":
            shapes[1:] = [_along(operation.get("axis", 1), result.shape)] * 4
        # A GPU's executor fuses what does not broadcast. oneDNN's layouts gain more than a fusion.
        plain.is_fused_anyway = (
            len(set(shapes)) == 1 if self.on_gpu else in_onednn and result.is_image
        )
        return Pointwise(**vars(plain), expression=expression, shapes=shapes)


def _is_dgrad_of_input_image(call: KernelCall, node: Node) -> bool:
    """Few programs ask for it, and as a CNN's slowest pass it would take most of the budget."""
    problem, producer = call.workload.problem, node.inputs[0].producer
    is_input = producer is not None and producer.name == VARIABLE
    is_narrow = isinstance(problem, DataGradient) and problem.sizes.channels <= _MOST_IMAGE_CHANNELS
    return is_input and is_narrow


def _is_constant(result: Value, node: Node) -> bool:
    if result.dtype and "float" not in result.dtype:
        return True
    if node.name == VARIABLE or "subgraphs" in node.source.others:
        return False
    return bool(_CONSTANT.search(node.name)) or all(each.is_constant for each in node.inputs)


def _rearrange(node: Node) -> Node:
    found = [rearranging.REARRANGEMENTS[node.name](node, each) for each in node.outputs]
    return Rearrange(**vars(node), arrangements=list(filter(None, found))) if all(found) else node


def _row_softmax(node: Node) -> RowSoftmax | None:
    is_last = node.source.get("axis", -1) in (-1, len(node.result.shape) - 1)
    if node.name not in ("softmax", "masked_softmax") or not is_last:
        return None
    scale = 1 / node.source.get("temperature", 1)
    if node.name == "masked_softmax":
        return RowSoftmax(scale, "boolean")
    return RowSoftmax(scale, "lengths" if node.inputs[1:] else None)


def _keeps_one_of_each_row(node: Node) -> bool:
    *rows, length = node.inputs[0].shape
    return length > 1 and node.result.shape == (*rows, 1)


def _picks_from_rows(node: Node) -> bool:
    if node.name != "pick" or node.source.get("mode", "clip") != "clip":
        return False
    (x, labels), axis = node.inputs, node.source.get("axis", -1)
    return axis in (-1, len(x.shape) - 1) and labels.size * x.shape[-1] == x.size


def _clipped_labels(pick: Node) -> Node:
    """As `pick` would clip them, which a kernel does not."""
    x, labels = pick.inputs
    operation = Operation("clip", {"a_min": "0", "a_max": str(x.shape[-1] - 1)})
    result = Value(Entry(operation), labels.shape, labels.dtype)
    return Node(name="clip", source=operation, inputs=[labels], outputs=[result])


def _along(axis: int, shape: Shape) -> Shape:
    return tuple(size if own == axis % len(shape) else 1 for own, size in enumerate(shape))
