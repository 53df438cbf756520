"""The routes that calls of one signature can take, each worked out once."""

import functools
import os
import warnings
from collections.abc import Callable
from dataclasses import dataclass, replace

from tvmops import device
from tvmops.errors import TvmopsError
from tvmops.frameworks.framework import Array, Arrays, Call, Conditions, Framework, Runner
from tvmops.records import Settings
from tvmops.runtime import modes, policy
from tvmops.runtime.policy import Caller, Choice
from tvmops.schedules.family import Candidate
from tvmops.workload import ITEM_BYTES, Workload

_FIRST_PROCESS = os.getpid()

Counter = dict[str, int]


@dataclass(slots=True)
class Route:
    choice: Choice
    run: Runner
    counter: Counter
    path: str
    alignment: int = 0  # what a kernel asks of its arrays
    detour: "Route | None" = None  # for arrays that lack it, or have gaps


class Plan:
    """`route` is always right. `shortcut`, if set, is the same path with no questions asked."""

    def __init__(
        self,
        framework: Framework,
        call: Call,
        mode: modes.Mode,
        counter_of: Callable[[str], Counter],
    ) -> None:
        self._framework, self._call, self._mode = framework, call, mode
        self._counter_of, self._counter = counter_of, counter_of(call.name)
        self._native = self._minding_out(framework.native(call))
        self._routes: dict[tuple[Conditions, bool] | str, Route] = {}
        self._has_operator = framework.has_operator(call)
        self._kernel_is_optional = mode is modes.AUTO and self._has_operator
        self._in_training = call.workload and call.operator.in_training(call.workload)
        self._ruled_out = self._why_no_kernel_can_run()
        self.shortcut: Route | None = None
        #: If set, the shortcut holds only while this returns false.
        self.is_capturing: Callable[[], object] | None = None

        if self._ruled_out:
            self.shortcut = self._refuse(self._ruled_out)
        elif self._kernel_is_optional:
            if not self._winners(capturing=False):
                self.shortcut = self._fall_back(Choice(None, "no kernel has won"))
            for workload in self._winners(capturing=True):
                self.is_capturing = framework.capture_test(call)
                threads, precision, _ = framework.conditions(call)
                # Warm-up loads a graph's winner.
                self._add_route((threads, precision, True), workload != call.workload)

    def route(self, arrays: Arrays, out: Array) -> Route:
        framework, call = self._framework, self._call
        everything = arrays if out is None else (*arrays, out)
        obstacle = self._ruled_out or framework.obstacle(call, arrays, out)
        trains = not obstacle and framework.needs_gradient(everything)
        if trains and (out is not None or not self._in_training):
            obstacle = "the call needs a gradient"
        if obstacle:
            return self._routes.get(obstacle) or self._refuse(obstacle)
        conditions = framework.conditions(call)
        chosen = self._routes.get((conditions, trains)) or self._add_route(conditions, trains)
        if chosen.detour is None or framework.are_plain(call, everything, chosen.alignment):
            return chosen
        return chosen.detour

    def _why_no_kernel_can_run(self) -> str:
        if self._mode is modes.FALLBACK:
            return "the mode is fallback"
        if self._call.workload is None:
            return "the shapes in a symbolic graph are not known"
        if self._call.dtype not in ITEM_BYTES:
            return f"there are no kernels for {self._call.dtype}"
        if self._call.kind not in ("cpu", "cuda"):
            return f"there are no kernels for the device {self._call.kind}"
        return ""

    def _winners(self, capturing: bool) -> list[Workload]:
        """Of the workloads that decide this call, those won on this device in any settings."""
        workloads = dict.fromkeys(filter(None, [self._call.workload, self._in_training]))

        def has_won(workload: Workload) -> bool:
            won = policy.wins(str(workload), self._framework.name, capturing)
            return any(not record.staleness(self._device) for record in won)

        try:
            return list(filter(has_won, workloads))
        except TvmopsError:
            return []

    @property
    def _device(self) -> device.Device:
        return device.find(self._call.kind, self._call.index)

    def _add_route(self, conditions: Conditions, trains: bool) -> Route:
        threads, precision, capturing = conditions
        caller = Caller(
            self._framework.name, Settings(threads, precision), self._has_operator, capturing
        )
        try:
            chosen = self._decide(caller, trains)
        except TvmopsError as error:
            chosen = self._refuse(str(error))
        self._routes[conditions, trains] = chosen
        return chosen

    def _decide(self, caller: Caller, trains: bool) -> Route:
        """A backward workload's record races the two kernels together, so it decides for both."""
        workload = self._in_training if trains else self._call.workload
        assert workload
        choice = policy.choose(workload, self._device, caller, self._mode)
        if choice.candidate is None:
            return self._fall_back(choice)
        if trains and not workload.is_backward and self._kernel_is_optional:
            node_us = 0 if caller.capturing else self._framework.node_us
            if choice.saved_us < node_us:
                raise TvmopsError("the call needs a gradient, which would cost the kernel's gain")
        wanted = caller.settings.threads
        threads = wanted if os.getpid() == _FIRST_PROCESS else min(wanted, 1)
        if self._kernel_is_optional and threads != wanted:
            raise TvmopsError("a forked child runs kernels on one thread, unlike the record")

        try:
            run, alignment = self._load(workload, choice.candidate, caller, threads, trains)
        except TvmopsError as error:
            if self._mode is modes.AUTO:
                _warn_once(f"tvmops falls back: {error}")
            raise
        tuned = Route(choice, self._minding_out(run), self._counter, "tuned", alignment)
        if self._kernel_is_optional:
            gaps = f"the kernel needs contiguous arrays at multiples of {alignment} bytes"
            return replace(tuned, detour=self._fall_back(Choice(None, gaps)))
        return replace(tuned, detour=replace(tuned, run=self._through_copies(run)))

    def _load(
        self, workload: Workload, kernel: Candidate, caller: Caller, threads: int, trains: bool
    ) -> tuple[Runner, int]:
        """The kernel's runner and alignment. A backward kernel brings its forward one."""
        from tvmops.runtime.launch import Launch  # a third of `import tvmops`, if it were there
        from tvmops.runtime.training import BackwardKernel, with_separate_gradients

        framework, call = self._framework, self._call
        launch = Launch(kernel, workload, threads, call.options)
        if not trains:
            run = framework.launcher(call, launch)
            return lambda *arrays, out=None: run(arrays, out)[0], launch.alignment
        if not workload.is_backward:
            return with_separate_gradients(framework, call, launch, self._mode), launch.alignment
        forward = workload.without("backward")
        partner = policy.partner(forward, self._device, caller, self._mode)
        first = Launch(partner, forward, threads, call.options)
        training = BackwardKernel(framework, call, first, launch, self._counter_of(str(workload)))
        return framework.differentiable(call, training), training.alignment

    def _refuse(self, reason: str) -> Route:
        if self._mode.name == "tuned":
            raise TvmopsError(f"no kernel can run '{self._call.name}': {reason}")
        return self._routes.setdefault(reason, self._fall_back(Choice(None, reason)))

    def _fall_back(self, choice: Choice) -> Route:
        return Route(choice, self._native, self._counter, "fallback")

    def _minding_out(self, run: Runner) -> Runner:
        """Neither a kernel nor the framework may write where it has yet to read."""
        framework, call = self._framework, self._call
        in_place = call.operator.is_elementwise

        def run_into(*arrays: Array, out: Array) -> Array:
            others = tuple(each for each in arrays if each is not out) if in_place else arrays
            if framework.can_write(call, out, others):
                return run(*arrays, out=out)
            return framework.assign(out, run(*arrays))

        return run_into if call.has_out else run

    def _through_copies(self, run: Runner) -> Runner:
        framework, call = self._framework, self._call

        def run_on_copies(*arrays: Array, out: Array = None) -> Array:
            result = run(*(framework.compact(call, array) for array in arrays))
            if out is not None:
                return framework.assign(out, result)
            if call.operator.is_elementwise:  # only the framework knows which strides it would give
                return framework.assign(self._native(*arrays), result)
            return result

        return run_on_copies


@functools.cache
def _warn_once(message: str) -> None:
    warnings.warn(message, RuntimeWarning, stacklevel=2)
