"""Which route a tvmops function's calls of one signature take, each decided once."""

import functools
from dataclasses import replace

from tvmops import device
from tvmops.errors import TvmopsError
from tvmops.frontends import kernels
from tvmops.frontends.call import Array, Arrays, Call
from tvmops.frontends.framework import Framework
from tvmops.frontends.routes import Route, Routes
from tvmops.ir.tensor import ITEM_BYTES
from tvmops.ops.operator import Workload
from tvmops.runtime import counters, modes, policy
from tvmops.runtime.policy import Caller, Choice
from tvmops.runtime.routing import KernelCall, Router

_NEEDS_GRADIENT = "the call needs a gradient"


class Plan:
    def __init__(self, framework: Framework, call: Call, mode: modes.Mode) -> None:
        self._framework, self._call, self._mode = framework, call, mode
        self._routes: dict[tuple[Caller, bool] | str, Route] = {}
        self._in_training = call.workload and call.operator.in_training(call.workload)
        self._ruled_out = self._why_no_kernel_can_run()
        self._make = Routes(framework, call)

    def route(self, arrays: Arrays, out: Array) -> Route:
        framework, call = self._framework, self._call
        given = arrays if out is None else (*arrays, out)
        obstacle = self._ruled_out or framework.obstacle(call, arrays, out)
        trains = not obstacle and framework.arrays.needs_gradient(given)
        if trains and (out is not None or not self._in_training):
            obstacle = _NEEDS_GRADIENT
        elif trains and self._has_float_constant and framework.arrays.needs_gradient(arrays[-1:]):
            obstacle = f"{call.names[-1]} may need a gradient, which no kernel computes"
        if obstacle:
            return self._routes.get(obstacle) or self._refuse(obstacle)
        key = framework.caller(call), trains
        chosen = self._routes.get(key) or self._routes.setdefault(
            key, self._add_route(*key, arrays[0])
        )
        if chosen.detour is None or framework.arrays.are_plain(call, given, chosen.alignment):
            return chosen
        return chosen.detour

    def shortcut(self) -> Route | None:
        """The route, if it is known with no questions asked of the arrays or the settings."""
        return self._certain_fallback

    @functools.cached_property
    def _certain_fallback(self) -> Route | None:
        if self._ruled_out:
            return self._routes.get(self._ruled_out)
        framework, workload = self._framework, self._call.workload
        if framework.hook or counters.is_recording or self._mode.name != "auto":
            return None  # a hook's table is quicker still
        assert workload
        router = self._router(framework.caller(self._call))
        on_record = policy.settings_on_record(workload, router.device, framework.name)
        callers = [router.caller, *(replace(router.caller, settings=each) for each in on_record)]
        choices = [policy.choose(workload, router.device, each, self._mode) for each in callers]
        return (
            None if any(each.candidate for each in choices) else self._fall_back(router, choices[0])
        )

    @functools.cached_property
    def _has_float_constant(self) -> bool:
        operator, workload = self._call.operator, self._call.workload
        assert workload
        if self._mode.name == "tuned" and self._mode.pick:
            return False  # the tuner's need no gradient, though MXNet cannot say so
        dtypes = operator.own_dtypes(workload.options)
        return any("float" in dtypes.get(name, "") for name in operator.constants)

    def _why_no_kernel_can_run(self) -> str:
        if self._mode is modes.FALLBACK and not counters.is_recording:
            return "the mode is fallback"
        if self._call.workload is None:
            return "the shapes in a symbolic graph are not known"
        if self._call.dtype not in ITEM_BYTES:
            return f"there are no kernels for {self._call.dtype}"
        if self._call.kind not in ("cpu", "cuda"):
            return f"there are no kernels for the device {self._call.kind}"
        return ""

    def _router(self, caller: Caller) -> Router:
        return Router(device.find(self._call.kind, self._call.index), caller, self._mode)

    def _add_route(self, caller: Caller, trains: bool, first: Array) -> Route:
        try:
            return self._decide(self._router(caller), trains, first)
        except TvmopsError as error:
            return self._refuse(str(error))

    def _decide(self, router: Router, trains: bool, first: Array) -> Route:
        """A backward workload's record times both kernels together, so it decides for both."""
        framework, call = self._framework, self._call
        workload, choice = router.choose(self._asked_for(router, trains))
        if choice.candidate is None:
            chosen = self._fall_back(router, choice, trains)
            # Tuning would not help arrays with gaps, so it is neither advised nor recorded.
            invites_tuning = choice.advice or counters.is_recording
            return replace(chosen, detour=self._make.for_gaps(1)) if invites_tuning else chosen

        if workload.tf32:
            assert call.workload
            call = replace(call, workload=call.workload.in_tf32())
        load = kernels.for_training if trains else kernels.for_inference
        counter = router.counter(call.name, choice, KernelCall(workload, {}))
        loaded = load(framework, call, router, choice.candidate, counter, first)
        if loaded is None:
            return self._refuse(_NEEDS_GRADIENT)
        return self._make.by_kernel(choice, loaded, counter, router.may_fall_back)

    def _refuse(self, reason: str) -> Route:
        if self._mode.name == "tuned":
            raise TvmopsError(f"no kernel can run '{self._call.name}': {reason}")
        return self._routes.setdefault(reason, self._make.fallback_for(reason))

    def _fall_back(self, router: Router, choice: Choice, trains: bool = False) -> Route:
        wanted = KernelCall(self._asked_for(router, trains), {})
        return self._make.by_framework(choice, router.counter(self._call.name, choice, wanted))

    def _asked_for(self, router: Router, trains: bool) -> Workload:
        workload = self._in_training if trains else self._call.workload
        assert workload
        may_round = self._mode.tf32_in_functions and self._framework.uses_tf32(self._call)
        return router.asked_for(workload, may_round)
