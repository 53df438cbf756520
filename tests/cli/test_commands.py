import csv
import json
import re
import shlex

import numpy as np
import pytest
from click.testing import CliRunner

import tvmops
from tests.support import log_a_dot, slow
from tvmops import device, frontends
from tvmops.bench import runner
from tvmops.cli import main
from tvmops.frontends import dispatch
from tvmops.logs import log

A = np.ones((16, 16), np.float32)
ON_CPU = "--target llvm --framework numpy"


def run(command, status=0):
    result = CliRunner().invoke(main, shlex.split(command), catch_exceptions=False)
    assert result.exit_code == status, result.output
    dispatch.forget()
    return result.output


@pytest.mark.parametrize("target", ["cuda -arch=sm_120", "'cuda -arch=sm_120'"])
def test_an_absent_gpu_is_named_and_nothing_is_logged(target, log_dir):
    if any(gpu.arch == "sm_120" for gpu in device.gpus()):
        pytest.skip("this machine has one")
    output = run(f"tune --target {target}", status=1)
    assert "no sm_120 GPU; found" in output
    assert device.cpu().name in output
    assert "--compile-only" in output
    assert not log_dir.exists()


def test_compile_only_reports_registers_and_shared_memory(log_dir):
    output = run("tune --target cuda -arch=sm_120 --compile-only")
    assert re.search("registers +bytes +bytes +bytes", output)
    rows = [line.split() for line in output.splitlines() if "cuda.mma_gemm" in line]
    assert len(rows) == 7
    assert all(0 < int(row[-4]) <= 255 and row[-3] == "65,536" for row in rows)
    assert not log_dir.exists()


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("tune dot 2x3 4x5 float32", "cannot sum 3 against 4"),
        ("tune --budget soon", "not a duration"),
        ("tune --target opencl", "unknown target"),
        ("tune --target llvm -arch=sm_120", "takes only -mcpu"),
        ("tune --target llvm --space sm_120", "for GPUs"),
        ("tune --file no-such-file.txt", "No such file"),
        ("tune --suite everything", "dispatch"),
        ("bench --json no/such/folder.json", "not a writable folder"),
        ("tune --tracker 127.0.0.1:9190", "go together"),
        ("tune --tracker nowhere --key k", "not an address"),
        ("tune --tracker 127.0.0.1:9190 --key a:b", "a key is made of"),
        ("tune --devices 0-3", "such as 0,1"),
        ("tune --import no_such_module", "No module named"),
        ("explain", "Missing argument"),
    ],
)
def test_wrong_usage_exits_with_2(command, cause):
    assert cause in run(command, status=2)


def test_tune_then_explain_logs_and_bench(tmp_path, monkeypatch):
    monkeypatch.setitem(runner._SECONDS_PER_WORKLOAD, "cpu", 0.1)
    workload, huge = "dot 96x96 96x96 float16", "dot 999999x999999 999999x999999 float16"
    (tmp_path / "shapes.txt").write_text(f"{workload}\n{huge}\n")
    assert "numpy: fallback, because this workload is not tuned" in run(
        f"explain {workload} {ON_CPU}"
    )

    output = run(f"tune --file {tmp_path}/shapes.txt --budget 2s {ON_CPU}", status=1)
    assert "at most about 2 s" in output
    assert f"{huge}: too large" in output
    timed = log.read_all()[-1].comparisons[0].timings["waited"]
    path = "tuned" if timed.won else "fallback"
    assert re.search(rf"{workload} +numpy.* {path}: .*{timed.speedup:.2f}x", output)
    assert f"numpy: {path}, because the kernel took" in run(f"explain '{workload}' {ON_CPU}")
    assert workload in run("logs")

    output = run(f"bench {workload} {ON_CPU} --json {tmp_path}/out.json --csv {tmp_path}/out.csv")
    (saved,) = json.loads((tmp_path / "out.json").read_text())["frameworks"][0]["rows"]
    (row,) = csv.DictReader((tmp_path / "out.csv").read_text().splitlines())
    assert (saved["workload"], saved["path"], saved["clock"]) == (workload, path, "waited")
    assert all(saved[f"{name}_us"] > 0 for name in ["dispatch", "tuned", "untuned", "framework"])
    assert float(row["overhead_us"]) == saved["overhead_us"] > 0
    assert f"{saved['tuned_speedup']:.2f}x" in output
    assert "A call that falls back to numpy" in output


@pytest.mark.parametrize("framework", ["torch", *slow("mxnet")])
def test_a_training_step_is_tuned_and_benchmarked(tmp_path, monkeypatch, framework, four_trials):
    if framework not in frontends.installed():
        pytest.skip("it is not installed")
    monkeypatch.setitem(runner._SECONDS_PER_WORKLOAD, "cpu", 0.1)
    forward = "groupnorm 2x8x9x9 float32 num_groups=4 channels_last activation=silu"
    where = f"--target llvm --framework {framework}"
    run(f"tune {forward} backward --budget 1h {where}")
    winners = [record for record in log.read_all() if record.kind == "winner"]
    assert [each.workload for each in winners] == [forward, f"{forward} backward"]
    assert all(0 < each.comparisons[0].tuned_error < 1e-5 for each in winners)
    assert all(0 < each.comparisons[0].native_error < 1e-5 for each in winners)

    output = run(f"bench {forward} backward {where} --csv {tmp_path}/out.csv")
    row, *_ = csv.DictReader((tmp_path / "out.csv").read_text().splitlines())
    assert 5 * 4 * 1296 < int(row["bytes"]) < 6 * 4 * 1296
    assert f"{float(row['copy_speedup']):.0%}" in output
    assert f"{float(row['NCHW_speedup']):.2f}x" in output


def test_logs_check_tells_stale_records_from_other_devices_and_fails_on_damage():
    log_a_dot(A, A, changes={"device": "Other CPU"})
    log_a_dot(A[:8], A, changes={"revision": 0})
    log_a_dot(A, A, waited=2, version="1.0")
    output = run("logs check")
    assert re.search(r"1 for Other CPU .*, which this machine does not have\n", output)
    assert (
        output.count("stale and")
        == output.count("1 stale and unused: measured with revision 0")
        == 1
    )
    assert f"timed against numpy 1.0, and {np.__version__} is installed" in output
    with log.path_for(device.cpu()).open("a") as file:
        file.write("[bold]oops\n")
    assert "line 4: not a tuning record" in run("logs check", status=1)


def test_after_build_no_call_compiles(caplog):
    config = {"rows": 1, "columns": 16}
    log_a_dot(A, A, changes={"family": "cpu.generic_dot", "config": config})
    assert "1 kernel(s) are ready" in run("build")
    assert tvmops.explain(tvmops.dot, A, A).config == {"family": "cpu.generic_dot", **config}
    assert "compiling" not in caplog.text


def test_doctor_runs_kernels_through_every_framework():
    output = run("doctor")
    for name in frontends.installed():
        assert f"ok      {name} on cpu:0" in output
    assert output.count("passed operators, ordering") >= len(frontends.installed())


def test_doctor_fails_without_a_compiler(tmp_path, monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    monkeypatch.setenv("TVMOPS_CACHE_DIR", str(tmp_path / "cache"))
    assert re.search(r"FAILED  numpy on cpu:0: .* needs a C\+\+ compiler", run("doctor", 1))
