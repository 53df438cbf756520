"""The suite `models` as tables."""

import statistics
from collections import defaultdict
from collections.abc import Iterator

from rich.console import RenderableType
from rich.table import Table

from tvmops.bench.results import CLOCKS, FrameworkResults, ModelRow, ShapeRow
from tvmops.display import new_table, spell_speedup
from tvmops.records import Race

_LEVEL = 0.95  # a shape at this speed-up or above has not lost
_RACES = {"auto": "tvmops", "empty_log": "with an\nempty log", "compiled": "torch.compile"}


def tables(results: FrameworkResults) -> Iterator[RenderableType]:
    heading = f"\n{results.name} {results.version}, {results.settings}"
    if results.models:
        yield f"{heading}: models under tvmops.patch, waiting for each run"
        yield _models(results.models)
    yield from (f"Skipped: {cause}" for cause in results.skipped)
    if results.shapes:
        yield f"{heading}: random shapes that are in no log, {CLOCKS[results.shapes[0].clock]}"
        yield _shapes(results.shapes)


def csv_rows(results: FrameworkResults) -> Iterator[dict[str, object]]:
    """In the columns of the operators' rows."""
    for model in results.models:
        others = {f"{name}_against_framework": race.speedup for name, race in model.races.items()}
        del others["auto_against_framework"]
        yield _cells(model.name, "waited", model.races["auto"]) | others
    for shape in results.shapes:
        yield _cells(shape.workload, shape.clock, shape.race) | {"path": shape.path}


def _cells(subject: str, clock: str, race: Race) -> dict[str, object]:
    times = {"dispatch_us": race.tuned_us, "framework_us": race.native_us}
    return {"workload": subject, "clock": clock, **times, "dispatch_speedup": race.speedup}


def _models(rows: list[ModelRow]) -> Table:
    races = [name for name in _RACES if any(name in row.races for row in rows)]
    figures = ["plain ms", "tvmops ms", *(_RACES[name] for name in races)]
    table = new_table(["model"], [*figures, "calls tuned", "error", "plain error"])
    for row in rows:
        auto = row.races["auto"]
        table.add_row(
            row.name,
            *(f"{microseconds / 1e3:,.2f}" for microseconds in (auto.native_us, auto.tuned_us)),
            *(
                spell_speedup(row.races[name].speedup if name in row.races else None)
                for name in races
            ),
            f"{row.tuned_calls} of {row.tuned_calls + row.fallback_calls}",
            *(f"{error:.1e}" for error in (row.error, row.native_error)),
        )
    return table


def _shapes(rows: list[ShapeRow]) -> Table:
    groups = defaultdict(list)
    for row in rows:
        groups[row.workload.partition(" ")[0]].append(row)
    figures = ["shapes", "predicted\nto win", "geometric\nmean", "worst", f"{_LEVEL}x\nor better"]
    table = new_table(["operator"], figures)
    for name, group in (groups | {"all": rows}).items():
        speedups = [row.race.speedup for row in group]
        table.add_row(
            name,
            str(len(group)),
            str(sum(row.path == "tuned" for row in group)),
            *map(spell_speedup, (statistics.geometric_mean(speedups), min(speedups))),
            f"{sum(each >= _LEVEL for each in speedups) / len(group):.1%}",
        )
    return table
