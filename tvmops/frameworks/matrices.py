"""Products through a framework's plain one, for frameworks whose views cost nothing."""

from tvmops.frameworks.framework import Array, Call, Runner
from tvmops.ops.dot import DOT


def dot_of_matrices(call: Call, multiply: Runner) -> Runner:
    assert call.workload
    a_shape, b_shape = call.workload.shapes
    gemm, layout = DOT.sizes(call.workload), DOT.definition(call.workload)
    are_matrices = call.shapes == call.workload.shapes

    def multiply_views(a: Array, b: Array, out: Array = None) -> Array:
        if a.ndim != 2:
            a = a.reshape(a_shape)
        if b.ndim != 2:
            b = b.reshape(b_shape)
        a, b = a.T if layout.transpose_a else a, b.T if layout.transpose_b else b
        if out is not None:
            multiply(a, b, out=out.reshape(gemm.m, gemm.n))
            return out
        return multiply(a, b) if are_matrices else multiply(a, b).reshape(call.result_shape)

    return multiply if are_matrices and not call.workload.options else multiply_views


def product_of_stacks(call: Call, multiply: Runner) -> Runner:
    flip_a, flip_b = call.options["transpose_a"], call.options["transpose_b"]

    def multiply_views(a: Array, b: Array) -> Array:
        return multiply(a.swapaxes(-1, -2) if flip_a else a, b.swapaxes(-1, -2) if flip_b else b)

    return multiply_views if flip_a or flip_b else multiply
