"""The suite `models` as tables and charts."""

from collections import defaultdict
from collections.abc import Iterator

from rich.console import RenderableType
from rich.table import Table

from tvmops.bench.results import COMPILED, FUSED, TIMING_MODES, ModelRow, Results, ShapeRow, Words
from tvmops.bench.views.chart import Chart, speedup_bar
from tvmops.bench.views.general import geometric_mean
from tvmops.display import new_table, spell_speedup

_LEVEL = 0.95  # a shape at this speed-up or above has not lost
#: Each column shows the fastest of these timings.
_CONTENDERS = {
    "tvmops": ("auto",),
    "with an\nempty log": ("empty_log",),
    "torch.compile": COMPILED,
    "tvmops.compile": FUSED,
}


def tables(results: Results, workloads: list[str]) -> Iterator[RenderableType]:
    for own in results.frameworks:
        if own.models:
            yield f"\n{own}: models under tvmops.patch, waiting for each run"
            yield _models(own.models)
        if compiled := [row for row in own.models if row.against_compiler]:
            yield f"\n{own}: tvmops.compile against torch.compile, each in its fastest mode"
            yield _against_compiler(compiled)
        if own.shapes:
            timed = TIMING_MODES[own.shapes[0].timing_mode]
            yield f"\n{own}: random shapes that are in no log, {timed}"
            yield _shapes(own.shapes)


def charts(results: Results, workloads: list[str]) -> Iterator[Chart]:
    for own in results.frameworks:
        if own.models:
            series = {
                name.replace("\n", " "): [speedup_bar(_speedup(row, name)) for row in own.models]
                for name in _contenders_in(own.models)
            }
            yield Chart(f"Unedited models against {own}", [row.name for row in own.models], series)
        if own.shapes:
            groups = _by_operator(own.shapes)
            speedups = [[row.timing.speedup for row in group] for group in groups.values()]
            series = {
                "geometric mean": [speedup_bar(geometric_mean(each)) for each in speedups],
                "worst": [speedup_bar(min(each)) for each in speedups],
            }
            title = f"{len(own.shapes)} shapes that nobody tuned, in mode auto, against {own}"
            yield Chart(title, list(groups), series)


def _contenders_in(rows: list[ModelRow]) -> list[str]:
    return [name for name in _CONTENDERS if any(_speedup(row, name) for row in rows)]


def _speedup(row: ModelRow, contender: str) -> float | None:
    fastest = row.fastest(_CONTENDERS[contender])
    return row.timings[fastest].speedup if fastest else None


def _by_operator(rows: list[ShapeRow]) -> dict[str, list[ShapeRow]]:
    groups = defaultdict(list)
    for row in rows:
        groups[Words.of(row.workload).operator].append(row)
    return groups | {"all": rows}


def _models(rows: list[ModelRow]) -> Table:
    contenders = _contenders_in(rows)
    figures = ["plain ms", "tvmops ms", *contenders]
    table = new_table(["model"], [*figures, "calls tuned", "error", "plain error"])
    for row in rows:
        auto = row.timings["auto"]
        table.add_row(
            row.name,
            *(f"{microseconds / 1e3:,.2f}" for microseconds in (auto.native_us, auto.tuned_us)),
            *(spell_speedup(_speedup(row, name)) for name in contenders),
            f"{row.tuned_calls} of {row.tuned_calls + row.fallback_calls}",
            *(f"{error:.1e}" for error in (row.error, row.native_error)),
        )
    return table


def _against_compiler(rows: list[ModelRow]) -> Table:
    figures = ["its ms", "tvmops ms", "speed-up", "error"]
    table, speedups = new_table(["model", "torch.compile's\nfastest mode"], figures), []
    for row in rows:
        assert row.against_compiler
        timed, mode = row.against_compiler, row.fastest(COMPILED)
        speedups.append(timed.speedup)
        table.add_row(
            row.name,
            mode if mode in COMPILED[1:] else "default",
            *(f"{microseconds / 1e3:,.2f}" for microseconds in (timed.native_us, timed.tuned_us)),
            spell_speedup(timed.speedup),
            f"{row.fused_error:.1e}",
        )
    table.add_row("geometric mean", "", "", "", spell_speedup(geometric_mean(speedups)))
    return table


def _shapes(rows: list[ShapeRow]) -> Table:
    figures = ["shapes", "predicted\nto win", "geometric\nmean", "worst", f"{_LEVEL}x\nor better"]
    table = new_table(["operator"], figures)
    for name, group in _by_operator(rows).items():
        speedups = [row.timing.speedup for row in group]
        table.add_row(
            name,
            str(len(group)),
            str(sum(row.path == "tuned" for row in group)),
            *map(spell_speedup, (geometric_mean(speedups), min(speedups))),
            f"{sum(each >= _LEVEL for each in speedups) / len(group):.1%}",
        )
    return table
