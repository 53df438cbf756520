"""Operators that have kernels, and that programs spell out in several nodes."""

from dataclasses import replace

from tvmops.fusion.groups import Core
from tvmops.fusion.simplify import simplified
from tvmops.ir.expression import Apply, Expression, apply
from tvmops.ir.graph import Node, Pick, Pointwise, RowMean, Value
from tvmops.ir.tensor import INTEGER_BYTES, ITEM_BYTES
from tvmops.ops.cross_entropy import CROSS_ENTROPY, as_picked
from tvmops.ops.log_softmax import LOG_SOFTMAX
from tvmops.ops.rmsnorm import RMSNORM, RmsNormOptions
from tvmops.runtime.routing import KernelCall


def core_of(node: Node) -> Node:
    """The node itself, unless it is the mark of an idiom."""
    if isinstance(node, RowMean):
        return _rmsnorm(node) or node
    return (isinstance(node, Pick) and _cross_entropy(node)) or node


def _cross_entropy(pick: Pick) -> Core | None:
    """A label's log-softmax, which never stores the others."""
    (probabilities, labels), before = pick.inputs, pick.inputs[0].producer
    if not isinstance(before, Core) or probabilities.users != {pick}:
        return None
    call, logits = before.calls[False], before.inputs[0]
    if call.workload.operator is not LOG_SOFTMAX or call.problem.scalars != (1,):
        return None
    is_by_row = call.workload.shapes[0][-1] == logits.shape[-1] and call.workload.options.axis == -1
    if not is_by_row or labels.dtype not in ITEM_BYTES | INTEGER_BYTES:
        return None
    workload = CROSS_ENTROPY.workload((logits.shape,), logits.dtype)
    if workload.why_untunable:
        return None
    forward, backward = (
        KernelCall(each, {"logits": 0, "labels": 1}, variant=as_picked(each, labels.dtype))
        for each in workload.backward().passes()
    )
    return Core(
        name="cross_entropy",
        source=None,
        inputs=[logits, labels],
        outputs=pick.outputs,
        calls={False: forward},
        gradients={"y": backward},
        parts=[before, pick],
    )


def _rmsnorm(mean: RowMean) -> Core | None:
    """`x * rsqrt(mean(x * x) + eps)`. Its weight is left to an epilogue."""
    square = mean.inputs[0].producer
    if not isinstance(square, Pointwise) or square.result.users != {mean}:
        return None
    x = square.inputs[0]
    if _in_terms_of(square, {x: "x"}) != apply("*", "x", "x"):
        return None
    parts: list[Node] = [square, mean]
    known: dict[Value, Expression] = {x: "x", mean.result: "mean"}
    while parts[-1].result.shape != x.shape and len(parts[-1].result.users) == 1:
        (user,) = parts[-1].result.users
        if not (isinstance(user, Pointwise) and (expression := _in_terms_of(user, known))):
            return None
        parts.append(user)
        known[user.result] = expression
    match simplified(known[parts[-1].result], "x"):
        case Apply("*", ("x", Apply("rsqrt", (Apply("+", ("mean", float(eps))),)))) if eps > 0:
            return _as_core(x, parts, RmsNormOptions(gamma=False, eps=eps))
    return None


def _as_core(x: Value, parts: list[Node], options: RmsNormOptions) -> Core | None:
    """A kernel widens half precision by itself."""
    cast = x.producer
    is_widened = isinstance(cast, Pointwise) and cast.expression == "0" and x.dtype == "float32"
    if cast and is_widened and x.users <= set(parts) and cast.inputs[0].dtype in ITEM_BYTES:
        x, parts = cast.inputs[0], [cast, *parts]
    is_exact = all(each.result.dtype in (x.dtype, "float32") for each in parts)
    if x.dtype not in ITEM_BYTES or not is_exact:
        return None
    call = KernelCall(RMSNORM.workload((x.shape,), x.dtype, options), {"x": 0}, options)
    result = replace(parts[-1].result, dtype=x.dtype)
    return Core(
        name="rmsnorm", source=None, inputs=[x], outputs=[result], calls={False: call}, parts=parts
    )


def _in_terms_of(node: Pointwise, known: dict[Value, Expression]) -> Expression | None:
    if not all(each in known for each in node.inputs):
        return None
    return node.applied_to(known[each] for each in node.inputs)
