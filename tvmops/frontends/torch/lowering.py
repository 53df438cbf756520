"""ATen's operators as problems. Each function has the parameters of the operator of its name.

An array's position is that of its argument. The results follow the last.
"""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from tvmops.frontends.hook import Declined
from tvmops.frontends.torch.tensors import DTYPES, Tensor, layout_of
from tvmops.ops.addmm import ADDMM
from tvmops.ops.batch_dot import BATCH_DOT
from tvmops.ops.conv2d import CONV2D
from tvmops.ops.dense import DENSE
from tvmops.ops.dot import DOT
from tvmops.ops.groupnorm import GROUPNORM
from tvmops.ops.layernorm import LAYERNORM
from tvmops.ops.matrices import MatrixOperator
from tvmops.ops.normalisation import Normalisation
from tvmops.ops.softmax import SOFTMAX
from tvmops.ops.sum import SUM
from tvmops.runtime.routing import Lowered, Problem
from tvmops.runtime.table import Layout
from tvmops.workload import ITEM_BYTES, Options, Shape

_WRONG_RANK = "an operand has the wrong number of axes"
_GAPS = "the kernel needs arrays whose rows or columns are contiguous"
_OTHER_ALIGNMENT = "its rows are padded to another alignment than was timed"


class Stored(NamedTuple):
    """A stack of matrices as it lies in memory."""

    shape: Shape
    is_transposed: bool
    strides: tuple[int, int]  # from matrix to matrix, and from row to row


def mm(a: Tensor, b: Tensor, y: int = 2) -> Lowered:
    _require(len(a.shape) == len(b.shape) == 2, _WRONG_RANK)
    return _gemm(DOT, a, b, None, y, (a.shape[0], b.shape[1]))


def bmm(a: Tensor, b: Tensor, y: int = 2) -> Lowered:
    _require(len(a.shape) == len(b.shape) == 3, _WRONG_RANK)
    return _gemm(BATCH_DOT, a, b, None, y, (*a.shape[:2], b.shape[2]))


def mv(a: Tensor, vector: Tensor) -> Lowered:
    _require((len(a.shape), len(vector.shape)) == (2, 1), _WRONG_RANK)
    return _gemm(DOT, a, vector.with_axis(1), None, 2, a.shape[:1])


def dot(a: Tensor, b: Tensor) -> Lowered:
    _require(len(a.shape) == len(b.shape) == 1, _WRONG_RANK)
    return _gemm(DOT, a.with_axis(0), b.with_axis(1), None, 2, ())


def addmm(bias: Tensor, a: Tensor, b: Tensor, beta: float, alpha: float, y: int = 5) -> Lowered:
    _require(len(a.shape) == len(b.shape) == 2, _WRONG_RANK)
    m, n = shape = a.shape[0], b.shape[1]
    is_row = bias.shape in ((n,), (1, n)) or (bias.shape == (m, n) and bias.strides[0] == 0)
    is_contiguous = is_row and (n == 1 or bias.strides[-1] == 1)
    _require(beta == alpha == 1 and is_contiguous, "only a vector is added, and unscaled")
    return _gemm(ADDMM, a, b, bias, y, shape)


def convolution(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Shape,
    padding: Shape,
    dilation: Shape,
    transposed: int,
    output_padding: Shape,
    groups: int,
    benchmark: int,
    deterministic: int,
    cudnn_enabled: int,
    allow_tf32: int,
) -> Lowered:
    _require(not transposed and len(x.shape) == len(weight.shape) == 4, "it is no plain conv2d")
    pairs = {"stride": stride, "padding": padding, "dilation": dilation}
    is_last = x.is_channels_last or weight.is_channels_last
    if is_last and x.is_cuda:
        _require(bool(cudnn_enabled), "the result's memory format is in doubt")
    options: Options = {name: pair[0] if len(pair) == 1 else pair for name, pair in pairs.items()}
    options = {
        **options,
        "bias": bool(bias),
        "groups": groups,
        "layout": "NCHW",
        "channels_last": is_last,
    }
    given = _named(x=x, weight=weight, bias=bias)
    shapes = tuple(each.shape for each in given.values())
    CONV2D.check(options)
    workload = CONV2D.workload(shapes, x.dtype, options)
    result = layout_of(CONV2D.result_shape(shapes, options), x.dtype, is_last)
    return _one(Problem(workload, _positions(given, y=13)), given, [result], is_last)


