"""Each operator in MXNet's own functions, for arrays and symbols. A symbol has no shape."""

import functools
import math
from collections.abc import Callable
from typing import Any

import mxnet as mx

from tvmops.errors import InputError
from tvmops.frontends.call import Array, Call, Runner
from tvmops.frontends.matrices import on_matrices
from tvmops.frontends.mxnet import attention, reductions
from tvmops.frontends.mxnet.fronts import (
    ACTIVATIONS,
    front_of,
    is_numpy_like,
    numpy_front_of,
    through_float32,
    through_nd,
)
from tvmops.ir.reduction import Reduction
from tvmops.ops.attention import ATTENTION
from tvmops.ops.batch_dot import BATCH_DOT
from tvmops.ops.conv2d import CONV2D
from tvmops.ops.dense import DENSE
from tvmops.ops.dot import DOT
from tvmops.ops.options import changed

_FAIL_WHEN_EMPTY = {BATCH_DOT, DENSE, CONV2D, ATTENTION}
_HALVED_BY_AMP = {DENSE, CONV2D}


# MXNet 2 traces a hybridized block by running it on real arrays.
is_tracing = getattr(getattr(mx, "_deferred_compute", None), "is_deferred_compute", lambda: False)


def native(call: Call) -> Runner:
    if call.operator.problem_type is Reduction:
        return reductions.native(call)
    if call.operator in _FAIL_WHEN_EMPTY and any(0 in shape for shape in call.shapes):
        return _empty_contraction(call)
    return _OPERATORS[call.operator.name](call)


def functions(call: Call) -> dict[str, Runner]:
    front, names = front_of(call), ("abs", "exp", "log", "sqrt", "rsqrt", "erf", "tanh", "sigmoid")
    own = {name: getattr(front, name) for name in names} | {
        "max": front.maximum,
        "min": front.minimum,
    }
    own |= {name: functools.partial(each, front) for name, each in ACTIVATIONS.items() if name}
    own["gelu"] = functools.partial(front.LeakyReLU, act_type="gelu")  # in one pass
    return {name: through_nd(call, each) for name, each in own.items()}


def amp_changes(call: Call) -> bool:
    """AMP runs layers in half precision, reductions in float32, and a user's fallback in either."""
    if call.dtype == "float32":
        return call.operator.is_custom or call.operator in _HALVED_BY_AMP
    return call.operator.is_custom or call.operator.problem_type is Reduction


def as_one_gemm(call: Call, attributes: dict[str, int]) -> Runner | None:
    """One replaced operator with these attributes, on the workload's matrices.

    None for a convolution in half precision or NHWC on a CPU, which MXNet lacks.
    """
    assert call.workload
    if call.operator is CONV2D:
        is_plain = call.dtype == "float32" and call.options.layout == "NCHW"
        return _conv2d(call, attributes) if is_plain or call.kind == "cuda" else None
    if call.operator is DENSE:
        sizes = {"num_hidden": call.shapes[1][0], "no_bias": len(call.shapes) == 2}
        multiply = functools.partial(mx.nd.FullyConnected, **sizes, **attributes)
    else:
        multiply = functools.partial(
            getattr(mx.nd, call.operator.name), **changed(call.workload.options), **attributes
        )
    return _activated(call, on_matrices(call, through_nd(call, multiply)))


def is_numpy_dot(call: Call) -> bool:
    """np.dot sums over b's second last axis, which is the first only up to two axes."""
    is_plain = call.operator is DOT and call.workload and not changed(call.workload.options)
    return bool(is_plain and is_numpy_like(call) and len(call.shapes[1]) <= 2)


def fill_with_zeros(array: Array) -> None:
    if array.size:
        mx.nd.zeros(array.shape, array.ctx).copyto(array.as_nd_ndarray())


def _activated(call: Call, gemm: Runner) -> Runner:
    if not getattr(call.options, "activation", None):
        return gemm
    activate = functools.partial(ACTIVATIONS[call.options.activation], front_of(call))
    run = through_nd(call, activate)
    if call.dtype == "bfloat16" or (call.dtype, call.kind) == ("float16", "cpu"):
        run = through_float32(call, run)
    return lambda *arrays: run(gemm(*arrays))


