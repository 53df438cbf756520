"""Which path the logs choose."""

import threading

import numpy as np
import pytest
from msgspec.structs import replace

import tvmops
from tests.support import calls, log_a_dot, make_comparison, make_record
from tvmops import device, folders, schedules
from tvmops.logs import log
from tvmops.logs.parsing import parse_workload
from tvmops.logs.records import Settings
from tvmops.runtime import modes, policy

A = np.ones((16, 16), np.float32)
WORKLOAD = parse_workload("dot 16x16 16x16 float32")


def explain(*arrays, **options):
    return tvmops.explain(tvmops.dot, *(arrays or (A, A)), **options)


def test_an_untuned_call_falls_back_and_names_the_command():
    tvmops.dot(A, A)
    assert tvmops.stats() == {"dot 16x16 16x16 float32": {"tuned": 0, "fallback": 1}}
    explanation = explain()
    assert (explanation.path, explanation.config, explanation.speedup) == ("fallback", None, None)
    assert explanation.reason.endswith(
        "tvmops tune 'dot 16x16 16x16 float32' --framework numpy --target llvm"
    )


@pytest.mark.parametrize(
    ("speedups", "path"),
    [
        ({"waited": 1.04}, "tuned"),
        ({"waited": 1.03}, "fallback"),
        ({"waited": 1.2, "noise": 0.25}, "fallback"),
        ({"waited": 1.5, "queued": 1.5, "kernel": 0.98}, "tuned"),
        ({"waited": 1.5, "queued": 1.5, "kernel": 0.9}, "fallback"),
        ({"waited": 1.5, "queued": 0.9, "kernel": 2}, "fallback"),
        ({"kernel": 2}, "fallback"),
        ({"waited": 2, "error": 1e-4}, "fallback"),
        ({"waited": 2, "version": "another"}, "tuned"),
    ],
)
def test_a_kernel_runs_only_after_a_clear_win_on_the_callers_timing_mode(speedups, path):
    log_a_dot(A, A, **speedups)
    assert (tvmops.dot(A, A) == 16).all()
    assert calls(path) == 1
    assert explain().path == path


def test_a_kernel_that_is_refused_for_its_error_gives_both():
    lost = replace(make_comparison("numpy", Settings(), error=3e-5, waited=2), native_error=1e-5)
    log.append(log.path_for(device.cpu()), [make_record(WORKLOAD, comparisons=[lost])])
    choice = policy.choose(WORKLOAD, device.cpu(), policy.Caller("numpy", Settings()), modes.AUTO)
    assert choice.reason == "the kernel's error of 3e-05 is more than twice numpy's, 1e-05"


def test_explain_gives_the_config_and_the_speedup():
    record = log_a_dot(A, A, waited=1.5)
    assert explain().config == {"family": "cpu.packed_gemm", **record.config}
    assert explain().speedup == 1.5
    assert tvmops.stats() == {}


def test_capturing_goes_by_kernel_time_alone():
    gpu = device.nominal_gpu(120)
    comparison = make_comparison("torch", Settings(), kernel=1.5, queued=0.8, waited=0.9)
    log.append(log.path_for(gpu), [make_record(WORKLOAD, gpu, [comparison])])
    for capturing, speedup in [(True, 1.5), (False, 0.8)]:
        caller = policy.Caller("torch", Settings(), capturing=capturing)
        choice = policy.choose(WORKLOAD, gpu, caller, modes.AUTO)
        assert (choice.candidate is not None, choice.speedup) == (capturing, speedup)


def test_another_frameworks_time_does_not_serve():
    comparison = make_comparison("torch", Settings(2), waited=9)
    log.append(log.path_for(device.cpu()), [make_record(WORKLOAD, comparisons=[comparison])])
    assert explain().path == "fallback"
    assert "no time is on record for numpy" in explain().reason
    assert "--refresh" in explain().reason