def softmax(x: Tensor, dim: int, half_to_float: int, y: int = 3) -> Lowered:
    _require(not half_to_float, "it changes the dtype")
    workload = SOFTMAX.workload((x.shape,), x.dtype, {"axis": dim})
    return _one(Problem(workload, {"x": 0, "y": y}), {"x": x}, [layout_of(x.shape, x.dtype)])


def softmax_backward(dy: Tensor, y: Tensor, dim: int, input_dtype: int, dx: int = 4) -> Lowered:
    _require(DTYPES.get(input_dtype) == y.dtype and dy.shape == y.shape, "it changes the dtype")
    workload = SOFTMAX.workload((y.shape,), y.dtype, {"axis": dim, "backward": True})
    given = {"dy": dy, "y": y}
    return _one(Problem(workload, _positions(given, dx=dx)), given, [layout_of(y.shape, y.dtype)])


def layer_norm(
    x: Tensor, shape: Shape, gamma: Tensor | None, beta: Tensor | None, eps: float
) -> Lowered:
    given, rows = _named(x=x, gamma=gamma, beta=beta), _rows_of(x, shape, gamma, beta)
    options = {"gamma": bool(gamma), "beta": bool(beta), "eps": eps}
    saved = (*rows, *[1] * len(shape))
    return _normalise(LAYERNORM, (*rows, math.prod(shape)), options, given, saved, first_result=5)


def layer_norm_backward(
    dy: Tensor,
    x: Tensor,
    shape: Shape,
    mean: Tensor,
    rstd: Tensor,
    gamma: Tensor | None,
    beta: Tensor | None,
    needed: Shape,
) -> Lowered:
    rows = _rows_of(x, shape, gamma, beta)
    options = {"gamma": bool(gamma), "beta": bool(beta)}
    given = _named(x=x, dy=dy, gamma=gamma, beta=beta)
    lines = (*rows, math.prod(shape))
    return _differentiate(LAYERNORM, lines, options, given, mean, rstd, shape, needed, 8)


def group_norm(
    x: Tensor,
    gamma: Tensor | None,
    beta: Tensor | None,
    n: int,
    c: int,
    hw: int,
    groups: int,
    eps: float,
) -> Lowered:
    options = _group_norm_options(x, n, c, hw, groups, gamma, beta)
    options |= {"gamma": bool(gamma), "beta": bool(beta), "eps": eps}
    return _normalise(
        GROUPNORM, x.shape, options, _named(x=x, gamma=gamma, beta=beta), (n, groups), 8
    )


def group_norm_backward(
    dy: Tensor,
    x: Tensor,
    mean: Tensor,
    rstd: Tensor,
    gamma: Tensor | None,
    n: int,
    c: int,
    hw: int,
    groups: int,
    needed: Shape,
) -> Lowered:
    options = _group_norm_options(x, n, c, hw, groups, gamma)
    options |= {"gamma": bool(gamma), "beta": bool(gamma or needed[2])}  # it is not told of beta
    given = _named(x=x, dy=dy, gamma=gamma)
    return _differentiate(GROUPNORM, x.shape, options, given, mean, rstd, (c,), needed, 10)


def bias_gradient(dy: Tensor, dim: Shape | None, keepdim: int, dtype: int | None) -> Lowered:
    """Of all the sums in a backward pass, only those down a matrix are served, or counted."""
    is_plain = len(dy.shape) == 2 and dy.is_contiguous and dtype is None
    _require(is_plain and dim == (0,), "")
    result = layout_of((1, dy.shape[1]) if keepdim else dy.shape[1:], dy.dtype)
    workload = SUM.workload((dy.shape,), dy.dtype, {"axis": 0})
    return _one(Problem(workload, {"x": 0, "y": 4}), {"x": dy}, [result])


def _into(lower: Callable[..., Lowered]) -> Callable[..., Lowered]:
    """The operator's `out` form."""

    def lower_into(*arguments: Any) -> Lowered:
        *others, out = arguments
        lowered = lower(*others, out.position)
        fits = lowered.results == [layout_of(out.shape, out.dtype)] and out.is_contiguous
        _require(fits, "out has another shape, dtype or layout than a new result")
        return replace(lowered, results=())

    return lower_into


