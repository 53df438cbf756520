"""What may be fused with what."""

import contextlib
from collections.abc import Container, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from tvmops.errors import InputError, TvmopsError
from tvmops.fusion import attention, chains, gradients, idioms
from tvmops.fusion.expressions import Expressions, Leaf, as_logged
from tvmops.fusion.groups import Core, Group, with_fusion
from tvmops.ir.attention import Attention
from tvmops.ir.convolution import Convolution, ConvolutionPass
from tvmops.ir.elementwise import Elementwise
from tvmops.ir.expression import Apply, Expression, names_in, parts_of, substitute
from tvmops.ir.gemm import Gemm
from tvmops.ir.graph import Node, Pick, Pointwise, Value
from tvmops.ir.problem import UNFUSED, Fusion, Input, Problem
from tvmops.ir.reduction import Reduction
from tvmops.ir.tensor import ITEM_BYTES
from tvmops.ops import broadcasting, fused
from tvmops.ops.elementwise import COPY, ElementwiseOptions
from tvmops.runtime.routing import KernelCall


class Pattern(NamedTuple):
    cores: tuple[type[Problem], ...]
    has_prologue: bool = False
    has_epilogue: bool = False
    around: type[Node] = Node


#: Each is tried on the whole graph before the next, on the nodes that are left. So a residual
#: joins the GEMM before it if that wins, and else the normalisation after it.
PATTERNS = [
    Pattern((Attention,)),
    Pattern((Reduction,), around=Pick),
    Pattern((Gemm, Convolution), has_epilogue=True),
    Pattern((Gemm, ConvolutionPass)),
    Pattern((Reduction,), has_prologue=True, has_epilogue=True),
    Pattern((Reduction,), has_prologue=True),
    Pattern((Reduction,), has_epilogue=True),
    Pattern((Reduction,)),
    Pattern((Elementwise,), has_epilogue=True),
]


@dataclass
class Matcher:
    """It remembers the groups that have been taken."""

    needs_gradients: bool = False
    fused: set[Node] = field(default_factory=set)
    #: With the inlined nodes, whose inputs must stay in the graph.
    taken: set[Node] = field(default_factory=set)

    def take(self, group: Group) -> None:
        self.fused.update(group.nodes)
        self.taken.update(group.nodes, group.inlined)

    def match(self, pattern: Pattern, node: Node, channels_last: bool) -> Group | None:
        """The largest group round the node that a kernel can compute."""
        if not isinstance(node, pattern.around):
            return None
        if isinstance(node, Pointwise) and Elementwise in pattern.cores:
            is_free = node not in self.taken and not self.needs_gradients
            return self._of_elementwise(node, channels_last) if is_free else None
        if node.softmax and Attention in pattern.cores:
            return attention.group(node, self.taken, self.needs_gradients)
        node = idioms.core_of(node)
        if not isinstance(node, Core) or self.taken.intersection(node.nodes):
            return None
        channels_last = channels_last if channels_last in node.calls else not channels_last
        if not isinstance(node.calls[channels_last].workload.problem, pattern.cores):
            return None
        before = chains.prologue(node.inputs[0], self.taken) if pattern.has_prologue else []
        if pattern.has_prologue and not before:
            return None
        afters: Sequence[list[Node]] = [[]]
        if pattern.has_epilogue:
            afters = chains.epilogues(node.result, node.result.users, self.taken, not channels_last)
            afters = [each for each in afters if not self._is_cut_short(each)]
        for after in afters:
            with contextlib.suppress(InputError, TvmopsError):
                group = _around(node, before, after, self.fused, channels_last)
                return _differentiable(group) if self.needs_gradients else group
        return None

    def _is_cut_short(self, chain: list[Node]) -> bool:
        """If so, the framework makes its pass over the result all the same."""
        following = list(chains.users(chain[-1].result))
        is_joined = len(following) == 1 and following[0] not in self.fused
        return is_joined and chain[-1].is_fused_anyway and following[0].is_fused_anyway

    def _of_elementwise(self, node: Pointwise, channels_last: bool) -> Group | None:
        x = next((each for each in node.inputs if _is_like(each, node.result)), None)
        if x is None or x.dtype not in ITEM_BYTES or not x.size:
            return None
        for chain in chains.epilogues(x, {node}, self.taken, may_reshape=False):
            if not all(each.is_fused_anyway for each in chain):
                with contextlib.suppress(InputError, TvmopsError):
                    return _alone(x, chain, self.fused, channels_last)
        return None


