"""Each operator in NumPy's own functions."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from tvmops.frontends.framework import Array, Arrays, Call, Runner
from tvmops.frontends.matrices import dot_of_matrices, product_of_stacks
from tvmops.ops.activations import ACTIVATIONS
from tvmops.ops.conv2d import CONV2D
from tvmops.ops.lines import LineOperator


def native(call: Call) -> Runner:
    return OWN.get(call.operator.name, _conv2d if call.operator is CONV2D else _by_formula)(call)


def _batch_dot(call: Call) -> Runner:
    def multiply(a: Array, b: Array) -> Array:
        result = np.matmul(a, b, order="C")
        return result.astype(a.dtype) if call.dtype == "bfloat16" else result

    return product_of_stacks(call, multiply)


def _dense(call: Call) -> Runner:
    from tvmops.ops.lines_reference import NumpyMath

    assert call.workload
    matrix, activation = call.workload.shapes[0], call.options["activation"]

    def run(x: Array, weight: Array, bias: Array = None) -> Array:
        result = np.dot(x.reshape(matrix), weight.T).reshape(call.result_shape)
        if bias is not None:
            result += bias
        if activation is None:
            return result
        wide = result.astype("float32") if result.itemsize < 4 else result
        with np.errstate(all="ignore"):
            activated = ACTIVATIONS[activation].value(NumpyMath(), wide)
        return activated.astype(_real_dtype(call), copy=False)

    return run


def _conv2d(call: Call) -> Runner:
    assert call.workload
    conv = replace(CONV2D.definition(call.workload), dtype=_real_dtype(call))
    sizes = CONV2D.sizes(call.workload)

    def run(*arrays: Array) -> Array:
        from tvmops.ops.convolution_reference import evaluate

        return evaluate(conv, sizes, *_unmasked(call, arrays)).reshape(call.result_shape)

    return run


def _sum(call: Call) -> Runner:
    axis = call.options["axis"]
    if call.dtype in ("float16", "bfloat16"):
        return lambda x: x.sum(axis, np.float32).astype(call.dtype, order="C")
    if call.order == "other":
        return lambda x: np.asanyarray(x.sum(axis), order="C")
    return lambda x: x.sum(axis)


def _by_formula(call: Call) -> Runner:
    assert isinstance(call.operator, LineOperator)
    assert call.workload
    lines, scalars = call.operator.lines(call.workload), call.operator.scalars(call.options)
    lines = replace(lines, dtype=_real_dtype(call))

    def run(*arrays: Array) -> Array:
        from tvmops.ops.lines_reference import evaluate

        inputs = dict(zip(call.names, _unmasked(call, arrays), strict=True))
        return evaluate(lines, inputs, *scalars).reshape(call.result_shape)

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


OWN: dict[str, Callable[[Call], Runner]] = {
    "dot": lambda call: dot_of_matrices(call, np.dot),
    "batch_dot": _batch_dot,
    "dense": _dense,
    "addmm": lambda call: lambda a, b, bias: np.dot(a, b) + bias,
    "add": lambda call: np.add,
    "mul": lambda call: np.multiply,
    "copy": lambda call: lambda x: x.copy("K"),
    "sum": _sum,
}
