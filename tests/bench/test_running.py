"""`tvmops bench`, really measuring, on suites of small shapes."""

import json
import re
import signal
import time
import venv
from pathlib import Path

import pytest

from tests.cli.test_commands import ON_CPU, run
from tests.support import slow, start_python
from tvmops import device, frontends
from tvmops.bench import files, pacing, runner
from tvmops.bench.suites import SUITES
from tvmops.errors import TvmopsError
from tvmops.logs.parsing import parse_workload
from tvmops.worker import Worker

SOFTMAX, ADD = "softmax 8x64 float16", "add 64 64 float16"
needs_rivals = pytest.mark.skipif(
    not {"mxnet", "torch"} <= set(frontends.installed()), reason="needs MXNet and PyTorch"
)


@pytest.fixture(autouse=True)
def briefly(monkeypatch, tmp_path):
    monkeypatch.setitem(runner._SECONDS_PER_WORKLOAD, "cpu", 0.05)
    monkeypatch.setattr(pacing, "_LIMIT_SECONDS", 3600)
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def shrink(monkeypatch):
    def shrink(suite, *texts):
        monkeypatch.setitem(SUITES, suite, lambda kind: list(map(parse_workload, texts)))

    return shrink


def saved(name="out.json"):
    return files.load(Path(name))


def test_the_dispatch_suite_is_the_float32_sweep():
    names = [str(workload) for workload in SUITES["dispatch"]("cpu")]
    assert names == [f"dot {n}x{n} {n}x{n} float32" for n in range(1000, 1097, 4)]


@pytest.mark.parametrize("kind", ["cpu", "cuda"])
def test_the_suites_hold_what_their_names_promise(kind):
    def operators(suite):
        return {workload.operator.name for workload in SUITES[suite](kind)}

    assert operators("frameworks") == {"conv2d", "dot", "softmax", "layernorm", "add", "mul"}
    assert {workload.dtype for workload in SUITES["frameworks"](kind)} == {"float16"}
    assert operators("operators") == {"copy", "add", "sum", "softmax"}
    assert len(set(SUITES["groupnorm"](kind))) == 8 * 2 * 5 * 2  # shapes, layouts, gates, passes
    for suite in SUITES.values():
        assert not any(each.why_untunable for each in suite(kind))


@needs_rivals
def test_frameworks_run_apart_and_merge_into_one_table(shrink):
    shrink("frameworks", SOFTMAX, ADD)
    output = run("bench --suite frameworks --target llvm --framework mxnet --json first.json")
    assert re.search(rf"{SOFTMAX} +no float16 +not run +†[0-9]", output)

    output = run("bench --suite frameworks --merge first.json --json out.json --plot out.svg")
    mxnet, torch = saved().frameworks
    assert mxnet == saved("first.json").frameworks[0]
    assert "from mxnet" not in output.partition("Side by side")[0]
    assert mxnet.settings.threads == torch.settings.threads
    assert [row.framework_us for row in mxnet.rows if row.workload == SOFTMAX] == [None, None]
    softmax, _ = torch.rows
    assert softmax.kernel_us > 0
    assert (softmax.path, softmax.reason, softmax.is_default) == ("fallback", "not tuned", True)
    assert re.search(rf"{SOFTMAX} +not tuned +no float16 +{softmax.framework_us:.1f} ", output)
    assert ">no float16<" in Path("out.svg").read_text().replace("> ", ">")


@needs_rivals
def test_a_framework_may_live_in_another_environment(shrink, tmp_path):
    shrink("frameworks", ADD)
    venv.create(tmp_path / "other env", symlinks=True)
    (site,) = (tmp_path / "other env").glob("lib/python*/site-packages")
    torch = pytest.importorskip("torch")
    (site / "torch").symlink_to(Path(torch.__file__).parent)
    (site / "mark.pth").write_text(f"import sys; open({str(tmp_path / 'ran')!r}, 'a').write('x')")

    pythons = "--torch-python 'other env' --mxnet-python 'other env/bin/python'"
    output = run(f"bench --suite frameworks --target llvm {pythons} --json out.json")
    assert [own.name for own in saved().frameworks] == ["torch"]
    assert len((tmp_path / "ran").read_text()) > 2  # more than the two questions
    assert re.search(rf"{ADD} +not tuned +not installed +[0-9]", output)
    assert "other env/bin/python finds no mxnet" in " ".join(output.split())


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ("--torch-python no/such/python", "neither a program nor an environment"),
        ("--torch-python true --framework torch", "does not run as Python 3"),
        ("--plot out.bmp", ".png, .svg, .pdf"),
        ("--json same --csv ./same", "a file of their own"),
        ("--compare missing.json", "missing.json: No such file"),
    ],
)
def test_wrong_options_are_refused_before_any_row(options, cause):
    output = run(f"bench {ADD} --target llvm {options}", status=2)
    assert cause in output
    assert ADD not in output


def test_a_suite_skips_by_name_what_does_not_fit_but_a_named_workload_fails(shrink):
    small, huge = (f"groupnorm 1x8x{n}x{n} float32 num_groups=4" for n in (4, 999999))
    shrink("groupnorm", huge, small)
    output = run(f"bench --suite groupnorm {ON_CPU} --json out.json --csv out.csv")
    assert f"Skipped {huge} from numpy: too large" in output
    assert re.search(rf"{huge},.*too large", Path("out.csv").read_text())
    (row,) = saved().frameworks[0].rows
    low, high = row.quartiles["tuned"]
    assert low <= row.tuned_us <= high
    assert (row.workload, row.framework_us, row.lack) == (small, None, "no groupnorm")
    assert f"{huge} from numpy: too large" in run(f"bench {huge} {ON_CPU}", status=1)


