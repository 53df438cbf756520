"""Which of a CPU's convolutions may leave oneDNN's blocked layouts, and how their weights do."""

from collections.abc import Sequence
from typing import Any

from tvmops.frontends.call import Array, Runner
from tvmops.frontends.mxnet import engine
from tvmops.frontends.mxnet.fusing.symbols import VARIABLE
from tvmops.fusion import layout
from tvmops.fusion.groups import Core, Group
from tvmops.ir.convolution import Convolution
from tvmops.ir.graph import Graph, Node, Pointwise

#: That kernels must do for each byte that passes between them and MXNet's operators. Gluon's
#: DenseNet and SqueezeNet do less, and would lose.
_FLOPS_PER_BYTE = 400


def free_convolutions(graph: Graph) -> None:
    """Let kernels take them, where that is worth the changes of layout. It is for inference."""
    cores = layout.convolutions(graph) - _before_poolings(graph)
    free = [each for each in cores if isinstance(each, Core) and _has_fast_kernels(each)]
    flops = sum(each.calls[False].workload.problem.flops for each in free)
    if flops >= _FLOPS_PER_BYTE * _bytes_handed_over(graph, set(free)):
        for core in free:
            core.calls = {last: call._replace(obstacle="") for last, call in core.calls.items()}


def _has_fast_kernels(core: Core) -> bool:
    conv = core.calls[False].workload.problem
    return isinstance(conv, Convolution) and (conv.sizes.groups == 1 or conv.is_depthwise)


def _before_poolings(graph: Graph) -> set[Node]:
    """Back to the nearest convolutions. A pooling is ten times as slow in a plain layout."""
    convolutions, found = layout.convolutions(graph), set[Node]()
    for node in reversed(graph.nodes):
        users = {user for each in node.outputs for user in each.users}
        has_window = node.name == "Pooling" and not node.source.get("global_pool", False)
        if has_window or (users & found) - convolutions:
            found.add(node)
    return found


def _bytes_handed_over(graph: Graph, fused: set[Node]) -> int:
    """Between those nodes, with their epilogues, and the other operators."""
    for node in graph.nodes:
        follows = (each.producer in fused and each.users == {node} for each in node.inputs)
        if isinstance(node, Pointwise) and any(follows):
            fused.add(node)
    handed = {
        value
        for node in graph.nodes[:-1]
        for value in node.inputs
        if value.producer and value.producer.inputs and (value.producer in fused) != (node in fused)
    }
    return sum(each.nbytes for each in handed)


def weights_of(groups: Sequence[Group]) -> list[str]:
    """The names of the parameters that the fused convolutions read."""
    cores = (each.core for each in groups if each.core and each.core.name == "Convolution")
    sources = (each.inputs[1].source.operation for each in cores)
    return [each.others["name"] for each in sources if each.op == VARIABLE]


def with_plain_inputs(run: Runner, positions: Sequence[int]) -> Runner:
    """oneDNN rearranges a weight in place whenever the original block runs."""
    make_plain = engine.find(*engine.QUEUE_PLAIN_LAYOUT)

    def run_on_plain(*arrays: Array) -> Any:
        for position in positions:
            make_plain(arrays[position].handle)
        return run(*arrays)

    return run_on_plain if positions and make_plain else run
