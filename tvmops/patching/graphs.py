"""An MXNet graph, as its JSON describes it, and the parts that are left when nodes are cut out."""

import json
from collections.abc import Collection, Iterable, Sequence
from typing import Any, NamedTuple

import mxnet as mx

#: A node, and one of its outputs.
Entry = tuple[int, int]

_from_json = mx.sym.load_json if mx.__version__.startswith("1.") else mx.sym.fromjson


class Part(NamedTuple):
    """A symbol of its own, or else one node that was cut out."""

    symbol: Any
    node: int | None
    inputs: list[Entry]
    outputs: list[Entry]


class Graph:
    def __init__(self, symbol: Any) -> None:
        self._json = json.loads(symbol.tojson())
        self.nodes: list[dict[str, Any]] = self._json["nodes"]
        self.inputs: list[Entry] = [(node, 0) for node in self._json["arg_nodes"]]
        self.outputs = _entries(self._json["heads"])

    def inputs_of(self, node: int) -> list[Entry]:
        return _entries(self.nodes[node]["inputs"])

    def up_to(self, outputs: list[Entry]) -> Part:
        return self._part(self._ancestors(outputs, ()), outputs)

    def with_views(self, cuts: Collection[int]) -> list[int]:
        """And the reshapes next to them. At a part's edge those would copy, unlike a view."""
        read = {each for cut in cuts for each, _ in self.inputs_of(cut)}

        def is_view(node: int) -> bool:
            op, attributes = self.nodes[node]["op"], self.nodes[node].get("attrs", {})
            parameters = [name for name in attributes if not name.startswith("__")]
            if (op, parameters) != ("Reshape", ["shape"]) or (node, 0) in self.outputs:
                return False
            return node in read or self.inputs_of(node)[0][0] in cuts

        return [node for node in range(len(self.nodes)) if node in cuts or is_view(node)]

    def cut(self, cuts: Sequence[int]) -> list[Part]:
        """In an order in which they can run; none if they would not do what the graph does."""
        # MXNet copies a result that is an input or another result.
        are_new = len(set(self.outputs) - set(self.inputs)) == len(self.outputs)
        if not are_new or any(node.get("control_deps") for node in self.nodes):
            return []
        groups: list[list[int]] = []
        done: set[int] = set()
        for cut in [*cuts, None]:
            goal = self.outputs if cut is None else self.inputs_of(cut)
            groups += [self._ancestors(goal, done), [] if cut is None else [cut]]
            done.update(*groups[-2:])

        parts, needed = [], set(self.outputs)
        for group in filter(None, reversed(groups)):
            if group[0] in cuts:
                part = Part(None, group[0], self.inputs_of(group[0]), [(group[0], 0)])
            else:
                part = self._part(group, sorted(each for each in needed if each[0] in group))
            needed.update(part.inputs)
            parts.append(part)
        # Only its inputs tell a part its device.
        return parts[::-1] if all(part.inputs for part in parts) else []

    def _ancestors(self, entries: Iterable[Entry], done: Collection[int]) -> list[int]:
        """The operators that these entries need, in the graph's order."""
        found, waiting = set(), [node for node, _ in entries]
        while waiting:
            node = waiting.pop()
            if node not in found and node not in done and self.nodes[node]["op"] != "null":
                found.add(node)
                waiting += [each for each, _ in self.inputs_of(node)]
        return sorted(found)

    def _part(self, members: list[int], outputs: list[Entry]) -> Part:
        """What the members read from elsewhere becomes a variable."""
        read = {entry for node in members for entry in self.inputs_of(node)} | set(outputs)
        variables = sorted(entry for entry in read if entry[0] not in set(members))
        places = {node: len(variables) + place for place, node in enumerate(members)}
        names = {entry: place for place, entry in enumerate(variables)}

        def moved(entries: list[Entry]) -> list[list[int]]:
            return [[names[e], 0, 0] if e in names else [places[e[0]], e[1], 0] for e in entries]

        nodes: list[Any] = [
            {"op": "null", "name": str(place), "inputs": []} for place in names.values()
        ]
        nodes += [self.nodes[node] | {"inputs": moved(self.inputs_of(node))} for node in members]
        own = {"nodes": nodes, "arg_nodes": list(names.values()), "heads": moved(outputs)}
        symbol = _from_json(json.dumps(own | {"attrs": self._json["attrs"]}))
        return Part(symbol, None, [variables[int(name)] for name in symbol.list_inputs()], outputs)


def _entries(triples: list[list[int]]) -> list[Entry]:
    return [(node, output) for node, output, *_ in triples]
