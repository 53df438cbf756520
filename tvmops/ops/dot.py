"""dot: the sum over a's last axis and b's first, which is one matrix product at any rank."""

import math

from tvmops.ops.matrices import TRANSPOSES, MatrixOperator
from tvmops.ops.options import switches
from tvmops.workload import Options, Shape, Workload


class Dot(MatrixOperator):
    name = "dot"

    def workload(self, shapes: tuple[Shape, ...], dtype: str, options: Options) -> Workload:
        if not all(shapes):
            raise self.misfit("needs an axis in each operand, but", shapes)
        rows, k, b_k, columns = _split_axes(shapes, options)
        self.require_equal_depth(k, b_k, shapes, options)
        # A contiguous operand of any rank is a matrix in memory, so all ranks share records.
        flags = switches(options, *TRANSPOSES)
        layout = self.definition(Workload(self.name, shapes, dtype, flags))
        matrices = layout.a(math.prod(rows), k), layout.b(k, math.prod(columns))
        return Workload(self.name, matrices, dtype, flags)

    def result_shape(self, shapes: tuple[Shape, ...], options: Options) -> Shape:
        rows, _, _, columns = _split_axes(shapes, options)
        return rows + columns

    def synonym(self, workload: Workload) -> Workload | None:
        is_dense = workload.options == (("transpose_b", True),)
        return Workload("dense", workload.shapes, workload.dtype) if is_dense else None


def _split_axes(shapes: tuple[Shape, ...], options: Options) -> tuple[Shape, int, int, Shape]:
    """a's kept axes, a's summed axis, b's summed axis and b's kept axes."""
    a, b = shapes
    rows, a_k = (a[1:], a[0]) if options.get("transpose_a") else (a[:-1], a[-1])
    columns, b_k = (b[:-1], b[-1]) if options.get("transpose_b") else (b[1:], b[0])
    return rows, a_k, b_k, columns


DOT = Dot()
