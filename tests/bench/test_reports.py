"""`tvmops bench --merge`: tables, files and comparisons of results that are made up here."""

import csv
import json
import re
from pathlib import Path

import matplotlib.image
import pytest

from tests.bench.made_up import GPU, cells, row, save
from tests.cli.test_commands import run
from tvmops.bench import files, plot
from tvmops.bench.views.chart import Bar, Chart
from tvmops.logs.records import Timing

FIXTURE = Path(__file__).parents[1] / "data" / "results-format-1.json"
DOT, SOFTMAX = "dot 64x64 64x64 float16", "softmax 8x64 float16"


@pytest.fixture(autouse=True)
def in_scratch_folder(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)


def test_gaps_over_2x_either_way_are_flagged_and_listed():
    add = "add 8 8 float16"
    mxnet = row(DOT, 10, 25), row(SOFTMAX, 10, 4), row(add, 10, 20)
    save("a.json", "frameworks", *mxnet, framework="mxnet", version="1.9")
    save("b.json", "frameworks", row(DOT, 11, 12), row(SOFTMAX, 11, 12), row(add, 11, 10))
    output = run("bench --merge a.json --merge b.json")
    assert output.startswith(f"{GPU}, tvmops 0.1, TVM 0.27")
    assert cells(output, DOT) == [DOT, "25.0", "12.0", "10.0", "11.0", "over 2x"]
    assert cells(output, add) == [add, "20.0", "10.0", "10.0", "11.0"]
    assert re.findall(r"  (\w+) .*each: (.*)", output.partition("Gaps of more")[2]) == [
        ("dot", "torch 2.0 is 2.1x as fast as mxnet 1.9"),
        ("dot", "tvmops is 2.5x as fast as mxnet 1.9"),
        ("softmax", "mxnet 1.9 is 3.0x as fast as torch 2.0"),
        ("softmax", "mxnet 1.9 is 2.5x as fast as tvmops"),
    ]


def test_what_is_missing_shows_as_such_in_the_table_and_the_csv():
    lacking = row(DOT, 10, None, lack="no float16")
    save("a.json", "frameworks", lacking, absent={"mxnet": "not installed"})
    output = run("bench --merge a.json --csv out.csv")
    assert cells(output, DOT) == [DOT, "not installed", "no float16", "10.0"]
    assert "Gaps of more than 2x: none" in output
    lines = csv.DictReader(Path("out.csv").read_text().splitlines())
    assert [(each["framework"], each["framework_us"], each["lack"]) for each in lines] == [
        ("torch", "", "no float16"),
        ("mxnet", "", "not installed"),
    ]


def test_the_operators_table_has_rates_and_the_share_of_the_ceiling():
    save("a.json", "operators", row(SOFTMAX, 10, 30, peers={"copy": Timing(10, 8, 0.8, 0)}))
    output = run("bench --merge a.json")
    assert "backend cuda" in output
    assert cells(output, SOFTMAX) == [SOFTMAX, "10.0", "30.0", "3.00x", "8.0", "4.0", "80%"]


def test_the_training_table_adds_up_a_convolutions_passes():
    layer, names = "2x8x6x6 4x8x3x3 float16", ["conv2d", "conv2d_dgrad", "conv2d_wgrad"]
    passes = (
        row(f"{name} {layer}", 10, theirs) for name, theirs in zip(names, [10, 20, 45], strict=True)
    )
    save("a.json", "training", *passes, row(SOFTMAX, 10, 30))
    output = run("bench --merge a.json")
    assert cells(output, layer) == [layer, "3", "30.0", "75.0", "2.50x"]
    assert "untuned" not in output


def test_the_groupnorm_table_has_percentiles_under_graphs_and_the_calls_time():
    name = "groupnorm 1x32x8x8 bfloat16 num_groups=32 channels_last activation=silu backward"
    save("a.json", "groupnorm", row(name, 10, 40, "kernel", spread=0.1), row(name, 70, 60))
    output = run("bench --merge a.json")
    assert "kernel time under CUDA graphs" in output
    assert "groupnorm with backward, activation silu, bfloat16" in output
    spreads = ["9.0", "10.0", "11.0", "36.0", "40.0", "44.0"]
    assert cells(output, "1x32x8x8") == ["1x32x8x8", "NHWC", *spreads, "4.00x"]
    assert cells(output.partition("waited for")[2], "1x32x8x8")[2:] == ["70.0", "60.0"]


@pytest.mark.parametrize(
    "suite", ["", "dispatch", "frameworks", "operators", "groupnorm", "training"]
)
def test_every_suite_is_plotted_with_its_losses(suite):
    save("a.json", suite, row(SOFTMAX, 20, 10), row(DOT, 10, None, lack="no float16"))
    run("bench --merge a.json --plot out.svg")
    labels = re.findall(r">\s*([^<>]+)</text>", Path("out.svg").read_text())
    assert "0.50x" in labels or {"20.0", "10.0"} <= set(labels)
    run("bench --merge a.json --plot out.PNG")
    assert matplotlib.image.imread("out.PNG", "png").std() > 0.01


