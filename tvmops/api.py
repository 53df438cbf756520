"""The public functions."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, TypeVar

from tvmops import device
from tvmops.errors import InputError, TvmopsError
from tvmops.frontends import compiled, dispatch, functions
from tvmops.frontends.affine import those_given
from tvmops.frontends.describing import describe_call
from tvmops.frontends.patch import Patch
from tvmops.ops.addmm import ADDMM
from tvmops.ops.attention import ATTENTION
from tvmops.ops.batch_dot import BATCH_DOT
from tvmops.ops.conv2d import CONV2D
from tvmops.ops.cross_entropy import CROSS_ENTROPY
from tvmops.ops.dense import DENSE
from tvmops.ops.dot import DOT
from tvmops.ops.elementwise import ADD, COPY, MUL
from tvmops.ops.groupnorm import GROUPNORM
from tvmops.ops.layernorm import LAYERNORM
from tvmops.ops.log_softmax import LOG_SOFTMAX
from tvmops.ops.rmsnorm import RMSNORM
from tvmops.ops.softmax import SOFTMAX
from tvmops.ops.sum import SUM
from tvmops.runtime import counters, modes
from tvmops.runtime.policy import Explanation
from tvmops.runtime.routing import Router
from tvmops.tuning.budget import seconds_in

A = TypeVar("A")
Pair = int | tuple[int, int] | list[int]


@functions.of(DOT)
def dot(
    a: A, b: A, *, transpose_a: bool = False, transpose_b: bool = False, out: A | None = None
) -> A:
    """Sum the products over a's last axis and b's first, as `mx.nd.dot` does.

    `transpose_a` first moves a's first axis last, and `transpose_b` b's last axis first. The result
    is the same kind of array as the operands. `out` may overlap them.
    """
    result: A = dispatch.run(DOT, (a, b), (transpose_a, transpose_b), out)
    return result


@functions.of(BATCH_DOT)
def batch_dot(a: A, b: A, *, transpose_a: bool = False, transpose_b: bool = False) -> A:
    """Multiply the matrices in a's last two axes by those in b's. The other axes must be equal."""
    result: A = dispatch.run(BATCH_DOT, (a, b), (transpose_a, transpose_b))
    return result


@functions.of(DENSE)
def dense(x: A, weight: A, bias: A | None = None, *, activation: str | None = None) -> A:
    """`activation(x @ weight.T + bias)`, where `weight` has a row for each output."""
    arrays = (x, weight) if bias is None else (x, weight, bias)
    result: A = dispatch.run(DENSE, arrays, (bias is not None, activation))
    return result


@functions.of(ADDMM)
def addmm(a: A, b: A, bias: A) -> A:
    """Private: what the tuner and the benchmarks call in place of PyTorch's patched `addmm`."""
    result: A = dispatch.run(ADDMM, (a, b, bias), (True,))
    return result


@functions.of(CONV2D)
def conv2d(
    x: A,
    weight: A,
    bias: A | None = None,
    *,
    stride: Pair = 1,
    padding: Pair = 0,
    dilation: Pair = 1,
    groups: int = 1,
    layout: str = "NCHW",
    activation: str | None = None,
) -> A:
    """Slide the filters over the zero-padded images, add `bias`, then apply the activation.

    `weight` is OIHW, or with layout NHWC it is OHWI. A pair is for the height, then the width.
    """
    arrays = (x, weight) if bias is None else (x, weight, bias)
    pairs: tuple[Any, ...] = stride, padding, dilation
    if list in map(type, pairs):  # which could be no key of the dispatcher's table
        pairs = tuple(tuple(each) if isinstance(each, list) else each for each in pairs)
    options = *pairs, groups, layout, bias is not None, activation
    result: A = dispatch.run(CONV2D, arrays, options)
    return result


