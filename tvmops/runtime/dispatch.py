"""From a call to its plan. For a signature seen before, that is one dictionary lookup."""

import os
from collections.abc import Callable, Hashable
from typing import Any

from tvmops import frameworks
from tvmops.frameworks.framework import Array, Arrays
from tvmops.ops.operator import Operator
from tvmops.runtime import modes, policy
from tvmops.runtime.plan import Plan, Route

#: A program with endless shapes must not fill memory with plans.
MAX_PLANS = 10_000
#: What a stranger among the arrays or the options makes a key raise.
UNKEYED = AttributeError, RuntimeError, TypeError

#: By `key_of`. Patched calls keep theirs here too, so that all are forgotten together.
plans: dict[Hashable, Any] = {}
#: Functions that clear what others have derived from plans.
also_forgetting: list[Callable[[], None]] = []
_known_types = frameworks.by_type
_thread = modes.thread


def run(operator: Operator, arrays: Arrays, options: tuple[Any, ...], out: Array = None) -> Array:
    """Count the call, and serve it."""
    framework = _known_types.get(type(arrays[0]))
    if framework and framework.recall and out is None:
        result = framework.recall(operator, arrays, options)
        if result is not None:
            return result
    route = route_of(operator, arrays, options, out)
    route.tally.calls += 1
    if out is not None:
        return route.run(*arrays, out=out)
    result = route.run(*arrays)
    if framework and (framework.recall or route.launch):  # only a kernel is worth a build's wait
        framework.learn(route, arrays, options, result)
    return result


def route_of(operator: Operator, arrays: Arrays, options: tuple[Any, ...], out: Array) -> Route:
    try:
        plan: Plan | None = plans.get(key := key_of(operator, arrays, options, out))
    except UNKEYED:
        plan = key = None
    if plan is None:
        plan = new_plan(operator, arrays, options, out)
        remember(key, plan)
    return plan.shortcut_now() or plan.route(arrays, out)


def key_of(operator: Operator, arrays: Arrays, options: tuple[Any, ...], out: Array) -> Hashable:
    first = arrays[0]
    framework = _known_types.get(type(first)) or frameworks.meet(first)
    sign = framework.signature
    # Spelled out, since every 0.1 µs counts here.
    if len(arrays) == 1:
        signs = sign(first)
    elif len(arrays) == 2:
        signs = sign(first), sign(arrays[1])
    else:
        signs = tuple(map(sign, arrays))
    strides = operator.follows_strides and framework.strides(first)
    if operator.follows_strides == 2:
        strides = strides, framework.strides(arrays[1])
    return operator, options, _thread.mode, signs, strides, out is None or sign(out)


def new_plan(operator: Operator, arrays: Arrays, options: tuple[Any, ...], out: Array) -> Plan:
    return Plan(*frameworks.describe_call(operator, arrays, options, out), modes.current())


def remember(key: Hashable, plan: object) -> None:
    if len(plans) >= MAX_PLANS:
        forget_plans()
    if key:
        plans[key] = plan


def forget() -> None:
    """Read the logs again at the next call."""
    policy.forget()
    forget_plans()


def forget_plans() -> None:
    for clear in (plans.clear, *also_forgetting):
        clear()


def _traced(operator: Operator, arrays: Arrays, options: Any, out: Array = None) -> Array:
    from tvmops.frameworks.torch_compile import trace

    return trace(operator.name, arrays, options, out)


# What torch.compile traces in its place. Asking at every call would slow the eager ones.
run._torchdynamo_inline = _traced  # type: ignore[attr-defined]
os.register_at_fork(after_in_child=forget_plans)  # they hold thread counts
