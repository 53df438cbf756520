"""From chains of nodes to a kernel's expressions, and the arrays that those read."""

import math
from collections.abc import Container, Sequence
from itertools import repeat
from typing import NamedTuple

from tvmops.errors import InputError
from tvmops.fusion import chains
from tvmops.fusion.groups import Core
from tvmops.fusion.simplify import simplified
from tvmops.ir.expression import Expression, parts_of
from tvmops.ir.graph import Node, Pointwise, Reshape, Value, depends_on_format
from tvmops.ir.tensor import ITEM_BYTES, Shape
from tvmops.ops import expression_text

_MOST_PARTS = 400  # of an expression as a tree, which can double with each node
_MOST_INLINED = 16  # nodes in a row


class Leaf(NamedTuple):
    """An array that an expression reads."""

    value: Value
    shape: Shape  # in which it broadcasts, with every axis of the domain
    domain: Shape  # the shape of the node that reads it
    is_channels_last: bool


class Expressions:
    def __init__(
        self, taken: Container[Node], operands: Container[Value], channels_last: bool
    ) -> None:
        """The core's `operands` are in memory whatever else is fused."""
        self._taken, self._operands, self._channels_last = taken, operands, channels_last
        self.leaves: dict[str, Leaf] = {}
        self.inlined: set[Node] = set()

    def of(self, chain: Sequence[Node], known: dict[Value, Expression]) -> Expression:
        """That of the chain's last value, in terms of the known ones and of leaves."""
        known = dict(known)
        for node in chain:
            if isinstance(node, Pointwise):
                operands = [
                    known.get(value) or self._read(value, shape, node.result.shape, _MOST_INLINED)
                    for value, shape in zip(node.inputs, node.shapes, strict=True)
                ]
                known[node.result] = _applied(node, operands)
            else:
                known[node.result] = known[node.inputs[0]]
        return known[chain[-1].result]

    def _read(self, value: Value, shape: Shape, domain: Shape, depth: int) -> Expression:
        """Some arrays are cheaper to compute in the kernel than in one of their own."""
        shape = (1,) * (len(domain) - len(shape)) + shape
        is_image, node = self._channels_last and depends_on_format(shape), value.producer
        if node and depth and node not in self._taken and value not in self._operands:
            is_whole = value.shape == shape == domain and _would_be_fused(node)
            if is_whole or _is_cheap(node, domain, is_image):
                self.inlined.add(node)
                if not isinstance(node, Pointwise):
                    return self._read(node.inputs[0], shape, domain, depth - 1)
                own = zip(node.inputs, node.shapes if is_whole else repeat(shape), strict=False)
                return _applied(node, [self._read(*each, domain, depth - 1) for each in own])
        is_usable = value.order == "contiguous" or (is_image and value.order == "channels_last")
        if not is_usable or (is_image and value.shape != shape) or value.dtype not in ITEM_BYTES:
            raise InputError("an array would need a copy")
        leaf = Leaf(value, shape, domain, is_image)
        name = next((name for name, own in self.leaves.items() if own == leaf), None)
        name = name or f"leaf{len(self.leaves)}"
        self.leaves[name] = leaf
        return name


def as_logged(expression: Expression, main: str) -> Expression:
    """Raises InputError if a workload cannot hold it."""
    return expression_text.read(expression_text.spell(simplified(expression, main)))


def _would_be_fused(node: Node) -> bool:
    """Whether the framework would never store its result, and no core before it may take it."""
    is_private = all(each.is_fused_anyway for each in node.result.users)
    return (
        isinstance(node, Pointwise)
        and node.is_fused_anyway
        and is_private
        and not _follows_core(node)
    )


def _follows_core(node: Node) -> bool:
    seen, waiting = set[Node](), [node]
    while waiting:
        for value in waiting.pop().inputs:
            before = value.producer
            if value.size != node.result.size or not before or before in seen:
                continue
            if not all(each.is_fused_anyway for each in chains.users(value)):
                continue
            if isinstance(before, Core):
                return True
            seen.add(before)
            waiting += [before] * isinstance(before, Pointwise | Reshape)
    return False


def _is_cheap(node: Node, domain: Shape, is_image: bool) -> bool:
    """A reshape, a cast, or an array that broadcasts."""
    if isinstance(node, Reshape):
        return not is_image
    result = node.result
    if not isinstance(node, Pointwise) or any(each.shape != result.shape for each in node.inputs):
        return False
    if isinstance(node.expression, str):  # a cast, which must round nothing
        return result.dtype in ("float32", node.inputs[0].dtype) and _is_plain(node.inputs[0])
    is_small = result.size < math.prod(domain) and result.dtype in ITEM_BYTES
    return is_small and all(map(_is_plain, node.inputs))


def _is_plain(value: Value) -> bool:
    return value.dtype in ITEM_BYTES and value.order != "other"


def _applied(node: Pointwise, operands: Sequence[Expression]) -> Expression:
    expression = node.applied_to(operands)
    if sum(1 for _ in parts_of(expression)) > _MOST_PARTS:
        raise InputError("the expression is too long")
    return expression
