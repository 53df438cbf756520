"""The suite `models`: whole programs, and shapes that nobody tuned."""

from collections import Counter
from collections.abc import Callable
from functools import partial

from tvmops.bench import coverage
from tvmops.bench.models import probes
from tvmops.bench.results import FrameworkResults
from tvmops.device import Device
from tvmops.errors import TvmopsError
from tvmops.logs import parsing
from tvmops.ops.operator import Workload
from tvmops.runtime import policy
from tvmops.tuning import framework_benchmark
from tvmops.tuning.pools import FrameworkWorker, framework_workers

_SECONDS_PER_COMPARISON = {"cuda": 3.0, "cpu": 1.5}
_SECONDS_WITH_PEERS = {"cuda": 3.0, "cpu": 15.0}  # such a run spends minutes on compiling anyway
_RANDOM_SHAPES = {"cuda": 200, "cpu": 24}
_SECONDS_PER_SHAPE = {"cuda": 0.1, "cpu": 0.25}


def workloads(device: Device, framework: str | None) -> Counter[Workload]:
    """Those of one run of every model."""
    counts: Counter[str] = Counter()
    with framework_workers(device, framework) as workers:
        for worker in workers:
            for name, lacking in worker.run(probes.names, device).items():
                counts += Counter() if lacking else worker.run(probes.workloads, name, device)
    if not counts:
        raise TvmopsError(f"the suite models needs MXNet or PyTorch, able to use {device}")
    return Counter({parsing.parse_workload(text): calls for text, calls in counts.items()})


def steps(
    worker: FrameworkWorker, device: Device, with_peers: bool, results: FrameworkResults
) -> dict[str, Callable[[], None]]:
    """By their subjects. Each adds to the results what they lack."""

    def add_model(name: str) -> None:
        seconds = (_SECONDS_WITH_PEERS if with_peers else _SECONDS_PER_COMPARISON)[device.kind]
        results.models.append(worker.run(probes.model_row, name, device, seconds, with_peers))

    def add_shape(workload: Workload) -> None:
        if worker.run(framework_benchmark.caller, workload, device).has_operator:
            seconds = _SECONDS_PER_SHAPE[device.kind]
            results.shapes.append(worker.run(probes.shape_row, workload, device, seconds))

    lacking = worker.run(probes.names, device)
    results.skipped |= {name: f"it needs {package}" for name, package in lacking.items() if package}
    shapes = coverage.random_shapes(device.kind, _RANDOM_SHAPES[device.kind], policy.winners())
    every: dict[str, Callable[[], None]] = {
        **{name: partial(add_model, name) for name, package in lacking.items() if not package},
        **{str(workload): partial(add_shape, workload) for workload in shapes},
    }
    done = results.subjects()
    return {subject: step for subject, step in every.items() if subject not in done}