def test_a_record_serves_every_rank_of_its_matrices_but_no_other_transpose():
    log_a_dot(A, A)
    assert explain(A.reshape(2, 8, 16), A.reshape(16, 4, 4)).path == "tuned"
    assert explain(A, A, transpose_b=True).path == "fallback"


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"device": "Other CPU"}, "measured on Other CPU"),
        ({"revision": 0}, "measured with revision 0 of cpu.packed_gemm"),
        ({"revision": 0, "config": {"gone": 1}}, "measured with revision 0 of cpu.packed_gemm"),
    ],
)
def test_a_stale_record_is_reported_and_unused(changes, cause):
    log_a_dot(A, A, changes=changes)
    tvmops.dot(A, A)
    assert calls("tuned") == 0
    assert f"stale, {cause}" in explain().reason


@pytest.mark.parametrize("family", ["cuda.hopper_gemm", "cuda.mma_gemm"])
def test_another_gpus_record_is_stale_whether_or_not_its_kernel_runs_here(family):
    there, here = device.nominal_gpu(90), device.nominal_gpu(120)
    kernel = next(
        each for each in schedules.defaults(WORKLOAD.problem, there) if each.family.name == family
    )
    fields = {"family": family, "revision": kernel.family.revision, "config": kernel.fields}
    comparison = make_comparison("torch", Settings(), waited=2)
    log.append(log.path_for(there), [make_record(WORKLOAD, there, [comparison], **fields)])
    caller = policy.Caller("torch", Settings())
    assert policy.choose(WORKLOAD, there, caller, modes.AUTO).candidate == kernel
    choice = policy.choose(WORKLOAD, here, caller, modes.AUTO)
    assert choice.candidate is None
    assert choice.reason == "the record is stale, measured on any GPU (sm_90a)"
    assert ("--refresh" in choice.explanation().reason) == (family == "cuda.mma_gemm")
    assert "not tuned" in explain().reason  # a GPU's record says nothing of a CPU


def test_the_users_log_outranks_the_shipped_one_and_later_lines_earlier_ones(log_dir):
    log_a_dot(A, A, waited=2)
    log_dir.rename(folders.SHIPPED_LOGS)
    assert explain().speedup == 2
    log_a_dot(A, A, waited=3)
    log_a_dot(A, A, waited=0.5)
    assert (explain().path, explain().speedup) == ("fallback", 0.5)


def test_mode_tuned_runs_the_logged_kernel_even_if_it_lost():
    generic = {"family": "cpu.generic_dot", "config": {"rows": 4, "columns": 64}}
    log_a_dot(A, A, waited=0.1, changes=generic)
    with tvmops.mode("tuned"):
        assert explain().config["family"] == "cpu.generic_dot"


def test_modes_nest_and_belong_to_one_thread():
    elsewhere = threading.Thread(target=tvmops.dot, args=(A, A))
    with tvmops.mode("tuned"):
        elsewhere.start()
        elsewhere.join()
        with tvmops.mode("fallback"):
            tvmops.dot(A, A)
        tvmops.dot(A, A)
    tvmops.dot(A, A)
    assert (calls("tuned"), calls("fallback")) == (1, 3)


def test_the_environment_sets_the_default_mode(monkeypatch):
    monkeypatch.setenv("TVMOPS_MODE", "Tuned")
    assert explain().path == "tuned"
    monkeypatch.setenv("TVMOPS_MODE", "fast")
    with pytest.raises(ValueError, match="TVMOPS_MODE must be auto, fallback or tuned, not 'fast'"):
        tvmops.dot(A, A)


def test_wrong_arguments_are_named():
    with pytest.raises(ValueError, match="not 'quick'"):
        tvmops.mode("quick")
    with pytest.raises(TypeError, match="expected a tvmops operator"):
        tvmops.explain(np.dot, A, A)
    with pytest.raises(TypeError, match="dot: got an unexpected keyword argument 'axis'"):
        explain(axis=1)
    with pytest.raises(ValueError, match="budget must be a positive"):
        tvmops.tune(tvmops.dot, A, A, budget=0)
