"""The nodes that spell attention out: a GEMM, scales and masks, a softmax, and a second GEMM."""

from dataclasses import dataclass, field
from typing import NamedTuple

from tvmops.errors import InputError
from tvmops.fusion.simplify import simplified
from tvmops.ir.attention import MaskKind
from tvmops.ir.expression import Apply
from tvmops.ir.graph import Node, Pointwise, Rearrange, Reshape, Value
from tvmops.ir.layout import Layout
from tvmops.ir.tensor import Shape

#: A score that is replaced by this or less has a weight of zero, beside any that is not.
_HIDING = -1e4


class Masking(NamedTuple):
    kind: MaskKind
    value: Value
    shape: Shape  # in which it broadcasts to the scores
    scores: Shape
    #: Of a boolean one that is not the softmax's own: what a hidden score becomes.
    fill: float | None = None
    is_inverted: bool = False  # so it is true where a key is hidden


@dataclass
class Spelling:
    nodes: list[Node]  # from one GEMM to the other
    scale: float = 1
    maskings: list[Masking] = field(default_factory=list)


def around(softmax: Node) -> Spelling:
    """Raises InputError unless it is attention's, and nothing else reads a score or a weight."""
    assert softmax.softmax
    scores, *mask = softmax.inputs
    found = Spelling([softmax], softmax.softmax.scale)
    if kind := softmax.softmax.mask:
        shape = (*scores.shape[:-1], 1) if kind == "lengths" else mask[0].shape
        found.maskings.append(Masking(kind, mask[0], shape, scores.shape))
    while not found.nodes[0].gemm:
        if not scores.producer or scores.users != {found.nodes[0]}:
            raise InputError("the scores are not attention's alone")
        found.nodes.insert(0, scores.producer)
        scores = scores if scores.producer.gemm else _step_back(scores.producer, found)
    while not (found.nodes[-1].gemm and len(found.nodes) > 1):
        user, *others = found.nodes[-1].result.users or [None]
        is_first = user and user.inputs[0] is found.nodes[-1].result
        keeps_them = user and is_first and (_is_reshape(user) or factor_of(user) == 1)
        if not user or others or not (user.gemm or keeps_them):
            raise InputError("the weights are not attention's alone")
        found.nodes.append(user)
    return found


def factor_of(node: Node) -> float | None:
    """Of a node that only scales or casts its input."""
    if isinstance(node, Pointwise) and len(node.inputs) == 1:
        match simplified(node.expression, "0"):
            case "0":
                return 1
            case Apply("*", ("0", float(factor))):
                return factor
    return None


def _is_reshape(node: Node) -> bool:
    if not isinstance(node, Rearrange) or node.outputs[1:]:
        return isinstance(node, Reshape)
    plain = Layout.contiguous(node.inputs[0].size)
    return node.arrangements[0](plain) == plain


def _step_back(node: Node, found: Spelling) -> Value:
    """Note what the node does to the scores, and return them as they were before it."""
    if _is_reshape(node):
        return node.inputs[0]
    if (factor := factor_of(node)) is not None:
        found.scale *= factor
        return node.inputs[0]
    if not isinstance(node, Pointwise) or len(node.inputs) != 2 or found.scale != 1:
        raise InputError("no kernel does this to the scores")
    own = 0 if _comes_from_a_gemm(node.inputs[0]) else 1
    scores, mask = str(own), str(1 - own)
    place = node.inputs[1 - own], node.shapes[1 - own], node.result.shape
    match simplified(node.expression, scores):
        case Apply("+", operands) if operands == (scores, mask):
            found.maskings.append(Masking("additive", *place))
        case Apply("where", (condition, kept, float(fill))) if (condition, kept) == (mask, scores):
            found.maskings.append(Masking("boolean", *place, fill))
        case Apply("where", (condition, float(fill), kept)) if (condition, kept) == (mask, scores):
            found.maskings.append(Masking("boolean", *place, fill, is_inverted=True))
        case _:
            raise InputError("no kernel does this to the scores")
    if node.inputs[own].size != node.result.size or not _hides(found.maskings[-1].fill):
        raise InputError("it is no mask")
    return node.inputs[own]


def _hides(fill: float | None) -> bool:
    return fill is None or fill <= _HIDING


def _comes_from_a_gemm(value: Value) -> bool:
    node = value.producer
    if node is None or len(value.users) > 1:
        return False
    before = node.inputs if isinstance(node, Pointwise) else node.inputs[: _is_reshape(node)]
    return bool(node.gemm) or any(map(_comes_from_a_gemm, before))
