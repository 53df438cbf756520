import contextlib
import io
import math
import os
import resource
import shutil
import signal
import time

import numpy as np
import psutil
import pytest

import tvmops
from tests.fake_families import Faulty, Slow
from tests.support import make_record, start_python
from tvmops import device, schedules
from tvmops.bench import replay
from tvmops.compiler.builders import Builders
from tvmops.errors import TvmopsError
from tvmops.ir import reference
from tvmops.logs import log
from tvmops.logs.parsing import parse_workload
from tvmops.logs.records import Settings
from tvmops.runtime import native_runtime
from tvmops.tuning import kernel_harness, limits, search, verify
from tvmops.tuning.cost_model import CostModel
from tvmops.tuning.tuner import Request, run_tuner
from tvmops.worker import Worker

WORKLOAD = parse_workload("dot 24x40 40x32 float32")


def logged(kind):
    return [
        record for record in log.read(log.path_for(device.cpu())).records if record.kind == kind
    ]


def tune(*workloads, budget, report=lambda *_: None, **options):
    return run_tuner(Request(list(workloads), device.cpu(), budget, "numpy", **options), report)


def test_tune_logs_a_winner_for_these_arrays_and_leaves_them_alone(front):
    if front.name == "mxnet.np":
        pytest.skip("the same as mx.nd")
    a, b = front.random(2, 40, 64), front.random(48, 64)
    before = front.values(a), front.values(b)
    assert "not tuned" in tvmops.explain(tvmops.dot, a, b, transpose_b=True).reason
    explanation = tvmops.tune(tvmops.dot, a, b, transpose_b=True, budget="2s")
    winner = log.read(log.path_for(front.device)).records[-1]
    (comparison,) = winner.comparisons
    assert (winner.kind, winner.workload) == ("winner", "dot 80x64 48x64 float32 transpose_b")
    assert (comparison.framework, comparison.version) == (front.name, front.framework.version)
    assert explanation.speedup == comparison.deciding_timing(capturing=False).speedup
    assert 0 < winner.error < 1e-5
    for array, values in zip((a, b), before, strict=True):
        np.testing.assert_array_equal(front.values(array), values)


def test_wrong_crashing_and_hanging_candidates_are_rejected(monkeypatch):
    monkeypatch.setattr(schedules, "FAMILIES", [Faulty()])
    monkeypatch.setattr(search, "HANG_SECONDS", 3)
    (outcome,) = tune(WORKLOAD, budget=200)
    failures = {Faulty.faults[each.config["kind"]]: each.failure for each in logged("trial")}
    assert outcome.winner.config == {"kind": 0}
    assert failures.pop("none") == ""
    assert "Segmentation fault" in failures.pop("crash")
    assert "no answer within" in failures.pop("hang")
    assert "outside its arrays" in failures.pop("overrun")
    assert "outside its arrays" in failures.pop("underrun")
    assert "384 of 768 elements" in failures.pop("half")
    assert ["out of tolerance" in failure for failure in failures.values()] == [True, True]


def test_slow_candidates_do_not_stretch_the_budget(monkeypatch):
    monkeypatch.setattr(schedules, "FAMILIES", [Slow()])
    (outcome,) = tune(WORKLOAD, budget=5)
    assert outcome.winner.config == {"kind": 0}
    # Each of the other 49 takes four seconds to verify and time, so at most one has had its turn.
    assert len(logged("trial")) <= 2
    assert not any(record.failure for record in logged("trial"))


def test_the_costliest_ones_defaults_come_first_and_the_rest_are_unreached():
    workloads = [parse_workload(f"dot {rows}x8 8x8 float32") for rows in range(100, 129)]
    outcomes = tune(*workloads, budget=3)
    reached = [str(outcome.workload) for outcome in outcomes[::-1] if outcome.winner]
    first_trials = logged("trial")[: len(reached)]
    assert 1 <= len(reached) < len(workloads)
    assert [record.workload for record in first_trials] == reached
    assert len({record.source_hash for record in first_trials}) == 1
    assert not any(outcome.failure for outcome in outcomes)
    assert reached[0] == str(workloads[-1])

    tune(*workloads, budget=0.1)
    assert logged("winner")[-1].workload == str(workloads[-1 - len(reached)])


