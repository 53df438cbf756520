"""From a call to its plan. For a signature seen before, that is one dictionary lookup."""

import os
from collections.abc import Hashable
from typing import Any

from tvmops import frameworks
from tvmops.frameworks.framework import Array, Arrays, Runner
from tvmops.ops.operator import Operator
from tvmops.runtime import modes, policy
from tvmops.runtime.plan import Plan

#: A program with endless shapes must not fill memory with plans.
MAX_PLANS = 10_000

#: By `key_of`. Patched calls keep theirs here too, so that all are forgotten together.
plans: dict[Hashable, Any] = {}
_known_types = frameworks.by_type
_thread = modes.thread

os.register_at_fork(after_in_child=plans.clear)  # they hold thread counts


def runner(operator: Operator, arrays: Arrays, options: tuple[Any, ...], out: Array) -> Runner:
    """Count the call, and return the function that serves it."""
    try:
        plan: Plan | None = plans.get(key := key_of(operator, arrays, options, out))
    except UNKEYED:
        plan = key = None
    if plan is None:
        plan = new_plan(operator, arrays, options, out)
        remember(key, plan)
    route = plan.shortcut
    if route is None or (plan.is_capturing and plan.is_capturing()):
        route = plan.route(arrays, out)
    route.tally.calls += 1
    return route.run


#: What a stranger among the arrays or the options makes a key raise.
UNKEYED = AttributeError, RuntimeError, TypeError


def key_of(operator: Operator, arrays: Arrays, options: tuple[Any, ...], out: Array) -> Hashable:
    first = arrays[0]
    framework = _known_types.get(type(first)) or frameworks.learn(first)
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
        plans.clear()
    if key:
        plans[key] = plan


def forget() -> None:
    """Read the logs again at the next call."""
    policy.forget()
    plans.clear()


def _traced_runner(operator: Operator, arrays: Arrays, options: Any, out: Array) -> Runner:
    from tvmops.frameworks.torch_compile import traced_runner

    return traced_runner(operator.name, options)


# What torch.compile traces in its place. Asking at every call would slow the eager ones.
runner._torchdynamo_inline = _traced_runner  # type: ignore[attr-defined]
