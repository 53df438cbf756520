"""`@tvmops.operator`, with the manual's example."""

import functools
import sys

import numpy as np
import pytest

import tvmops
from tests.cli.test_commands import ON_CPU, run
from tests.custom.manual import EXAMPLE, forget
from tests.support import Front, calls, log_a_call, run_script
from tvmops import custom, device, schedules, worker
from tvmops.compiler import binaries, codegen
from tvmops.errors import TvmopsError
from tvmops.frontends import dispatch
from tvmops.logs import log
from tvmops.logs.parsing import parse_workload
from tvmops.ops import OPERATORS
from tvmops.runtime.launch import Launch
from tvmops.tuning import evolution, kernel_harness
from tvmops.tuning.rpc import links
from tvmops.tuning.rpc.coordinator import Coordinator
from tvmops.tuning.tuner import Request


def exact(x, weight, eps=1e-6):
    return x / np.sqrt((x * x).mean(-1, keepdims=True) + eps) * weight


@pytest.mark.parametrize("mode", ["tuned", "auto"])
def test_both_paths_are_right_in_every_framework(front, define, mode):
    rmsnorm, arrays = define(), (front.random(5, 24), front.random(24))
    with tvmops.mode(mode):
        for options in [{}, {}, {"eps": 2}]:
            result = rmsnorm(*arrays, **options)
            assert (type(result), result.dtype) == (type(arrays[0]), arrays[0].dtype)
            expected = exact(*map(front.values, arrays), **options)
            np.testing.assert_allclose(front.values(result), expected, rtol=1e-5)
    assert calls("tuned" if mode == "tuned" else "fallback") == 3
    assert list(tvmops.stats()) == ["rmsnorm 5x24 24 float32", "rmsnorm 5x24 24 float32 eps=2.0"]


def test_the_example_is_tuned_explained_benchmarked_and_built(tmp_path, monkeypatch, four_trials):
    (tmp_path / "manual_ops.py").write_text(EXAMPLE)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr("tvmops.bench.runner._SECONDS_PER_WORKLOAD", {"cpu": 0.1})
    workload = "rmsnorm 256x512 512 float32"
    assert "--import" in run(f"tune {workload}", status=2)
    given = f"--import {tmp_path}/manual_ops.py"
    run(f"tune {workload} {given} --budget 1h {ON_CPU}")
    winner = log.read_all()[-1]
    assert winner.family in ("cpu.whole_lines", "cpu.split_lines")
    assert winner.definition == OPERATORS["rmsnorm"].fingerprint
    assert "the kernel took" in run(f"explain {workload} {given} {ON_CPU}")
    assert workload in run(f"bench {workload} {given} {ON_CPU}")

    run(f"build {given} --output {tmp_path}/built")
    script = f"""
        import sys, numpy as np, tvmops
        sys.path.append({str(tmp_path)!r})
        from manual_ops import rmsnorm
        result = rmsnorm(np.full((256, 512), 3, "float32"), np.full(512, 2, "float32"))
        assert np.allclose(result, 2) and "tvm" not in sys.modules
        assert tvmops.stats()[{workload!r}]["tuned"] == 1
    """
    folders = dict.fromkeys(["TVMOPS_LOG_DIR", "TVMOPS_CACHE_DIR"], f"{tmp_path}/built")
    assert run_script(script, CXX="none", TVMOPS_MODE="tuned", **folders) == ("", "")


def test_metaschedule_searches_what_no_family_takes(define, four_trials):
    reversing, x = (
        define("* weight[j]", "* weight[width - 1 - j]", "* weight\n", "* weight[::-1]\n"),
        np.ones((256, 512), "float32"),
    )
    tvmops.tune(reversing, x, x[0], budget=3600)
    *trials, winner = log.read_all()
    assert len({each.config["trace"] for each in trials if each.kernel_us}) > 1
    assert winner.family == "cpu.metaschedule"


def test_a_trace_on_record_still_serves_a_definition_that_a_family_takes(define):
    rmsnorm, x = define(), np.full((4, 8), 3, "float32")
    trace = {"family": "cpu.metaschedule", "config": {"trace": "", "workspaces": ""}}
    log_a_call(
        rmsnorm, (x, x[0]), {}, changes=trace | {"definition": OPERATORS["rmsnorm"].fingerprint}
    )
    assert tvmops.explain(rmsnorm, x, x[0]).config["family"] == "cpu.metaschedule"
    np.testing.assert_allclose(rmsnorm(x, x[0]), 3, rtol=1e-6)
    assert calls("tuned") == 1
    assert tvmops.explain(rmsnorm, x[:3], x[0]).path == "fallback"


