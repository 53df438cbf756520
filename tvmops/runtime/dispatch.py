"""From a call to its plan. For a signature seen before, that is one dictionary lookup."""

import os
from collections.abc import Hashable
from typing import Any

from tvmops import frameworks
from tvmops.frameworks.framework import Array, Arrays, Runner
from tvmops.ops.operator import Operator
from tvmops.runtime import modes, policy
from tvmops.runtime.plan import Plan

#: A program with endless shapes must not fill memory with plans or counters.
MAX_PLANS = 10_000

counters: dict[str, dict[str, int]] = {}
_plans: dict[Hashable, Plan] = {}
_known_types = frameworks.by_type
_thread = modes.thread

os.register_at_fork(after_in_child=_plans.clear)  # they hold thread counts


def runner(operator: Operator, arrays: Arrays, options: tuple[Any, ...], out: Array) -> Runner:
    """Count the call, and return the function that serves it."""
    key: Hashable = None
    try:
        first = arrays[0]
        framework = _known_types[type(first)]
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
        key = operator, options, _thread.mode, signs, strides, out is None or sign(out)
        plan = _plans[key]
    except KeyError:
        plan = None
    except (AttributeError, RuntimeError, TypeError):  # a stranger among the arrays or the options
        key = None
        plan = None
    if plan is None:
        plan = new_plan(operator, arrays, options, out)
        if len(_plans) >= MAX_PLANS:
            _plans.clear()
        if key:
            _plans[key] = plan
    route = plan.shortcut
    if route is None or (plan.is_capturing and plan.is_capturing()):
        route = plan.route(arrays, out)
    route.counter[route.path] += 1
    return route.run


def new_plan(operator: Operator, arrays: Arrays, options: tuple[Any, ...], out: Array) -> Plan:
    framework, call = frameworks.describe_call(operator, arrays, options, out)
    return Plan(framework, call, modes.current(), _counter)


def _counter(workload: str) -> dict[str, int]:
    name = workload if workload in counters or len(counters) < MAX_PLANS else "other"
    return counters.setdefault(name, {"tuned": 0, "fallback": 0})


def forget() -> None:
    """Read the logs again at the next call."""
    policy.winners.cache_clear()
    _plans.clear()