@functions.of(ATTENTION)
def attention(
    q: A, k: A, v: A, *, mask: A | None = None, causal: bool = False, scale: float | None = None
) -> A:
    """`softmax(scale * q @ k.T + mask) @ v`, on arrays of (batch, heads, length, width).

    `scale` is by default `width ** -0.5`. Neighbouring heads of q share a head of k and v if those
    have fewer. A boolean mask is true where a query sees a key, and with `causal` query i sees no
    key after key i. A query that sees none gets zeros.
    """
    arrays = (q, k, v) if mask is None else (q, k, v, mask)
    result: A = dispatch.run(ATTENTION, arrays, (mask is not None, causal, scale))
    return result


@functions.of(SOFTMAX)
def softmax(x: A, axis: int = -1, *, temperature: float | None = None) -> A:
    """`exp(x / temperature)`, scaled to sum to one along the axis."""
    result: A = dispatch.run(SOFTMAX, (x,), (axis, temperature))
    return result


@functions.of(LOG_SOFTMAX)
def log_softmax(x: A, axis: int = -1, *, temperature: float | None = None) -> A:
    """The logarithm of `softmax`, which stays accurate where that is too small to represent."""
    result: A = dispatch.run(LOG_SOFTMAX, (x,), (axis, temperature))
    return result


@functions.of(RMSNORM)
def rmsnorm(x: A, gamma: A | None = None, *, axis: int = -1, eps: float = 1e-6) -> A:
    """`x / sqrt(mean(x * x) + eps)` along the axis, times `gamma`, which is as long."""
    arrays = (x,) if gamma is None else (x, gamma)
    result: A = dispatch.run(RMSNORM, arrays, (axis, gamma is not None, eps))
    return result


@functions.of(LAYERNORM)
def layernorm(
    x: A, gamma: A | None = None, beta: A | None = None, *, axis: int = -1, eps: float = 1e-5
) -> A:
    """Normalise along the axis, then multiply by `gamma` and add `beta`, which are as long."""
    arrays = those_given(x, gamma, beta)
    options = axis, gamma is not None, beta is not None, eps
    result: A = dispatch.run(LAYERNORM, arrays, options)
    return result


@functions.of(GROUPNORM)
def groupnorm(
    x: A,
    num_groups: int,
    gamma: A | None = None,
    beta: A | None = None,
    *,
    eps: float = 1e-5,
    layout: str = "NCHW",
    activation: str | None = None,
) -> A:
    """Normalise each sample's groups of channels, apply `gamma` and `beta`, then the activation.

    `gamma` and `beta` have a value for each channel. The channels are axis 1, or with layout NHWC
    the last axis.
    """
    arrays = those_given(x, gamma, beta)
    options = num_groups, gamma is not None, beta is not None, eps, layout, activation
    result: A = dispatch.run(GROUPNORM, arrays, options)
    return result


@functions.of(CROSS_ENTROPY)
def cross_entropy(logits: A, labels: A, *, ignore_index: int = -100) -> A:
    """`-log_softmax(logits)[label]` for each row, from integer labels. The classes are last.

    A row whose label is `ignore_index` has a loss of zero, and no gradient. Any other label
    outside the classes gives NaN, or the framework's error.
    """
    result: A = dispatch.run(CROSS_ENTROPY, (logits, labels), (True, ignore_index))
    return result


@functions.of(ADD)
def add(a: A, b: A, *, out: A | None = None) -> A:
    """`a + b`, with broadcasting. `out` may overlap them."""
    result: A = dispatch.run(ADD, (a, b), (), out)
    return result


@functions.of(MUL)
def mul(a: A, b: A, *, out: A | None = None) -> A:
    """`a * b`, with broadcasting. `out` may overlap them."""
    result: A = dispatch.run(MUL, (a, b), (), out)
    return result


@functions.of(COPY)
def copy(x: A) -> A:
    """A new array with the same elements."""
    result: A = dispatch.run(COPY, (x,), ())
    return result


@functions.of(SUM)
def sum(x: A, axis: int | tuple[int, ...] | None = None) -> A:
    """The sum over these axes, or over all. Half precision is summed in float32."""
    result: A = dispatch.run(SUM, (x,), (axis,))
    return result


