"""Each operator in NumPy's own functions."""

import functools
from collections.abc import Callable
from dataclasses import replace
from operator import methodcaller

import numpy as np

from tvmops.frontends.call import Array, Arrays, Call, Runner
from tvmops.frontends.matrices import batched_gemm, dot_of_matrices
from tvmops.ir.attention import Attention
from tvmops.ir.convolution import Convolution
from tvmops.ir.functions import FUNCTIONS
from tvmops.ir.reduction import Reduction


def native(call: Call) -> Runner:
    by_reference = _BY_REFERENCE.get(call.operator.name, _by_formula)
    return OWN.get(call.operator.name, by_reference)(call)


@functools.cache
def functions() -> dict[str, Runner]:
    from tvmops.ir.numpy_math import NumpyMath

    def on_arrays(function: Runner, *values: Array) -> Array:
        with np.errstate(all="ignore"):
            wide = (
                each.astype("float32") if getattr(each, "itemsize", 4) < 4 else each
                for each in values
            )
            result = function(NumpyMath(), *wide)
        return result.astype(values[0].dtype) if values[0].itemsize < 4 else result

    return {name: functools.partial(on_arrays, each) for name, each in FUNCTIONS.items()}


def _batch_dot(call: Call) -> Runner:
    def multiply(a: Array, b: Array) -> Array:
        result = np.matmul(a, b, order="C")
        return result.astype(a.dtype) if call.dtype == "bfloat16" else result

    return batched_gemm(call, multiply)


def _dense(call: Call) -> Runner:
    assert call.workload
    matrix, activation = call.workload.shapes[0], call.options.activation

    def run(x: Array, weight: Array, bias: Array = None) -> Array:
        result = np.dot(x.reshape(matrix), weight.T).reshape(call.result_shape)
        if bias is not None:
            result += bias
        if activation is None:
            return result
        real = result.astype(_real_dtype(call), copy=False)
        return functions()[activation](real).astype(real.dtype, copy=False)

    return run


def _conv2d(call: Call) -> Runner:
    assert call.workload
    conv = replace(call.workload.problem, dtype=_real_dtype(call))
    assert isinstance(conv, Convolution)

    def run(*arrays: Array) -> Array:
        from tvmops.ir.reference.convolution import evaluate

        return evaluate(conv, *_unmasked(call, arrays)).reshape(call.result_shape)

    return run


def _attention(call: Call) -> Runner:
    assert call.workload
    problem = replace(call.problem(call.workload), dtype=_real_dtype(call))
    assert isinstance(problem, Attention)

    def run(*arrays: Array) -> Array:
        from tvmops.ir.reference.attention import evaluate

        return evaluate(problem, *_unmasked(call, arrays))

    return run


def _over_axes(call: Call) -> Runner:
    axis = call.options.axis
    reduce = functools.partial(methodcaller, call.operator.name, axis)
    plainly, in_float32 = reduce(), reduce(np.float32)
    if call.dtype in ("float16", "bfloat16"):
        return lambda x: in_float32(x).astype(call.dtype, order="C")
    if call.order == "other":
        return lambda x: np.asanyarray(plainly(x), order="C")
    return plainly


def _by_formula(call: Call) -> Runner:
    assert call.workload
    problem = replace(call.workload.called_with(call.options), dtype=_real_dtype(call))
    assert isinstance(problem, Reduction)

    def run(*arrays: Array) -> Array:
        from tvmops.ir.reference.reduction import evaluate

        inputs = dict(zip(call.names, _unmasked(call, arrays), strict=True))
        return evaluate(problem, inputs).reshape(call.result_shape)

    return run


def _real_dtype(call: Call) -> str:
    """Of the result of an operator that NumPy lacks."""
    if "complex" in call.dtype:
        raise TypeError(f"{call.operator.name} needs real numbers, not {call.dtype}")
    return call.dtype if "float" in call.dtype else "float64"


def _unmasked(call: Call, arrays: Arrays) -> list[Array]:
    if any(isinstance(array, np.ma.MaskedArray) for array in arrays):
        raise TypeError(f"{call.operator.name} does not take masked arrays")
    return [np.ascontiguousarray(array) for array in arrays]


_BY_REFERENCE = {"conv2d": _conv2d, "attention": _attention}
OWN: dict[str, Callable[[Call], Runner]] = {
    "dot": lambda call: dot_of_matrices(call, np.dot),
    "batch_dot": _batch_dot,
    "dense": _dense,
    "addmm": lambda call: lambda a, b, bias: np.dot(a, b) + bias,
    "add": lambda call: np.add,
    "mul": lambda call: np.multiply,
    "copy": lambda call: lambda x: x.copy("K"),
    "sum": _over_axes,
    "mean": _over_axes,
}
