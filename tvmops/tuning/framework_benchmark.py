"""Real calls through a framework, timed against its own operator.

Each framework gets its own worker: they change each other's thread counts, and some cannot share
a process.
"""

import contextlib
import dataclasses
import functools
import itertools
import operator
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from msgspec.structs import replace

from tvmops import frontends
from tvmops.device import Device
from tvmops.errors import TvmopsError
from tvmops.frontends import dispatch
from tvmops.frontends.benchmarking import Opponent, Setting
from tvmops.frontends.call import Arrays, Call, Runner
from tvmops.frontends.framework import Framework
from tvmops.frontends.patch import Patch
from tvmops.logs.records import MARGIN, Comparison, TimingMode
from tvmops.ops.operator import Workload
from tvmops.runtime import counters, loading, modes, policy, routing
from tvmops.runtime.policy import Caller
from tvmops.schedules.family import Candidate
from tvmops.tuning import timing, turns, verify
from tvmops.tuning.invocation import Invocation, example_for

_QUEUED_CALLS, _BULKED_CALLS = 16, 64
_SECOND_LOOK = 2  # times the first one's rounds
_DISAGREEMENT = 0.05  # of the largest element, which no dtype's rounding explains


@dataclass(frozen=True)
class Contender:
    function: Runner
    sets: Sequence[Arrays]  # of arguments, to rotate through
    entered: Setting = contextlib.nullcontext  # such as our mode