#: By their names and overloads. The `out` forms of the others call their plain ones.
OPERATORS: dict[str, Callable[..., Lowered]] = {
    "mm": mm,
    "mm.out": _into(mm),
    "bmm": bmm,
    "bmm.out": _into(bmm),
    "addmm": addmm,
    "addmm.out": _into(addmm),
    "mv": mv,
    "dot": dot,
    "_convolution": convolution,  # which `convolution` calls, and a trace records
    "_softmax": softmax,
    "_softmax.out": _into(softmax),
    "_softmax_backward_data": softmax_backward,
    "_softmax_backward_data.out": _into(softmax_backward),
    "native_layer_norm": layer_norm,
    "native_layer_norm_backward": layer_norm_backward,
    "native_group_norm": group_norm,
    "native_group_norm_backward": group_norm_backward,
    "sum.dim_IntList": bias_gradient,
}
ONLY_IN_BACKWARD = {"sum.dim_IntList"}


@functools.cache
def saved_dtype(operator: Normalisation, dtype: str, is_cuda: bool) -> str:
    """That of PyTorch's mean and rstd, which depends on the device and on its version."""
    if dtype not in ITEM_BYTES:
        return dtype
    x = torch.empty(1, 2, dtype=getattr(torch, dtype), device="cuda" if is_cuda else "cpu")
    if operator is LAYERNORM:
        _, mean, _ = torch.native_layer_norm(x, [2], None, None, 1)
    else:
        _, mean, _ = torch.native_group_norm(x, None, None, 1, 2, 1, 1, 1)
    return str(mean.dtype).removeprefix("torch.")


def _gemm(
    operator: MatrixOperator, a: Tensor, b: Tensor, bias: Tensor | None, y: int, shape: Shape
) -> Lowered:
    copies = {}

    def stored(tensor: Tensor, may_transpose: bool) -> Stored:
        found = _as_stored(tensor, may_transpose)
        if not found:
            copies[tensor.position] = layout_of(tensor.own_shape, tensor.dtype)
        return found or Stored(tensor.shape, False, _compact(tensor.shape))

    left, right = stored(a, may_transpose=not bias), stored(b, may_transpose=True)
    operator = DENSE if bias and right.is_transposed else operator
    options = {"transpose_a": left.is_transposed, "transpose_b": right.is_transposed}
    workload = operator.workload(
        (left.shape, right.shape), a.dtype, {"bias": True} if bias else options
    )
    given = dict(zip(operator.required, (a, b), strict=True)) | _named(bias=bias)
    _require_one_dtype(given)

    variant, obstacle = None, _GAPS if copies else ""
    if any(each.strides != _compact(each.shape) for each in (left, right)):
        variant = operator.strided(workload, left.strides, right.strides)
        if a.is_cuda and any(
            _is_aligned(each.strides, a) != _is_aligned(each.shape[-1:], a)
            for each in (left, right)
        ):
            obstacle = _OTHER_ALIGNMENT
    problem = Problem(workload, _positions(given, y=y), variant=variant, obstacle=obstacle)
    return Lowered([[problem]], results=[layout_of(shape, a.dtype)], copies=copies)


def _as_stored(tensor: Tensor, may_transpose: bool) -> Stored | None:
    """With no padding, if it can be read so. An axis of one element may have any stride."""
    (*stack, rows, columns), (*apart, down, across) = tensor.shape, tensor.strides
    padded = None
    for is_transposed, (height, width), (pitch, step) in [
        (False, (rows, columns), (down, across)),
        (True, (columns, rows), (across, down)),
    ][: 1 + may_transpose]:
        pitch = width if height == 1 else pitch
        if (step == 1 or width == 1) and pitch >= width:
            batch_stride = apart[0] if stack and stack[0] > 1 else height * pitch
            found = Stored((*stack, height, width), is_transposed, (batch_stride, pitch))
            if found.strides == _compact(found.shape):
                return found
            padded = padded or found
    return padded


def _compact(shape: Shape) -> tuple[int, int]:
    return shape[-2] * shape[-1], shape[-1]