def test_the_budget_goes_where_the_programs_time_does(monkeypatch):
    rare, frequent = (parse_workload(f"dot {n}x96 96x96 float32") for n in (192, 96))
    given = {}

    def explore(search, seeds, deadline, report):
        given[search.workload] = deadline - time.monotonic()

    monkeypatch.setattr(search.Search, "explore", explore)
    monkeypatch.setattr("tvmops.tuning.tuner._COMPARISON_SECONDS", (0.3, 0.3))
    tune(rare, frequent, budget=3600, calls={rare: 1, frequent: 1000})
    assert [each.workload for each in logged("winner")] == [str(frequent), str(rare)]
    assert given[frequent] > 0.7 * 3600


def test_a_workload_that_is_too_large_is_refused_and_the_others_run():
    huge = parse_workload("dot 1000000x1000000 1000000x1000000 float16")
    refused, empty, tuned = tune(huge, parse_workload("dot 0x4 4x4 fp32"), WORKLOAD, budget=1)
    assert "too large: its arrays take 5,587.9 GiB" in refused.failure
    assert "empty" in empty.failure
    assert tuned.winner


def test_a_workload_that_runs_out_of_memory_fails_alone(monkeypatch):
    monkeypatch.setattr(limits, "refusal", lambda *_: "")
    failed, tuned = tune(parse_workload(f"dot 1x{10**15} {10**15}x1 float32"), WORKLOAD, budget=3)
    assert "Unable to allocate" in failed.failure
    assert tuned.winner


def test_the_last_winner_defends_its_place_against_lucky_trials():
    workload = parse_workload("dot 100x100 100x100 float32")
    slow = {"family": "cpu.generic_dot", "config": {"rows": 4, "columns": 64}}
    earlier = [make_record(workload, kernel_us=1e6, threads=1)]
    earlier += [make_record(workload, kind="trial", kernel_us=0.001, threads=1, **slow)]
    log.append(log.path_for(device.cpu()), earlier)
    (outcome,) = tune(workload, budget=0.1, settings=Settings(threads=1))
    assert (outcome.winner.family, outcome.winner.config) == ("cpu.packed_gemm", earlier[0].config)


def test_the_default_survives_an_unlucky_trial():
    workload = parse_workload("dot 100x100 100x100 float32")
    default = schedules.defaults(workload.problem, device.cpu())[0]
    trial = {"kind": "trial", "threads": 1}
    slow = {"family": "cpu.generic_dot", "config": {"rows": 4, "columns": 64}}
    earlier = [make_record(workload, kernel_us=1e6, config=default.fields, **trial)]
    earlier += [make_record(workload, kernel_us=100, **trial, **slow)]
    log.append(log.path_for(device.cpu()), earlier)
    (outcome,) = tune(workload, budget=0.1, settings=Settings(threads=1))
    assert (outcome.winner.family, outcome.winner.config) == (default.family.name, default.fields)


def busy_seconds_after_a_reference():
    np.ones((512, 512)) @ np.ones((512, 512))
    before = time.process_time()
    time.sleep(0.1)
    return time.process_time() - before


def test_no_thread_spins_beside_a_trial():
    with contextlib.closing(kernel_harness.new_worker()) as worker:
        assert worker.call(busy_seconds_after_a_reference) < 0.02


def test_refresh_times_a_stale_config_again_without_searching():
    generic = {"family": "cpu.generic_dot", "config": {"rows": 4, "columns": 64}}
    log.append(log.path_for(device.cpu()), [make_record(WORKLOAD, revision=0, **generic)])
    refreshed, unknown = tune(WORKLOAD, parse_workload("dot 3x3 3x3 fp32"), budget=60, refresh=True)
    assert refreshed.winner.family == "cpu.generic_dot"
    assert refreshed.winner.staleness(device.cpu()) == ""
    assert [each.framework for each in refreshed.winner.comparisons] == ["numpy"]
    assert len(logged("trial")) == 1
    assert unknown.failure == "no logged config to refresh"


