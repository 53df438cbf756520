"""What every family of the matrix products and conv2d asks of a workload."""

from typing import Any

from tvmops.ops import OPERATORS
from tvmops.ops.operator import Operand
from tvmops.ops.products import Gemm, Product, ProductOperator
from tvmops.schedules.strided_operands import OperandStrides, layout_workspaces
from tvmops.workload import Workload

MATRIX_PRODUCTS = ("dot", "batch_dot", "dense", "addmm")
PRODUCTS = (*MATRIX_PRODUCTS, "conv2d")


def product_of(workload: Workload) -> Product[Any]:
    return _operator_of(workload).definition(workload)


def sizes_of(workload: Workload) -> Any:
    return _operator_of(workload).sizes(workload)


def gemm_of(workload: Workload) -> Gemm:
    return product_of(workload).gemm(sizes_of(workload))


def strides_of(workload: Workload) -> OperandStrides:
    strides: OperandStrides = workload.get("strides")
    return strides


def layouts_of(workload: Workload) -> tuple[Operand, ...]:
    """The workspaces that tell a kernel the strides, if the operands have any."""
    operands = product_of(workload).operands(sizes_of(workload))
    return layout_workspaces(operands, strides_of(workload))


def is_depthwise(workload: Workload) -> bool:
    """One filter for each channel, which leaves nothing to multiply as matrices."""
    groups = workload.get("groups", 1)
    return bool(groups > 1 and workload.shapes[1][:2] == (groups, 1))


def _operator_of(workload: Workload) -> ProductOperator:
    operator = OPERATORS[workload.operator]
    assert isinstance(operator, ProductOperator)
    return operator