@pytest.mark.parametrize("suite", ["", "frameworks", "operators", "groupnorm"])
def test_tables_and_plots_say_which_kernel_ran_and_why_not(suite):
    first, second, third = (f"groupnorm 1x32x{n}x{n} float16 num_groups=32" for n in (4, 8, 16))
    rows = (
        row(first, 10, 12, reason="won when it was timed", is_default=False),
        row(second, 20, 19, path="fallback", reason="no clear win", is_default=False),
        row(third, 30, 33, path="fallback", reason="not tuned", is_default=True),
    )
    save("a.json", suite, *rows)
    output = run("bench --merge a.json --plot out.svg --csv out.csv")
    assert re.search(r"no clear win .* \*20\.0\b", output)
    assert re.search(r"not tuned .* \*†30\.0\b", output)
    assert "won when" not in output
    assert "† The workload was not tuned" in output
    labels = re.findall(r">\s*([^<>]+)</text>", Path("out.svg").read_text())
    assert {"tuned", "tuned, falls back", "default kernel, falls back"} <= set(labels)
    *_, last = csv.DictReader(Path("out.csv").read_text().splitlines())
    assert (last["reason"], last["is_default"]) == ("not tuned", "True")


@pytest.mark.parametrize("are_times", [False, True])
@pytest.mark.parametrize("values", [[1.0], [0.98, 1.02], [0.5, 3], [1.1, 47], [0.01, 90_000]])
def test_an_axis_has_ticks_whatever_its_range(values, are_times):
    bars = {"ours": [Bar(each, "") for each in values]}
    chart = Chart("title", ["label"] * len(values), bars, are_times)
    picture = plot.draw("title", [chart], Path("out.svg")).decode()
    ticks = re.findall(r">([0-9.,]+)x?</text>", picture)
    assert 3 <= len(set(ticks)) == len(ticks) <= 12


@pytest.mark.parametrize(
    ("new", "regressed"),
    [
        (row(DOT, 100, 200), False),
        (row(DOT, 50, 200), False),
        (row(DOT, 108, 200), False),
        (row(DOT, 112, 200), True),
        (row(DOT, 112, 100), True),
        (row(DOT, 112, None), True),
        (row(DOT, 125, 200, spread=0.1), False),  # its samples spread as widely
        (row(DOT, 150, 300), False),  # the whole machine is slower
        (row(DOT, 200, 300), True),
    ],
)
def test_compare_fails_only_beyond_the_noise(new, regressed):
    save("old.json", "", row(DOT, 100, 200), row(SOFTMAX, 1, 1))
    save("new.json", "", new, version="2.1")
    output = run("bench --merge new.json --compare old.json", status=int(regressed))
    assert f"{2 * regressed} of 2 time(s) regressed" in output


def test_results_with_nothing_in_common_neither_pass_nor_merge():
    save("old.json", "", row(DOT, 1, 1))
    save("other.json", "", row(SOFTMAX, 1, 1))
    save("cpu.json", "", row(DOT, 1, 1), device="Some CPU (neon)")
    assert "nothing to compare" in run("bench --merge other.json --compare old.json", status=1)
    assert "do not compare" in run("bench --merge cpu.json --compare old.json", status=2)
    assert "do not merge" in run("bench --merge cpu.json --merge old.json", status=2)


def test_a_later_file_outranks_and_another_version_stands_beside():
    save("a.json", "", row(DOT, 1, 1), row(SOFTMAX, 2, 2))
    save("b.json", "", row(DOT, 3, 3))
    save("c.json", "", row(DOT, 4, 4), version="2.1")
    run("bench --merge a.json --merge b.json --merge c.json --json out.json")
    merged = files.load(Path("out.json")).frameworks
    assert [[each.tuned_us for each in own.rows] for own in merged] == [[2, 3], [4]]


def test_text_stays_text_in_the_table_the_csv_and_the_plot():
    save("a.json", "", row("=cmd [bold]$x^$ 4 float16", 1, 1), version='@1,"2"')
    assert "=cmd [bold]$x^$ 4" in run("bench --merge a.json --csv out.csv --plot out.svg")
    (line,) = csv.DictReader(Path("out.csv").read_text().splitlines())
    assert (line["workload"], line["version"]) == ("'=cmd [bold]$x^$ 4 float16", '\'@1,"2"')
    assert "[bold]$x^$" in Path("out.svg").read_text()


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "not saved by `tvmops bench --json`"),
        (b"device,tvmops\n", "not saved by"),
        (FIXTURE.read_bytes()[:-100], "not saved by"),
        (b'{"format": 2}', "format 2 is newer"),
    ],
    ids=["empty", "csv", "cut short", "newer"],
)
def test_a_file_that_is_no_results_is_named_and_left_alone(content, cause):
    Path("a.json").write_bytes(content)
    assert f"a.json: {cause}" in run("bench --merge a.json --json a.json", status=2)
    assert Path("a.json").read_bytes() == content


def test_results_of_format_1_open_whole():
    """Every later release must pass this, with the fixture as it is."""
    Path("a.json").write_bytes(b"\xef\xbb\xbf" + FIXTURE.read_bytes().replace(b"\n", b"\r\n"))
    output = run("bench --merge a.json --json out.json")
    assert cells(output, "dot")[1:] == ["12.0", "11.8", "36.6", "3.04x", "3.11x"]
    assert cells(output.partition("untuned")[2], "dot")[1] == "283.8"
    assert "TunableOp" in output
    assert json.loads(Path("out.json").read_text()) == json.loads(FIXTURE.read_text())
