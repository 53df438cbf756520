"""Running a benchmark over every framework that reaches the device."""

from collections.abc import Callable, Mapping

from msgspec.structs import replace

from tvmops.bench import probes, startup
from tvmops.bench.results import FrameworkResults, Results
from tvmops.device import Device
from tvmops.errors import TvmopsError
from tvmops.ops import OPERATORS
from tvmops.runtime import glue
from tvmops.tuning import arena, limits
from tvmops.tuning.pools import FrameworkWorker, framework_workers
from tvmops.worker import child_environment
from tvmops.workload import Workload

_SECONDS_PER_WORKLOAD = {"cuda": 2.0, "cpu": 5.0}  # a CPU's times are noisier


def run_bench(
    workloads: Mapping[Workload, int],
    device: Device,
    framework: str | None,
    with_peers: bool,
    report: Callable[[float, str], None],
) -> Results:
    """Each workload has its number of calls."""
    refusals = {workload: limits.refusal(workload, device) for workload in workloads}
    measurable = [workload for workload, refusal in refusals.items() if not refusal]
    failures = [f"{workload}: {refusal}" for workload, refusal in refusals.items() if refusal]
    import_seconds = startup.import_seconds(child_environment())
    results = Results(1, str(device), glue.tvm_version(), import_seconds, [], failures)
    if not measurable:
        return results

    seconds = _SECONDS_PER_WORKLOAD[device.kind]
    report(0, "starting workers")
    with framework_workers(device, framework) as workers:
        if not workers:
            raise TvmopsError(f"no installed framework can use {device}")
        for position, worker in enumerate(workers):
            rows, measured = [], []
            for done, workload in enumerate(measurable):
                progress = (position + done / len(measurable)) / len(workers)
                report(progress, f"{worker.name}: {workload}")
                try:
                    if worker.run(arena.can_call, workload):
                        own = worker.run(probes.rows, workload, device, seconds, with_peers)
                        rows += [replace(row, calls=workloads[workload]) for row in own]
                        measured.append(workload)
                except TvmopsError as error:
                    failures.append(f"{workload} from {worker.name}: {error}")
                    worker.restart()
            results.frameworks.append(
                FrameworkResults(
                    worker.name,
                    worker.run(probes.version),
                    worker.run(arena.caller, measurable[0], device).settings,
                    worker.run(probes.fallback_overhead_us, device),
                    _first_call_seconds(worker, measured, device),
                    rows,
                )
            )
    return results


def _first_call_seconds(
    worker: FrameworkWorker, cached: list[Workload], device: Device
) -> float | None:
    if not cached:
        return None
    smallest = min(cached, key=lambda each: OPERATORS[each.operator].bytes_moved(each))
    worker.restart()
    return worker.call(startup.first_call_seconds, worker.name, smallest, device)