class FrameworkBenchmark:
    def __init__(
        self,
        framework_name: str,
        workload: Workload,
        device: Device,
        rounds: timing.Rounds = timing.USUAL,
    ) -> None:
        self.framework, self.device, self._rounds = frontends.load(framework_name), device, rounds
        with turns.given_up():
            self.example = example_for(self.framework, workload, device)
        self.framework.benchmarking.tune_itself()
        self.framework.benchmarking.empty_cache(device)
        self._wait = self.framework.benchmarking.waiter(device)
        usable: dict[TimingMode, object] = {
            "kernel": device.kind == "cuda" and self.framework.has_graphs,
            "bulked": device.kind == "cuda" and self.framework.benchmarking.has_bulks,
            "queued": self._wait,
            "waited": True,
        }
        #: The most exact first.
        self.timing_modes = [timing_mode for timing_mode, is_usable in usable.items() if is_usable]
        self.invocation = Invocation(self.framework, workload, device, self.example)
        count = timing.count_input_sets(workload.problem.bytes_moved, device)
        self.sets = [self.invocation.arguments]
        self.sets += [self.invocation.new_arguments() for _ in range(count - 1)]
        self._workload, own = workload, caller(framework_name, workload, device)
        self.settings, self.has_operator = own.settings, own.has_operator
        #: If not, it is timed as the framework's operator, patched and unpatched.
        self.has_function = _has_function(self.framework, workload)

    def ours(self, mode: modes.Mode) -> Contender:
        if not self.has_function:
            return self.with_and_without_patch(self._opponent(), mode)["tuned"]
        entered = functools.partial(modes.using, self._in_its_precision(mode))
        return Contender(self.invocation.ours(), self.sets, entered)

    def native(self) -> Contender:
        if not self.has_function:
            return self.with_and_without_patch(self._opponent(), modes.FALLBACK)["native"]
        return Contender(self.invocation.native(), self.sets)

    def with_and_without_patch(self, opponent: Opponent, mode: modes.Mode) -> dict[str, Contender]:
        mode = self._in_its_precision(mode)

        @contextlib.contextmanager
        def patched() -> Iterator[None]:
            with Patch(), modes.using(mode):
                yield

        with self.entered(patched):
            calls = [(opponent(*arrays),) for arrays in self.sets]
            operator.call(*calls[0])  # MXNet decides on a backward pass in the mode of the first
        return {
            "tuned": Contender(operator.call, calls, patched),
            "native": Contender(operator.call, calls),
        }

    def error_of(self, contender: Contender) -> float:
        """Raises if a kernel's result is wrong. The framework may be as loose as it is told."""
        kernel_calls = count_kernel_calls()
        with self.entered(contender.entered):
            returned = contender.function(*contender.sets[0])
            if self._wait:
                self._wait()
        with turns.given_up():
            results = self.invocation.download(returned)
            if count_kernel_calls() > kernel_calls:
                return verify.check(results, self.example)
            error = verify.measure(results, self.example)[0]
        if self.invocation.operator.is_custom and not error < _DISAGREEMENT:
            raise TvmopsError(f"its fallback and its definition disagree, by {error:.0%}")
        return error

    def agrees(self, contender: Contender) -> bool:
        """For the frameworks' operators, which promise no tolerance."""
        return self.error_of(contender) < _DISAGREEMENT

    def time(
        self,
        contenders: Mapping[str, Contender],
        seconds: float,
        min_rounds: int | None = None,
        timing_modes: Sequence[TimingMode] = (),
    ) -> dict[TimingMode, dict[str, list[float]]]:
        """Each contender's samples, in these timing modes or else in all."""
        samplers = {name: self._samplers(contender) for name, contender in contenders.items()}
        timing_modes = timing_modes or self.timing_modes
        return {
            timing_mode: timing.interleave(
                {name: own[timing_mode] for name, own in samplers.items()},
                seconds / len(timing_modes),
                min_rounds or self._rounds.least,
            )
            for timing_mode in timing_modes
        }

    def compare(
        self,
        opponent: str,
        pair: Mapping[str, Contender],
        seconds: float,
        timing_modes: Sequence[TimingMode] = (),
    ) -> Comparison:
        """Of the contenders "tuned" and "native"."""
        ours, theirs = (self.error_of(pair[name]) for name in ("tuned", "native"))
        timings = {}
        for timing_mode, own in self.time(pair, seconds, timing_modes=timing_modes).items():
            timed = timing.compare(own["tuned"], own["native"])
            if timed.speedup > 1 + MARGIN and not timed.won:  # only the noise is against it
                rounds = _SECOND_LOOK * len(own["tuned"])
                more = self.time(pair, 0, rounds, [timing_mode])[timing_mode]
                timed = timing.compare(*(own[name] + more[name] for name in ("tuned", "native")))
            timings[timing_mode] = timed
        settings = replace(self.settings, opponent=opponent)
        return Comparison(
            self.framework.name, self.framework.version, settings, ours, theirs, timings
        )

    def _opponent(self) -> Opponent:
        opponents = self.framework.benchmarking.opponents(self._workload, self.device)
        if self.settings.opponent not in opponents:
            raise TvmopsError(f"{self.framework.name} has no operator for '{self._workload}'")
        return opponents[self.settings.opponent]

    def _in_its_precision(self, mode: modes.Mode) -> modes.Mode:
        """A float32 workload is not served in TF32, even against a framework that uses it."""
        has_choice = self.device.has_tf32 and not self._workload.why_no_tf32
        return dataclasses.replace(mode, tf32=self._workload.tf32) if has_choice else mode

    @contextlib.contextmanager
    def entered(self, setting: Setting) -> Iterator[None]:
        in_tf32 = self.framework.benchmarking.in_tf32
        with in_tf32() if self._workload.tf32 else contextlib.nullcontext(), setting():
            yield

    def _samplers(self, contender: Contender) -> dict[TimingMode, timing.Sampler]:
        function, wait, sets = contender.function, self._wait, itertools.cycle(contender.sets)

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

        def run_a_bulk() -> float:
            count = min(_BULKED_CALLS, 4 * len(contender.sets))  # all their results are kept
            calls = [functools.partial(function, *next(sets)) for _ in range(count)]
            return self.framework.benchmarking.bulk_seconds(calls, self.device) / count

        length = self._rounds.sample_seconds
        samplers: dict[TimingMode, timing.Sampler] = {}
        with self.entered(contender.entered):
            call_and_wait()
            calls = [functools.partial(function, *arrays) for arrays in contender.sets]
            if "kernel" in self.timing_modes:
                replay = self.framework.benchmarking.graph_timer(calls)
                samplers["kernel"] = timing.repeating(replay, len(calls), length)
            if "bulked" in self.timing_modes:
                run_a_bulk()  # fills the framework's pool of memory
                samplers["bulked"] = run_a_bulk
            if wait:
                count = _QUEUED_CALLS if queue_calls(1) < length / 4 else 2
                samplers["queued"] = timing.repeating(
                    lambda n: queue_calls(n * count), count, length
                )
            samplers["waited"] = timing.one_by_one(call_and_wait, length)

        def in_mode(sampler: timing.Sampler) -> timing.Sampler:
            if not self.framework.benchmarking.uses_openmp:
                sampler = timing.undisturbed(sampler, call_and_wait)

            def sample() -> float:
                with self.entered(contender.entered):
                    return sampler()

            return sample

        return {timing_mode: in_mode(sampler) for timing_mode, sampler in samplers.items()}


