"""Element-wise problems in float64."""

from tvmops.ir.elementwise import Elementwise
from tvmops.ir.problem import UNFUSED
from tvmops.ir.reference import sampling
from tvmops.ir.reference.sampling import Chunk, Example, Expected
from tvmops.ir.reference.values import Bounded, BoundedMath
from tvmops.ir.tensor import EPSILON

_TO_NEAREST = 0.5 + EPSILON["bfloat16"]  # in roundings; half precision is rounded twice


def example(problem: Elementwise) -> Example:
    inputs = {each.name: sampling.normal(each.spec(problem.shape)) for each in problem.operands}
    inputs |= sampling.draw_fused_inputs(problem, problem.domain)
    views = sampling.broadcast(problem.tensors, inputs, problem.shape)
    outputs = {each.name: Expected.empty(problem.shape) for each in problem.outputs}

    def solve(chunk: Chunk) -> None:
        results = problem.results(BoundedMath(), sampling.exact_in(chunk, views))
        for expected, exact in zip(outputs.values(), results, strict=True):
            if problem.fusion == UNFUSED:  # one operation, whose only error is its rounding
                exact = Bounded(exact.value)
            expected.fill(chunk, exact, problem.dtype, 0 if problem.is_copy else _TO_NEAREST)

    sampling.in_threads(solve, sampling.chunks(problem.shape))
    return Example(inputs, outputs)
