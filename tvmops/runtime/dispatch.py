"""From a call to its route. For a signature seen before, that is one dictionary lookup."""

import functools
import os
import warnings
from collections.abc import Hashable
from dataclasses import dataclass

from tvmops import device, frameworks
from tvmops.errors import TvmopsError
from tvmops.frameworks.framework import Array, Arrays, Call, Conditions, Framework, Runner
from tvmops.ops.operator import Operator
from tvmops.records import Settings
from tvmops.runtime import modes, policy
from tvmops.runtime.policy import Caller, Choice
from tvmops.workload import ITEM_BYTES

#: A program with endless shapes must not fill memory with plans or counters.
MAX_PLANS = 10_000
OTHER_WORKLOADS = "other"

counters: dict[str, dict[str, int]] = {}
_plans: dict[Hashable, "Plan"] = {}
_known_types = frameworks.by_type
_thread = modes.thread
_is_forked_child = False


@dataclass(slots=True)
class Route:
    choice: Choice
    run: Runner
    counter: dict[str, int]
    path: str
    alignment: int = 0  # what a kernel asks of its arrays
    detour: "Route | None" = None  # for arrays that lack it, or have gaps


def runner(operator: Operator, arrays: Arrays, options: tuple[bool, ...], out: Array) -> Runner:
    """Count the call, and return the function that serves it."""
    key = None
    try:
        sign = _known_types[type(arrays[0])].signature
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
    route = plan.only_route or plan.route(arrays, out)
    route.counter[route.path] += 1
    return route.run


def new_plan(operator: Operator, arrays: Arrays, options: tuple[bool, ...], out: Array) -> "Plan":
    return Plan(*frameworks.describe_call(operator, arrays, options, out), modes.current())


def forget() -> None:
    """Read the logs again at the next call."""
    policy.winners.cache_clear()
    _plans.clear()


class Plan:
    """The routes that calls of one signature take."""

    def __init__(self, framework: Framework, described: Call, mode: modes.Mode) -> None:
        self._framework, self._call, self._mode = framework, described, mode
        self._native = self._minding_out(framework.native(described))
        self._routes: dict[Conditions | str, Route] = {}
        self._has_operator = framework.has_operator(described)
        self._counter = _counter_for(described.name)
        workload = described.workload
        never_tuned = mode is modes.FALLBACK or (
            mode is modes.AUTO
            and self._has_operator
            and not (workload and policy.may_win(workload, framework.name))
        )
        self.only_route = self._fallback(Choice(None, "")) if never_tuned else None

    def route(self, arrays: Arrays, out: Array) -> Route:
        conditions = self._framework.conditions(self._call)
        chosen = self._routes.get(conditions) or self._add_route(conditions)
        if chosen.detour is None:
            return chosen
        if obstacle := self._framework.obstacle(self._call, arrays, out):
            return self._routes.get(obstacle) or self._add_refusal(obstacle)
        everything = arrays if out is None else (*arrays, out)
        return chosen if self._framework.are_plain(everything, chosen.alignment) else chosen.detour

    def _add_route(self, conditions: Conditions) -> Route:
        threads, precision, capturing = conditions
        try:
            chosen = self._decide(Settings(threads, precision), capturing)
        except TvmopsError as error:
            if self._mode.name == "tuned":
                raise
            chosen = self._fallback(Choice(None, str(error)))
        self._routes[conditions] = chosen
        if self._call.kind == "cuda" and not capturing:
            self._add_route((threads, precision, True))  # warm-up loads a graph's winner too
        return chosen

    def _decide(self, settings: Settings, capturing: bool) -> Route:
        workload = self._call.workload
        if self._mode is modes.FALLBACK:
            return self._fallback(Choice(None, "the mode is fallback"))
        if workload is None:
            raise TvmopsError("the shapes of a symbolic graph are not known")
        if workload.dtype not in ITEM_BYTES:
            raise TvmopsError(f"there are no kernels for {workload.dtype}")
        caller = Caller(self._framework.name, settings, self._has_operator, capturing)
        where = device.find(self._call.kind, self._call.index)
        choice = policy.choose(workload, where, caller, self._mode)
        if choice.candidate is None:
            return self._fallback(choice)

        optional = self._mode is modes.AUTO and self._has_operator
        threads = min(settings.threads, 1) if _is_forked_child else settings.threads
        if optional and threads != settings.threads:
            raise TvmopsError("a forked child runs kernels on one thread, unlike the record")
        from tvmops.runtime.launch import Launch  # a third of `import tvmops`, if it were there

        try:
            launch = Launch(choice.candidate, workload, threads)
            run = self._framework.tuned(self._call, launch)
        except TvmopsError as error:
            if self._mode is modes.AUTO:
                _warn_once(f"tvmops falls back: {error}")
            raise
        alignment = launch.alignment
        if optional:
            gaps = f"the kernel needs contiguous arrays at multiples of {alignment} bytes"
            detour = self._fallback(Choice(None, gaps))
        else:
            detour = Route(choice, self._through_copies(run), self._counter, "tuned")
        return Route(choice, self._minding_out(run), self._counter, "tuned", alignment, detour)

    def _add_refusal(self, obstacle: str) -> Route:
        if self._mode.name == "tuned":
            raise TvmopsError(f"no kernel can run '{self._call.name}': {obstacle}")
        return self._routes.setdefault(obstacle, self._fallback(Choice(None, obstacle)))

    def _fallback(self, choice: Choice) -> Route:
        return Route(choice, self._native, self._counter, "fallback")

    def _minding_out(self, run: Runner) -> Runner:
        """Neither a kernel nor the framework may write where it is still reading."""
        framework = self._framework

        def run_into(arrays: Arrays, out: Array) -> Array:
            if framework.can_write(out, arrays):
                return run(arrays, out)
            return framework.assign(out, run(arrays, None))

        return run_into if self._call.has_out else run

    def _through_copies(self, run: Runner) -> Runner:
        framework = self._framework

        def run_on_copies(arrays: Arrays, out: Array) -> Array:
            result = run(tuple(map(framework.compact, arrays)), None)
            return result if out is None else framework.assign(out, result)

        return run_on_copies


def _counter_for(workload: str) -> dict[str, int]:
    if workload not in counters and len(counters) >= MAX_PLANS:
        workload = OTHER_WORKLOADS
    return counters.setdefault(workload, {"tuned": 0, "fallback": 0})


@functools.cache
def _warn_once(message: str) -> None:
    warnings.warn(message, RuntimeWarning, stacklevel=2)


def _enter_forked_child() -> None:
    global _is_forked_child
    _is_forked_child = True
    _plans.clear()


os.register_at_fork(after_in_child=_enter_forked_child)
