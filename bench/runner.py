"""Running a benchmark over the frameworks, one after the other."""

import contextlib
import importlib.metadata
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial

from msgspec.structs import replace

from tvmops import frontends
from tvmops.bench import environments, overheads, probes, startup
from tvmops.bench.models import runner as models
from tvmops.bench.results import FrameworkResults, Results
from tvmops.bench.suites import RIVALS
from tvmops.bench.views import OWN_VIEWS
from tvmops.compiler import toolchain
from tvmops.compiler.builders import Builders
from tvmops.device import Device
from tvmops.errors import TvmopsError
from tvmops.logs.records import Settings
from tvmops.ops.operator import Workload
from tvmops.tuning import framework_benchmark, limits
from tvmops.tuning.pools import FrameworkWorker
from tvmops.worker import Worker, child_environment

_SECONDS_PER_WORKLOAD = {"cuda": 1.0, "cpu": 5.0}  # a CPU's times are noisier
_WORKLOADS_AT_LEISURE = 50  # more of them share the time of so many, down to a second each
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

    def workloads(self, framework: str) -> dict[Workload, int]:
        takes_all = framework in (*RIVALS, self.framework)
        suites = [each for name, each in self.suites.items() if takes_all or name != "frameworks"]
        return {workload: calls for each in suites[::-1] for workload, calls in each.items()}

    def seconds_per_workload(self) -> float:
        most, count = _SECONDS_PER_WORKLOAD[self.device.kind], sum(map(len, self.suites.values()))
        return min(most, max(1, most * _WORKLOADS_AT_LEISURE / count))

    def extras(self, workload: Workload) -> probes.Extras:
        """Only what some view of the workload shows."""
        names = {name for name, workloads in self.suites.items() if workload in workloads}
        untuned, floor = bool(names - OWN_VIEWS.keys()), names != {"frameworks"}
        return probes.Extras(untuned, floor, self.with_peers)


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

    def measure(self) -> None:
        request, results = self.request, self.results
        for name, workloads in request.suites.items():
            results.add_suite(name, list(map(str, workloads)))
        rivals = RIVALS if "frameworks" in request.suites else ()
        wanted = {*frontends.installed(), *request.pythons, *rivals}
        names = (
            [request.framework] if request.framework else sorted(wanted, key=frontends.NAMES.index)
        )
        for position, name in enumerate(names):
            self._span = position / len(names), 1 / len(names)
            try:
                self._measure_from(name, is_rival=name in rivals)
            except environments.AbsentError as why:
                if not any(own.name == name for own in results.frameworks):
                    results.absent[name] = str(why)
        if not (results.frameworks or results.failures):
            causes = [f"{name}: {why}" for name, why in results.absent.items()]
            raise TvmopsError("\n".join([f"no framework can use {request.device}", *causes]))

    def _measure_from(self, name: str, is_rival: bool) -> None:
        request, device = self.request, self.request.device
        workloads, has_models = request.workloads(name), "models" in request.suites
        saved = [own.subjects() for own in self.results.frameworks if own.name == name]
        if not has_models and any(each >= set(map(str, workloads)) for each in [set(), *saved]):
            return
        self._say(0, f"{name}: starting")
        settings = self._common_threads() if is_rival else None
        worker = environments.start(name, request.pythons.get(name), device, settings)
        with contextlib.closing(worker), contextlib.closing(Worker()) as measurer:
            own = self.results.include(_introduce(worker, device))
            done = own.subjects()
            todo = [
                each
                for each in workloads
                if str(each) not in done
                and self._fits(each, own)
                and worker.run(framework_benchmark.can_call, each, device)
            ]
            self._build(worker, todo)
            steps: dict[str, Callable[[], None]] = {
                str(each): partial(self._add_rows, worker, measurer, each, workloads[each], own)
                for each in todo
            }
            if has_models:
                steps |= models.steps(worker, device, request.with_peers, own)
            for position, (subject, step) in enumerate(steps.items()):
                self._say(position / len(steps), f"{subject} from {name}")
                try:
                    step()
                except TvmopsError as error:
                    self._note_failure(subject, str(error), own)
                    worker.restart()
                    measurer.restart()
                self.save()
            if "dispatch" in request.suites:
                self._say(1, f"{name}: many shapes")
                own.add_overheads(worker.run(overheads.for_many_shapes, device))
            with_functions = (each for each in todo if each.operator.has_function)
            if measured := [each for each in with_functions if str(each) in own.subjects()]:
                smallest = min(measured, key=lambda w: w.problem.bytes_moved)
                worker.restart()
                own.first_call_s = worker.call(startup.first_call_seconds, name, smallest, device)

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
        device, alone = self.request.device, None
        seconds = self.request.seconds_per_workload()
        rows = worker.run(probes.rows, workload, device, seconds, self.request.extras(workload))
        if rows[0].timing_mode != "kernel":
            caller = worker.run(framework_benchmark.caller, workload, device)
            alone = measurer.call(
                probes.kernel_us, workload, device, caller, _KERNEL_SHARE * seconds
            )
        own.rows += [replace(row, calls=calls, kernel_us=alone) for row in rows]

    def _say(self, done: float, doing: str) -> None:
        start, length = self._span
        self.report(start + done * length, doing)


def _introduce(worker: FrameworkWorker, device: Device) -> FrameworkResults:
    settings = worker.run(framework_benchmark.caller, probes.TINY, device).settings
    added, version = worker.run(overheads.for_one_shape, device), worker.run(probes.version)
    function = added.pop("function")
    return FrameworkResults(worker.name, version, settings, function, None, [], overheads_us=added)
