"""Running a user's compute definition. This imports TVM, so only workers do it."""

import re
from dataclasses import replace
from typing import Any

import tvm
from tvm import te
from tvm.s_tir.analysis import estimate_tir_flops

from tvmops.custom.operator import CustomOperator, Outline
from tvmops.errors import TvmopsError
from tvmops.ops.operator import MOST_AXES
from tvmops.schedules.metaschedule_kernel import operands_of, rewritten
from tvmops.workload import Workload


def prim_func(operator: CustomOperator, workload: Workload) -> Any:
    """In float64 it is the reference, so the definition's own casts are widened too."""
    if workload.dtype == "float64":
        narrow = prim_func(operator, replace(workload, dtype="float32"))
        return rewritten(narrow, _widened)
    inputs = [
        te.placeholder(shape, dtype, name) for name, shape, dtype in operator.inputs(workload)
    ]
    try:
        result = operator.compute.function(
            *inputs, **{**operator.defaults, **dict(workload.options)}
        )
    except Exception as error:
        cause = f"{type(error).__name__}: {error}"
        raise TvmopsError(f"the definition of {operator.name} raised {cause}") from error
    if not (isinstance(result, te.Tensor) and isinstance(result.op, te.ComputeOp)):
        raise TvmopsError(f"{operator.name} must return one te.compute, not {result!r}")
    if str(result.dtype) != workload.dtype or not 1 <= len(result.shape) <= MOST_AXES:
        raise TvmopsError(
            f"{operator.name} must return {workload.dtype} with 1 to {MOST_AXES} axes, "
            f"not {result.dtype} with {len(result.shape)}"
        )
    return te.create_prim_func([*inputs, result])


def outline(operator: CustomOperator, workload: Workload) -> Outline:
    function = prim_func(operator, workload)
    (result,) = operands_of([function.params[-1]])
    flops = int(estimate_tir_flops(tvm.IRModule({"main": function})))
    return Outline(result.shape, operands_of(function.body.block.alloc_buffers), flops)


def _widened(script: str) -> str:
    """A buffer whose dtype is not spelled is float32."""
    unspelled = r"(T\.sblock_alloc_buffer\(\([0-9, ]*\))\)"
    return re.sub(unspelled, r'\1, "float64")', script).replace("float32", "float64")