def explain(function: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
    """Say which path `function(*arguments, **options)` would take now, and why. Nothing runs.

    Of a model from `compile`, list the fusions in its graphs so far, and those that were refused.
    """
    if compilation := compiled.compilation_of(function):
        return compilation.report()
    operator, arrays, values, out = functions.bind(function, arguments, options)
    return dispatch.new_plan(operator, arrays, values, out).route(arrays, out).choice.explanation()


def compile(model: A, *, budget: float | str | None = None) -> A:
    """Fuse the graphs of a Gluon block, or of whatever `torch.compile` takes.

    The result shares the model's parameters. Its first call for a shape tunes the fusions that are
    in no log, for about `budget` seconds over all its graphs. With 0 it only reads the logs.
    """
    from tvmops.fusion.compilation import Compilation
    from tvmops.tuning.fusions import FusionTuner

    seconds = None if budget is None else seconds_in(budget, may_be_zero=True)
    result: A = compiled.create(model, Compilation(None if seconds == 0 else FusionTuner(seconds)))
    return result


def tune(
    function: Callable[..., Any], *arguments: Any, budget: float | str = 30, **options: Any
) -> Explanation:
    """Search for this call's fastest kernel, and log it. `budget` is in seconds, or like "5m".

    The winner is timed against the arrays' framework under its present thread count and precision.
    Only the arrays' shapes, dtype and device are read. If the call needs a gradient, the
    kernels that serve training are tuned. Returns what `explain` says afterwards.
    """
    from tvmops.tuning.tuner import Request, run_tuner  # XGBoost takes a second to import

    operator, arrays, values, out = functions.bind(function, arguments, options)
    framework, call = describe_call(operator, arrays, values, out)
    if call.workload is None:
        raise InputError("tune needs arrays, not symbols")
    seconds = seconds_in(budget)
    caller = framework.caller(call)
    where = device.find(call.kind, call.index)
    in_training = (
        operator.in_training(call.workload) if framework.arrays.needs_gradient(arrays) else None
    )
    may_round = modes.current().tf32_in_functions and framework.uses_tf32(call)
    workload = Router(where, caller, modes.AUTO).asked_for(in_training or call.workload, may_round)
    try:
        outcomes = run_tuner(Request([workload], where, seconds, framework.name, caller.settings))
    finally:
        dispatch.forget()
    for outcome in outcomes:
        if outcome.failure:
            raise TvmopsError(f"cannot tune '{outcome.workload}': {outcome.failure}")
    explanation: Explanation = explain(function, *arguments, **options)
    return explanation


def stats() -> dict[str, dict[str, int]]:
    """This process's calls so far, as `{workload: {"tuned": count, "fallback": count}}`."""
    counts: dict[str, dict[str, int]] = {}
    for outcome, calls in counters.counted():
        counts.setdefault(outcome.subject, {"tuned": 0, "fallback": 0})[outcome.path] += calls
    return counts


def mode(name: str) -> AbstractContextManager[None]:
    """Within the `with` block, dispatch this thread's calls in mode auto, fallback or tuned."""
    return modes.using(modes.named(name))


def patch() -> Patch:
    """Route MXNet's and PyTorch's own operators through the dispatcher, in every thread.

    It lasts until the end of its `with` block, or until its `undo()`. A framework that is imported
    meanwhile is patched then.
    """
    return Patch()


def operator(
    *, fallback: Callable[..., Any], gradient: Callable[..., Any] | None = None
) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Decorate a TVM compute definition, to make it an operator like tvmops's own.

    The definition takes a `te.Tensor` for each array, then options with defaults, and returns a
    `te.compute`. Only workers call it. `fallback` takes the same, with the caller's arrays.
    With `gradient(dy, *arrays, **options)`, which returns one for each array, kernels also serve
    calls that need a gradient.
    """
    from tvmops import custom

    if not callable(fallback):
        raise TypeError(f"fallback must be a function, not {fallback!r}")
    if not (gradient is None or callable(gradient)):
        raise TypeError(f"gradient must be a function, not {gradient!r}")
    return lambda compute: custom.define(compute, fallback, gradient)
