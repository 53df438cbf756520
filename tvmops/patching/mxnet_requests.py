"""MXNet's calls in the dispatcher's terms. Each function has the parameters of MXNet's operator.

One that it lacks, such as `out` or `length`, leaves the call to MXNet.
"""

import ast
import functools
import math
from collections.abc import Callable, Mapping
from typing import Any

import mxnet as mx
import numpy as np

from tvmops.errors import InputError
from tvmops.frameworks.framework import Array, Arrays
from tvmops.frameworks.mxnet_operators import GAMMA_IS_PER_GROUP
from tvmops.ops.batch_dot import BATCH_DOT
from tvmops.ops.conv2d import CONV2D
from tvmops.ops.dense import DENSE
from tvmops.ops.dot import DOT
from tvmops.ops.groupnorm import GROUPNORM
from tvmops.ops.layernorm import LAYERNORM
from tvmops.ops.softmax import SOFTMAX
from tvmops.patching.requests import Request
from tvmops.runtime import modes

Translator = Callable[..., Request | str]

#: What has no effect on a result, and what has none at the value that follows it.
_IGNORED = ("name", "workspace", "cudnn_tune", "cudnn_off")
_DEFAULTS = {"forward_stype": "default", "output_mean_var": False, "use_length": False}
_WORDS = {"true": True, "false": False}


def translate(translator: Translator, arguments: Mapping[str, Any], kind: type) -> Request | str:
    """`kind` is the class of array that MXNet's function insists on."""
    given = {}
    for name, text in arguments.items():
        value = read(text) if isinstance(text, str) else text
        if isinstance(value, mx.nd.NDArray):
            if type(value) is not kind:
                return "an array is sparse, or of the other interface"
            given[name] = value
        elif name not in _IGNORED and not _is_unset(name, value):
            given[name] = tuple(value) if isinstance(value, list) else value
    try:
        return translator(**given)
    except (AttributeError, TypeError):  # a parameter is missing, unknown or no array
        return "its arguments are unusual"


def dot(lhs: Array, rhs: Array, transpose_a: bool = False, transpose_b: bool = False) -> Request:
    return Request(DOT, (lhs, rhs), (transpose_a, transpose_b))


def batch_dot(
    lhs: Array, rhs: Array, transpose_a: bool = False, transpose_b: bool = False
) -> Request:
    return Request(BATCH_DOT, (lhs, rhs), (transpose_a, transpose_b))


def numpy_dot(lhs: Array, rhs: Array) -> Request | str:
    return dot(lhs, rhs) if rhs.ndim <= 2 else "it sums over an inner axis"


def matmul(lhs: Array, rhs: Array) -> Request:
    return dot(lhs, rhs) if rhs.ndim <= 2 else batch_dot(lhs, rhs)


def fully_connected(
    data: Array,
    weight: Array,
    num_hidden: int,
    bias: Array = None,
    no_bias: bool = False,
    flatten: bool = True,
) -> Request | str:
    if no_bias != (bias is None):
        return "bias and no_bias disagree"

    def prepare(arrays: Arrays) -> Arrays:
        x, *others = arrays
        _require(weight.shape[:1] == (num_hidden,), "num_hidden does not fit the weight")
        shape = x.shape
        _require(len(shape) > 1 and 0 not in shape, "data is a vector, or empty")
        is_flattened = flatten and len(shape) > 2
        return x.reshape((shape[0], math.prod(shape[1:]))) if is_flattened else x, *others

    arrays = (data, weight) if no_bias else (data, weight, bias)
    return Request(DENSE, arrays, (not no_bias, None), prepare, (num_hidden, flatten))


def convolution(
    data: Array,
    weight: Array,
    kernel: tuple[int, ...],
    num_filter: int,
    bias: Array = None,
    stride: tuple[int, ...] = (),
    dilate: tuple[int, ...] = (),
    pad: tuple[int, ...] = (),
    num_group: int = 1,
    no_bias: bool = False,
    layout: str = "NCHW",
) -> Request | str:
    if no_bias != (bias is None):
        return "bias and no_bias disagree"

    def prepare(arrays: Arrays) -> Arrays:
        filters, *others = weight.shape
        taps = tuple(others[1:] if layout == "NCHW" else others[:-1])
        _require((filters, taps) == (num_filter, kernel), "num_filter or kernel does not fit")
        # A race does not see what the layers round a kernel then lose, which is more than it wins.
        is_in_onednn = data.ctx.device_type != "gpu" and data.dtype == np.float32
        _require(
            not is_in_onednn or modes.current().name == "tuned",
            "MXNet's layers on a CPU are faster in oneDNN's layouts, which a kernel would leave",
        )
        _require(int not in map(type, (stride, pad, dilate)), "a pair is one number")
        return arrays

    arrays = (data, weight) if no_bias else (data, weight, bias)
    options = not no_bias, stride or 1, pad or 0, dilate or 1, num_group, layout, None
    return Request(CONV2D, arrays, options, prepare, (num_filter, kernel))


def softmax(data: Array, axis: int = -1, temperature: float | None = None) -> Request:
    return Request(SOFTMAX, (data,), (axis, temperature))


def layer_norm(
    data: Array, gamma: Array, beta: Array, axis: int = -1, eps: float = 1e-5
) -> Request:
    return Request(LAYERNORM, (data, gamma, beta), (True, True, axis, eps))


def group_norm(
    data: Array, gamma: Array, beta: Array, num_groups: int = 1, eps: float = 1e-5
) -> Request:
    def prepare(arrays: Arrays) -> Arrays:
        x, *parameters = arrays
        _require(x.ndim > 2, "data has too few axes")
        if not GAMMA_IS_PER_GROUP:
            return arrays
        is_per_group = all(each.shape == (num_groups,) for each in parameters)
        _require(is_per_group and 0 < num_groups <= x.shape[1], "num_groups does not fit")
        # The product makes MXNet honour grad_req="add", which its repeat ignores.
        return x, *((each * 1).repeat(x.shape[1] // num_groups) for each in parameters)

    options = num_groups, True, True, eps, "NCHW", None
    return Request(GROUPNORM, (data, gamma, beta), options, prepare)


#: By their names in a graph, each with its name in mx.npx, or for a private one in mx.np.
OPERATORS: dict[str, tuple[Translator, str]] = {
    "dot": (dot, "dot"),
    "batch_dot": (batch_dot, "batch_dot"),
    "FullyConnected": (fully_connected, "fully_connected"),
    "Convolution": (convolution, "convolution"),
    "softmax": (softmax, "softmax"),
    "LayerNorm": (layer_norm, "layer_norm"),
    "GroupNorm": (group_norm, "group_norm"),
    "_np_dot" if mx.__version__.startswith("1.") else "_npi_dot": (numpy_dot, "dot"),
    "_npi_matmul": (matmul, "matmul"),
}


def _is_unset(name: str, value: Any) -> bool:
    return (
        value is None or value is mx.base._Null or (name in _DEFAULTS and value == _DEFAULTS[name])
    )


@functools.lru_cache(4096)  # parsing took as long as MXNet's whole call
def read(text: str) -> Any:
    """MXNet takes any parameter as text, and a graph holds them so."""
    try:
        return _WORDS[text] if text in _WORDS else ast.literal_eval(text)
    except (SyntaxError, ValueError):
        return text


def _require(condition: bool, complaint: str) -> None:
    if not condition:
        raise InputError(complaint)