def _is_aligned(strides: Sequence[int], tensor: Tensor) -> bool:
    return all(stride * ITEM_BYTES.get(tensor.dtype, 1) % 16 == 0 for stride in strides)


def _rows_of(x: Tensor, shape: Shape, *parameters: Tensor | None) -> Shape:
    shapes = [x.shape[-len(shape) :], *(each.shape for each in parameters if each)]
    _require(bool(shape) and all(each == shape for each in shapes), "normalized_shape does not fit")
    return x.shape[: -len(shape)]


def _group_norm_options(
    x: Tensor, n: int, c: int, hw: int, groups: int, *parameters: Tensor | None
) -> dict[str, Any]:
    fits = x.shape[:2] == (n, c) and math.prod(x.shape[2:]) == hw
    _require(
        fits and all(each.shape == (c,) for each in parameters if each), "the sizes do not fit"
    )
    return {"num_groups": groups, "channels_last": x.is_channels_last}


def _normalise(
    operator: Normalisation,
    shape: Shape,
    options: Options,
    given: dict[str, Tensor],
    saved: Shape,
    first_result: int,
) -> Lowered:
    x, is_last = given["x"], options.get("channels_last", False)
    operator.check(options)
    workload, dtype = (
        operator.workload((shape,), x.dtype, options),
        saved_dtype(operator, x.dtype, x.is_cuda),
    )
    arrays = _positions(given, y=first_result, mean=first_result + 1, spread=first_result + 2)
    problem = Problem(workload, arrays, options, operator.saving(workload, "rstd", dtype))
    return _one(
        problem,
        given,
        [layout_of(x.shape, x.dtype, is_last), *[layout_of(saved, dtype)] * 2],
        is_last,
    )


def _differentiate(
    operator: Normalisation,
    shape: Shape,
    options: Options,
    given: dict[str, Tensor],
    mean: Tensor,
    rstd: Tensor,
    parameter_shape: Shape,
    needed: Shape,
    first_result: int,
) -> Lowered:
    x, is_last = given["x"], options.get("channels_last", False)
    workload = operator.workload((shape,), x.dtype, {**options, "backward": True})
    geometry = operator.geometry(workload)
    assert geometry
    size = geometry.outer * geometry.groups
    are_saved = all(each.is_contiguous and math.prod(each.shape) == size for each in (mean, rstd))
    can_give = all(
        options[name] or not is_needed
        for name, is_needed in zip(operator.optional, needed[1:], strict=True)
    )
    fits = given["dy"].shape == x.shape and mean.dtype == rstd.dtype == saved_dtype(
        operator, x.dtype, x.is_cuda
    )
    _require(are_saved and can_give and fits and any(needed), "its arguments are unusual")

    layouts = [layout_of(x.shape, x.dtype, is_last), *[layout_of(parameter_shape, x.dtype)] * 2]
    results = [
        layout if is_needed else None for layout, is_needed in zip(layouts, needed, strict=True)
    ]
    outputs = {name: first_result + number for number, name in enumerate(["dx", "dgamma", "dbeta"])}
    arrays = _positions(given, mean=mean.position, spread=rstd.position, **outputs)
    problem = Problem(workload, arrays, variant=operator.saving(workload, "rstd", mean.dtype))
    return _one(problem, given, results, is_last)


def _one(
    problem: Problem, given: dict[str, Tensor], results: list[Layout | None], is_last: bool = False
) -> Lowered:
    """PyTorch's own kernel would begin with the same copies."""
    _require_one_dtype(given)
    copies = {
        each.position: layout
        for each in given.values()
        if not each.lies_as(layout := layout_of(each.shape, each.dtype, is_last))
    }
    return Lowered([[problem]], results=results, copies=copies)


def _named(**tensors: Tensor | None) -> dict[str, Tensor]:
    return {name: tensor for name, tensor in tensors.items() if tensor}


def _positions(given: dict[str, Tensor], **others: int) -> dict[str, int]:
    return {name: tensor.position for name, tensor in given.items()} | others


def _require_one_dtype(given: dict[str, Tensor]) -> None:
    _require(len({each.dtype for each in given.values()}) == 1, "its arrays have different dtypes")


def _require(condition: bool, complaint: str) -> None:
    if not condition:
        raise Declined(complaint)
