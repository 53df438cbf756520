"""From a call of a tvmops function to its route.

The native table serves a call like an earlier one. Python serves the first, all of NumPy's, and
those that the table cannot describe.
"""

import collections
import functools
import os
from collections.abc import Callable, Hashable
from typing import Any

from tvmops import frontends
from tvmops.frontends.call import Array, Arrays
from tvmops.frontends.describing import describe_call
from tvmops.frontends.hook import Functions, Hook
from tvmops.frontends.plan import Plan
from tvmops.frontends.routes import Route
from tvmops.ops.operator import Operator
from tvmops.runtime import modes, policy, table

#: A program with endless shapes must not fill memory with plans.
MAX_PLANS = 10_000
#: A program whose calls all fall back waits for a hook's build only once it has made this many.
_CALLS_WORTH_A_BUILD = 1000
#: What a stranger among the arrays or the options makes a key raise.
_UNKEYED = AttributeError, RuntimeError, TypeError

#: By `key_of`.
plans: dict[Hashable, Plan] = {}
_finders: dict[type, Callable[[Operator, Arrays, tuple[Any, ...]], Array]] = {}
_calls_without: collections.Counter[Hook] = collections.Counter()
_known_types = frontends.by_type
_thread = modes.thread


def run(operator: Operator, arrays: Arrays, options: tuple[Any, ...], out: Array = None) -> Array:
    """Count the call, and serve it."""
    find = _finders.get(type(arrays[0]))
    if find and out is None:
        result = find(operator, arrays, options)
        if result is not None:
            return result
    route = route_of(operator, arrays, options, out)
    hook = _known_types[type(arrays[0])].hook
    if hook and out is None and (functions := _functions_of(hook)) and (native := route.native()):
        _finders[type(arrays[0])] = functions.find
        functions.insert(operator, arrays, options, native.handle)
        return functions.run(native.handle, arrays)
    if route.counter:
        route.counter.calls += 1
    return route.run(*arrays) if out is None else route.run(*arrays, out=out)


def route_of(operator: Operator, arrays: Arrays, options: tuple[Any, ...], out: Array) -> Route:
    try:
        plan = plans.get(key := key_of(operator, arrays, options, out))
    except _UNKEYED:
        plan = key = None
    if plan:
        return plan.shortcut() or plan.route(arrays, out)
    plan = new_plan(operator, arrays, options, out)
    if len(plans) >= MAX_PLANS:
        plans.clear()
    if key:
        plans[key] = plan
    return plan.route(arrays, out)


def key_of(operator: Operator, arrays: Arrays, options: tuple[Any, ...], out: Array) -> Hashable:
    first = arrays[0]
    adapter = (_known_types.get(type(first)) or frontends.meet(first)).arrays
    sign = adapter.signature
    # Spelled out, since every 0.1 µs counts here.
    if len(arrays) == 1:
        signs = sign(first)
    elif len(arrays) == 2:
        signs = sign(first), sign(arrays[1])
    else:
        signs = tuple(map(sign, arrays))
    strides = operator.follows_strides and adapter.strides(first)
    if operator.follows_strides > 1:
        strides = strides, *map(adapter.strides, arrays[1 : operator.follows_strides])
    return operator, options, _thread.mode, signs, strides, out is None or sign(out)


def new_plan(operator: Operator, arrays: Arrays, options: tuple[Any, ...], out: Array) -> Plan:
    return Plan(*describe_call(operator, arrays, options, out), modes.current())


def chooser(operator: Operator, arrays: Arrays, options: tuple[Any, ...]) -> Callable[[], object]:
    """For timing: what a repeated call does to find its route."""
    hook = frontends.meet(arrays[0]).hook
    if hook and hook.functions:
        return functools.partial(hook.functions.contains, operator, arrays, options)
    return functools.partial(route_of, operator, arrays, options, None)


def forget() -> None:
    """Read the logs again at the next call."""
    policy.forget()
    _forget_routes()


def _forget_routes() -> None:
    plans.clear()
    table.clear()


def _functions_of(hook: Hook) -> Functions | None:
    if not hook.functions:
        _calls_without[hook] += 1
        calls = _calls_without[hook]
        if calls == _CALLS_WORTH_A_BUILD or (calls == 1 and hook.is_built()):
            hook.load()
    return hook.functions


def _traced(operator: Operator, arrays: Arrays, options: Any, out: Array = None) -> Array:
    from tvmops.frontends.torch.compiling import trace

    return trace(operator.name, operator.is_custom, arrays, options, out)


# What torch.compile traces in its place. Asking at every call would slow the eager ones.
run._torchdynamo_inline = _traced  # type: ignore[attr-defined]
os.register_at_fork(after_in_child=_forget_routes)  # they hold thread counts
