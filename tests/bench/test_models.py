import csv
import functools
import re

import pytest

import tvmops
from tests.cli.test_commands import ON_CPU, run
from tests.support import make_comparison, make_record
from tvmops import api, device, frontends
from tvmops.bench.models import probes
from tvmops.bench.models import runner as models
from tvmops.logs import log
from tvmops.logs.parsing import parse_workload
from tvmops.tuning import framework_benchmark, timing


@pytest.mark.parametrize("framework", ["mxnet", "torch"])
def test_the_models_suite_compares_and_times_whole_programs(framework, monkeypatch):
    if framework not in frontends.installed():
        pytest.skip("it is not installed")
    monkeypatch.setattr(
        timing, "interleave", lambda samplers, _: {k: [v()] * 2 for k, v in samplers.items()}
    )
    (name, *_), cpu = probes.names(framework, device.cpu()), device.cpu()
    counted = probes.workloads(framework, name, cpu)
    workload = next(parse_workload(each) for each in counted if "norm" in each)
    settings = framework_benchmark.caller(framework, workload, cpu).settings
    won = make_record(workload, comparisons=[make_comparison(framework, settings, waited=50)])
    log.append(log.path_for(cpu), [won])

    row = probes.model_row(framework, name, cpu, 0, with_peers=False)
    assert row.tuned_calls >= counted[str(workload)] > 1
    assert row.tuned_calls + row.fallback_calls == counted.total()
    assert 0 < row.error < 1e-4
    assert list(row.timings) == ["auto", "empty_log"]


@pytest.mark.parametrize(
    ("framework", "name"),
    [("mxnet", "gated MLP"), pytest.param("torch", "small MLP", marks=pytest.mark.slow)],
)
def test_the_models_suite_times_compiled_models_among_the_peers(framework, name, monkeypatch):
    if framework not in frontends.installed():
        pytest.skip("it is not installed")
    monkeypatch.setattr(api, "compile", functools.partial(api.compile, budget=0))
    cpu = device.cpu()
    (title,) = (each for each in probes.names(framework, cpu) if name in each)
    with tvmops.mode("tuned"):
        row = probes.model_row(framework, title, cpu, 0, with_peers=True)
    assert any("logue=" in text and paths["tuned"] for text, paths in tvmops.stats().items())
    assert row.timings["fused"].speedup > 0
    assert row.fused_error < 1e-4
    assert bool(row.against_compiler) == (framework == "torch")


def test_the_models_suite_reports_unlogged_shapes(tmp_path, monkeypatch):
    monkeypatch.setitem(models._RANDOM_SHAPES, "cpu", 4)
    monkeypatch.setitem(models._SECONDS_PER_SHAPE, "cpu", 0)
    output = run(f"bench --suite models {ON_CPU} --csv {tmp_path}/out.csv")
    assert re.search(r"\nall +1 +0 +[0-9.]+x", output)  # NumPy has only dot
    (row,) = csv.DictReader((tmp_path / "out.csv").open())
    assert (row["workload"][:4], row["path"]) == ("dot ", "fallback")
    assert float(row["framework_us"]) > 0
    assert "needs MXNet or PyTorch" in run(f"tune --suite models {ON_CPU}", status=1)
