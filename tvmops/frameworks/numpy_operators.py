"""Each operator in NumPy's own functions."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from tvmops.frameworks.framework import Array, Call, Runner
from tvmops.frameworks.matrices import dot_of_matrices
from tvmops.ops.lines import LineOperator


def native(call: Call) -> Runner:
    return OWN.get(call.operator.name, _by_formula)(call)


def _sum(call: Call) -> Runner:
    axis = call.options["axis"]
    if call.dtype in ("float16", "bfloat16"):
        return lambda x: x.sum(axis, np.float32).astype(call.dtype, order="C")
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

        if any(isinstance(array, np.ma.MaskedArray) for array in arrays):
            raise TypeError(f"{call.operator.name} does not take masked arrays")
        inputs = dict(zip(call.names, map(np.ascontiguousarray, arrays), strict=True))
        return evaluate(lines, inputs, *scalars).reshape(call.result_shape)

    return run


OWN: dict[str, Callable[[Call], Runner]] = {
    "dot": lambda call: dot_of_matrices(call, np.dot),
    "add": lambda call: np.add,
    "mul": lambda call: np.multiply,
    "copy": lambda call: lambda x: x.copy("K"),
    "sum": _sum,
}
