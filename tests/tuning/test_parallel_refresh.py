import contextlib
import dataclasses
import itertools
import os
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support import make_record
from tvmops import device, schedules
from tvmops.errors import TvmopsError
from tvmops.logs import log
from tvmops.logs.parsing import parse_workload
from tvmops.tuning import limits, parallel_refresh, turns
from tvmops.tuning.tuner import Outcome, Request
from tvmops.worker import Worker

DOTS = [parse_workload(f"dot {rows}x40 40x32 float32") for rows in range(20, 26)]


@pytest.fixture
def two_tuners(monkeypatch):
    if len(os.sched_getaffinity(0)) < 2:
        pytest.skip("needs two cores")
    monkeypatch.setattr(parallel_refresh, "_count_tuners", lambda request: 2)


def log_stale_defaults(workloads, where):
    kernels = {each: schedules.defaults(each.problem, where)[0] for each in workloads}
    records = [
        make_record(each, revision=0, family=kernel.family.name, config=kernel.fields)
        for each, kernel in kernels.items()
    ]
    log.append(log.path_of("another device", where.arch), records)


def refresh(workloads, where, framework, budget=3600):
    request = Request(workloads, where, budget, framework, refresh=True)
    return parallel_refresh.run(request, lambda spent, doing: None)


@pytest.mark.parametrize("kind", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_each_workload_is_refreshed_once_and_a_backward_one_after_its_forward_one(two_tuners, kind):
    pytest.importorskip("torch")
    where, backward = device.find(kind, 0), parse_workload("softmax 8x64 float32 backward")
    known = [*DOTS, *backward.passes()]
    log_stale_defaults(known, where)
    unknown = parse_workload("dot 3x3 3x3 float32")
    *refreshed, failed = refresh([*DOTS, backward, unknown], where, "torch")

    assert [each.winner.workload for each in refreshed] == list(map(str, known))
    assert all(each.winner.comparisons[0].framework == "torch" for each in refreshed)
    assert failed.failure == "no logged config to refresh"
    records = log.read(log.path_for(where)).records
    winners = [each.workload for each in records if each.kind == "winner"]
    assert sorted(winners) == sorted(map(str, known))
    assert winners.index(str(backward.forward())) < winners.index(str(backward))


def test_a_workload_that_needs_most_of_the_memory_is_measured_last(two_tuners):
    large = parse_workload("dot 256x256 256x256 float32")
    where = dataclasses.replace(device.cpu(), memory_bytes=4 * large.problem.bytes_moved)
    assert limits.refusal(large, where, sharers=2)
    log_stale_defaults([large, *DOTS[:2]], where)
    assert all(each.winner for each in refresh([large, *DOTS[:2]], where, "numpy"))
    assert log.read(log.path_for(where)).records[-1].workload == str(large)


def test_what_the_budget_does_not_reach_is_no_failure(two_tuners):
    log_stale_defaults(DOTS, device.cpu())
    outcomes = refresh(DOTS, device.cpu(), "numpy", budget=0.1)
    assert sum(bool(each.winner) for each in outcomes) <= 2
    assert not any(each.failure for each in outcomes)


def test_a_search_begins_with_a_refresh_and_keeps_what_it_does_not_reach(two_tuners, monkeypatch):
    known, new = DOTS[:2], DOTS[2]
    log_stale_defaults(known, device.cpu())
    searches = []

    def reach_nothing(request, report):
        searches.append(request)
        return [Outcome(each) for each in request.workloads]

    monkeypatch.setattr(parallel_refresh, "run_tuner", reach_nothing)
    request = Request([*known, new], device.cpu(), 3600, "numpy")
    outcomes = parallel_refresh.run(request, lambda spent, doing: None)
    assert [bool(each.winner) for each in outcomes] == [True, True, False]
    assert not any(each.failure for each in outcomes)
    (search,) = searches
    assert (search.workloads, search.refresh) == (request.workloads, False)
    assert search.budget < request.budget
    assert parallel_refresh._unmeasured(request) == []


def test_a_tuner_that_cannot_start_says_why(two_tuners):
    with pytest.raises(TvmopsError, match="jax is not installed"):
        refresh(DOTS, device.cpu(), "jax")


@pytest.mark.parametrize(
    ("workloads", "cores", "gib", "tuners"),
    [(1000, 64, 80, 8), (1000, 64, 24, 3), (1000, 4, 80, 2), (20, 64, 80, 1)],
)
def test_each_tuner_has_cores_memory_and_work(monkeypatch, workloads, cores, gib, tuners):
    host = dataclasses.replace(device.cpu(), memory_bytes=1 << 40)
    monkeypatch.setattr(device, "cpu", lambda: host)
    monkeypatch.setattr(device, "usable_cores", lambda: cores)
    gpu = dataclasses.replace(device.nominal_gpu(120), memory_bytes=gib << 30)
    assert parallel_refresh._count_tuners(Request(DOTS[:1] * workloads, gpu, 1)) == tuners
    assert parallel_refresh._count_tuners(Request(DOTS[:1] * workloads, host, 1)) == 1


def times_on_the_gpu():
    spans = []

    def work():
        start = time.monotonic()
        time.sleep(0.01)
        spans.append((start, time.monotonic()))

    for _ in range(20):
        with turns.taken():
            with turns.given_up():
                time.sleep(0.005)
            work()
    return spans


def times_of_a_worker(lock_path):
    turns.join(lock_path)
    with contextlib.closing(Worker()) as worker:
        return worker.call(times_on_the_gpu)


def test_the_workers_of_two_tuners_never_have_the_gpu_at_once(tmp_path):
    (lock := tmp_path / "lock").touch()

    def run_a_tuner(_):
        with contextlib.closing(Worker()) as tuner:
            return tuner.call(times_of_a_worker, str(lock))

    with ThreadPoolExecutor() as threads:
        spans = sorted(itertools.chain(*threads.map(run_a_tuner, range(2))))
    assert len(spans) == 40
    assert all(end <= start for (_, end), (start, _) in itertools.pairwise(spans))
