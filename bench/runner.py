"""Running a benchmark over every framework that reaches the device."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial

from msgspec.structs import replace

from tvmops.bench import probes, startup
from tvmops.bench.models import runner as models
from tvmops.bench.results import FrameworkResults, Results
from tvmops.device import Device
from tvmops.errors import TvmopsError
from tvmops.ops import OPERATORS
from tvmops.parsing import parse_workload
from tvmops.runtime import glue
from tvmops.tuning import arena, limits
from tvmops.tuning.pools import FrameworkWorker, framework_workers
from tvmops.worker import child_environment
from tvmops.workload import Workload

_SECONDS_PER_WORKLOAD = {"cuda": 2.0, "cpu": 5.0}  # a CPU's times are noisier


@dataclass(frozen=True)
class Request:
    workloads: Mapping[Workload, int]  # each with its number of calls
    with_models: bool
    device: Device
    with_peers: bool


def run_bench(
    request: Request, framework: str | None, report: Callable[[float, str], None]
) -> Results:
    device = request.device
    refusals = {workload: limits.refusal(workload, device) for workload in request.workloads}
    failures = [f"{workload}: {refusal}" for workload, refusal in refusals.items() if refusal]
    measurable = {each: calls for each, calls in request.workloads.items() if not refusals[each]}
    import_seconds = startup.import_seconds(child_environment())
    results = Results(1, str(device), glue.tvm_version(), import_seconds, [], failures)
    if not (measurable or request.with_models):
        return results

    report(0, "starting workers")
    with framework_workers(device, framework) as workers:
        if not workers:
            raise TvmopsError(f"no installed framework can use {device}")
        for position, worker in enumerate(workers):
            own = _new_results(worker, next(iter(measurable), probes.TINY), device)
            steps: dict[str, Callable[[], None]] = {
                str(workload): partial(_add_rows, worker, workload, request, own)
                for workload in measurable
                if worker.run(arena.can_call, workload)
            }
            if request.with_models:
                steps |= models.steps(worker, device, request.with_peers, own)
            for done, (subject, step) in enumerate(steps.items()):
                report((position + done / len(steps)) / len(workers), f"{worker.name}: {subject}")
                try:
                    step()
                except TvmopsError as error:
                    failures.append(f"{subject} from {worker.name}: {error}")
                    worker.restart()
            measured = [parse_workload(row.workload) for row in own.rows]
            own.first_call_s = _first_call_seconds(worker, measured, device)
            results.frameworks.append(own)
    return results


def _new_results(worker: FrameworkWorker, example: Workload, device: Device) -> FrameworkResults:
    settings = worker.run(arena.caller, example, device).settings
    overhead = worker.run(probes.fallback_overhead_us, device)
    return FrameworkResults(worker.name, worker.run(probes.version), settings, overhead, None, [])


def _add_rows(
    worker: FrameworkWorker, workload: Workload, request: Request, results: FrameworkResults
) -> None:
    seconds = _SECONDS_PER_WORKLOAD[request.device.kind]
    rows = worker.run(probes.rows, workload, request.device, seconds, request.with_peers)
    results.rows += [replace(row, calls=request.workloads[workload]) for row in rows]


def _first_call_seconds(
    worker: FrameworkWorker, cached: list[Workload], device: Device
) -> float | None:
    if not cached:
        return None
    smallest = min(cached, key=lambda each: OPERATORS[each.operator].bytes_moved(each))
    worker.restart()
    return worker.call(startup.first_call_seconds, worker.name, smallest, device)
