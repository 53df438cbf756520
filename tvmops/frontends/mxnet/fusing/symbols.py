"""A symbol as its JSON, which is the only form in which Python can see and change its nodes."""

import ast
import json
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

import mxnet as mx
import numpy as np

from tvmops.frontends.mxnet.fronts import NUMPY_LIKE
from tvmops.ir.tensor import Shape

VARIABLE = "null"
_load = getattr(mx.sym, "fromjson", None) or mx.sym.load_json


@dataclass(eq=False)
class Operation:
    op: str
    attributes: dict[str, str] = field(default_factory=dict)
    inputs: Sequence["Entry"] = ()
    others: dict[str, Any] = field(default_factory=dict)  # such as its name, or its subgraphs

    def get(self, name: str, default: Any = None) -> Any:
        """An attribute's value. Its text is Python's, or a bare word."""
        text = self.attributes.get(name, "None")
        try:
            value = ast.literal_eval(text)
        except (SyntaxError, ValueError):
            value = {"true": True, "false": False}.get(text, text)
        return default if value in (None, (), []) else value


class Entry(NamedTuple):
    """One output of an operation."""

    operation: Operation
    output: int = 0
    version: int = 0


class Type(NamedTuple):
    shape: Shape
    dtype: str


@dataclass
class Symbol:
    #: Each follows those that it reads. The variables are in the order of an executor's inputs.
    operations: list[Operation]
    heads: list[Entry]
    attributes: dict[str, Any]
    is_numpy_like: bool

    @classmethod
    def of(cls, symbol: Any) -> Self:
        text = json.loads(symbol.tojson(remove_amp_cast=False))
        operations: list[Operation] = []

        def entries(written: list[list[int]]) -> list[Entry]:
            return [Entry(operations[node], *rest) for node, *rest in written]

        for node in text["nodes"]:
            op, attributes, inputs = node.pop("op"), node.pop("attrs", {}), node.pop("inputs")
            if op == VARIABLE:  # names may repeat, and a declared dtype may be out of date
                node["name"] = f"input{len(operations)}"
                attributes = {
                    k: v for k, v in attributes.items() if k not in ("__shape__", "__dtype__")
                }
            operations.append(Operation(op, attributes, entries(inputs), node))
        return cls(
            operations, entries(text["heads"]), text["attrs"], isinstance(symbol, NUMPY_LIKE)
        )

    @property
    def variables(self) -> list[Operation]:
        return [each for each in self.operations if each.op == VARIABLE]

    @property
    def entries(self) -> list[Entry]:
        """Those that are used, with repeats."""
        return [*self.heads, *(entry for each in self.operations for entry in each.inputs)]

    @property
    def has_control_flow(self) -> bool:
        return any("subgraphs" in each.others for each in self.operations)

    @property
    def makes_sparse_arrays(self) -> bool:
        """From dense ones. Python cannot infer which of its values are sparse."""
        stypes = (each.get(name) for each in self.operations for name in ("stype", "forward_stype"))
        return any(each in ("csr", "row_sparse") for each in stypes)

    def loaded(self, heads: Sequence[Entry] = ()) -> Any:
        """As MXNet's own, with other outputs if they are given."""
        numbers = {each: number for number, each in enumerate(self.operations)}

        def written(entries: Sequence[Entry]) -> list[list[int]]:
            return [[numbers[operation], *rest] for operation, *rest in entries]

        nodes = [
            {"name": f"{each.op}{number}"}
            | each.others
            | {"op": each.op, "attrs": each.attributes, "inputs": written(each.inputs)}
            for each, number in numbers.items()
        ]
        text = {
            "nodes": nodes,
            "arg_nodes": [numbers[each] for each in self.variables],
            "heads": written(heads or self.heads),
            "attrs": self.attributes,
        }
        symbol = _load(json.dumps(text))
        return symbol.as_np_ndarray() if self.is_numpy_like else symbol

    def types(self, inputs: Sequence[Any]) -> dict[tuple[Operation, int], Type]:
        """Of the outputs that are used and whose types follow from those of these arrays."""
        entries = list({each[:2]: each for each in self.entries}.values())
        symbol = self.loaded(entries)
        named = {own.others["name"]: each for own, each in zip(self.variables, inputs, strict=True)}
        shapes = symbol.infer_shape_partial(**{name: each.shape for name, each in named.items()})[1]
        dtypes = symbol.infer_type_partial(**{name: each.dtype for name, each in named.items()})[1]
        return {
            entry[:2]: Type(tuple(shape), _name_of(dtype))
            for entry, shape, dtype in zip(entries, shapes or (), dtypes or (), strict=False)
            if shape and min(shape) > 0 and dtype is not None
        }


def _name_of(dtype: Any) -> str:
    """bfloat16 is a record with a field of that name."""
    own = np.dtype(dtype)
    return own.names[0] if own.names else own.name
