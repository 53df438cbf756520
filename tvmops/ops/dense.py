"""dense: x by the transpose of a weight, with a fused bias and activation."""

import math

from tvmops.ops.matrices import GemmLayout, MatrixOperator
from tvmops.ops.options import read_switch, read_word
from tvmops.ops.products import epilogue_words
from tvmops.workload import Options, Shape, Workload


class Dense(MatrixOperator):
    name = "dense"
    required, optional = ("x", "weight"), ("bias",)
    options = ("bias", "activation")
    readers = {"bias": read_switch, "activation": read_word}

    def workload(self, shapes: tuple[Shape, ...], dtype: str, options: Options) -> Workload:
        x, weight = shapes[:2]
        if not x or len(weight) != 2:
            raise self.misfit("needs an axis in x and two in weight, but", shapes)
        self.require_equal_depth(x[-1], weight[1], shapes, options)
        words = epilogue_words(shapes, options, weight[0])
        return Workload(self.name, ((math.prod(x[:-1]), x[-1]), weight), dtype, words)

    def result_shape(self, shapes: tuple[Shape, ...], options: Options) -> Shape:
        return *shapes[0][:-1], shapes[1][0]

    def synonym(self, workload: Workload) -> Workload | None:
        if workload.options:
            return None
        return Workload("dot", workload.shapes, workload.dtype, (("transpose_b", True),))

    def definition(self, workload: Workload) -> GemmLayout:
        epilogue = workload.get("bias", False), workload.get("activation")
        return GemmLayout(workload.dtype, *epilogue, transpose_a=False, transpose_b=True)


DENSE = Dense()
