"""Shapes that nobody tuned."""

import dataclasses

import numpy as np
import pytest

import tvmops
from tests.support import calls, log_a_call, make_comparison, make_record
from tvmops import device, folders, schedules
from tvmops.bench import coverage, training
from tvmops.frontends import dispatch
from tvmops.logs import log
from tvmops.logs.parsing import parse_workload
from tvmops.logs.records import Settings
from tvmops.runtime import counters, launch, modes, policy

SHIPPED = folders.SHIPPED_LOGS
H100 = dataclasses.replace(
    device.nominal_gpu(90), name="NVIDIA H100 80GB HBM3", multiprocessors=132
)
IN_A_GRAPH = policy.Caller("torch", Settings(), capturing=True)


def operands(m, k=192, dtype="float32"):
    return np.ones((m, k), dtype), np.ones((k, 192), dtype)


def explain(*arrays, **options):
    return tvmops.explain(tvmops.dot, *arrays, **options)


def test_a_neighbours_kernel_serves_and_is_named(caplog):
    record = log_a_call(tvmops.dot, operands(192), {}, waited=2)
    for rows in range(150, 250):
        assert (tvmops.dot(*operands(rows)) == 192).all()
    assert calls("tuned") == 100
    assert caplog.text.count("compiling") <= 1
    explanation = explain(*operands(200))
    assert explanation.reason == "predicted from 'dot 192x192 192x192 float32' (2.00x)"
    assert explanation.config == {"family": record.family, **record.config}
    assert explanation.speedup is None  # none was measured


@pytest.mark.parametrize(
    ("arrays", "options"),
    [
        (operands(192 * 8), {}),
        (operands(200, dtype="float16"), {}),
        (operands(200, k=191), {}),
        (operands(200), {"transpose_b": True}),
    ],
    ids=["far", "dtype", "alignment", "options"],
)
def test_only_like_workloads_are_neighbours(arrays, options):
    log_a_call(tvmops.dot, operands(192), {}, waited=9)
    assert "not tuned" in explain(*arrays, **options).reason


@pytest.mark.parametrize(
    ("timings", "doubt"),
    [
        ({192: {"waited": 1.04}}, "too small to carry"),
        ({192: {"waited": 2}, 384: {"waited": 0.9}}, "its neighbour 'dot 384x192"),
        ({192: {"waited": 2, "error": 1e-3}}, "(2.00x) falls back: the kernel is less accurate"),
        ({192: {"waited": 2, "kernel": 1}}, "too small to carry"),
        ({192: {"kernel": 2}}, "not tuned"),
        ({192: {"waited": 2, "changes": {"revision": 0}}}, "not tuned"),
        ({192: {"waited": 2}, 288: {"waited": 1}}, "no win by over 3%"),
    ],
)
def test_weak_or_mixed_evidence_falls_back(timings, doubt):
    for rows, speedups in timings.items():
        log_a_call(tvmops.dot, operands(rows), {}, **speedups)
    tvmops.dot(*operands(288))
    assert calls("fallback") == 1
    assert doubt in explain(*operands(288)).reason


@pytest.mark.parametrize(
    ("neighbour", "brief"),
    [
        ({"waited": 0.9}, "no clear win on a similar shape"),
        ({"waited": 1.04}, "no clear win on a similar shape"),
        ({"waited": 2, "error": 1e-3}, "the kernel is less accurate on a similar shape"),
    ],
)
def test_the_short_reason_tells_a_slow_neighbour_from_an_inaccurate_one(neighbour, brief):
    log_a_call(tvmops.dot, operands(192), {}, **neighbour)
    tvmops.dot(*operands(288))
    assert [outcome.reason for outcome, _ in counters.counted()] == [brief]


def test_a_training_step_is_predicted_from_backward_records():
    torch = pytest.importorskip("torch")
    log_a_call(tvmops.softmax, (torch.ones(64, 64),), {}, backward=True)
    x = torch.randn(80, 72, requires_grad=True)
    gradients = [
        torch.autograd.grad(f(x, -1).square().sum(), x) for f in (tvmops.softmax, torch.softmax)
    ]
    torch.testing.assert_close(*gradients)
    assert tvmops.stats()["softmax 80x72 float32 backward"]["tuned"] == 1


def test_softmax_of_any_height_needs_only_the_shipped_binaries(monkeypatch):
    monkeypatch.setattr(folders, "SHIPPED_LOGS", SHIPPED)
    dispatch.forget()
    workloads = [parse_workload(f"softmax {rows}x1024 float16") for rows in range(1, 100_000, 97)]
    kernels = [policy.choose(each, H100, IN_A_GRAPH, modes.AUTO).candidate for each in workloads]
    assert sum(map(bool, kernels)) > 0.9 * len(kernels)
    assert len(set(kernels)) < 12


@pytest.mark.parametrize("mode", ["auto", "tuned"])
def test_calls_of_softmax_at_any_height_tune_nothing_and_share_binaries(mode, monkeypatch):
    x, built = np.zeros((100_000, 1024), np.float16), set()
    record = log_a_call(tvmops.softmax, (x[:256],), {})
    load = launch._load
    monkeypatch.setattr(launch, "_load", lambda kernel: built.add(kernel) or load(kernel))
    with tvmops.mode(mode):
        for rows in [*range(1, 300, 7), 4099, *[100_000] * (mode == "tuned")]:
            assert (tvmops.softmax(x[:rows])[[0, -1]] == 1 / 1024).all()
    assert 1 <= len(built) <= 2
    assert log.read_all() == [record]


def test_the_coverage_suite_is_shipped_and_the_random_shapes_are_not(monkeypatch):
    monkeypatch.setattr(folders, "SHIPPED_LOGS", SHIPPED)
    dispatch.forget()
    listed = [*coverage.grid("cuda"), *map(parse_workload, training.suite("cuda"))]
    assert set(map(str, listed)) <= set(policy.winners())
    shapes = coverage.random_shapes("cuda", 200, policy.winners())
    assert shapes == coverage.random_shapes("cuda", 200, policy.winners())
    assert len(set(map(str, shapes)) - set(policy.winners())) == 200


def test_a_gpu_kernel_does_not_serve_longer_rows_than_it_holds():
    gpu, logged = device.nominal_gpu(90), parse_workload("softmax 64x1024 float16")
    comparison = make_comparison("torch", Settings(), kernel=9)
    log.append(log.path_for(gpu), [make_record(logged, gpu, [comparison])])
    shorter, longer = (
        policy.choose(parse_workload(f"softmax 64x{width} float16"), gpu, IN_A_GRAPH, modes.AUTO)
        for width in (640, 1032)
    )
    assert shorter.candidate == schedules.defaults(logged.problem, gpu)[0]
    assert longer.candidate is None
