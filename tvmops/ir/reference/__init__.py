"""Problems on NumPy's arrays, in float64: what kernels are verified against."""

import numpy as np

from tvmops.errors import TvmopsError
from tvmops.ir.attention import Attention
from tvmops.ir.convolution import Convolution, DataGradient, WeightGradient
from tvmops.ir.elementwise import Elementwise
from tvmops.ir.gemm import Gemm
from tvmops.ir.problem import UNFUSED, Opaque, Problem
from tvmops.ir.reduction import Reduction
from tvmops.ir.reference import attention, convolution, elementwise, gemm, reduction
from tvmops.ir.reference.sampling import Example


def example(problem: Problem) -> Example:
    found = _example(problem)
    first, *_ = found.outputs.values()
    if problem.fusion != UNFUSED and first.tolerance.size and np.isinf(first.tolerance).all():
        raise TvmopsError("it has no finite result on random inputs, so none can be checked")
    return found


def _example(problem: Problem) -> Example:
    match problem:
        case Gemm():
            return gemm.example(problem)
        case Convolution() | DataGradient():
            return convolution.example(problem)
        case WeightGradient():
            return convolution.wgrad_example(problem)
        case Attention():
            return attention.example(problem)
        case Reduction():
            return reduction.example(problem)
        case Elementwise():
            return elementwise.example(problem)
    assert isinstance(problem, Opaque)
    own: Example = problem.example()
    return own
