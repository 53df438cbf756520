"""A long refresh on a GPU, by several tuners that take turns with it.

Most of a workload's time goes to building, and to computing and checking references. Each tuner
does that on cores of its own, so that it does not disturb the one that is timing.
"""

import contextlib
import functools
import os
import queue
import tempfile
import time
import warnings
from collections import defaultdict
from collections.abc import Iterator
from concurrent import futures
from dataclasses import replace
from typing import NamedTuple

from tvmops import device as devices
from tvmops.device import Device
from tvmops.logs import log
from tvmops.ops.operator import Workload
from tvmops.tuning import limits, turns
from tvmops.tuning.priorities import Priorities
from tvmops.tuning.seeds import Seeds
from tvmops.tuning.tuner import Outcome, Reporter, Request, WorkerPool, run_tuner
from tvmops.worker import Worker

_MOST_TUNERS = 8
_CORES_EACH = 2
_MEMORY_BYTES_EACH = 8 << 30  # on the GPU, and on the host
_WORKLOADS_EACH = 16  # fewer would not repay a tuner's start-up


class _Setup(NamedTuple):
    device: Device
    framework: str | None
    cores: tuple[int, ...]
    lock_path: str


def run(request: Request, report: Reporter) -> list[Outcome]:
    """As `run_tuner`."""
    if (count := _count_tuners(request)) < 2:
        return run_tuner(request, report)
    return _refresh(request, count, report) if request.refresh else _search(request, report)


def _search(request: Request, report: Reporter) -> list[Outcome]:
    """It begins with a refresh, if many workloads have a config but no winner here."""
    first = replace(request, workloads=_unmeasured(request), refresh=True)
    if (count := _count_tuners(first)) < 2:
        return run_tuner(request, report)
    end = time.monotonic() + request.budget
    outcomes = {each: Outcome(each) for each in request.passes}
    outcomes |= {each.workload: each for each in _refresh(first, count, report)}
    if (seconds := end - time.monotonic()) > 0:
        searched = run_tuner(replace(request, budget=seconds), report)
        outcomes |= {each.workload: each for each in searched if each.winner or each.failure}
    return list(outcomes.values())


def _unmeasured(request: Request) -> list[Workload]:
    winners = [each for each in log.read_all() if each.kind == "winner"]
    seeds = Seeds(winners, request.device)
    won = {each.workload for each in winners if not each.staleness(request.device)}
    return [each for each in request.passes if str(each) not in won and seeds.has(each)]


def _refresh(request: Request, count: int, report: Reporter) -> list[Outcome]:
    """Workloads that need more than a tuner's share of the memory come last, one at a time."""
    outcomes = {each: Outcome(each) for each in request.passes}
    shared, large = [], []
    for group in _groups(request):
        if any(limits.refusal(each, request.device, count) for each in group):
            large += group
        else:
            shared.append(group)

    report(0, "starting workers")
    with _tuners(request, count) as idle:
        deadline = time.monotonic() + request.budget

        def refresh(group: list[Workload]) -> list[Outcome]:
            worker, setup = tuner = idle.get()
            try:
                if time.monotonic() > deadline:
                    return []
                return worker.call(_tune, setup, replace(request, workloads=group, calls={}))
            finally:
                idle.put(tuner)

        threads = futures.ThreadPoolExecutor(count)
        try:
            for done, found in enumerate(threads.map(refresh, shared), start=1):
                for outcome in found:
                    outcomes[outcome.workload] = outcome
                    report(done / (len(shared) + len(large)), str(outcome.workload))
        finally:
            threads.shutdown(wait=False, cancel_futures=True)

    if large and (seconds := deadline - time.monotonic()) > 0:
        rest = run_tuner(replace(request, workloads=large, budget=seconds), report)
        outcomes |= {each.workload: each for each in rest}
    return list(outcomes.values())


def _count_tuners(request: Request) -> int:
    """On a CPU, the others' work would be on the very device that is timed."""
    if request.device.kind != "cuda":
        return 1
    memory_bytes = min(request.device.memory_bytes, devices.cpu().memory_bytes)
    return min(
        _MOST_TUNERS,
        devices.usable_cores() // _CORES_EACH,
        memory_bytes // _MEMORY_BYTES_EACH,
        len(request.workloads) // _WORKLOADS_EACH,
    )


def _groups(request: Request) -> list[list[Workload]]:
    """A backward kernel is timed with its forward one, so one tuner takes both."""
    priorities = Priorities(request.passes, request.device, log.read_all())
    groups = defaultdict(list)
    # If all tuners had large workloads at once, the GPU would wait for their references.
    for workload in priorities.in_order(by_cost=priorities.are_counted):
        groups[workload.forward()].append(workload)
    return list(groups.values())


@contextlib.contextmanager
def _tuners(request: Request, count: int) -> Iterator[queue.SimpleQueue[tuple[Worker, _Setup]]]:
    cores, idle = sorted(os.sched_getaffinity(0)), queue.SimpleQueue[tuple[Worker, _Setup]]()
    with contextlib.ExitStack() as stack:
        lock = stack.enter_context(tempfile.NamedTemporaryFile())
        threads, starting = stack.enter_context(futures.ThreadPoolExecutor(count)), []
        for index in range(count):
            own = cores[index * len(cores) // count : (index + 1) * len(cores) // count]
            setup = _Setup(request.device, request.framework, tuple(own), lock.name)
            worker = stack.enter_context(contextlib.closing(Worker()))
            starting.append(threads.submit(worker.call, _start, setup))
            idle.put((worker, setup))
        for message in dict.fromkeys(each for started in starting for each in started.result()):
            warnings.warn(message, RuntimeWarning, stacklevel=2)
        yield idle


@functools.cache
def _pool(setup: _Setup) -> WorkerPool:
    os.sched_setaffinity(0, setup.cores)  # which its workers inherit
    turns.join(setup.lock_path)
    return WorkerPool(setup.device, setup.framework, None)


def _start(setup: _Setup) -> list[str]:
    """With its warnings, such as that a framework is skipped."""
    with warnings.catch_warnings(record=True) as caught:
        _pool(setup).start()
    return [str(each.message) for each in caught]


def _tune(setup: _Setup, request: Request) -> list[Outcome]:
    return _pool(setup).tune(request, lambda spent, doing: None)
