"""The routes that calls of one signature can take, each worked out once."""

import functools
import os
import warnings
from collections.abc import Callable
from dataclasses import dataclass

from tvmops import device
from tvmops.errors import TvmopsError
from tvmops.frameworks.framework import Array, Arrays, Call, Conditions, Framework, Runner
from tvmops.records import Settings
from tvmops.runtime import modes, policy
from tvmops.runtime.policy import Caller, Choice
from tvmops.workload import ITEM_BYTES

_FIRST_PROCESS = os.getpid()


@dataclass(slots=True)
class Route:
    choice: Choice
    run: Runner
    counter: dict[str, int]
    path: str
    alignment: int = 0  # what a kernel asks of its arrays
    detour: "Route | None" = None  # for arrays that lack it, or have gaps


class Plan:
    """`route` is always right. `shortcut`, if set, is the same path with no questions asked."""

    def __init__(
        self, framework: Framework, call: Call, mode: modes.Mode, counter: dict[str, int]
    ) -> None:
        self._framework, self._call, self._mode, self._counter = framework, call, mode, counter
        self._native = self._minding_out(framework.native(call))
        self._routes: dict[Conditions | str, Route] = {}
        self._has_operator = framework.has_operator(call)
        self._kernel_is_optional = mode is modes.AUTO and self._has_operator
        self._ruled_out = self._why_no_kernel_can_run()
        self.shortcut: Route | None = None
        #: If set, the shortcut holds only while this returns false.
        self.is_capturing: Callable[[], object] | None = None

        if self._ruled_out:
            self.shortcut = self._refuse(self._ruled_out)
        elif self._kernel_is_optional:
            if not self._may_win(capturing=False):
                self.shortcut = self._fall_back(Choice(None, "no kernel has won"))
            if self._may_win(capturing=True):
                self.is_capturing = framework.capture_test(call)
                threads, precision, _ = framework.conditions(call)
                self._add_route((threads, precision, True))  # warm-up loads a graph's winner

    def route(self, arrays: Arrays, out: Array) -> Route:
        framework = self._framework
        if obstacle := self._ruled_out or framework.obstacle(self._call, arrays, out):
            return self._routes.get(obstacle) or self._refuse(obstacle)
        conditions = framework.conditions(self._call)
        chosen = self._routes.get(conditions) or self._add_route(conditions)
        if chosen.detour is None:
            return chosen
        everything = arrays if out is None else (*arrays, out)
        return chosen if framework.are_plain(everything, chosen.alignment) else chosen.detour

    def _why_no_kernel_can_run(self) -> str:
        if self._mode is modes.FALLBACK:
            return "the mode is fallback"
        if self._call.workload is None:
            return "the shapes in a symbolic graph are not known"
        if self._call.dtype not in ITEM_BYTES:
            return f"there are no kernels for {self._call.dtype}"
        return ""

    def _may_win(self, capturing: bool) -> bool:
        """Whether a kernel has won on this device, under any settings."""
        won = policy.wins(self._call.name, self._framework.name, capturing)
        try:
            return any(not record.staleness(self._device) for record in won)
        except TvmopsError:
            return False

    @property
    def _device(self) -> device.Device:
        return device.find(self._call.kind, self._call.index)

    def _add_route(self, conditions: Conditions) -> Route:
        threads, precision, capturing = conditions
        try:
            chosen = self._decide(Settings(threads, precision), capturing)
        except TvmopsError as error:
            chosen = self._refuse(str(error))
        self._routes[conditions] = chosen
        return chosen

    def _decide(self, settings: Settings, capturing: bool) -> Route:
        workload = self._call.workload
        assert workload
        caller = Caller(self._framework.name, settings, self._has_operator, capturing)
        choice = policy.choose(workload, self._device, caller, self._mode)
        if choice.candidate is None:
            return self._fall_back(choice)
        threads = settings.threads if os.getpid() == _FIRST_PROCESS else min(settings.threads, 1)
        if self._kernel_is_optional and threads != settings.threads:
            raise TvmopsError("a forked child runs kernels on one thread, unlike the record")

        from tvmops.runtime.launch import Launch  # a third of `import tvmops`, if it were there

        try:
            launch = Launch(choice.candidate, workload, threads)
            run = self._framework.tuned(self._call, launch)
        except TvmopsError as error:
            if self._mode is modes.AUTO:
                _warn_once(f"tvmops falls back: {error}")
            raise
        if self._kernel_is_optional:
            gaps = f"the kernel needs contiguous arrays at multiples of {launch.alignment} bytes"
            detour = self._fall_back(Choice(None, gaps))
        else:
            detour = Route(choice, self._through_copies(run), self._counter, "tuned")
        run = self._minding_out(run)
        return Route(choice, run, self._counter, "tuned", launch.alignment, detour)

    def _refuse(self, reason: str) -> Route:
        if self._mode.name == "tuned":
            raise TvmopsError(f"no kernel can run '{self._call.name}': {reason}")
        return self._routes.setdefault(reason, self._fall_back(Choice(None, reason)))

    def _fall_back(self, choice: Choice) -> Route:
        return Route(choice, self._native, self._counter, "fallback")

    def _minding_out(self, run: Runner) -> Runner:
        """Neither a kernel nor the framework may write where it is still reading."""
        framework = self._framework

        def run_into(*arrays: Array, out: Array) -> Array:
            if framework.can_write(out, arrays):
                return run(*arrays, out=out)
            return framework.assign(out, run(*arrays))

        return run_into if self._call.has_out else run

    def _through_copies(self, run: Runner) -> Runner:
        framework = self._framework

        def run_on_copies(*arrays: Array, out: Array = None) -> Array:
            result = run(*map(framework.compact, arrays))
            return result if out is None else framework.assign(out, result)

        return run_on_copies


@functools.cache
def _warn_once(message: str) -> None:
    warnings.warn(message, RuntimeWarning, stacklevel=2)
