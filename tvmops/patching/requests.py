"""A patched function's call in the dispatcher's terms, and the route that it takes."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any

from tvmops import frameworks
from tvmops.errors import InputError
from tvmops.frameworks.framework import Array, Arrays
from tvmops.ops.operator import Operator
from tvmops.runtime import dispatch, modes, tallies
from tvmops.runtime.plan import Plan, Route


@dataclass(slots=True)
class Request:
    operator: Operator
    arrays: Arrays
    options: tuple[Any, ...]
    #: Gives the arrays as a kernel takes them. It may be slow: calls that fall back skip it, but
    #: for the first. It may raise InputError.
    prepare: Callable[[Arrays], Arrays] | None = None
    context: Hashable = None  # what `prepare` depends on, besides the arrays' signatures
    finish: Callable[[Array], Array] | None = None  # of a kernel's result


def serve(place: str, request: Request | str) -> tuple[Route | tallies.Tally, Array]:
    """Count the call. The result is None unless a kernel gave it.

    A request that is text says why none can. Such a call has only a tally in place of a route.
    """
    route = request if isinstance(request, str) else route_of(request)
    if isinstance(route, str):
        tally = passed_through(place, route)
        tally.calls += 1
        return tally, None
    route.tally.calls += 1
    if route.choice.candidate is None:
        return route, None
    assert isinstance(request, Request)
    result = route.run(*request.arrays)
    return route, request.finish(result) if request.finish else result


def route_of(request: Request) -> Route | str:
    """For a kernel's route, this prepares the request's arrays."""
    try:
        own_key = dispatch.key_of(request.operator, request.arrays, request.options, None)
        plan: Plan | str | None = dispatch.plans.get(key := (own_key, request.context))
    except dispatch.UNKEYED:
        return "its arguments are unusual"
    if plan is None:
        dispatch.remember(key, plan := _new_plan(request))
    if isinstance(plan, str):
        return plan
    if shortcut := plan.shortcut_now():
        return shortcut
    chosen = plan.choose(request.arrays, None)
    if request.prepare and chosen.detour:
        request.arrays = request.prepare(request.arrays)
    return plan.settle(chosen, request.arrays)


def passed_through(place: str, reason: str) -> tallies.Tally:
    return tallies.of(tallies.Outcome(place, "fallback", reason))


def _new_plan(request: Request) -> Plan | str:
    """What tvmops would refuse, the framework may take, or refuse in its own words."""
    mode = modes.current()
    try:
        arrays = request.prepare(request.arrays) if request.prepare else request.arrays
        framework, call = frameworks.describe_call(request.operator, arrays, request.options, None)
    except (InputError, TypeError) as error:
        return str(error)
    if any(0 in shape for shape in call.shapes):
        return "an array is empty"
    return Plan(framework, call, mode, is_patched=True)