def _around(
    core: Core, before: list[Node], after: list[Node], taken: Container[Node], channels_last: bool
) -> Group:
    expressions, call = Expressions(taken, core.inputs, channels_last), core.calls[channels_last]
    nodes, inputs, fusion = [*before, *core.nodes, *after], list(core.inputs), UNFUSED
    outputs = [nodes[-1].result]
    if outputs[0].dtype != call.workload.dtype:
        raise InputError("the result is wider than the kernel's")
    if before:
        operand, (inputs[0], prologue) = inputs[0], _prologue(before, expressions)
        others = operand.users.difference(core.nodes)
        if any(each.position <= nodes[-1].position for each in others) or operand in inputs[1:]:
            raise InputError("the prologue's result is needed too early")
        fusion = fusion._replace(prologue=prologue, returns_prologue=bool(others))
        outputs += [operand] * bool(others)
    if after:
        epilogue = as_logged(expressions.of(after, {core.nodes[-1].result: "y"}), "y")
        fusion = fusion._replace(epilogue=epilogue)

    leaves = _in_order_of_use(expressions, fusion)
    views = [(_following(name, leaf), leaf.domain) for name, leaf in leaves.items()]
    fusion = fused.fitted(call.workload, fusion, views, ElementwiseOptions(channels_last))
    images = {i for i, each in enumerate(inputs) if channels_last and each.is_image}
    images |= {i for i, each in enumerate(leaves.values(), len(inputs)) if each.is_channels_last}
    return Group(
        nodes,
        core,
        with_fusion(call, fusion, len(inputs)),
        [*inputs, *(each.value for each in leaves.values())],
        outputs,
        channels_last,
        frozenset(images),
        frozenset(expressions.inlined),
    )


def _differentiable(group: Group) -> Group:
    assert group.core
    if group.inlined or len(group.nodes) == 1:
        raise InputError("it is left to the hook")
    call, gradient = gradients.with_gradient(group.call, group.core.gradients, len(group.inputs))
    return replace(group, call=call, gradient=gradient)


def _prologue(chain: list[Node], expressions: Expressions) -> tuple[Value, Expression]:
    """With the array that takes the place of the core's operand."""
    whole, operand = expressions.of(chain, {}), chain[-1].result
    leaves = {name: expressions.leaves[name].value for name in names_in(whole)}
    first = next((name for name, value in leaves.items() if _is_like(value, operand)), None)
    if first is None:
        raise InputError("no array is like the operand")
    return leaves[first], as_logged(substitute(whole, {first: "x"}), "x")


def _alone(x: Value, chain: list[Node], taken: Container[Node], channels_last: bool) -> Group:
    """As the epilogue of a copy."""
    expressions = Expressions(taken, [x], channels_last)
    fusion = Fusion(epilogue=as_logged(expressions.of(chain, {x: "y"}), "y"))
    leaves = _in_order_of_use(expressions, fusion)
    operations = sum(isinstance(each, Apply) for each in parts_of(fusion.epilogue))
    if max(operations, len(chain)) < 2 or not operations:
        raise InputError("there is nothing to fuse")
    if x.order != "contiguous":
        raise InputError("an array would need a copy")
    stored = ElementwiseOptions(channels_last)
    shapes = x.shape, *(each.shape for each in leaves.values())
    inputs = tuple(Input(name, leaf.value.dtype, ()) for name, leaf in leaves.items())
    workload = fused.FusedOperator(COPY, fusion._replace(inputs=inputs)).workload(
        tuple(broadcasting.in_memory_order(each, stored) for each in shapes), x.dtype
    )
    images = {i for i, each in enumerate(leaves.values(), 1) if each.is_channels_last}
    return Group(
        chain,
        None,
        with_fusion(KernelCall(workload, {"a": 0}), workload.fusion, 1),
        [x, *(each.value for each in leaves.values())],
        [chain[-1].result],
        channels_last,
        frozenset(images | ({0} if channels_last else set())),
        frozenset(expressions.inlined),
    )


def _in_order_of_use(expressions: Expressions, fusion: Fusion) -> dict[str, Leaf]:
    names = names_in(fusion.prologue, fusion.epilogue)
    return {name: expressions.leaves[name] for name in names if name in expressions.leaves}


def _following(name: str, leaf: Leaf) -> Input:
    return broadcasting.following(Input(name, leaf.value.dtype, ()), leaf.shape, leaf.domain)


def _is_like(value: Value, other: Value) -> bool:
    return (value.shape, value.dtype) == (other.shape, other.dtype)