def _dot(call: Call) -> Runner:
    are_vectors = [len(shape) for shape in call.shapes] == [1, 1]  # nd.dot will not transpose these
    flags = {} if are_vectors else changed(call.options.as_flags())
    axes = [0 if "transpose_a" in flags else -1], [-1 if "transpose_b" in flags else 0]

    def tensordot(a: Array, b: Array, out: Array = None) -> Array:
        result = numpy_front_of(call).tensordot(a, b, axes)
        return result if out is None else result.copyto(out)

    if not is_numpy_like(call):
        return functools.partial(front_of(call).dot, **flags)
    if is_numpy_dot(call):
        run: Runner = mx.np.dot
        return run
    if call.has_out or not call.result_shape or any(0 in shape for shape in call.shapes):
        return tensordot
    return through_nd(call, functools.partial(mx.nd.dot, **flags))  # tensordot ignores "add"


def _batch_dot(call: Call) -> Runner:
    flags = changed(call.options.as_flags())
    return through_nd(call, functools.partial(front_of(call).batch_dot, **flags))


def _dense(call: Call) -> Runner:
    front = front_of(call)

    def multiply(x: Array, weight: Array, bias: Array = None) -> Array:
        if not call.workload:
            product = front.dot(x, weight, transpose_b=True)
            return product if bias is None else front.broadcast_add(product, bias)
        options = {"num_hidden": call.shapes[1][0], "no_bias": bias is None, "flatten": False}
        if len(call.shapes[0]) > 1:
            return front.FullyConnected(x, weight, bias, **options)
        return front.FullyConnected(x.reshape(1, -1), weight, bias, **options).reshape(-1)

    return _activated(call, through_nd(call, multiply))


def _conv2d(call: Call, attributes: dict[str, int] | None = None) -> Runner:
    front, activate = front_of(call), ACTIVATIONS[call.options.activation]
    geometry = dict(zip(["stride", "pad", "dilate"], call.options.pairs(), strict=True))
    is_nhwc = call.options.layout == "NHWC"

    def convolve(x: Array, weight: Array, bias: Array, layout: str) -> Array:
        shape = weight.shape if call.workload else _shape_of_symbol(weight)
        kernel = shape[2:] if layout == "NCHW" else shape[1:3]
        sizes = {"kernel": kernel, "num_filter": shape[0], "num_group": call.options.groups}
        options = geometry | sizes | {"no_bias": bias is None, "layout": layout}
        return activate(front, front.Convolution(x, weight, bias, **options, **attributes or {}))

    def run(x: Array, weight: Array, bias: Array = None) -> Array:
        if not is_nhwc or call.kind == "cuda":  # only cuDNN takes NHWC
            return convolve(x, weight, bias, call.options.layout)
        x, weight = (front.transpose(each, (0, 3, 1, 2)) for each in (x, weight))
        return front.transpose(convolve(x, weight, bias, "NCHW"), (0, 2, 3, 1))

    return through_nd(call, run)


def _shape_of_symbol(weight: Array) -> Any:
    (shape,) = weight.infer_shape_partial()[1] or [None]
    if not shape or min(shape) < 1:
        raise InputError("conv2d of symbols needs a weight that was declared with its whole shape")
    return shape


def _empty_contraction(call: Call) -> Runner:
    """MXNet's own fail on these. Only mx.np has them."""

    def run(*arrays: Array) -> Array:
        # The sums keep the operands in the graph, so that they get their gradients.
        nothing: Array = math.prod(each.sum() for each in arrays[: len(call.operator.required)]) * 0
        result = mx.np.zeros(call.result_shape, nothing.dtype, ctx=nothing.ctx) + nothing
        if call.operator is not DENSE or not result.size:
            return result
        return result + arrays[2] if arrays[2:] else result

    return run if 0 in call.result_shape else _activated(call, run)


def _arithmetic(call: Call, numpy_name: str, name: str) -> Runner:
    if is_numpy_like(call):
        run: Runner = getattr(numpy_front_of(call), numpy_name)
    else:
        kind = "elemwise" if len(set(call.shapes)) == 1 else "broadcast"
        run = getattr(front_of(call), f"{kind}_{name}")
    return run


def _copy(call: Call) -> Runner:
    if call.workload:
        return lambda x: x.copy()
    return through_nd(call, mx.sym.identity)


_OPERATORS: dict[str, Callable[[Call], Runner]] = {
    "dot": _dot,
    "batch_dot": _batch_dot,
    "dense": _dense,
    "addmm": lambda call: lambda a, b, bias: mx.nd.broadcast_add(mx.nd.dot(a, b), bias),
    "conv2d": _conv2d,
    "attention": attention.native,
    "add": lambda call: _arithmetic(call, "add", "add"),
    "mul": lambda call: _arithmetic(call, "multiply", "mul"),
    "copy": _copy,
}
