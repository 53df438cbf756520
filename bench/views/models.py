"""The suite `models` as tables and charts."""

from collections import defaultdict
from collections.abc import Iterator

from rich.console import RenderableType
from rich.table import Table

from tvmops.bench.results import COMPILED, FUSED, TIMING_MODES, ModelRow, Results, ShapeRow, Words
from tvmops.bench.views.cells import geometric_mean
from tvmops.bench.views.chart import Bar, Chart, speedup_bar
from tvmops.display import new_table, spell_speedup

_LEVEL = 0.95  # a shape at this speed-up or above has not lost
#: Each column shows the fastest of these timings.
_CONTENDERS = {
    "tvmops.patch": ("auto",),
    "with no log": ("empty_log",),
    "torch.compile": COMPILED,
    "tvmops.compile": FUSED,
}


def tables(results: Results, workloads: list[str]) -> Iterator[RenderableType]:
    for own in results.frameworks:
        if own.models:
            yield f"\n{own}: models under tvmops.patch, waiting for each run"
            yield _models(own.models)
            yield ""
            yield _checks(own.models)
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
                name: [_model_bar(row, name) for row in own.models]
                for name in _contenders_in(own.models)
            }
            yield Chart(f"Unedited models against {own}", [row.name for row in own.models], series)
        if own.shapes:
            groups = _by_operator(own.shapes)
            speedups = [[row.timing.speedup for row in group] for group in groups.values()]
            notes = (f"{_predicted(each)} of {len(each)} ran a kernel" for each in groups.values())
            series = {
                "geometric mean": list(map(speedup_bar, map(geometric_mean, speedups), notes)),
                "worst": [speedup_bar(min(each)) for each in speedups],
            }
            title = f"{len(own.shapes)} shapes that nobody tuned, in mode auto, against {own}"
            yield Chart(title, list(groups), series)


def _model_bar(row: ModelRow, contender: str) -> Bar:
    notes = {"tvmops.patch": f"{_tuned_calls(row)} calls tuned", "with no log": "not tuned"}
    return speedup_bar(_speedup(row, contender), notes.get(contender, ""))


def _tuned_calls(row: ModelRow) -> str:
    return f"{row.tuned_calls} of {row.tuned_calls + row.fallback_calls}"


def _predicted(rows: list[ShapeRow]) -> int:
    return sum(row.path == "tuned" for row in rows)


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
    speedups = [f"{name}\nspeed-up" for name in contenders]
    table = new_table(["model"], ["plain\nms", "patched\nms", *speedups])
    for row in rows:
        auto = row.timings["auto"]
        table.add_row(
            row.name,
            *(f"{microseconds / 1e3:,.2f}" for microseconds in (auto.native_us, auto.tuned_us)),
            *(spell_speedup(_speedup(row, name)) for name in contenders),
        )
    return table


def _checks(rows: list[ModelRow]) -> Table:
    table = new_table(["model"], ["calls on\ntuned kernels", "patched\nerror", "plain\nerror"])
    for row in rows:
        errors = (f"{error:.1e}" for error in (row.error, row.native_error))
        table.add_row(row.name, _tuned_calls(row), *errors)
    return table


def _against_compiler(rows: list[ModelRow]) -> Table:
    figures = ["torch.compile\nms", "tvmops.compile\nms", "speed-up", "our\nerror"]
    table, speedups = new_table(["model", "its fastest\nmode"], figures), []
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
    figures = [
        "shapes",
        "predicted\nto win",
        "geometric\nmean",
        "worst\nspeed-up",
        f"share at\n{_LEVEL}x or more",
    ]
    table = new_table(["operator"], figures)
    for name, group in _by_operator(rows).items():
        speedups = [row.timing.speedup for row in group]
        table.add_row(
            name,
            str(len(group)),
            str(_predicted(group)),
            *map(spell_speedup, (geometric_mean(speedups), min(speedups))),
            f"{sum(each >= _LEVEL for each in speedups) / len(group):.1%}",
        )
    return table
