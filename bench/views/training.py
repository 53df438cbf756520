"""The suite `training`: the general table, and each convolution's passes added up."""

from collections import defaultdict
from collections.abc import Iterator

from rich.console import RenderableType

from tvmops.bench.results import TIMING_MODES, Results, Row
from tvmops.bench.training import CONVOLUTION_PASSES
from tvmops.bench.views import general
from tvmops.display import new_table, spell_speedup, spell_us

charts = general.charts


def tables(results: Results, workloads: list[str]) -> Iterator[RenderableType]:
    yield from general.tables(results, workloads)
    for own in results.frameworks:
        for timing_mode, rows in own.by_timing_mode(workloads):
            table = new_table(["convolution"], ["passes", "tuned µs", f"{own.name} µs", "speed-up"])
            for layer, passes in _by_layer(rows).items():
                ours = sum(row.tuned_us for row in passes)
                theirs = sum(row.framework_us or 0 for row in passes)
                times = spell_us(ours), spell_us(theirs), spell_speedup(theirs / ours)
                table.add_row(layer, str(len(passes)), *times)
            if table.rows:
                yield f"\n{own}: {TIMING_MODES[timing_mode]}, each convolution's passes added up"
                yield table


def _by_layer(rows: list[Row]) -> dict[str, list[Row]]:
    layers = defaultdict(list)
    for row in rows:
        operator, _, layer = row.workload.partition(" ")
        if operator in CONVOLUTION_PASSES and row.framework_us:
            layers[layer].append(row)
    return layers