def test_it_hides_our_rmsnorm_only_by_name_and_each_keeps_its_records(define):
    x = np.ones((4, 8), "float32")
    ours = log_a_call(tvmops.rmsnorm, (x, x[0]), {})
    theirs = define(
        "def rmsnorm(x, weight, ", "def rmsnorm(x, ", " * weight[j]", "", "weight.shape[0]", "width"
    )
    assert parse_workload(ours.workload).operator.is_custom
    assert "not tuned" in tvmops.explain(theirs, x).reason

    changes = {"definition": OPERATORS["rmsnorm"].fingerprint}
    record = log_a_call(theirs, (x,), {}, changes=changes, waited=3)
    assert record.workload == ours.workload
    assert tvmops.explain(theirs, x).speedup == 3
    said = tvmops.explain(tvmops.rmsnorm, x, x[0])
    assert (said.config["family"], said.speedup) == ("cpu.whole_lines", 2)


def test_a_changed_definition_is_stale_but_a_comment_is_not(define):
    arrays = np.ones((4, 8), "float32"), np.ones(8, "float32")
    with_constant = "import tvmops\n", "import tvmops\nSHIFT = 0\n", "+ eps))", "+ eps + SHIFT))"
    first = define(*with_constant)
    log_a_call(first, arrays, {}, changes={"definition": OPERATORS["rmsnorm"].fingerprint})
    assert (
        tvmops.explain(define(*with_constant, "    k =", "    # why\n    k ="), *arrays).path
        == "tuned"
    )
    for edit in [("te.rsqrt", "te.sqrt"), ("1e-6", "1e-5"), ("SHIFT = 0", "SHIFT = 1")]:
        reason = tvmops.explain(define(*with_constant, *edit), *arrays).reason
        assert "stale, measured with another definition of rmsnorm" in reason


@pytest.mark.parametrize(
    ("constant", "old", "new"),
    [
        ("{'first': [helper]}", "return 1", "return 2"),
        ("__import__('numpy').float32(1)", "float32(1)", "float32(2)"),
        ("__import__('numpy').ones(3)", "ones", "zeros"),
        ("{'up', 'down'}", "'down'", "'left'"),
    ],
)
def test_a_fingerprint_follows_any_constant_but_no_address(define, constant, old, new):
    header = f"import tvmops\ndef helper():\n    return 1\nUSED = {constant}\n"
    functions, fingerprints = [], []  # while the functions live, their addresses differ
    for text in [header, header, header.replace(old, new)]:
        functions.append(define("import tvmops\n", text, "    k =", "    USED\n    k ="))
        fingerprints.append(OPERATORS["rmsnorm"].fingerprint)
    assert fingerprints[0] == fingerprints[1] != fingerprints[2]


@pytest.mark.filterwarnings("error")
def test_records_of_an_unknown_operator_lie_idle(define):
    arrays = np.ones((4, 8), "float32"), np.ones(8, "float32")
    log_a_call(define(), arrays, {}, changes={"definition": "any"})
    forget("rmsnorm")
    dispatch.forget()
    assert log.read_all() == []
    assert "1 of the operator rmsnorm, which --import" in run("logs check")


@pytest.mark.parametrize(
    ("edit", "cause"),
    [
        (("** -0.5", "** -0.4 * 2"), "its fallback and its definition disagree"),
        (("== int(width)", "== 0"), "raised AssertionError: weight must be as long as a row"),
        ((".astype(x.dtype))", ".astype(wide))"), "must return float32 with 1 to 5 axes"),
    ],
)
def test_a_faulty_operator_is_not_logged(define, edit, cause):
    arrays = np.ones((4, 8), "float32"), np.ones(8, "float32")
    with pytest.raises(TvmopsError, match=cause):
        tvmops.tune(define(*edit), *arrays, budget=0.1)
    assert not [record for record in log.read_all() if record.kind == "winner"]


@pytest.mark.parametrize(
    ("edit", "cause"),
    [
        (("def rmsnorm", "def softmax"), "one of tvmops's own"),
        (("def rmsnorm", "def RMSNorm"), "small letters"),
        (("eps=1e-6", "eps=None"), "default is a bool, int, float or str"),
        (("eps=1e-6", "out=1"), "cannot have a parameter named out"),
    ],
)
def test_a_wrong_signature_is_named(define, edit, cause):
    with pytest.raises(ValueError, match=cause):
        define(*edit)


def test_a_worker_with_another_definition_measures_nothing(define):
    define("1e-6", "1e-5")
    theirs = OPERATORS["rmsnorm"]
    define()
    workload = parse_workload("rmsnorm 4x8 8 float32")
    worker.initialisers["rmsnorm"] = functools.partial(custom.register, theirs)
    with links.on_this_machine([device.cpu()]) as source:
        request = Request([workload], device.cpu(), 0.1, "numpy")
        (outcome,) = Coordinator(request, source, lambda *_: None).run(source.first())
    assert "another definition of rmsnorm" in outcome.failure
    assert log.read_all() == []