def test_a_wrong_result_is_a_failure_and_never_a_time(tmp_path):
    (tmp_path / "liar.py").write_text("""
import tvmops

@tvmops.operator(fallback=lambda x: x * 3)
def twice(x):
    from tvm import te
    return te.compute(x.shape, lambda i: x[i] * 2)
""")
    process = start_python(
        *("-m", "tvmops", "bench", "--import", "liar.py", "twice 64 float32", ADD),
        *(*ON_CPU.split(), "--json", "out.json"),
    )
    assert "twice 64 float32 from numpy: its fallback and its" in process.communicate()[1]
    assert process.returncode == 1
    assert [row.workload for row in saved().frameworks[0].rows] == [ADD]


@pytest.mark.parametrize("how", [signal.SIGINT, *slow(signal.SIGTERM, signal.SIGKILL)])
def test_an_interrupted_run_keeps_its_rows_and_goes_on_from_them(how):
    workloads = [f"add {size} {size} float32" for size in (64, 128, 256)]
    process = start_python("-m", "tvmops", "bench", *workloads, *ON_CPU.split(), "--json", "a.json")
    while process.poll() is None and not Path("a.json").exists():
        time.sleep(0.1)
    time.sleep(0.2)
    process.send_signal(how)
    output, errors = process.communicate()
    kept = saved("a.json").frameworks[0].rows
    assert 0 < len(kept) < 3
    if how != signal.SIGKILL:
        assert (process.returncode, workloads[0] in output) == (1, True)
        assert "interrupted; add `--merge a.json`" in errors

    run(f"bench {' '.join(workloads)} {ON_CPU} --merge a.json --json a.json")
    rows = saved("a.json").frameworks[0].rows
    assert [row.workload for row in rows] == workloads
    assert rows[: len(kept)] == kept


@pytest.mark.parametrize("suite", sorted(SUITES.keys() - {"models"}))
def test_the_samples_of_a_suite_on_a_cpu_share_a_fixed_time(suite, monkeypatch):
    monkeypatch.setitem(runner._SECONDS_PER_WORKLOAD, "cpu", 5)
    request = runner.Request({suite: dict.fromkeys(SUITES[suite]("cpu"), 1)}, device.cpu())
    rows = sum(len(request.workloads(name)) for name in request.frameworks())
    assert request.is_limited
    assert rows * request.seconds_per_workload() == pytest.approx(pacing._CPU_SUITE_SECONDS)


def test_the_limit_ends_a_workers_call(monkeypatch):
    monkeypatch.setattr(pacing, "_LIMIT_SECONDS", 0)
    worker = Worker()
    with pacing.Limit(suites=1).closing(worker), pytest.raises(TvmopsError, match="the worker"):
        worker.call(signal.pause)


def test_a_suite_that_runs_out_of_time_keeps_its_rows_and_names_the_rest(shrink, monkeypatch):
    def add_rows_until_the_limit(self, worker, *arguments, add_rows=runner.Run._add_rows):
        add_rows(self, worker, *arguments)
        monkeypatch.setattr(pacing, "_LIMIT_SECONDS", 0)
        worker.close()  # as the limit's timer would

    first, *rest = (f"add {size} {size} float32" for size in (64, 128, 256))
    shrink("standard", first, *rest)
    monkeypatch.setattr(frontends, "installed", lambda: ["numpy"])
    with monkeypatch.context() as hurry:
        hurry.setattr(runner.Run, "_add_rows", add_rows_until_the_limit)
        output = run("bench --target llvm --json out.json")
    assert f"Skipped 2 workload(s) from numpy: {pacing.OUT_OF_TIME}" in output
    assert list(saved().frameworks[0].still_skipped()) == rest

    output = run(f"bench --suite standard {ON_CPU} --merge out.json --json out.json")
    assert "Skipped" not in output
    assert [row.workload for row in saved().frameworks[0].rows] == [first, *rest]


def test_frameworks_share_what_does_not_depend_on_them(shrink, monkeypatch):
    pytest.importorskip("torch")
    add, softmax = "add 64 64 float32", "softmax 8x64 float32"
    shrink("standard", add, softmax)
    monkeypatch.setattr(frontends, "installed", lambda: ["torch", "numpy"])
    monkeypatch.setattr(runner.probes, "SLOW_US", 0)
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    run("bench --target llvm --json out.json")
    (torch_add, _), (numpy_add,) = (own.rows for own in saved().frameworks)  # it has no softmax
    assert numpy_add.kernel_us == torch_add.kernel_us > 0
    assert numpy_add.untuned_us == torch_add.untuned_us > 0


@pytest.mark.slow
def test_peers_add_the_compilers_times():
    pytest.importorskip("torch")
    output = run(f"bench {SOFTMAX} --target llvm --framework torch --peers --json out.json")
    (row,) = saved().frameworks[0].rows
    assert list(row.peers) == ["copy", "compiled", "max-autotune"]
    assert f"{row.against('max-autotune'):.2f}x" in output


def test_bench_sums_the_calls_of_a_repeated_workload(tmp_path):
    layer = "conv2d 1x8x9x9 8x8x3x3 float32 padding=1 channels_last bias activation=relu"
    (tmp_path / "model.txt").write_text(f"{layer}\ndense 9x8 8x8 float32 bias\n{layer}\n")
    where = "--target llvm --framework torch"
    output = run(f"bench --file {tmp_path}/model.txt {where} --json {tmp_path}/out.json")
    conv, dense = json.loads((tmp_path / "out.json").read_text())["frameworks"][0]["rows"]
    assert (conv["calls"], dense["calls"]) == (2, 1)
    native, tuned = (2 * conv[name] + dense[name] for name in ("framework_us", "tuned_us"))
    assert re.search(rf"all calls .* {native / tuned:.2f}x", output)