def fill_the_disk(process):
    """For that process alone: the log's next line is cut off after ten bytes."""
    size = log.path_for(device.cpu()).stat().st_size + 10
    resource.prlimit(process.pid, resource.RLIMIT_FSIZE, (size, size))


@pytest.mark.parametrize(
    ("stop", "status", "message"),
    [
        (lambda process: process.send_signal(signal.SIGINT), 1, "resumes"),
        pytest.param(lambda process: process.kill(), -signal.SIGKILL, "", marks=pytest.mark.slow),
        pytest.param(fill_the_disk, 1, "cannot write the log", marks=pytest.mark.slow),
    ],
    ids=["ctrl-c", "kill-9", "full-disk"],
)
def test_an_interrupted_run_leaves_no_worker_and_resumes(stop, status, message):
    command = "-m", "tvmops", "tune", str(WORKLOAD), "--target", "llvm", "--framework", "numpy"
    process = start_python(*command, "--budget", "10m")
    while len(logged("trial")) < 2:
        assert process.poll() is None, process.stderr.read()
        time.sleep(0.05)
    workers = psutil.Process(process.pid).children()
    stop(process)
    _, errors = process.communicate(timeout=60)
    assert (process.returncode, message in errors) == (status, True), errors
    _, left = psutil.wait_procs(workers, timeout=10)
    assert workers
    assert [worker for worker in left if worker.status() != psutil.STATUS_ZOMBIE] == []

    finished = logged("trial")
    (outcome,) = tune(WORKLOAD, budget=3)
    configs = [str(record.config) for record in logged("trial")]
    assert outcome.winner
    assert logged("trial")[: len(finished)] == finished
    assert len(set(configs)) == len(configs)


def test_a_cache_that_fills_up_ends_the_run_with_its_cause(tmp_path):
    cache = tmp_path / "cache"
    cache.mkdir()
    shutil.copy(native_runtime.build().path, cache)
    command = "-m", "tvmops", "tune", "add 9 9 float32", "--target", "llvm", "--framework", "numpy"
    process = start_python(
        *command, "copy 9 float16", "--budget", "1h", TVMOPS_CACHE_DIR=str(cache)
    )
    while not logged("trial"):
        assert process.poll() is None, process.stderr.read()
        time.sleep(0.05)
    for each in [process, *psutil.Process(process.pid).children()]:
        resource.prlimit(each.pid, resource.RLIMIT_FSIZE, (10_000, 10_000))  # a log, but no binary
    _, errors = process.communicate(timeout=240)
    assert process.returncode == 1
    assert f"cannot write to the cache {cache} (File too large)" in errors


def test_a_stopped_worker_goes_on():
    with contextlib.closing(Worker()) as worker:
        pid = worker.call(os.getpid)
        worker.call(signal.raise_signal, signal.SIGSTOP, timeout=120)
        os.kill(pid, signal.SIGSTOP)
        assert worker.call(len, bytes(1 << 24), timeout=120) == 1 << 24
        assert worker.call(os.getpid) == pid


def test_a_containers_quota_limits_the_builders(monkeypatch):
    quota, exists, own_open = "/sys/fs/cgroup/cpu.max", os.path.exists, open

    def opened(path, *arguments, **options):
        is_quota = path == quota
        return io.StringIO("200000 100000") if is_quota else own_open(path, *arguments, **options)

    monkeypatch.setattr(os, "cpu_count", lambda: 64)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(64)))
    monkeypatch.setattr(os.path, "exists", lambda path: path == quota or exists(path))
    monkeypatch.setattr("builtins.open", opened)
    with contextlib.closing(Builders()) as builders:
        assert builders.size == 2


def test_a_log_that_cannot_be_written_ends_the_run_with_its_cause():
    log.path_for(device.cpu()).mkdir(parents=True)
    with pytest.warns(RuntimeWarning), pytest.raises(TvmopsError, match="cannot write the log"):
        tune(WORKLOAD, budget=1)