def test_another_result_shape_a_misaligned_array_and_a_logarithm():
    @tvmops.operator(fallback=lambda x: np.log(x).sum(0))
    def log_sum(x):
        from tvm import te

        k = te.reduce_axis((0, x.shape[0]))
        return te.compute(x.shape[1:], lambda j: te.sum(te.log(x[k, j]), k))

    x = np.arange(1, 3 * 64 + 2, dtype="float32")[1:].reshape(3, 64)
    with tvmops.mode("tuned"):
        np.testing.assert_allclose(log_sum(x=x), np.log(x).sum(0), rtol=1e-6)
    workload = parse_workload("log_sum 3x64 float32")
    harness = kernel_harness.KernelHarness(workload, device.cpu())
    for kernel in schedules.defaults(workload.problem, device.cpu()):
        assert harness.verify(Launch(kernel, workload.problem, 1)) < 1e-6


def test_gradients_fall_back_and_the_compiler_traces_it(define):
    torch, rmsnorm = pytest.importorskip("torch"), define()
    x, weight = Front("torch").random(5, 24), torch.ones(24, requires_grad=True)
    rmsnorm(x, weight).sum().backward()
    torch.testing.assert_close(weight.grad, rmsnorm(x, weight.detach()).sum(0))
    torch.compiler.reset()
    with tvmops.mode("tuned"), torch.no_grad():
        result = torch.compile(rmsnorm, fullgraph=True, backend="aot_eager")(x, weight)
    torch.testing.assert_close(result, rmsnorm(x, weight.detach()))
    assert calls("tuned") == 1


@pytest.mark.parametrize("kind", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(
    "text",
    [
        "rmsnorm 64x256 256 float16",
        "dense 32x64 48x64 float32 bias activation=relu",
        "conv2d 1x8x8x8 8x8x3x3 float32 padding=1",
        "softmax 16x64 float32",
        "add 4096 4096 float32",
    ],
)
def test_metaschedule_proposes_right_kernels(define, kind, text):
    define()
    workload, where = parse_workload(text), device.find(kind, 0)
    origin = schedules.unscheduled(workload.problem, where)
    config, *_ = binaries.in_builder(evolution.propose, origin, {})
    assert origin.family.read_config(vars(config)) == config
    harness = kernel_harness.KernelHarness(workload, where)
    assert (
        harness.verify(
            Launch(origin.family.candidate(config, workload.problem, where), workload.problem, 2)
        )
        < 0.005
    )
    harness.memory.free_all()


@pytest.mark.parametrize("text", ["rmsnorm 64x256 256 bfloat16", "softmax 16x64 float32"])
def test_metaschedules_gpu_kernels_compile_with_their_workspaces(define, text):
    define()
    workload, gpu = parse_workload(text), device.nominal_gpu(120)
    origin = schedules.unscheduled(workload.problem, gpu)
    found = binaries.in_builder(evolution.propose, origin, {})[:2]
    defaults = [
        each for each in schedules.defaults(workload.problem, gpu) if each.family == origin.family
    ]
    for kernel in [
        *defaults,
        *(origin.family.candidate(each, workload.problem, gpu) for each in found),
    ]:
        assert binaries.in_builder(codegen.inspect, kernel).registers > 0


@pytest.mark.slow
def test_metaschedule_competes_with_a_built_in_operators_kernels(four_trials):
    run(f"tune dot 32x32 32x32 float32 --search metaschedule --budget 1h {ON_CPU}")
    families = {record.family for record in log.read_all() if record.kernel_us}
    assert {"cpu.packed_gemm", "cpu.metaschedule"} <= families


def test_a_record_with_workspaces_that_its_trace_lacks_falls_back():
    a, config = np.ones((4, 4), "float32"), {"trace": "", "workspaces": "4x4:float32"}
    changes = {"family": "cpu.metaschedule", "revision": 1, "config": config}
    log_a_call(tvmops.dot, (a, a), {}, changes=changes)
    with pytest.warns(RuntimeWarning, match="workspaces are not those of its trace"):
        assert (tvmops.dot(a, a) == 4).all()


def test_a_trace_cannot_bring_code():
    family = schedules.named("cpu.metaschedule")
    for word in ("pragma_import_llvm", "pragma_\\u0069mport_c"):
        assert family.read_config({"trace": f'[["Annotate",["{word}"]]]', "workspaces": ""}) is None
