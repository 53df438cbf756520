"""From a call to its plan. For a signature seen before, that is one dictionary lookup."""

import os
from collections.abc import Hashable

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


def runner(operator: Operator, arrays: Arrays, options: tuple[bool, ...], out: Array) -> Runner:
    """Count the call, and return the function that serves it."""
    key: Hashable = None
    try:
        sign = _known_types[type(arrays[0])].signature
        if out is None and len(arrays) == 2:  # spelled out, since every 0.1 µs counts here
            key = operator, options, _thread.mode, sign(arrays[0]), sign(arrays[1])
        else:
            key = operator, options, _thread.mode, out is None or sign(out), *map(sign, arrays)
        plan = _plans[key]
    except (KeyError, AttributeError):  # a new signature, or a stranger among the arrays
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


def new_plan(operator: Operator, arrays: Arrays, options: tuple[bool, ...], out: Array) -> Plan:
    framework, call = frameworks.describe_call(operator, arrays, options, out)
    name = call.name if call.name in counters or len(counters) < MAX_PLANS else "other"
    counter = counters.setdefault(name, {"tuned": 0, "fallback": 0})
    return Plan(framework, call, modes.current(), counter)


def forget() -> None:
    """Read the logs again at the next call."""
    policy.winners.cache_clear()
    _plans.clear()
