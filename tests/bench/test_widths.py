"""Every view, with the suites' own workloads and all that a row can hold, in 100 columns."""

import io
import random
from collections import Counter

import pytest
from msgspec.structs import replace
from rich.table import Table

from tests.bench.made_up import GPU, row
from tvmops.bench import regressions, views
from tvmops.bench.results import COMPILED, FUSED, FrameworkResults, ModelRow, Results, ShapeRow
from tvmops.bench.suites import SUITES
from tvmops.display import WIDTH, show
from tvmops.logs.records import Settings, Timing

PEERS = ["copy", "NCHW", "compiled", "max-autotune", "TunableOp", "Liger-Kernel", "FlagGems"]
REASONS = ["the kernel is less accurate on a similar shape", "not tuned", "no clear win"]
MODEL = "static encoder of 12 layers on 32x512 tokens, training step, float16"
TIMING_MODES = {
    "cuda": {"mxnet": ["bulked", "queued", "waited"], "torch": ["kernel", "queued", "waited"]},
    "cpu": {"mxnet": ["queued", "waited"], "torch": ["waited"]},
}
LONGEST_US = {"cuda": 40_000, "cpu": 900_000}


def made_up(suite, kind, slowdown=1):
    draw, counts = random.Random(0), Counter(map(str, SUITES[suite](kind)))
    names = list(counts)[:: 1 + len(counts) // 40]

    def timed():
        ours, speedup = slowdown * LONGEST_US[kind] ** draw.random(), 0.5 * 60 ** draw.random()
        return Timing(ours, ours * speedup / slowdown, speedup, 0.01)

    def full(name, timing_mode):
        own, falls_back = timed(), draw.random() < 0.5
        return replace(
            row(name, own.tuned_us, own.native_us, timing_mode),
            path="fallback" if falls_back else "tuned",
            reason=draw.choice(REASONS),
            is_default=falls_back,
            calls=counts[name],
            untuned_us=30 * own.tuned_us,
            kernel_us=None if timing_mode == "kernel" else own.tuned_us,
            flops=int(own.tuned_us * (8e8 if kind == "cuda" else 2e5)),
            bytes=int(own.tuned_us * (3e6 if kind == "cuda" else 5e4)),
            peers={peer: timed() for peer in PEERS},
            peers_left_out={"FlagGems": "OutOfResources: " + "too much shared memory, " * 6},
        )

    frameworks = []
    for name, timing_modes in TIMING_MODES[kind].items():
        rows = [full(each, timing_mode) for each in names for timing_mode in timing_modes]
        own = FrameworkResults(name, "2.11.0+cu130", Settings(2 * (kind == "cpu")), 1, 0.1, rows)
        if suite == "models":
            timings = {each: timed() for each in ("auto", "empty_log", *FUSED, *COMPILED)}
            own.models = [ModelRow(MODEL, 1234, 567, 1e-3, 1e-3, timings, 1e-3, timed())]
            own.shapes = [ShapeRow("softmax 8x8 float16", timing_modes[0], "tuned", timed())]
        frameworks.append(own)
    device = GPU if kind == "cuda" else "Some CPU (neon)"
    return Results(1, device, "0.27", 0.1, frameworks, [], {suite: names})


def shown(part):
    output = io.StringIO()
    show(part, file=output)
    return output.getvalue()


@pytest.mark.parametrize("kind", ["cpu", "cuda"])
@pytest.mark.parametrize("suite", SUITES)
def test_every_table_fits_with_its_words_and_numbers_whole(suite, kind):
    old, new = made_up(suite, kind), made_up(suite, kind, slowdown=2)
    compared = list(regressions.tables(regressions.changes(old, new)))
    assert any(isinstance(part, Table) for part in compared)
    for part in [*views.tables(old), *compared]:
        text = shown(part)
        assert max(map(len, text.splitlines())) <= WIDTH, text
        if isinstance(part, Table):
            cells = (cell for column in part.columns for cell in column.cells if cell != "-")
            assert Counter(" ".join(cells).split()) <= Counter(text.split()), text
