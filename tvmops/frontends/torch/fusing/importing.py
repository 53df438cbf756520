"""From an FX graph of ATen's operators to one of `ir`. A node's source is a tuple of FX nodes."""

import operator
from typing import Any

import torch
from torch import fx

from tvmops.frontends.torch.fusing import cores, pointwise
from tvmops.frontends.torch.tensors import Tensor, layout_of
from tvmops.fusion.groups import Core
from tvmops.ir.graph import Graph, Node, Order, Pointwise, Reshape, RowMean, Value


def import_graph(graph: fx.Graph, device: torch.device) -> Graph:
    """Of tensors on other devices nothing is known, unless they only stand for real ones."""
    importer = _Importer(device)
    for node in graph.nodes:
        if node not in importer.values:
            importer.add(node)
    return importer.graph


class _Importer:
    def __init__(self, device: torch.device) -> None:
        self._device, self.graph = device, Graph()
        self.values: dict[fx.Node, Value] = {}

    def add(self, node: fx.Node) -> None:
        self.values[node] = self._value(node)
        known = (
            self._core(node) or self._gradient(node) or self._attention(node) or self._other(node)
        )
        self.graph.add(known or self._plain(node, node.all_input_nodes))

    def _plain(self, node: fx.Node, inputs: list[fx.Node]) -> Node:
        is_tagged = torch.Tag.pointwise in getattr(node.target, "tags", ())
        return Node(
            name=getattr(node.target, "_opname", node.op),
            source=(node,),
            inputs=[self.values[each] for each in inputs],
            outputs=[self.values[node]],
            keeps_channels_last=True,  # Inductor follows the strides that it is given
            is_fused_anyway=is_tagged or node.target in pointwise.EXPRESSIONS,
        )

    def _core(self, node: fx.Node) -> Core | None:
        if node.target not in cores.LOWERINGS:
            return None
        plain = self._plain(node, cores.tensors_of(node))
        if node.target in cores.NORMALISATIONS:  # whose statistics nothing may read
            used = [each for each in node.users if each.users]
            if [each.args[1] for each in used] != [0]:
                return None
            plain.source, plain.outputs = (node, *used), [self._value(used[0])]
        has_last_image = any(each.order == "channels_last" for each in plain.inputs)
        calls = plain.is_typed and cores.calls(node, self._device, has_last_image)
        if not calls:
            return None
        self.values[plain.source[-1]], plain.keeps_channels_last = plain.result, True in calls
        return Core(**vars(plain), calls=calls)

    def _gradient(self, node: fx.Node) -> Core | None:
        """One of a convolution's. It takes no epilogue, so it stays in the graph, for the hook."""
        arguments: Any = node.args
        whole, result = arguments if node.target is operator.getitem else (node, None)
        if whole.target is not cores.CONVOLUTION_BACKWARD or result not in (0, 1):
            return None
        plain = self._plain(node, cores.tensors_of(whole))
        plain.name, plain.keeps_channels_last = "convolution_backward", False
        is_last = any(each.order == "channels_last" for each in plain.inputs[1:])
        call = plain.is_typed and cores.gradient_call(whole, result, self._device, is_last)
        return Core(**vars(plain), calls={is_last: call}) if call else None

    def _attention(self, node: fx.Node) -> Core | None:
        """Its first result stands for all, and it too stays in the graph."""
        whole: Any = node.args[0] if node.target is operator.getitem else node
        if whole.target not in cores.ATTENTIONS or node is not next(iter(whole.users), None):
            return None
        plain = self._plain(node, cores.tensors_of(whole))
        plain.name, plain.keeps_channels_last = "scaled_dot_product_attention", False
        call = plain.is_typed and cores.attention_call(whole, self._device)
        return Core(**vars(plain), calls={False: call}) if call else None

    def _other(self, node: fx.Node) -> Node | None:
        if pointwise.is_row_mean(node):
            plain = self._plain(node, node.all_input_nodes)
            return RowMean(**vars(plain)) if plain.is_typed else None
        if node.target in pointwise.RESHAPES:
            plain = self._plain(node, node.all_input_nodes[:1])
            return Reshape(**vars(plain)) if plain.is_typed else None
        plain = self._plain(node, node.all_input_nodes)
        if not (node.target in pointwise.EXPRESSIONS and plain.is_typed):
            return None
        expression = pointwise.applied(pointwise.EXPRESSIONS[node.target], node)
        shapes = [each.shape for each in plain.inputs]
        return (
            Pointwise(**vars(plain), expression=expression, shapes=shapes) if expression else None
        )

    def _value(self, node: fx.Node) -> Value:
        tensor = node.meta.get("val")
        if not isinstance(tensor, torch.Tensor) or tensor.layout != torch.strided:
            return Value(node)
        shape, strides = cores.hints(tensor.shape), cores.hints(tensor.stride())
        is_here = tensor.device in (self._device, torch.device("meta"))
        if not is_here or None in (*shape, *strides) or 0 in shape:
            return Value(node)
        dtype = str(tensor.dtype).removeprefix("torch.")
        own = Tensor(0, dtype, -1, False, shape, strides, shape)
        is_last = len(shape) == 4 and own.lies_as(layout_of(shape, dtype, True))
        order: Order = (
            "contiguous" if own.is_contiguous else "channels_last" if is_last else "other"
        )
        return Value(node, shape, dtype, order)
