"""A group's own nodes as a graph, which is matched again for each shape that it is called with."""

import functools
import itertools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, fx

from tvmops.frontends.torch import tensors as layouts
from tvmops.frontends.torch.fusing import importing, inductor
from tvmops.frontends.torch.fusing.custom_op import Format
from tvmops.frontends.torch.fusing.routed import Routed
from tvmops.fusion.groups import Core, Group
from tvmops.fusion.patterns import PATTERNS, Matcher
from tvmops.fusion.planning import Decision, with_operands_in_place
from tvmops.ir.gemm import Gemm
from tvmops.ir.graph import RowMean
from tvmops.runtime import modes, table


class Subgraph(Routed):
    def __init__(self, module: fx.GraphModule, channels_last: bool, mode: modes.Mode) -> None:
        """The module takes tensors, then sizes, and returns a tuple."""
        super().__init__(mode)
        self._module, self._channels_last = module, channels_last
        self.result_format = torch.channels_last if channels_last else torch.contiguous_format

    def original(self, tensors: Sequence[Tensor], sizes: Sequence[Any]) -> tuple[Tensor, ...]:
        return tuple(self._module.forward(*tensors, *sizes))

    def _route(self, tensors: Sequence[Tensor], sizes: Sequence[int]) -> table.Route:
        route, target = table.Route(), inductor.target(tensors[0].device)
        route.set_function(functools.partial(self._run_unfused, sizes), table.BYPASS)
        if not (group := self._match(tensors, sizes)):
            return route
        decision = Decision(group, *target.decide(group.call, self.mode))
        group, call, choice, _ = with_operands_in_place(decision)
        if not _reads_them_as_they_lie(group):
            return route
        arguments = [each for each in self._module.graph.nodes if each.op == "placeholder"]
        places = [arguments.index(each.source) for each in group.inputs]
        places += range(len(tensors), len(tensors) + len(group.outputs))
        call = call._replace(arrays={name: places[own] for name, own in call.arrays.items()})
        self._add_call(route, target, call, choice)
        for each in group.outputs:
            route.add_result(layouts.layout_of(each.shape, each.dtype, self._channels_last))
        return route

    def _match(self, tensors: Sequence[Tensor], sizes: Sequence[int]) -> Group | None:
        """None unless one kernel computes all of it."""
        stand_ins = [
            torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device="meta") for x in tensors
        ]
        interpreter = fx.Interpreter(self._module, garbage_collect_values=False)
        interpreter.run(*stand_ins, *sizes)
        graph = fx.Graph()
        copies: dict[fx.Node, fx.Node] = {}
        graph.output(results := graph.graph_copy(self._module.graph, copies))
        for node, copy in copies.items():
            copy.meta["val"] = interpreter.env[node]
        imported = importing.import_graph(graph, tensors[0].device)
        originals = {copy: node for node, copy in copies.items()}
        for core in (each for each in imported.nodes if isinstance(each, Core | RowMean)):
            for pattern in PATTERNS:
                group = Matcher().match(pattern, core, self._channels_last)
                if (
                    group
                    and _is_whole(group, results)
                    and group.channels_last == self._channels_last
                ):
                    inputs = [replace(each, source=originals[each.source]) for each in group.inputs]
                    return replace(group, inputs=inputs)
        return None

    def _run_unfused(self, sizes: Sequence[int], *tensors: Tensor) -> tuple[Tensor, ...]:
        results = self.original(tensors, sizes)
        return tuple(each.contiguous(memory_format=self.result_format) for each in results)


def formats(group: Group) -> list[Format]:
    """In which its kernel reads each input. A GEMM takes its matrices in any strides."""
    assert group.core
    is_gemm = isinstance(group.call.workload.problem, Gemm)
    matrices = [is_gemm and len(each.shape) > 1 for each in group.core.inputs]
    return [
        "as traced" if is_matrix else "channels_last" if position in group.images else "contiguous"
        for position, is_matrix in itertools.zip_longest(range(len(group.inputs)), matrices)
    ]


def _is_whole(group: Group, results: Any) -> bool:
    reads_arguments = all(each.source.op == "placeholder" for each in group.inputs)
    return reads_arguments and [each.source for each in group.outputs] == list(results)


def _reads_them_as_they_lie(group: Group) -> bool:
    wanted = formats(group)
    return all(
        own in ("as traced", value.order)
        or (value.order == "contiguous" and not value.has_two_formats)
        for value, own in zip(group.inputs, wanted, strict=True)
    )
