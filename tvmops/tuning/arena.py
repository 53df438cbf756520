"""Real calls through a framework, timed against its own operator.

Each framework gets its own worker: they change each other's thread counts, and some cannot share
a process.
"""

import contextlib
import functools
import itertools
import time
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager

from tvmops import api, frameworks
from tvmops.device import Device
from tvmops.frameworks.framework import Array, Call
from tvmops.ops import OPERATORS
from tvmops.records import Clock, Comparison, Settings
from tvmops.runtime import modes
from tvmops.runtime.policy import Caller, Explanation
from tvmops.schedules.family import Candidate
from tvmops.tuning import timing, verify
from tvmops.workload import Workload

#: A way to run the workload: tvmops in some mode, or for None the framework's own operator.
Contender = modes.Mode | None

_QUEUED_CALLS = 16


class Arena:
    def __init__(self, framework_name: str, workload: Workload, device: Device) -> None:
        self.framework = frameworks.load(framework_name)
        self.operator, self.device = OPERATORS[workload.operator], device
        self.options = tuple(flag in workload.flags for flag in self.operator.flags)
        self._wait = self.framework.waiter(device)
        self._example = self.operator.example(workload)
        self._sets = [
            tuple(self.framework.from_numpy(array, device) for array in self._example.inputs)
            for _ in range(timing.count_input_sets(self.operator.bytes_moved(workload), device))
        ]
        self.arrays = self._sets[0]
        _, self.call = frameworks.describe_call(self.operator, self.arrays, self.options, None)
        self.settings = Settings(*self.framework.conditions(self.call)[:2])
        self.has_operator = self.framework.has_operator(self.call)

    def error_of(self, contender: Contender) -> float:
        """Raises if a kernel's result is wrong. The framework may be as loose as it is told."""
        with _entering(contender):
            result = self.framework.to_numpy(self._function(contender)(*self.arrays))
            is_kernel = contender is not None and self.explain().path == "tuned"
        if is_kernel:
            return verify.check(result, self._example)
        return verify.measure(result, self._example)[0]

    def explain(self) -> Explanation:
        flags = dict.fromkeys(self.call.flags, True)
        return api.explain(api.function_of(self.operator), *self.arrays, **flags)

    def time(
        self,
        contenders: Mapping[str, Contender],
        seconds: float,
        min_rounds: int = timing.MIN_ROUNDS,
    ) -> dict[Clock, dict[str, list[float]]]:
        """Each contender's samples, on every clock that this framework and device have."""
        samplers = {name: self._samplers(contender) for name, contender in contenders.items()}
        clocks = list(next(iter(samplers.values())))
        return {
            clock: timing.interleave(
                {name: own[clock] for name, own in samplers.items()},
                seconds / len(clocks),
                min_rounds,
            )
            for clock in clocks
        }

    def _function(self, contender: Contender) -> Callable[..., Array]:
        if contender is None:
            return self.framework.native(self.call)
        flags, function = dict.fromkeys(self.call.flags, True), api.function_of(self.operator)
        return functools.partial(function, **flags) if flags else function

    def _samplers(self, contender: Contender) -> dict[Clock, timing.Sampler]:
        function, wait, sets = self._function(contender), self._wait, itertools.cycle(self._sets)

        def call_and_wait() -> None:
            function(*next(sets))
            if wait:
                wait()

        def queue_calls(count: int) -> float:
            assert wait
            start = time.perf_counter()
            for _ in range(count):
                function(*next(sets))
            wait()
            return time.perf_counter() - start

        length = timing.SAMPLE_SECONDS
        samplers: dict[Clock, timing.Sampler] = {}
        with _entering(contender):
            call_and_wait()
            calls = [functools.partial(function, *arrays) for arrays in self._sets]
            if self.device.kind == "cuda" and (replay := self.framework.graph_timer(calls)):
                samplers["kernel"] = timing.repeating(replay, len(calls), length)
            if wait:
                count = _QUEUED_CALLS if queue_calls(1) < length / 4 else 2
                samplers["queued"] = timing.repeating(
                    lambda n: queue_calls(n * count), count, length
                )
            samplers["waited"] = timing.one_by_one(call_and_wait, length)

        def in_mode(sampler: timing.Sampler) -> timing.Sampler:
            if not self.framework.uses_openmp:
                sampler = timing.undisturbed(sampler, call_and_wait)

            def sample() -> float:
                with _entering(contender):
                    return sampler()

            return sample

        return {clock: in_mode(sampler) for clock, sampler in samplers.items()}


def reaches(framework_name: str, device: Device, precision: str | None) -> bool:
    framework = frameworks.load(framework_name)
    if precision is not None:
        framework.set_precision(precision, device)
    return framework.reaches(device)


def caller(framework_name: str, workload: Workload, device: Device) -> Caller:
    """How a call of the workload from this process would look to the dispatcher."""
    framework = frameworks.load(framework_name)
    call = Call(workload.operator, (), object, False, dtype=workload.dtype, kind=device.kind)
    settings = Settings(*framework.conditions(call)[:2])
    return Caller(framework_name, settings, framework.has_operator(call))


def compare(
    framework_name: str, workload: Workload, candidate: Candidate, seconds: float
) -> Comparison | None:
    """None if the framework has no operator to compare with."""
    if not caller(framework_name, workload, candidate.device).has_operator:
        return None
    arena = Arena(framework_name, workload, candidate.device)
    tuned = modes.Mode("tuned", lambda workload, device: candidate)
    errors = arena.error_of(tuned), arena.error_of(None)
    samples = arena.time({"tuned": tuned, "native": None}, seconds)
    races = {clock: timing.race(each["tuned"], each["native"]) for clock, each in samples.items()}
    return Comparison(framework_name, arena.framework.version, arena.settings, *errors, races)


def _entering(contender: Contender) -> AbstractContextManager[None]:
    return contextlib.nullcontext() if contender is None else modes.using(contender)
