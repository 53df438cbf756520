"""What can be told of a node in TorchDynamo's graph, whose nodes are still the program's calls."""

import operator
import re
from collections.abc import Iterable
from typing import Any

import torch
from torch import fx


def example_of(node: fx.Node) -> Any:
    """Its result, with fake tensors."""
    return node.meta.get("example_value")


def name_of(node: fx.Node) -> str:
    """Of PyTorch's function or method, or of Python's operator. Else it is empty."""
    if node.op == "call_method":
        return str(node.target)
    package = (getattr(node.target, "__module__", None) or "").partition(".")[0]
    return getattr(node.target, "__name__", "") if package in ("torch", "_operator") else ""


def may_write(node: fx.Node) -> bool:
    """To a tensor, or to a setting such as autocast's, as those do that return nothing."""
    name = re.sub("^__(.*)__$", r"\1", name_of(node))
    is_in_place = name.endswith("_") and not hasattr(operator, name)  # unlike `operator.and_`
    is_in_place |= name[:1] == "i" and hasattr(operator, f"__{name[1:]}__")
    has_target = "out" in node.kwargs or bool(node.kwargs.get("inplace")) or name == "setitem"
    return node.op != "placeholder" and (is_in_place or has_target or example_of(node) is None)


def may_change(node: fx.Node, operands: Iterable[fx.Node]) -> bool:
    """One of these tensors, or a setting."""
    if not may_write(node):
        return False
    written = storages_of(node.all_input_nodes)
    return not written or bool(written & storages_of(operands))


def storages_of(nodes: Iterable[fx.Node]) -> set[int]:
    """Views of one tensor have the same."""
    tensors = (each for each in map(example_of, nodes) if isinstance(each, torch.Tensor))
    return {each.untyped_storage()._cdata for each in tensors if torch._C._has_storage(each)}
