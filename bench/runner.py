"""Running a benchmark over the frameworks, one after the other."""

import contextlib
import dataclasses
import importlib.metadata
import re
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial

from msgspec.structs import replace

from tvmops import frontends
from tvmops.bench import environments, overheads, pacing, probes, startup
from tvmops.bench.models import runner as models
from tvmops.bench.results import FrameworkResults, Results, Row
from tvmops.bench.suites import RIVALS
from tvmops.bench.views import OWN_VIEWS
from tvmops.compiler import toolchain
from tvmops.compiler.builders import Builders
from tvmops.device import Device
from tvmops.errors import TvmopsError
from tvmops.logs.records import Settings
from tvmops.ops.operator import Workload
from tvmops.schedules.family import Candidate
from tvmops.tuning import framework_benchmark, kernel_harness, limits
from tvmops.tuning.pools import FrameworkWorker
from tvmops.worker import Worker, child_environment

_SECONDS_PER_WORKLOAD = {"cuda": 1.0, "cpu": 5.0}  # at most. A CPU's times are noisier.
_ROTATED_SHAPES, _ROTATED_IN_A_HURRY = 100_000, 10_000
#: Under a time limit, those whose operators take the least time on a CPU go first.
_QUICKEST_FIRST = ("torch", "mxnet", "numpy")
_KERNEL_SHARE = 0.1  # of that again, for the kernel alone
_NO_MEMORY = re.compile(
    "out of memory|MemoryError|can.?t allocate|failed to allocate", re.IGNORECASE
)


@dataclass(frozen=True)
class Request:
    #: Each suite's workloads, with their numbers of calls. "" has those named one by one.
    suites: Mapping[str, Mapping[Workload, int]]
    device: Device
    framework: str | None = None  # None is every one
    pythons: Mapping[str, str] = field(default_factory=dict)  # of frameworks that live elsewhere
    with_peers: bool = False

    @property
    def is_paced(self) -> bool:
        """Whether it is only suites on a CPU, with nothing added."""
        return self.device.kind == "cpu" and "" not in self.suites and not self.with_peers

    @property
    def is_limited(self) -> bool:
        return self.is_paced and not self.framework

    def frameworks(self) -> list[str]:
        if self.framework:
            return [self.framework]
        rivals = RIVALS if "frameworks" in self.suites else ()
        wanted = {*frontends.installed(), *self.pythons, *rivals}
        return sorted(wanted, key=(_QUICKEST_FIRST if self.is_limited else frontends.NAMES).index)

    def workloads(self, framework: str) -> dict[Workload, int]:
        takes_all = framework in (*RIVALS, self.framework)
        suites = [each for name, each in self.suites.items() if takes_all or name != "frameworks"]
        return {workload: calls for each in suites[::-1] for workload, calls in each.items()}

    def seconds_per_workload(self) -> float:
        most = _SECONDS_PER_WORKLOAD[self.device.kind]
        if not self.is_paced:
            return pacing.at_leisure(most, sum(map(len, self.suites.values())))
        rows = sum(len(self.workloads(name)) for name in self.frameworks())
        return pacing.in_suites(most, len(self.suites), rows)

    def extras(self, workload: Workload) -> probes.Extras:
        """Only what some view of the workload shows. A long suite in a hurry has no yardsticks."""
        names = {name for name, workloads in self.suites.items() if workload in workloads}
        is_bare = names == {"frameworks"} or (names == {"groupnorm"} and self.is_paced)
        return probes.Extras(bool(names - OWN_VIEWS.keys()), not is_bare, self.with_peers)


def new_results(device: Device) -> Results:
    import_seconds = startup.import_seconds(child_environment())
    results = Results(1, str(device), toolchain.tvm_version(), import_seconds, [], [])
    with contextlib.suppress(importlib.metadata.PackageNotFoundError):  # in a bare checkout
        results.tvmops = importlib.metadata.version("tvmops")
    return results


