"""addmm: a matrix product plus a bias for each column. Only PyTorch's patched `addmm` calls it."""

from tvmops.errors import InputError
from tvmops.ops.matrices import GemmLayout, MatrixOperator
from tvmops.ops.options import read_switch
from tvmops.ops.products import epilogue_words
from tvmops.workload import Options, Shape, Workload


class Addmm(MatrixOperator):
    name = "addmm"
    optional = options = ("bias",)
    readers = {"bias": read_switch}

    def workload(self, shapes: tuple[Shape, ...], dtype: str, options: Options) -> Workload:
        a, b = shapes[:2]
        if len(a) != 2 or len(b) != 2:
            raise self.misfit("needs two matrices, but", shapes)
        if options.get("bias") is False:
            raise InputError("addmm always has a bias; without one it is dot")
        self.require_equal_depth(a[1], b[0], shapes, options)
        return Workload(self.name, (a, b), dtype, epilogue_words(shapes, {"bias": True}, b[1]))

    def result_shape(self, shapes: tuple[Shape, ...], options: Options) -> Shape:
        return shapes[0][0], shapes[1][1]

    def definition(self, workload: Workload) -> GemmLayout:
        return GemmLayout(workload.dtype, True, None, transpose_a=False, transpose_b=False)


ADDMM = Addmm()
