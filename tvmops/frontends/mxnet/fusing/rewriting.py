"""A new symbol with a plan's kernels in it, and the transposes that its formats need."""

from collections.abc import Callable
from dataclasses import replace

from tvmops.frontends.mxnet.fusing import cores
from tvmops.frontends.mxnet.fusing.importing import FORMAT_ATTRIBUTES
from tvmops.frontends.mxnet.fusing.symbols import Entry, Operation, Symbol
from tvmops.fusion.planning import Decision, Plan
from tvmops.ir.graph import Graph, Node, Value
from tvmops.runtime import modes

_AXES = {True: "(0, 2, 3, 1)", False: "(0, 3, 1, 2)"}


def fused(
    symbol: Symbol,
    graph: Graph,
    plan: Plan,
    number_of: Callable[[Decision], int],
    pinned: modes.Mode | None,
) -> Symbol:
    """`number_of` gives that of a decision's route. Loading drops what nothing reads any more.

    The hook serves the other operators in the `pinned` mode, with or without a patch.
    """
    writer = _Writer(pinned)
    by_last_node = {each.group.nodes[-1]: each for each in plan.taken}
    replaced = {node for group in plan.groups for node in group.nodes}
    *nodes, results = graph.nodes
    for node in nodes:
        if decision := by_last_node.get(node):
            writer.add_kernel(decision, number_of(decision))
        elif node not in replaced:
            writer.add_own(node, node in plan.channels_last)
    heads = [writer.read(each, channels_last=False) for each in results.inputs]
    return replace(symbol, operations=writer.operations, heads=heads)


class _Writer:
    def __init__(self, pinned: modes.Mode | None) -> None:
        self._pinned = pinned
        self.operations: list[Operation] = []
        #: Each value's entries, by whether they are NHWC.
        self._entries: dict[Value, dict[bool, Entry]] = {}

    def read(self, value: Value, channels_last: bool) -> Entry:
        own = self._entries[value]
        if channels_last not in own:
            axes = {"axes": _AXES[channels_last]}
            own[channels_last] = Entry(
                self._add(Operation("transpose", axes, [own[not channels_last]]))
            )
        return own[channels_last]

    def add_own(self, node: Node, channels_last: bool) -> None:
        attributes = dict(node.source.attributes)
        if self._pinned and node.name in cores.REPLACEMENTS:
            attributes["__tvmops_mode__"] = str(self._pinned.number)
        if channels_last and node.name in FORMAT_ATTRIBUTES:
            name, _, value = FORMAT_ATTRIBUTES[node.name]
            attributes[name] = str(value)
        inputs = [self.read(each, channels_last and each.is_image) for each in node.inputs]
        operation = self._add(replace(node.source, attributes=attributes, inputs=inputs))
        for each in node.outputs:
            self._entries[each] = {channels_last: each.source._replace(operation=operation)}

    def add_kernel(self, decision: Decision, route: int) -> None:
        group = decision.group

        def memory(position: int, value: Value) -> Entry:
            if not value.has_two_formats:
                return next(iter(self._entries[value].values()))
            return self.read(value, position in group.images)

        inputs = [memory(*each) for each in enumerate(group.inputs)]
        attributes = {"route": str(route), "inputs": str(len(inputs))}
        operation = self._add(Operation("_tvmops_fused", attributes, inputs))
        for position, each in enumerate(group.outputs):
            self._entries[each] = {group.channels_last: Entry(operation, position)}

    def _add(self, operation: Operation) -> Operation:
        self.operations.append(operation)
        return operation
