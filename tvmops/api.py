"""The public functions."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, TypeVar

from tvmops import device, frameworks
from tvmops.errors import InputError, TvmopsError
from tvmops.ops import OPERATORS
from tvmops.ops.dot import DOT
from tvmops.ops.operator import Operator
from tvmops.records import Settings
from tvmops.runtime import dispatch, modes
from tvmops.runtime.policy import Explanation

A = TypeVar("A")


def dot(
    a: A, b: A, *, transpose_a: bool = False, transpose_b: bool = False, out: A | None = None
) -> A:
    """Sum the products over a's last axis and b's first, as `mx.nd.dot` does.

    `transpose_a` first moves a's first axis last, and `transpose_b` b's last axis first. The result
    is the same kind of array as the operands. `out` may overlap them.
    """
    run = dispatch.runner(DOT, (a, b), (transpose_a, transpose_b), out)
    result: A = run(a, b) if out is None else run(a, b, out=out)
    return result


def explain(function: Callable[..., Any], *arrays: Any, **options: Any) -> Explanation:
    """Say which path `function(*arrays, **options)` would take now, and why, without running it."""
    operator, flags, out = _bind(function, arrays, options)
    return dispatch.new_plan(operator, arrays, flags, out).route(arrays, out).choice.explanation()


def tune(
    function: Callable[..., Any], *arrays: Any, budget: float = 30, **options: Any
) -> Explanation:
    """Search for about `budget` seconds for this call's fastest kernel, and log it.

    The winner is timed against the arrays' framework under its present thread count and precision.
    Only the arrays' shapes, dtype and device are read. Returns what `explain` says afterwards.
    """
    from tvmops.tuning.tuner import Request, run_tuner  # XGBoost takes a second to import

    operator, flags, out = _bind(function, arrays, options)
    framework, call = frameworks.describe_call(operator, arrays, flags, out)
    if call.workload is None:
        raise InputError("tune needs arrays, not symbols")
    if not 0 < budget < float("inf"):
        raise InputError(f"budget must be a positive number of seconds, not {budget}")
    settings = Settings(*framework.conditions(call)[:2])
    where = device.find(call.kind, call.index)
    try:
        (outcome,) = run_tuner(Request([call.workload], where, budget, framework.name, settings))
    finally:
        dispatch.forget()
    if outcome.failure:
        raise TvmopsError(f"cannot tune '{call.workload}': {outcome.failure}")
    return explain(function, *arrays, **options)


def stats() -> dict[str, dict[str, int]]:
    """This process's calls so far, as `{workload: {"tuned": count, "fallback": count}}`."""
    counted = list(dispatch.counters.items())
    return {workload: dict(paths) for workload, paths in counted if any(paths.values())}


def mode(name: str) -> AbstractContextManager[None]:
    """Within the `with` block, dispatch this thread's calls in mode auto, fallback or tuned."""
    return modes.using(modes.named(name))


def function_of(operator: Operator) -> Callable[..., Any]:
    function: Callable[..., Any] = globals()[operator.name]
    return function


def _bind(
    function: Callable[..., Any], arrays: tuple[Any, ...], options: dict[str, Any]
) -> tuple[Operator, tuple[bool, ...], Any]:
    operator = next((each for each in OPERATORS.values() if function_of(each) is function), None)
    if operator is None:
        raise TypeError(f"expected a tvmops operator such as tvmops.dot, not {function!r}")
    if len(arrays) != len(operator.operands):
        raise TypeError(f"{operator.name} takes {len(operator.operands)} arrays, not {len(arrays)}")
    if unknown := options.keys() - {"out", *operator.flags}:
        raise TypeError(f"{operator.name} has no option {', '.join(sorted(unknown))}")
    return operator, tuple(options.get(flag, False) for flag in operator.flags), options.get("out")
