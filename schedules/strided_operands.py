"""How a GEMM kernel learns its operands' strides at run time. Nothing here imports TVM.

A launch describes an array only by its shape. So a strided operand is declared as the vector that
it spans, and a workspace of no bytes has its sizes and strides for a shape.
"""

from collections.abc import Callable, Sequence
from typing import Any

from tvmops.ops.operator import Operand
from tvmops.ops.strides import Strides

#: Of A and B; None if both are compact.
OperandStrides = tuple[Strides, Strides] | None


def stride_symbols(variable: Callable[[str], Any]) -> tuple[Strides, Strides]:
    a, b = (Strides(variable(f"{name}_batch_stride"), variable(f"ld{name}")) for name in "ab")
    return a, b


def layout_workspaces(operands: Sequence[Operand], strides: OperandStrides) -> tuple[Operand, ...]:
    """From the GEMM's compact operands. They follow a family's other workspaces."""
    return tuple(
        Operand(f"{each.name}_layout", (0, *each.shape[1:], *own), each.dtype)
        for each, own in zip(operands, strides or (), strict=False)
    )


def kernel_arguments(
    operands: Sequence[Operand],
    workspaces: Sequence[Operand],
    strides: OperandStrides,
    variable: Callable[[str], Any],
) -> list[Operand]:
    views = operands[:2] if strides else ()
    spans = [each._replace(shape=(variable(f"{each.name}_span"),)) for each in views]
    return [*spans, *operands[len(spans) :], *workspaces, *layout_workspaces(operands, strides)]
