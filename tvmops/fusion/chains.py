"""The element-wise nodes that could join a kernel, after its core or before it."""

from collections.abc import Container, Iterator, Sequence

from tvmops.ir.graph import Node, Pointwise, Reshape, Value
from tvmops.ir.tensor import ITEM_BYTES

_MOST_NODES = 32
_CONDITION = "bool"


def epilogues(
    result: Value, first: set[Node], taken: Container[Node], may_reshape: bool
) -> list[list[Node]]:
    """Chains that begin with the `first` users of a result, the longest first.

    Nothing else needs a chain's values but for the last, which has the result's dtype.
    """
    found, chain, waiting = [], list[Node](), set(first)
    while waiting and len(chain) < _MOST_NODES:
        node = min(waiting, key=lambda each: each.position)
        waiting.remove(node)
        is_reshape = isinstance(node, Reshape) and may_reshape and not waiting
        if node in taken or not (is_reshape or _can_join(node, result)):
            break
        chain.append(node)
        if not (waiting or is_reshape) and node.result.dtype == result.dtype:
            found.append(list(chain))
        waiting |= node.result.users
    return found[::-1]


def prologue(operand: Value, taken: Container[Node]) -> list[Node]:
    """The nodes that compute an operand. Nothing else needs their values, but for the last."""
    chain: list[Node] = []
    waiting = [operand]
    while waiting and len(chain) < _MOST_NODES:
        value = max(waiting, key=lambda each: each.producer.position if each.producer else -1)
        waiting = [each for each in waiting if each is not value]
        node, is_private = value.producer, value is operand or value.users <= set(chain)
        if node and is_private and node not in taken and _can_join(node, operand):
            chain.append(node)
            waiting += node.inputs
    return chain[::-1]


def beside(nodes: Sequence[Node]) -> Iterator[Node]:
    """The nodes before the first and after the last, past any reshapes."""
    for value in nodes[0].inputs[:1]:
        while isinstance(value.producer, Reshape):
            (value,) = value.producer.inputs
        yield from [value.producer] if value.producer and len(value.users) == 1 else []
    yield from users(nodes[-1].result)


def users(value: Value) -> Iterator[Node]:
    """Past any reshapes."""
    for node in value.users:
        yield from users(node.result) if isinstance(node, Reshape) else [node]


def _can_join(node: Node, core: Value) -> bool:
    """A kernel computes in float32, so it could not round to less than its own dtype."""
    return (
        isinstance(node, Pointwise)
        and node.result.size == core.size
        and node.result.dtype in (core.dtype, "float32", _CONDITION)
        and all(each.dtype in (*ITEM_BYTES, _CONDITION) for each in node.inputs)
    )
