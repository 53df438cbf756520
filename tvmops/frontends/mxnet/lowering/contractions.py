"""MXNet's GEMMs and convolution."""

import functools
import math

from tvmops.frontends.hook import Declined
from tvmops.frontends.mxnet import builds
from tvmops.frontends.mxnet.lowering.replacement import OUT, Replacement, Signature
from tvmops.frontends.mxnet.opponents import CONVOLUTION_GRADIENT, DENSE_GRADIENT, NUMPY_DOT
from tvmops.ops import conv2d_gradients, gemm_gradients
from tvmops.ops.batch_dot import BATCH_DOT
from tvmops.ops.contraction import GemmOperator, Transposes
from tvmops.ops.conv2d import CONV2D, Conv2dOptions, ConvGeometry
from tvmops.ops.dense import DENSE, DenseOptions
from tvmops.ops.dot import DOT
from tvmops.ops.operator import Workload
from tvmops.ops.options import ImageLayout, Options
from tvmops.runtime.routing import KernelCall, Lowered

_LAYOUTS: dict[int, ImageLayout] = {0: "NCHW", 1: "NHWC"}
# A comparison does not see what the layers round a kernel then lose, which is more than it wins.
IN_ONEDNN = "MXNet's layers on a CPU are faster in oneDNN's layouts, which a kernel would leave"


def dot(call: Signature, transpose_a: int, transpose_b: int) -> Lowered:
    return _gemm(call, DOT, Transposes(bool(transpose_a), bool(transpose_b)), tf32=False)


def batch_dot(call: Signature, transpose_a: int, transpose_b: int) -> Lowered:
    transposes = Transposes(bool(transpose_a), bool(transpose_b))
    return _gemm(call, BATCH_DOT, transposes, builds.uses_tf32(BATCH_DOT))


def numpy_dot(call: Signature) -> Lowered:
    if len(call.shapes[1]) > 2:
        raise Declined("it sums over an inner axis")
    opponent = NUMPY_DOT if call.on_gpu and call.dtype == "float32" else ""
    return _whole(_gemm(call, DOT, Transposes(), builds.uses_tf32(DENSE), opponent))


def matmul(call: Signature) -> Lowered:
    tf32 = call.on_gpu and call.dtype == "float32" and builds.uses_tf32(BATCH_DOT)
    if len(call.shapes[1]) > 2:
        return _whole(_gemm(call, BATCH_DOT, Transposes(), tf32))
    return _whole(_gemm(call, DOT, Transposes(), tf32, NUMPY_DOT if tf32 else ""))


def fully_connected(call: Signature, no_bias: int) -> Lowered:
    x, weight = call.shapes
    workload = DENSE.workload(
        ((math.prod(x) // weight[1], weight[1]), weight), call.dtype, DenseOptions(not no_bias)
    )
    has_operator, tf32 = call.on_gpu or call.dtype != "float16", builds.uses_tf32(DENSE)
    if not call.is_backward:
        arrays = {"a": 0, "b": 1, "bias": 2, "y": OUT}
        return Lowered([[KernelCall(workload, arrays, tf32=tf32)]], has_operator)
    dx, dweight = _gradients(workload, tf32, DENSE_GRADIENT)
    dbias = None if no_bias else _bias_gradient(call, gemm_gradients.of_bias(workload))
    return Lowered(_layer_gradients(call, dx, dweight, dbias), has_operator)


def convolution(call: Signature, no_bias: int, groups: int, layout: int, *pairs: int) -> Lowered:
    if layout not in _LAYOUTS:
        raise Declined("it is no plain conv2d")
    stride, padding, dilation = zip(pairs[::2], pairs[1::2], strict=True)
    geometry = stride, padding, dilation, groups, _LAYOUTS[layout]
    has_operator = call.on_gpu or call.dtype != "float16"
    obstacle = IN_ONEDNN if builds.HAS_ONEDNN and not call.on_gpu else ""
    kernel = functools.partial(KernelCall, obstacle=obstacle, tf32=builds.uses_tf32(CONV2D))
    if not call.is_backward:
        options = Conv2dOptions(*geometry, bias=not no_bias)
        workload = CONV2D.workload(call.shapes, call.dtype, options)
        arrays = {"x": 0, "weight": 1, "bias": 2, "y": OUT}
        return Lowered([[kernel(workload, arrays)]], has_operator)
    *products, summed = conv2d_gradients.of_arrays(call.shapes, call.dtype, ConvGeometry(*geometry))
    arrays = {"dy": 0, "x": 1, "weight": 2, "dx": OUT, "dweight": OUT + 1}
    dx, dweight = (kernel(each, arrays, output=y) for y, each in enumerate(products, OUT))
    dbias = None if no_bias else _bias_gradient(call, summed)._replace(obstacle=obstacle)
    return Lowered(_layer_gradients(call, dx, dweight, dbias), has_operator)


def _bias_gradient(call: Signature, summed: Workload) -> KernelCall:
    """A GPU sums a matrix with FullyConnected's kernel, even in a channels-last convolution."""
    layer = DENSE_GRADIENT if len(summed.shapes[0]) <= 2 else CONVOLUTION_GRADIENT
    return KernelCall(summed, {"x": 0, "y": OUT + 2}, opponent=layer * call.on_gpu, output=OUT + 2)


def _layer_gradients(
    call: Signature, dx: KernelCall, dweight: KernelCall, dbias: KernelCall | None
) -> list[list[KernelCall]]:
    if not dbias:
        return [[dweight], [dx]]
    # oneDNN computes those of the weight and the bias together.
    return [[dbias], [dweight], [dx]] if call.on_gpu else [[dweight, dbias], [dx]]


def _gemm(
    call: Signature, operator: GemmOperator, options: Options, tf32: bool, opponent: str = ""
) -> Lowered:
    workload = operator.workload(call.shapes, call.dtype, options)
    has_operator = builds.has_operator(operator, call.dtype, call.on_gpu)
    if call.is_backward:
        gradients = _gradients(workload, tf32, opponent)
        return Lowered([[each] for each in gradients[::-1]], has_operator)
    kernel = KernelCall(workload, {"a": 0, "b": 1, "y": OUT}, opponent=opponent, tf32=tf32)
    return Lowered([[kernel]], has_operator)


def _gradients(workload: Workload, tf32: bool, opponent: str) -> list[KernelCall]:
    """Of both operands, from the inputs dy and those two."""
    place = ("dy", "a", "b").index
    kernel = functools.partial(KernelCall, opponent=opponent, tf32=tf32)
    return [
        kernel(own, {"a": place(a), "b": place(b), "y": y}, output=y)
        for y, (own, a, b) in enumerate(gemm_gradients.of_operands(workload), OUT)
    ]


def _whole(lowered: Lowered) -> Lowered:
    """For an operator that computes all of its outputs even if only some are asked for."""
    lowered.groups = [[kernel for group in lowered.groups for kernel in group]]
    return lowered


_NUMPY_DOT = "_np_dot" if builds.IS_VERSION_1 else "_npi_dot"
OPERATORS = [
    Replacement("dot", "_backward_dot", dot, "dot"),
    Replacement("batch_dot", None, batch_dot, "dot"),
    Replacement(_NUMPY_DOT, f"_backward{_NUMPY_DOT}", numpy_dot),
    Replacement("_npi_matmul", "_backward_np_matmul", matmul),
    Replacement("FullyConnected", "_backward_FullyConnected", fully_connected, "fully_connected"),
    Replacement("Convolution", "_backward_Convolution", convolution, "convolution"),
]
