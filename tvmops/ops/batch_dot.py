"""batch_dot: the product of each pair of matrices in two stacks."""

import math

from tvmops.ops.matrices import TRANSPOSES, MatrixOperator
from tvmops.ops.options import switches
from tvmops.workload import Options, Shape, Workload


class BatchDot(MatrixOperator):
    name = "batch_dot"

    def workload(self, shapes: tuple[Shape, ...], dtype: str, options: Options) -> Workload:
        a, b = shapes
        if len(a) < 3 or a[:-2] != b[:-2]:
            raise self.misfit("needs two stacks of matrices with equal leading axes, but", shapes)
        _, k, b_k, _ = _matrix_sizes(shapes, options)
        self.require_equal_depth(k, b_k, shapes, options)
        stacks = tuple((math.prod(shape[:-2]), *shape[-2:]) for shape in shapes)
        return Workload(self.name, stacks, dtype, switches(options, *TRANSPOSES))

    def result_shape(self, shapes: tuple[Shape, ...], options: Options) -> Shape:
        m, _, _, n = _matrix_sizes(shapes, options)
        return *shapes[0][:-2], m, n


def _matrix_sizes(shapes: tuple[Shape, ...], options: Options) -> Shape:
    """The rows and columns of a's matrices and of b's, after the transposes."""
    a, b = (
        shape[:-3:-1] if options.get(flag) else shape[-2:]
        for shape, flag in zip(shapes, TRANSPOSES, strict=True)
    )
    return a + b


BATCH_DOT = BatchDot()
