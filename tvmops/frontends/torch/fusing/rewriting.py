"""Changing an FX graph as a plan says."""

import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import fx
from torch._inductor import pattern_matcher

from tvmops.frontends.torch.fusing import subgraphs
from tvmops.frontends.torch.fusing.custom_op import FUSED, Callee, Format, register
from tvmops.fusion.groups import Group
from tvmops.ir.attention import Attention
from tvmops.ir.convolution import DataGradient, WeightGradient
from tvmops.ir.gemm import Gemm
from tvmops.ir.problem import UNFUSED
from tvmops.runtime import modes

_aten: Any = torch.ops.aten
_EXTERNAL = Gemm, Attention, DataGradient, WeightGradient
_VIEWS = _aten.view.default, _aten._unsafe_view.default


def is_left_to_the_hook(group: Group) -> bool:
    """Inductor calls PyTorch's own operator for a bare GEMM, attention and conv2d's gradients."""
    problem = group.call.workload.problem
    return isinstance(problem, _EXTERNAL) and problem.fusion == UNFUSED


def rewrite(graph: fx.Graph, groups: Sequence[Group], mode: modes.Mode) -> None:
    for group in groups:
        _replace(graph, group, mode)
    inlined = sorted(
        {each for group in groups for each in group.inlined}, key=lambda each: -each.position
    )
    for (node,) in (each.source for each in inlined):
        if not node.users:
            graph.erase_node(node)


def decompose(module: fx.GraphModule, decompositions: Mapping[Any, Callable[..., Any]]) -> None:
    """The operators that were kept whole for fusion's sake, and were not fused."""

    def replace(match: Any, *arguments: Any, **keywords: Any) -> None:
        match.replace_by_example(decompositions[match.nodes[0].target], arguments)

    patterns = pattern_matcher.PatternMatcherPass()
    for target in decompositions:
        pattern = pattern_matcher.CallFunctionVarArgs(target)
        pattern_matcher.register_graph_pattern(pattern, pass_dict=patterns)(replace)
    for each in module.modules():  # a branch of `cond` is a graph of its own
        if isinstance(each, fx.GraphModule):
            patterns.apply(each)
            each.recompile()


def _replace(graph: fx.Graph, group: Group, mode: modes.Mode) -> None:
    members = sorted([*group.nodes, *group.inlined], key=lambda each: each.position)
    nodes: list[fx.Node] = [node for each in members for node in each.source]
    read = dict.fromkeys(
        each for node in nodes for each in node.all_input_nodes if each not in nodes
    )
    tensors = [each for each in read if isinstance(each.meta["val"], torch.Tensor)]
    sizes = [each for each in read if each not in tensors]
    results = [each.source for each in group.outputs]

    wanted = dict(
        zip((each.source for each in group.inputs), subgraphs.formats(group), strict=True)
    )
    formats = [wanted.get(each, "as traced") for each in tensors]
    key = _register(
        _extract(nodes, [*tensors, *sizes], results), formats, group.channels_last, mode
    )
    with graph.inserting_before(results[0]):
        call = graph.call_function(FUSED, (tensors, sizes, key, False))
        call.meta["val"] = [each.meta["val"] for each in results]
        for position, value in enumerate(group.outputs):
            item = graph.call_function(operator.getitem, (call, position))
            value.source.replace_all_uses_with(item, propagate_meta=True)
            value.source = item
    for node in reversed([node for each in group.nodes for node in each.source]):
        for unused in list(node.users):  # a normalisation's statistics
            graph.erase_node(unused)
        graph.erase_node(node)


def _extract(nodes: list[fx.Node], inputs: list[fx.Node], results: list[fx.Node]) -> fx.GraphModule:
    """With names that depend on nothing else in the graph."""
    graph = fx.Graph()
    copies = {each: graph.placeholder(f"input{position}") for position, each in enumerate(inputs)}
    for node in nodes:
        target: Any = _aten.reshape.default if node.target in _VIEWS else node.target
        arguments: Any = fx.map_arg((node.args, node.kwargs), copies.__getitem__)
        copies[node] = graph.call_function(target, *arguments)
    graph.output(tuple(copies[each] for each in results))
    return fx.GraphModule({}, graph)


def _register(
    module: fx.GraphModule, formats: list[Format], channels_last: bool, mode: modes.Mode
) -> str:
    def callee() -> Callee:
        subgraph = subgraphs.Subgraph(module, channels_last, mode)
        return Callee(subgraph.run, subgraph.original, formats, subgraph.result_format)

    return register((module.code, formats, channels_last), mode, callee)
