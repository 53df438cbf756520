"""MXNet's operators as problems. Each function has the parameters that native/operators.h reads.

MXNet has checked the shapes by then.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

from tvmops.frontends.hook import Declined
from tvmops.frontends.mxnet import builds
from tvmops.frontends.mxnet.opponents import DENSE_GRADIENT, NUMPY_DOT
from tvmops.ops.batch_dot import BATCH_DOT
from tvmops.ops.conv2d import CONV2D
from tvmops.ops.dense import DENSE
from tvmops.ops.dot import DOT
from tvmops.ops.elementwise import ADD, MUL, Elementwise
from tvmops.ops.groupnorm import GROUPNORM
from tvmops.ops.layernorm import LAYERNORM
from tvmops.ops.matrices import MatrixOperator
from tvmops.ops.normalisation import Normalisation
from tvmops.ops.softmax import SOFTMAX
from tvmops.runtime.routing import Lowered, Problem
from tvmops.runtime.table import as_float
from tvmops.workload import Options, Shape, Workload

#: The position of an operator's first output among its arrays. Its inputs begin at 0.
OUT = 8

_LAYOUTS = {0: "NCHW", 1: "NHWC"}
# A comparison does not see what the layers round a kernel then lose, which is more than it wins.
_IN_ONEDNN = "MXNet's layers on a CPU are faster in oneDNN's layouts, which a kernel would leave"


class Signature(NamedTuple):
    is_backward: bool
    on_gpu: bool
    dtype: str
    shapes: tuple[Shape, ...]  # of the forward operator's first inputs


def dot(call: Signature, transpose_a: int, transpose_b: int) -> Lowered:
    options = {"transpose_a": transpose_a, "transpose_b": transpose_b}
    return _product(call, DOT, options)


def batch_dot(call: Signature, transpose_a: int, transpose_b: int) -> Lowered:
    return _product(call, BATCH_DOT, {"transpose_a": transpose_a, "transpose_b": transpose_b})


def numpy_dot(call: Signature) -> Lowered:
    if len(call.shapes[1]) > 2:
        raise Declined("it sums over an inner axis")
    return _whole(
        _product(call, DOT, {}, NUMPY_DOT if call.on_gpu and call.dtype == "float32" else "")
    )


def matmul(call: Signature) -> Lowered:
    return _whole(_product(call, DOT if len(call.shapes[1]) <= 2 else BATCH_DOT, {}))


def fully_connected(call: Signature, no_bias: int) -> Lowered:
    x, weight = call.shapes
    workload = DENSE.workload(
        ((math.prod(x) // weight[1], weight[1]), weight), call.dtype, {"bias": not no_bias}
    )
    has_operator = call.on_gpu or call.dtype != "float16"
    if not call.is_backward:
        return Lowered(
            [[Problem(workload, {"x": 0, "weight": 1, "bias": 2, "y": OUT})]], has_operator
        )
    dx, dweight = _gradients(DENSE, workload, DENSE_GRADIENT)
    groups = [[dweight], [dx]]
    if not no_bias:
        opponent = DENSE_GRADIENT if call.on_gpu else ""
        summed = DENSE.gradient_workload("bias", workload)
        dbias = Problem(summed, {"x": 0, "y": OUT + 2}, opponent=opponent, output=OUT + 2)
        groups = (
            [[dbias], *groups] if call.on_gpu else [[dweight, dbias], [dx]]
        )  # oneDNN's go together
    return Lowered(groups, has_operator)


def convolution(call: Signature, no_bias: int, groups: int, layout: int, *pairs: int) -> Lowered:
    if layout not in _LAYOUTS:
        raise Declined("it is no plain conv2d")
    options: Options = {
        "stride": pairs[:2],
        "padding": pairs[2:4],
        "dilation": pairs[4:],
        "bias": not no_bias,
        "groups": groups,
        "layout": _LAYOUTS[layout],
    }
    workload = CONV2D.workload(call.shapes, call.dtype, options)
    obstacle = _IN_ONEDNN if builds.HAS_ONEDNN and not call.on_gpu else ""
    problem = Problem(workload, {"x": 0, "weight": 1, "bias": 2, "y": OUT}, obstacle=obstacle)
    return Lowered([[problem]], call.on_gpu or call.dtype != "float16")


def softmax(
    call: Signature, axis: int, has_length: int, has_dtype: int, temperature: int
) -> Lowered:
    if has_length:
        raise Declined("it has lengths")
    options = {"axis": axis, "temperature": as_float(temperature), "backward": call.is_backward}
    SOFTMAX.check(options)
    arrays = {"dy": 0, "y": 1 + has_dtype, "dx": OUT} if call.is_backward else {"x": 0, "y": OUT}
    return Lowered([[Problem(SOFTMAX.workload(call.shapes, call.dtype, options), arrays, options)]])


def layer_norm(call: Signature, axis: int, eps: int) -> Lowered:
    options = {"axis": axis, "eps": as_float(eps), "backward": call.is_backward}
    workload = LAYERNORM.workload(call.shapes, call.dtype, options)
    is_variance = not call.on_gpu and builds.saves_variance(call.shapes[0], axis, call.dtype)
    return _normalise(
        LAYERNORM,
        workload,
        options,
        LAYERNORM.saving(workload, "variance" if is_variance else "std", call.dtype),
    )


def group_norm(call: Signature, groups: int, eps: int) -> Lowered:
    options = {"num_groups": groups, "eps": as_float(eps), "backward": call.is_backward}
    workload = GROUPNORM.workload(call.shapes, call.dtype, options)
    return _normalise(GROUPNORM, workload, options, as_group_norm(workload))


def as_group_norm(workload: Workload) -> Workload:
    """With a gamma for each group, a group is as good as one long channel."""
    if builds.GAMMA_IS_PER_GROUP:
        (shape,), groups = workload.shapes, workload.get("num_groups")
        merged = shape[0], groups, math.prod(shape[1:]) // groups
        workload = GROUPNORM.workload((merged,), workload.dtype, dict(workload.options))
    return GROUPNORM.saving(workload, "std", workload.dtype)


def _arithmetic(operator: Elementwise) -> Callable[[Signature], Lowered]:
    def lower(call: Signature) -> Lowered:
        workload = operator.workload(call.shapes, call.dtype, {})
        return Lowered([[Problem(workload, {"a": 0, "b": 1, "y": OUT})]])

    return lower


class Replacement(NamedTuple):
    forward: str
    backward: str | None
    lower: Callable[..., Lowered]
    parameters: str = ""  # the function in native/operators.h that reads them
    shapes: int = 2
    shapes_in_backward: int = 1


_NUMPY_DOT = "_np_dot" if builds.IS_VERSION_1 else "_npi_dot"
OPERATORS = [
    Replacement("dot", "_backward_dot", dot, "dot"),
    Replacement("batch_dot", None, batch_dot, "dot"),
    Replacement(_NUMPY_DOT, f"_backward{_NUMPY_DOT}", numpy_dot),
    Replacement("_npi_matmul", "_backward_np_matmul", matmul),
    Replacement("FullyConnected", "_backward_FullyConnected", fully_connected, "fully_connected"),
    Replacement("Convolution", None, convolution, "convolution"),
    Replacement("softmax", "_backward_softmax", softmax, "softmax", 1, 0),
    Replacement("LayerNorm", "_backward_LayerNorm", layer_norm, "layer_norm", 1),
    Replacement("GroupNorm", "_backward_GroupNorm", group_norm, "group_norm", 1),
    *(
        Replacement(name, None, _arithmetic(ADD))
        for name in ("elemwise_add", "broadcast_add", "_npi_add")
    ),
    *(
        Replacement(name, None, _arithmetic(MUL))
        for name in ("elemwise_mul", "broadcast_mul", "_npi_multiply")
    ),
]


def _product(
    call: Signature, operator: MatrixOperator, options: Options, opponent: str = ""
) -> Lowered:
    workload = operator.workload(call.shapes, call.dtype, options)
    has_operator = builds.has_operator(operator, call.dtype, call.on_gpu)
    if call.is_backward:
        return Lowered(
            [[each] for each in _gradients(operator, workload, opponent)[::-1]], has_operator
        )
    return Lowered(
        [[Problem(workload, {"a": 0, "b": 1, "y": OUT}, opponent=opponent)]], has_operator
    )


def _gradients(operator: MatrixOperator, workload: Workload, opponent: str) -> list[Problem]:
    """Of both operands, from the inputs dy and those two."""
    positions = {name: position for position, name in enumerate(["dy", *operator.required])}
    problems = []
    for output, name in enumerate(operator.required, OUT):
        a, b = (positions[each] for each, _ in operator.gradient_operands(name, workload))
        own = operator.gradient_workload(name, workload)
        problems.append(
            Problem(own, {"a": a, "b": b, "y": output}, opponent=opponent, output=output)
        )
    return problems


def _whole(lowered: Lowered) -> Lowered:
    """For an operator that computes all of its outputs even if only some are asked for."""
    lowered.groups = [[problem for group in lowered.groups for problem in group]]
    return lowered


def _normalise(
    operator: Normalisation, workload: Workload, options: Options, variant: Workload
) -> Lowered:
    operator.check(options)
    inputs, outputs = ["x", "gamma", "beta"], ["y", "mean", "spread"]
    if workload.is_backward:
        inputs, outputs = ["dy", "x", "gamma", "mean", "spread"], ["dx", "dgamma", "dbeta"]
    arrays = {name: position for position, name in (*enumerate(inputs), *enumerate(outputs, OUT))}
    return Lowered([[Problem(workload, arrays, options, variant)]])
