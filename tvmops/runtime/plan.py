"""The routes that calls of one signature can take, each worked out once."""

import contextlib
import functools
import itertools
import os
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from tvmops import device
from tvmops.errors import TvmopsError
from tvmops.frameworks.framework import Array, Arrays, Call, Conditions, Framework, Runner
from tvmops.ops import OPERATORS
from tvmops.records import Settings
from tvmops.runtime import modes, policy, tallies
from tvmops.runtime.policy import Caller, Choice
from tvmops.schedules.family import Candidate
from tvmops.workload import ITEM_BYTES, Workload

if TYPE_CHECKING:
    from tvmops.runtime.launch import Launch

_FIRST_PROCESS = os.getpid()

#: Whether each array needs a gradient; empty if none does.
Needs = tuple[bool, ...]


@dataclass(slots=True)
class Route:
    call: Call
    choice: Choice
    run: Runner
    tally: tallies.Tally
    alignment: int = 1  # what a kernel asks of its arrays
    detour: "Route | None" = None  # for arrays that lack it, or have gaps
    launch: "Launch | None" = None  # if running it is all that `run` does
    is_certain: bool = False  # whether no setting or capture could change it


class Plan:
    """A patched call's fallback is the function that was patched, so there always is one."""

    def __init__(
        self, framework: Framework, call: Call, mode: modes.Mode, is_patched: bool = False
    ) -> None:
        self._framework, self._call, self._mode = framework, call, mode
        self._routes: dict[tuple[Conditions, Needs] | str, Route] = {}
        self._has_operator = is_patched or framework.has_operator(call)
        self._kernel_is_optional = mode is modes.AUTO and self._has_operator
        self._is_patched = is_patched
        self._in_training = call.workload and call.operator.in_training(call.workload)
        self._ruled_out = self._why_no_kernel_can_run()
        self._native = self._minding_out(framework.native(call))
        self._shortcut: Route | None = None
        #: If set, the shortcut holds only while this returns false.
        self._is_capturing: Callable[[], object] | None = None

        if self._ruled_out:
            self._shortcut = replace(self._refuse(self._ruled_out), is_certain=True)
        elif self._kernel_is_optional and not tallies.is_recording:
            with contextlib.suppress(TvmopsError):  # `route` will name the unknown device
                self._look_ahead()

    def shortcut_now(self) -> Route | None:
        """The route, if it is known with no questions asked of the arrays."""
        return None if self._is_capturing and self._is_capturing() else self._shortcut

    def route(self, arrays: Arrays, out: Array) -> Route:
        return self.settle(self.choose(arrays, out), arrays if out is None else (*arrays, out))

    def choose(self, arrays: Arrays, out: Array) -> Route:
        """The route if the arrays' memory suits a kernel."""
        framework, call = self._framework, self._call
        obstacle = self._ruled_out or framework.obstacle(call, arrays, out)
        trains = not obstacle and framework.needs_gradient(
            arrays if out is None else (*arrays, out)
        )
        if trains and (out is not None or not self._in_training):
            obstacle = "the call needs a gradient"
        if obstacle:
            return self._routes.get(obstacle) or self._refuse(obstacle)
        needs = tuple(framework.needs_gradient((each,)) for each in arrays) if trains else ()
        conditions = framework.conditions(call)
        return self._routes.get((conditions, needs)) or self._add_route(conditions, needs)

    def settle(self, chosen: Route, arrays: Arrays) -> Route:
        if chosen.detour is None or self._framework.are_plain(self._call, arrays, chosen.alignment):
            return chosen
        return chosen.detour

    def _look_ahead(self) -> None:
        """Set the shortcut if no kernel wins an eager call, whatever the settings may become."""
        framework, call = self._framework, self._call
        assert call.workload
        threads, precision, _ = framework.conditions(call)
        present = Caller(framework.name, Settings(threads, precision))
        choices = {}
        for workload in dict.fromkeys([call.workload, self._in_training or call.workload]):
            on_record = policy.settings_on_record(workload, framework.name)
            for settings in on_record | {present.settings}:
                caller = replace(present, settings=settings)
                choices[workload, settings] = policy.choose(
                    workload, self._device, caller, modes.AUTO
                )
            if on_record and call.kind == "cuda":
                self._is_capturing = framework.capture_test(call)
                self._load_for_graphs(workload, replace(present, capturing=True))
        if not any(choice.candidate for choice in choices.values()):
            route = self._fall_back(choices[call.workload, present.settings])
            self._shortcut = replace(route, is_certain=not self._is_capturing)

    def _load_for_graphs(self, workload: Workload, caller: Caller) -> None:
        """Warm-up loads a graph's winner. Not a predicted one, which few programs would use."""
        if self._is_capturing and policy.has_won(workload, self._device, caller):
            needs = (True,) * len(self._call.names) if workload != self._call.workload else ()
            self._add_route((caller.settings.threads, caller.settings.precision, True), needs)

    def _why_no_kernel_can_run(self) -> str:
        if self._mode is modes.FALLBACK and not tallies.is_recording:
            return "the mode is fallback"
        if self._call.workload is None:
            return "the shapes in a symbolic graph are not known"
        if self._call.dtype not in ITEM_BYTES:
            return f"there are no kernels for {self._call.dtype}"
        if self._call.kind not in ("cpu", "cuda"):
            return f"there are no kernels for the device {self._call.kind}"
        return ""

    @property
    def _device(self) -> device.Device:
        return device.find(self._call.kind, self._call.index)

    def _add_route(self, conditions: Conditions, needs: Needs) -> Route:
        threads, precision, capturing = conditions
        caller = Caller(
            self._framework.name, Settings(threads, precision), self._has_operator, capturing
        )
        try:
            chosen = self._decide(caller, needs)
        except TvmopsError as error:
            chosen = self._refuse(str(error), is_failure=True)
        self._routes[conditions, needs] = chosen
        return chosen

    def _decide(self, caller: Caller, needs: Needs) -> Route:
        """A backward workload's record races the two kernels together, so it decides for both."""
        workload = self._in_training if needs else self._call.workload
        assert workload
        choice = policy.choose(workload, self._device, caller, self._mode)
        if needs and choice.candidate and not workload.is_backward and self._kernel_is_optional:
            node_us = 0 if caller.capturing else self._framework.node_us
            if choice.saved_us < node_us:
                choice = Choice(
                    None, "the call needs a gradient, which would cost the kernel's gain"
                )
        if choice.candidate is None:
            chosen = self._fall_back(choice, self._unseen(workload, needs))
            return replace(chosen, detour=self._for_gaps(1)) if tallies.is_recording else chosen
        wanted = caller.settings.threads
        threads = wanted if os.getpid() == _FIRST_PROCESS else min(wanted, 1)
        if self._kernel_is_optional and threads != wanted:
            raise TvmopsError("a forked child runs kernels on one thread, unlike the record")

        try:
            run, alignment, launch = self._load(
                workload, choice.candidate, caller, threads, bool(needs)
            )
        except TvmopsError as error:
            if self._mode is modes.AUTO:
                _warn_once(f"tvmops falls back: {error}")
            raise
        tally = self._tally(choice, [workload])
        tuned = Route(self._call, choice, self._minding_out(run), tally, alignment)
        if self._kernel_is_optional:
            detour = self._for_gaps(alignment)
        else:
            detour = replace(tuned, run=self._through_copies(run))
        return replace(tuned, detour=detour, launch=launch)

    def _unseen(self, workload: Workload, needs: Needs) -> list[Workload]:
        """The workload, and those of the gradients that the framework will compute by itself."""
        names = itertools.compress(self._call.names, needs)
        gradients = (self._call.operator.gradient_workload(name, workload) for name in names)
        return [workload, *filter(None, gradients)]

    def _load(
        self, workload: Workload, kernel: Candidate, caller: Caller, threads: int, trains: bool
    ) -> "tuple[Runner, int, Launch | None]":
        """The runner and its alignment, and outside training its launch."""
        from tvmops.runtime.launch import Launch  # a third of `import tvmops`, if it were there
        from tvmops.runtime.training import BackwardKernel, with_separate_gradients

        framework, call = self._framework, self._call
        launch = Launch(kernel, workload, threads, call.options)
        if call.operator.is_custom:
            call = replace(call, result_shape=launch.outputs[0].shape)
        if not trains:
            launcher = framework.launcher(call, launch)
            return lambda *arrays, out=None: launcher(arrays, out)[0], launch.alignment, launch
        if not workload.is_backward:
            run = with_separate_gradients(framework, call, launch, self._mode)
            return run, launch.alignment, None
        forward = workload.without("backward")
        partner = policy.partner(forward, self._device, caller, self._mode)
        first = Launch(partner, forward, threads, call.options)
        tally = tallies.of(tallies.Outcome(str(workload), "tuned", "its forward pass ran tuned"))
        training = BackwardKernel(framework, call, first, launch, tally)
        return framework.differentiable(call, training), training.alignment, None

    def _refuse(self, reason: str, is_failure: bool = False) -> Route:
        if self._mode.name == "tuned" and (is_failure or not self._is_patched):
            raise TvmopsError(f"no kernel can run '{self._call.name}': {reason}")
        return self._routes.setdefault(reason, self._fall_back(Choice(None, reason)))

    def _for_gaps(self, alignment: int) -> Route:
        where = f" at multiples of {alignment} bytes" if alignment > 1 else ""
        return self._fall_back(Choice(None, f"the kernel needs contiguous arrays{where}"))

    def _fall_back(self, choice: Choice, wanted: Sequence[Workload] = ()) -> Route:
        return Route(self._call, choice, self._native, self._tally(choice, wanted))

    def _tally(self, choice: Choice, wanted: Sequence[Workload]) -> tallies.Tally:
        call, path = self._call, "tuned" if choice.candidate else "fallback"
        tunable = tuple(
            str(each) for each in wanted if not OPERATORS[each.operator].why_untunable(each)
        )
        threads = self._framework.conditions(call)[0] if tunable else 0
        caller = self._framework.name, call.kind, threads
        outcome = call.name, path, choice.reason, *caller, bool(choice.advice), tunable
        return tallies.of(tallies.Outcome(*outcome))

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