@pytest.mark.parametrize("shortcut", ["tf32 operands", "half-precision sums"])
def test_verification_notices_lost_precision(shortcut):
    dtype = "float32" if shortcut == "tf32 operands" else "float16"
    example = reference.example(parse_workload(f"dot 32x1024 1024x32 {dtype}").problem)
    a, b = (each[0].astype(np.float32) for each in example.inputs.values())
    assert verify.check([(a @ b).astype(dtype)], example) > 0
    if shortcut == "tf32 operands":
        result = a.astype(np.float16).astype(np.float32) @ b.astype(np.float16).astype(np.float32)
    else:
        result = sum((a[:, k : k + 16] @ b[k : k + 16]).astype(dtype) for k in range(0, 1024, 16))
    with pytest.raises(TvmopsError, match="out of tolerance"):
        verify.check([result], example)


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
@pytest.mark.parametrize(
    "call",
    [
        "softmax 4x50000 {}",
        "softmax 4x5000 {} backward",
        "layernorm 64x512 {} backward",
        "groupnorm 2x8x64x64 {} num_groups=2 activation=silu",
        "sum 16x4096 {} axis=1",
        "add 99 99 {}",
        "dense 40x256 40x256 {} bias activation=gelu",
        "conv2d 2x16x9x9 8x16x3x3 {} padding=1 bias",
    ],
)
def test_verification_notices_any_output_that_is_constant_or_slightly_off(call, dtype):
    workload = parse_workload(call.format(dtype))
    example, outputs = reference.example(workload.problem), workload.problem.outputs
    right = [example.outputs[each.name].reference.astype(each.dtype) for each in outputs]
    assert verify.check(right, example) < 0.005
    for position, (name, *_) in enumerate(outputs):
        exact = right[position].astype(np.float64)
        for wrong in (np.full_like(exact, exact.mean()), exact * 1.03):
            with pytest.raises(TvmopsError, match=f"elements of {name} are out of tolerance"):
                verify.check([*right[:position], wrong], example)


def test_a_step_is_right_however_its_forward_pass_rounds_a_subnormal():
    example = reference.example(parse_workload("softmax 768x4096 float16 backward").problem)
    x, dy = (example.inputs[name].astype(np.float32) for name in ("x", "dy"))
    powers = np.exp(x - x.max(-1, keepdims=True))
    for drift in (-1e-6, 1e-6):
        y = (powers / powers.sum(-1, keepdims=True) * (1 + drift)).astype(np.float16)
        dx = y * (dy - (y * dy).sum(-1, keepdims=True))
        assert verify.check([dx.astype(np.float16)], example) < 1e-3


def test_a_replay_counts_the_trials_that_reach_the_best():
    workload, gpu = parse_workload("softmax 64x1024 float16"), device.nominal_gpu(90)

    def microseconds(fields):
        return 1.0 + sum(
            abs(math.log2(fields.get(k, 64) / v))
            for k, v in {"threads": 256, "across": 4, "cluster": 1}.items()
        )

    records = [
        make_record(
            workload,
            gpu,
            kind="trial",
            family=each.family.name,
            config=each.fields,
            kernel_us=microseconds(each.fields),
        )
        for each in schedules.space(workload.problem, gpu)
    ]
    assert replay.spaces(records[1:]) == {}
    times = replay.spaces(records)[workload]
    assert replay.at_random(times) == (len(times) + 1) / 3  # with and without `lean`
    tried = replay.search(workload, times, CostModel())
    assert [times[each] == 1 for each in tried] == [False] * (len(tried) - 1) + [True]


def test_the_cost_model_carries_what_it_learned_to_a_new_shape():
    gpu, model = device.nominal_gpu(90), CostModel()
    known, new = (parse_workload(f"dot {n}x{n} {n}x{n} float16") for n in (4096, 4104))

    def is_fast(candidate):
        return candidate.fields["tile_n"] == 256

    for candidate in schedules.space(known.problem, gpu)[::3]:
        failed = candidate.family.name == "cuda.generic_dot"
        model.learn(known, candidate, math.inf if failed else 100 if is_fast(candidate) else 300)
    space = schedules.space(new.problem, gpu)
    assert sum(map(is_fast, space)) < len(space) / 4
    assert sum(map(is_fast, model.pick(new, space, 30))) >= 15
