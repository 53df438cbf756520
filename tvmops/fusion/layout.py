"""Which nodes run channels-last, so that a chain of convolutions transposes nothing."""

from collections.abc import Container, Iterable

from tvmops.fusion.groups import Core, Group
from tvmops.ir.convolution import ConvolutionPass
from tvmops.ir.graph import Graph, Node, Value


def convolutions(graph: Graph) -> set[Node]:
    return {
        node
        for node in graph.nodes
        if isinstance(node, Core)
        and True in node.calls
        and isinstance(node.calls[True].workload.problem, ConvolutionPass)
    }


def propagated(graph: Graph, seeds: Container[Node]) -> set[Node]:
    """The seeds, and each node that can keep the channels-last image of one before it."""
    found: set[Node] = set()
    for node in graph.nodes:
        has_image = any(each.is_image and each.producer in found for each in node.inputs)
        if node in seeds or (node.keeps_channels_last and has_image):
            found.add(node)
    return found


def saves_transposes(graph: Graph, groups: Iterable[Group], nodes: Container[Node]) -> bool:
    """In NCHW, a convolution's kernel transposes its operands itself."""
    fused = {node: group for group in groups for node in group.nodes}

    def is_last(node: Node | None) -> bool:
        if node in fused:
            return fused[node].channels_last
        return node in nodes and not isinstance(node, Core)

    transposed: set[Value] = {
        value
        for node in graph.nodes
        for value in node.inputs
        if value.has_two_formats and is_last(value.producer) != is_last(node)
    }
    staged = (value for node in convolutions(graph) if is_last(node) for value in node.inputs)
    return sum(each.nbytes for each in transposed) < sum(each.nbytes for each in staged)
