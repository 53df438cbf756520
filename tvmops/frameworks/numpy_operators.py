"""Each operator in NumPy's own functions."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from tvmops.frameworks.framework import Array, Call, Runner
from tvmops.frameworks.matrices import dot_of_matrices
from tvmops.ops.lines import LineOperator


def native(call: Call) -> Runner:
    return OWN.get(call.operator.name, _by_formula)(call)


def _elementwise(call: Call, function: Runner) -> Runner:
    def like_first(*arrays: Array, out: Array = None) -> Array:
        """NumPy would let the other operand's strides have a say."""
        return function(*arrays, out=np.empty_like(arrays[0]) if out is None else out)

    is_model = call.order == "other" and call.shapes[0] == call.result_shape
    return like_first if is_model else function


def _sum(call: Call) -> Runner:
    axis = call.options["axis"]
    if call.dtype in ("float16", "bfloat16"):
        return lambda x: np.add.reduce(x, axis, np.float32).astype(x.dtype, order="C")
    if call.order == "other":
        return lambda x: np.asanyarray(x.sum(axis), order="C")
    return lambda x: x.sum(axis)


def _by_formula(call: Call) -> Runner:
    """For the operators that NumPy lacks."""
    assert isinstance(call.operator, LineOperator)
    assert call.workload
    lines, scalars = call.operator.lines(call.workload), call.operator.scalars(call.options)
    if "float" not in call.dtype:
        if "complex" in call.dtype:
            raise TypeError(f"{call.operator.name} needs real numbers, not {call.dtype}")
        lines = replace(lines, dtype="float64")

    def run(*arrays: Array) -> Array:
        from tvmops.ops.lines_reference import evaluate

        inputs = dict(zip(call.names, map(np.ascontiguousarray, arrays), strict=True))
        return evaluate(lines, inputs, *scalars).reshape(call.result_shape)

    return run


OWN: dict[str, Callable[[Call], Runner]] = {
    "dot": lambda call: dot_of_matrices(call, np.dot),
    "add": lambda call: _elementwise(call, np.add),
    "mul": lambda call: _elementwise(call, np.multiply),
    "copy": lambda call: lambda x: x.copy("K"),
    "sum": _sum,
}
