"""The suite `groupnorm`: both layouts of each shape, activation and pass, with percentiles."""

import re
from collections import defaultdict
from collections.abc import Iterator

from rich.console import RenderableType
from rich.table import Table

from tvmops.bench.results import (
    COPY_PEER,
    NCHW_PEER,
    TIMING_MODES,
    FrameworkResults,
    Results,
    Row,
    Words,
)
from tvmops.bench.views import cells
from tvmops.bench.views.chart import Bar, Chart, framework_bar, tuned_bar
from tvmops.display import new_table, spell_speedup, spell_us
from tvmops.logs.records import TimingMode

_LAYOUTS = ("NCHW", "NHWC")
_SUBJECT = ("shape", "layout")


def tables(results: Results, workloads: list[str]) -> Iterator[RenderableType]:
    for own, timing_mode, rows in _most_exact(results, workloads):
        has_graphs = timing_mode == "kernel"
        yield f"\n{own}: {TIMING_MODES[timing_mode]}{' under CUDA graphs' * has_graphs}"
        waited = {row.workload: row for row in own.rows if row.timing_mode == "waited"}
        for (step, activation), group in _grouped(rows).items():
            dtype = Words.of(group[0].workload).dtype
            yield f"\ngroupnorm {step}, activation {activation}, {dtype}: percentiles in µs"
            yield _spreads(own.name, group)
            details = _details(own.name, group, waited if has_graphs else {})
            yield from ("", details) if details.row_count else ()
            yield from cells.peers_tables(group, _SUBJECT, _subject)


def charts(results: Results, workloads: list[str]) -> Iterator[Chart]:
    for own, timing_mode, rows in _most_exact(results, workloads):
        for (step, activation), group in _grouped(rows).items():
            placed = {_subject(row): row for row in group}
            shapes = list(dict.fromkeys(shape for shape, _ in placed))
            series = {
                f"{name}, {layout}": [
                    bar(placed[shape, layout]) if (shape, layout) in placed else Bar(None, "")
                    for shape in shapes
                ]
                for name, bar in [(own.name, framework_bar), ("tvmops", tuned_bar)]
                for layout in _LAYOUTS
            }
            title = f"groupnorm {step}, activation {activation}. {own}: {TIMING_MODES[timing_mode]}"
            yield Chart(title, shapes, series, are_times=True)


def _spreads(framework: str, rows: list[Row]) -> Table:
    spreads = [f"{name}\np{each}" for name in ("tvmops", framework) for each in (25, 50, 75)]
    table = new_table([*_SUBJECT, cells.REASON], [*spreads, "speed-up"])
    for row in rows:
        table.add_row(
            *_subject(row),
            cells.reason(row),
            *_percentiles(row, "tuned", cells.tuned_time(row)),
            *_percentiles(row, "framework", cells.framework_time(row)),
            spell_speedup(row.tuned_speedup),
        )
    for layout in _LAYOUTS:
        speedups = [row.tuned_speedup for row in rows if _layout(row) == layout]
        if mean := cells.geometric_mean(speedups):
            blanks = [""] * (1 + len(spreads))
            table.add_row("geometric mean", layout, *blanks, spell_speedup(mean), style="bold")
    return table


def _details(framework: str, rows: list[Row], waited: dict[str, Row]) -> Table:
    times = ["kernel\nalone µs", "tvmops call\nwaited for, µs", f"{framework} call\nwaited for, µs"]
    table = new_table(list(_SUBJECT), [*times, "share\nof copy", "against\nNCHW"])
    for row in rows:
        call = waited.get(row.workload)
        calls = (call.tuned_us, call.framework_us) if call else (None, None)
        figures = [
            *map(spell_us, (row.kernel_us, *calls)),
            cells.share(row.against(COPY_PEER)),
            spell_speedup(row.against(NCHW_PEER)),
        ]
        if set(figures) != {"-"}:
            table.add_row(*_subject(row), *figures)
    return table


def _most_exact(
    results: Results, workloads: list[str]
) -> Iterator[tuple[FrameworkResults, TimingMode, list[Row]]]:
    for own in results.frameworks:
        if first := next(own.by_timing_mode(workloads), None):
            yield own, *first


def _grouped(rows: list[Row]) -> dict[tuple[str, str], list[Row]]:
    """By pass and activation."""
    groups = defaultdict(list)
    for row in rows:
        activation = re.search(r"activation=(\w+)", row.workload)
        step = "with backward" if "backward" in row.workload else "forward"
        groups[step, activation[1] if activation else "none"].append(row)
    return groups


def _subject(row: Row) -> tuple[str, str]:
    return Words.of(row.workload).shapes, _layout(row)


def _layout(row: Row) -> str:
    return _LAYOUTS["channels_last" in row.workload]


def _percentiles(row: Row, contender: str, median: str) -> tuple[str, str, str]:
    low, high = row.quartiles.get(contender, (None, None))
    return spell_us(low), median, spell_us(high)
