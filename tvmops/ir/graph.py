"""A framework's graph, with what fusion needs to know of its operators."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from tvmops.ir.attention import MaskKind
from tvmops.ir.expression import Expression, substitute
from tvmops.ir.gemm import GemmSizes
from tvmops.ir.layout import Layout
from tvmops.ir.tensor import ITEM_BYTES, Shape

#: Of an array's elements in memory.
Order = Literal["contiguous", "channels_last", "other"]
#: From the layout of an array, to that of another with elements of the first.
Arrangement = Callable[[Layout], Layout]


class GemmOperand(NamedTuple):
    position: int  # among the node's inputs
    arrange: Arrangement  # as a stack of matrices that are not transposed


class BatchedGemm(NamedTuple):
    sizes: GemmSizes
    operands: Sequence[GemmOperand]
    scale: float = 1
    arrange_result: Arrangement = lambda layout: layout


class RowSoftmax(NamedTuple):
    """Over the last axis."""

    scale: float = 1
    mask: MaskKind | None = None  # of its second input


@dataclass(eq=False)
class Value:
    """An array. If its shape is not known, it has no dtype."""

    source: Any  # the framework's name for it
    shape: Shape = ()
    dtype: str = ""
    order: Order = "contiguous"
    is_constant: bool = False  # whether it is known to need no gradient
    producer: "Node | None" = None
    users: "set[Node]" = field(default_factory=set)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * ITEM_BYTES.get(self.dtype, 4)

    @property
    def is_image(self) -> bool:
        return len(self.shape) == 4

    @property
    def has_two_formats(self) -> bool:
        """Whether its memory in channels-last order differs from that in NCHW."""
        return self.is_image and depends_on_format(self.shape)


@dataclass(eq=False, kw_only=True)
class Node:
    """Of an instance of this class itself, nothing is known. A graph's results feed such a node."""

    name: str  # of the framework's operator
    source: Any
    inputs: Sequence[Value]
    outputs: Sequence[Value]
    #: Whether it can take its images channels-last, and then returns them so.
    keeps_channels_last: bool = False
    is_fused_anyway: bool = False  # it is element-wise, and the framework fuses it with its like
    #: What attention is made of, if it is either.
    gemm: BatchedGemm | None = None
    softmax: RowSoftmax | None = None
    position: int = -1  # in the graph, where each node follows those that it reads

    @property
    def result(self) -> Value:
        return self.outputs[0]

    @property
    def is_typed(self) -> bool:
        return all(each.dtype for each in (*self.inputs, *self.outputs))


@dataclass(eq=False, kw_only=True)
class Reshape(Node):
    """Its result has the elements of its one input, in the same order."""


@dataclass(eq=False, kw_only=True)
class Rearrange(Node):
    """Each output has elements of its first input: it transposes, slices or broadcasts."""

    arrangements: Sequence[Arrangement]


@dataclass(eq=False, kw_only=True)
class RowMean(Node):
    """Over the last axis, which it keeps."""


@dataclass(eq=False, kw_only=True)
class Pick(Node):
    """Of each row of its first input, the element that its second names. That is in range."""


@dataclass(eq=False, kw_only=True)
class Pointwise(Node):
    expression: Expression  # which names each input by its position, as "0" or "1"
    shapes: Sequence[Shape]  # in which the inputs broadcast to the result

    def applied_to(self, operands: Iterable[Expression]) -> Expression:
        named = {str(position): each for position, each in enumerate(operands)}
        return substitute(self.expression, named)


class Graph:
    def __init__(self, needs_gradients: bool = False) -> None:
        """If it `needs_gradients`, the framework will differentiate it after the fusion."""
        self.nodes: list[Node] = []
        self.needs_gradients = needs_gradients

    def add(self, node: Node) -> None:
        node.position = len(self.nodes)
        self.nodes.append(node)
        for value in node.inputs:
            value.users.add(node)
        for value in node.outputs:
            value.producer = node


def depends_on_format(image: Shape) -> bool:
    return image[1] > 1 and image[2] * image[3] > 1