@dataclass
class Run:
    """Adds to the results what they lack."""

    request: Request
    results: Results
    report: Callable[[float, str], None]
    save: Callable[[], object]  # called after every row

    def __post_init__(self) -> None:
        self._limit = pacing.Limit(len(self.request.suites) * self.request.is_limited)
        # Neither depends on the framework, but both do on the number of threads.
        self._kernels_alone: dict[tuple[Workload, tuple[Candidate, ...], int], float | None] = {}
        self._slow_untuned: dict[Workload, dict[int, float]] = defaultdict(dict)

    def measure(self) -> None:
        request, results = self.request, self.results
        for name, workloads in request.suites.items():
            results.add_suite(name, list(map(str, workloads)))
        names = request.frameworks()
        for position, name in enumerate(names):
            self._span = position / len(names), 1 / len(names)
            try:
                self._measure_from(name)
            except environments.AbsentError as why:
                if not any(own.name == name for own in results.frameworks):
                    results.absent[name] = str(why)
        if not (results.frameworks or results.failures):
            causes = [f"{name}: {why}" for name, why in results.absent.items()]
            raise TvmopsError("\n".join([f"no framework can use {request.device}", *causes]))

    def _measure_from(self, name: str) -> None:
        request = self.request
        workloads = set(map(str, request.workloads(name)))
        saved = [own.subjects() for own in self.results.frameworks if own.name == name]
        if "models" not in request.suites and any(each >= workloads for each in [set(), *saved]):
            return
        out_of_time = environments.AbsentError(f"out of time: {pacing.OUT_OF_TIME}")
        if self._limit.is_reached:
            raise out_of_time
        self._say(0, f"{name}: starting")
        is_rival = name in RIVALS and "frameworks" in request.suites
        settings = self._common_threads() if is_rival else None
        worker = environments.start(name, request.pythons.get(name), request.device, settings)
        measurer = kernel_harness.new_worker()
        with self._limit.closing(worker), self._limit.closing(measurer):
            try:
                self._measure_in(worker, measurer)
            except TvmopsError:
                if self._limit.is_reached:
                    raise out_of_time from None
                raise

    def _measure_in(self, worker: FrameworkWorker, measurer: Worker) -> None:
        request, device = self.request, self.request.device
        own = self.results.include(_introduce(worker, device))
        workloads, done = request.workloads(own.name), own.subjects()
        todo = [
            each
            for each in workloads
            if str(each) not in done and self._fits(each, own) and self._is_wanted(worker, each)
        ]
        steps: dict[str, Callable[[], None]] = {
            str(each): partial(self._add_rows, worker, measurer, each, workloads[each], own)
            for each in todo
        }
        if "models" in request.suites:
            steps |= models.steps(worker, device, request.with_peers, own)
        self._build(worker, todo)
        self._take(steps, own, worker, measurer)
        if "dispatch" in request.suites:
            self._say(1, f"{own.name}: many shapes")
            count = _ROTATED_IN_A_HURRY if request.is_limited else _ROTATED_SHAPES
            own.add_overheads(worker.run(overheads.for_many_shapes, device, count))
            own.rotated_shapes = count
        with_functions = (each for each in todo if each.operator.has_function)
        if measured := [each for each in with_functions if str(each) in own.subjects()]:
            smallest = min(measured, key=lambda w: w.problem.bytes_moved)
            worker.restart()
            own.first_call_s = worker.call(startup.first_call_seconds, own.name, smallest, device)

    def _take(
        self, steps: Mapping[str, Callable[[], None]], own: FrameworkResults, *workers: Worker
    ) -> None:
        for position, (subject, step) in enumerate(steps.items()):
            self._say(position / len(steps), f"{subject} from {own.name}")
            try:
                step()
            except TvmopsError as error:
                if self._limit.is_reached:
                    own.skipped |= dict.fromkeys(list(steps)[position:], pacing.OUT_OF_TIME)
                    raise
                self._note_failure(subject, str(error), own)
                for worker in workers:
                    worker.restart()
            self.save()

    def _is_wanted(self, worker: FrameworkWorker, workload: Workload) -> bool:
        """Where NumPy has no operator, its row would only repeat another framework's kernel."""
        device = self.request.device
        if not worker.run(framework_benchmark.can_call, workload, device):
            return False
        if worker.name in RIVALS or not self.request.is_limited:
            return True
        is_new = not any(str(workload) in own.subjects() for own in self.results.frameworks)
        return is_new or worker.run(framework_benchmark.caller, workload, device).has_operator

    def _common_threads(self) -> Settings | None:
        """Side by side, all get the threads of the first."""
        counts = (own.settings.threads for own in self.results.frameworks if own.name in RIVALS)
        return Settings(threads) if (threads := next(counts, 0)) else None

    def _fits(self, workload: Workload, own: FrameworkResults) -> bool:
        if refusal := limits.refusal(workload, self.request.device):
            self._note_failure(str(workload), refusal, own)
        return not refusal

    def _note_failure(self, subject: str, cause: str, own: FrameworkResults) -> None:
        """A suite is for devices of every size, so what does not fit is no failure of it."""
        is_named = subject in map(str, self.request.suites.get("", ()))
        if is_named or not (cause.startswith(limits.TOO_LARGE) or _NO_MEMORY.search(cause)):
            self.results.failures.append(f"{subject} from {own.name}: {cause}")
        else:
            own.skipped[subject] = cause.partition(". ")[0]

    def _build(self, worker: FrameworkWorker, workloads: list[Workload]) -> None:
        """On every core, and before anything is timed. A row reports its kernel's failure."""
        self._say(0, f"{worker.name}: compiling")
        kernels = set()
        for each in workloads:
            with contextlib.suppress(TvmopsError):
                extras = self.request.extras(each)
                kernels.update(worker.run(probes.kernels, each, self.request.device, extras))
        with contextlib.closing(Builders(len(kernels))) as builders:
            for build in list(map(builders.build, kernels)):
                build.exception()

    def _add_rows(
        self,
        worker: FrameworkWorker,
        measurer: Worker,
        workload: Workload,
        calls: int,
        own: FrameworkResults,
    ) -> None:
        extras, threads = self.request.extras(workload), own.settings.threads
        slow = self._slow_untuned[workload]
        if threads in slow or (slow and self.request.is_limited):
            extras = dataclasses.replace(extras, untuned=False)
        rows = self._rows(worker, workload, extras)
        if self.request.device.kind == "cpu" and (us := rows[0].untuned_us) and us > probes.SLOW_US:
            slow[threads] = us
        has_graphs = rows[0].timing_mode == "kernel"
        alone = None if has_graphs else self._kernel_alone(worker, measurer, workload)
        own.rows += [
            replace(
                row, calls=calls, kernel_us=alone, untuned_us=row.untuned_us or slow.get(threads)
            )
            for row in rows
        ]

    def _rows(
        self, worker: FrameworkWorker, workload: Workload, extras: probes.Extras
    ) -> list[Row]:
        """A peer may kill the worker or spoil its CUDA context, which must not cost the row."""
        seconds = self.request.seconds_per_workload()
        measure = partial(worker.run, probes.rows, workload, self.request.device, seconds)
        try:
            return measure(extras)
        except TvmopsError as error:
            if not extras.peers:
                raise
            worker.restart()
            left_out = {"every peer": probes.first_line(error)}
        rows = measure(dataclasses.replace(extras, peers=False))
        return [replace(row, peers_left_out=left_out) for row in rows]

    def _kernel_alone(
        self, worker: FrameworkWorker, measurer: Worker, workload: Workload
    ) -> float | None:
        device = self.request.device
        kernels = worker.run(probes.tuned_kernels, workload, device)
        threads = worker.run(framework_benchmark.caller, workload, device).settings.threads
        if (key := (workload, kernels, threads)) not in self._kernels_alone:
            seconds = _KERNEL_SHARE * self.request.seconds_per_workload()
            self._kernels_alone[key] = measurer.call(probes.kernel_us, *key, seconds)
        return self._kernels_alone[key]

    def _say(self, done: float, doing: str) -> None:
        start, length = self._span
        self.report(start + done * length, doing)


def _introduce(worker: FrameworkWorker, device: Device) -> FrameworkResults:
    settings = worker.run(framework_benchmark.caller, probes.TINY, device).settings
    added, version = worker.run(overheads.for_one_shape, device), worker.run(probes.version)
    function = added.pop("function")
    return FrameworkResults(worker.name, version, settings, function, None, [], overheads_us=added)
