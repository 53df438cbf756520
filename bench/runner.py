"""Running a benchmark over every framework that reaches the device."""

import statistics
import subprocess
import sys
from collections.abc import Callable

from tvmops.bench import probes
from tvmops.bench.results import FrameworkResults, Results
from tvmops.device import Device
from tvmops.errors import TvmopsError
from tvmops.ops import OPERATORS
from tvmops.runtime import glue
from tvmops.tuning import arena, limits
from tvmops.tuning.pools import framework_workers
from tvmops.worker import child_environment
from tvmops.workload import Workload

_SECONDS_PER_WORKLOAD = 3.0
_TIME_IMPORT = "from time import perf_counter as now; t = now(); import tvmops; print(now() - t)"


def run_bench(
    workloads: list[Workload],
    device: Device,
    framework: str | None,
    report: Callable[[float, str], None],
) -> Results:
    refusals = {workload: limits.refusal(workload, device) for workload in workloads}
    measurable = [workload for workload, refusal in refusals.items() if not refusal]
    failures = [f"{workload}: {refusal}" for workload, refusal in refusals.items() if refusal]
    results = Results(1, str(device), glue.tvm_version(), _import_seconds(), [], failures)
    if not measurable:
        return results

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
                    rows += worker.run(probes.rows, workload, device, _SECONDS_PER_WORKLOAD)
                    measured.append(workload)
                except TvmopsError as error:
                    failures.append(f"{workload} from {worker.name}: {error}")
                    worker.restart()
            worker.restart()
            smallest = min(measured, key=lambda w: OPERATORS[w.operator].flops(w), default=None)
            first_call = (
                worker.run(probes.first_call_seconds, smallest, device) if smallest else None
            )
            results.frameworks.append(
                FrameworkResults(
                    worker.name,
                    worker.run(probes.version),
                    worker.run(arena.caller, measurable[0], device).settings,
                    worker.run(probes.fallback_overhead_us, device),
                    first_call,
                    rows,
                )
            )
    return results


def _import_seconds() -> float:
    command = [sys.executable, "-P", "-c", _TIME_IMPORT]
    times = [float(subprocess.check_output(command, env=child_environment())) for _ in range(3)]
    return round(statistics.median(times), 4)
