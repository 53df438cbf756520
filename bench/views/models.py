"""The suite `models` as tables and charts."""

from collections import defaultdict
from collections.abc import Iterator

from rich.console import RenderableType
from rich.table import Table

from tvmops.bench.results import CLOCKS, ModelRow, Results, ShapeRow, Words
from tvmops.bench.views.chart import Chart, speedup_bar
from tvmops.bench.views.general import geometric_mean
from tvmops.display import new_table, spell_speedup

_LEVEL = 0.95  # a shape at this speed-up or above has not lost
_RACES = {"auto": "tvmops", "empty_log": "with an\nempty log", "compiled": "torch.compile"}


def tables(results: Results, workloads: list[str]) -> Iterator[RenderableType]:
    for own in results.frameworks:
        if own.models:
            yield f"\n{own}: models under tvmops.patch, waiting for each run"
            yield _models(own.models)
        if own.shapes:
            yield f"\n{own}: random shapes that are in no log, {CLOCKS[own.shapes[0].clock]}"
            yield _shapes(own.shapes)


def charts(results: Results, workloads: list[str]) -> Iterator[Chart]:
    for own in results.frameworks:
        if own.models:
            series = {
                _RACES[name].replace("\n", " "): [
                    speedup_bar(_speedup(row, name)) for row in own.models
                ]
                for name in _races_in(own.models)
            }
            yield Chart(f"Unedited models against {own}", [row.name for row in own.models], series)
        if own.shapes:
            groups = _by_operator(own.shapes)
            speedups = [[row.race.speedup for row in group] for group in groups.values()]
            series = {
                "geometric mean": [speedup_bar(geometric_mean(each)) for each in speedups],
                "worst": [speedup_bar(min(each)) for each in speedups],
            }
            title = f"{len(own.shapes)} shapes that nobody tuned, in mode auto, against {own}"
            yield Chart(title, list(groups), series)


def _races_in(rows: list[ModelRow]) -> list[str]:
    return [name for name in _RACES if any(name in row.races for row in rows)]


def _speedup(row: ModelRow, race: str) -> float | None:
    return row.races[race].speedup if race in row.races else None


def _by_operator(rows: list[ShapeRow]) -> dict[str, list[ShapeRow]]:
    groups = defaultdict(list)
    for row in rows:
        groups[Words.of(row.workload).operator].append(row)
    return groups | {"all": rows}


def _models(rows: list[ModelRow]) -> Table:
    races = _races_in(rows)
    figures = ["plain ms", "tvmops ms", *(_RACES[name] for name in races)]
    table = new_table(["model"], [*figures, "calls tuned", "error", "plain error"])
    for row in rows:
        auto = row.races["auto"]
        table.add_row(
            row.name,
            *(f"{microseconds / 1e3:,.2f}" for microseconds in (auto.native_us, auto.tuned_us)),
            *(spell_speedup(_speedup(row, name)) for name in races),
            f"{row.tuned_calls} of {row.tuned_calls + row.fallback_calls}",
            *(f"{error:.1e}" for error in (row.error, row.native_error)),
        )
    return table


def _shapes(rows: list[ShapeRow]) -> Table:
    figures = ["shapes", "predicted\nto win", "geometric\nmean", "worst", f"{_LEVEL}x\nor better"]
    table = new_table(["operator"], figures)
    for name, group in _by_operator(rows).items():
        speedups = [row.race.speedup for row in group]
        table.add_row(
            name,
            str(len(group)),
            str(sum(row.path == "tuned" for row in group)),
            *map(spell_speedup, (geometric_mean(speedups), min(speedups))),
            f"{sum(each >= _LEVEL for each in speedups) / len(group):.1%}",
        )
    return table