def reaches(framework_name: str, device: Device, precision: str | None) -> bool:
    framework = frontends.load(framework_name)
    if precision is not None:
        framework.benchmarking.set_precision(precision, device)
    return framework.benchmarking.reaches(device)


def build_native_libraries(framework_name: str) -> list[Path]:
    return frontends.load(framework_name).build_native_libraries()


def companions(framework_name: str, workload: Workload, kernel: Candidate) -> list[Candidate]:
    """The other binaries that the framework's calls of a logged kernel may need."""
    hook, device = frontends.load(framework_name).hook, kernel.device
    if not hook:
        return []
    found = [kernel.adapted(each) for each in hook.variants(workload, device)]
    if hook.may_accumulate and (workload.is_backward or not workload.operator.has_function):
        found.append(loading.add_kernel(workload.dtype, device))
    return list(filter(None, found))


def can_call(framework_name: str, workload: Workload, device: Device) -> bool:
    framework = frontends.load(framework_name)
    if not _has_function(framework, workload):
        return bool(framework.benchmarking.opponents(workload, device))
    return framework.has_autograd or not workload.is_backward


def caller(framework_name: str, workload: Workload, device: Device) -> Caller:
    """How a call of the workload from this process would look to the dispatcher."""
    framework = frontends.load(framework_name)
    own = framework.caller(Call.of(workload, device.kind))
    if not _has_function(framework, workload):
        *_, most_direct = "", *framework.benchmarking.opponents(workload, device)
        own = dataclasses.replace(own, settings=replace(own.settings, opponent=most_direct))
    return routing.without_precision(own) if workload.tf32 else own


def _has_function(framework: Framework, workload: Workload) -> bool:
    """Whether a tvmops function on the framework's arrays can ask for the workload."""
    if not workload.tf32:
        return workload.operator.has_function
    with framework.benchmarking.in_tf32():
        return workload.operator.has_function and framework.uses_tf32(Call.of(workload, "cuda"))


def compare(
    framework_name: str, workload: Workload, candidate: Candidate, seconds: float
) -> list[Comparison]:
    """With each of the framework's operators that the kernel could replace."""
    framework, device = frontends.load(framework_name), candidate.device
    has_operator = caller(framework_name, workload, device).has_operator
    has_operator &= _has_function(framework, workload)
    opponents = (
        framework.benchmarking.opponents(workload, device)
        if framework.hook and framework.hook.load()
        else {}
    )
    if not (has_operator or opponents):
        return []
    dispatch.forget()  # a backward kernel runs with the forward one that was logged just now
    if workload.is_backward:
        policy.winners()  # read while another process has the GPU
    mode, rounds, pairs = picking(workload, candidate), timing.rounds_within(seconds), {}
    with turns.taken():
        benchmark = FrameworkBenchmark(framework_name, workload, device, rounds)
        if has_operator:
            pairs[""] = {"tuned": benchmark.ours(mode), "native": benchmark.native()}
        for name, opponent in opponents.items():
            pairs[name] = benchmark.with_and_without_patch(opponent, mode)
        return [benchmark.compare(name, pair, seconds / len(pairs)) for name, pair in pairs.items()]


def picking(workload: Workload, candidate: Candidate) -> modes.Mode:
    return modes.Mode("tuned", lambda asked, device: candidate if asked == workload else None)


def count_kernel_calls() -> int:
    return sum(calls for outcome, calls in counters.counted() if outcome.path == "tuned")
