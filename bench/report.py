"""Benchmark results as tables and files."""

import csv
import statistics
from collections.abc import Iterator
from pathlib import Path

import msgspec
from rich import box
from rich.console import RenderableType
from rich.table import Column, Table

from tvmops.bench.results import FrameworkResults, Results, Row

CLOCKS = {
    "kernel": "kernel time",
    "queued": "call time, queued",
    "waited": "call time, waiting for each",
}


def tables(results: Results) -> Iterator[RenderableType]:
    yield f"{results.device}, TVM {results.tvm}. `import tvmops` takes {results.import_s:.3f} s."
    for framework in results.frameworks:
        for clock, title in CLOCKS.items():
            if rows := [row for row in framework.rows if row.clock == clock]:
                yield f"\n{framework.name} {framework.version}, {framework.settings}: {title}, µs"
                yield _table(framework.name, rows)
        yield _overheads(framework)


def save_json(results: Results, path: Path) -> None:
    path.write_bytes(msgspec.json.format(msgspec.json.encode(results)) + b"\n")


def save_csv(results: Results, path: Path) -> None:
    with path.open("w", newline="", encoding="utf-8") as file:
        writer = csv.writer(file)
        writer.writerow(["device", "framework", "version", "settings", *Row.__struct_fields__])
        for framework in results.frameworks:
            context = results.device, framework.name, framework.version, framework.settings
            writer.writerows([*context, *msgspec.structs.astuple(row)] for row in framework.rows)


def spell_us(microseconds: float | None) -> str:
    if microseconds is None:
        return "-"
    return f"{microseconds:,.0f}" if microseconds >= 1000 else f"{microseconds:.1f}"


def spell_speedup(speedup: float | None) -> str:
    return "-" if speedup is None else f"{speedup:.2f}x"


def new_table(text: list[str], numbers: list[str]) -> Table:
    """Columns of text, then columns of numbers."""
    columns = [Column(name, overflow="fold") for name in text]
    columns += [Column(name, justify="right", no_wrap=True) for name in numbers]
    return Table(
        *columns, box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True
    )


def _table(framework: str, rows: list[Row]) -> Table:
    times = ["dispatch", "tuned", "untuned", framework]
    ratios = ["dispatch\nspeed-up", "tuned\nspeed-up"]
    table = new_table(["workload", "path"], [*times, *ratios, "tuned\nGFLOP/s", "overhead"])
    for row in rows:
        table.add_row(
            row.workload,
            row.path,
            *map(spell_us, [row.dispatch_us, row.tuned_us, row.untuned_us, row.framework_us]),
            spell_speedup(row.dispatch_speedup),
            spell_speedup(row.tuned_speedup),
            f"{row.flops / row.tuned_us / 1e3:,.0f}",
            spell_us(row.overhead_us),
        )
    dispatch = [row.dispatch_speedup for row in rows if row.dispatch_speedup]
    tuned = [row.tuned_speedup for row in rows if row.tuned_speedup]
    if len(tuned) > 1:
        means = (spell_speedup(statistics.geometric_mean(each)) for each in (dispatch, tuned))
        table.add_row("geometric mean", *[""] * (1 + len(times)), *means, style="bold")
    return table


def _overheads(framework: FrameworkResults) -> str:
    added = framework.fallback_overhead_us
    text = f"A call that falls back to {framework.name} takes {added:.1f} µs more."
    if framework.first_call_s is None:
        return text
    return f"{text} The first call of a cached kernel takes {framework.first_call_s:.3f} s."
