"""Benchmark results as tables and files."""

import csv
import itertools
import statistics
from collections.abc import Iterator, Sequence
from pathlib import Path

import msgspec
from rich.console import RenderableType
from rich.table import Table

from tvmops.bench.models import report as model_report
from tvmops.bench.results import CLOCKS, COPY_PEER, FrameworkResults, Results, Row
from tvmops.display import new_table, spell_speedup, spell_us


def tables(results: Results) -> Iterator[RenderableType]:
    yield f"{results.device}, TVM {results.tvm}. `import tvmops` takes {results.import_s:.3f} s."
    for framework in results.frameworks:
        for clock, title in CLOCKS.items():
            if rows := [row for row in framework.rows if row.clock == clock]:
                yield f"\n{framework.name} {framework.version}, {framework.settings}: {title}, µs"
                yield _table(framework.name, rows)
        yield from model_report.tables(framework)
        yield _overheads(framework)


def save_json(results: Results, path: Path) -> None:
    path.write_bytes(msgspec.json.format(msgspec.json.encode(results)) + b"\n")


def save_csv(results: Results, path: Path) -> None:
    lines = [
        {"device": results.device, "framework": each.name, "version": each.version}
        | {"settings": each.settings, **cells}
        for each in results.frameworks
        for cells in [*map(_cells, each.rows), *model_report.csv_rows(each)]
    ]
    fields = [name for name in Row.__struct_fields__ if name != "peers"]
    columns = ["device", "framework", "version", "settings", *fields, *itertools.chain(*lines)]
    with path.open("w", newline="", encoding="utf-8") as file:
        writer = csv.DictWriter(file, list(dict.fromkeys(columns)))
        writer.writeheader()
        writer.writerows(lines)


def _cells(row: Row) -> dict[str, object]:
    cells: dict[str, object] = msgspec.structs.asdict(row)
    del cells["peers"]
    for peer, race in row.peers.items():
        cells |= {f"{peer}_us": race.native_us, f"{peer}_speedup": race.speedup}
    return cells


def _table(framework: str, rows: list[Row]) -> Table:
    peers = _peers_in(rows)
    times = ["dispatch", "tuned", "untuned", framework]
    ratios = ["dispatch\nspeed-up", "tuned\nspeed-up"]
    ratios += ["share of\ncopy" if peer == COPY_PEER else f"against\n{peer}" for peer in peers]
    is_fast = any(row.flops / row.tuned_us > 1e7 for row in rows)
    flop_unit, flop_scale = ("TFLOP/s", 1e3) if is_fast else ("GFLOP/s", 1)
    table = new_table(["workload", "path"], [*times, *ratios, flop_unit, "GB/s", "overhead"])

    def speedups(row: Row) -> list[float | None]:
        others = [row.peers[peer].speedup if peer in row.peers else None for peer in peers]
        return [row.dispatch_speedup, row.tuned_speedup, *others]

    def spell_ratios(values: Sequence[float | None]) -> Iterator[str]:
        for name, value in zip(["", "", *peers], values, strict=True):
            yield f"{value:.0%}" if value and name == COPY_PEER else spell_speedup(value)

    for row in rows:
        table.add_row(
            row.workload + (f" ({row.calls} times)" if row.calls > 1 else ""),
            row.path,
            *map(spell_us, _times(row)),
            *spell_ratios(speedups(row)),
            *(
                f"{amount / row.tuned_us / 1e3:,.0f}"
                for amount in (row.flops / flop_scale, row.bytes)
            ),
            spell_us(row.overhead_us),
        )
    columns = [list(filter(None, column)) for column in zip(*map(speedups, rows), strict=True)]
    if any(len(column) > 1 for column in columns):
        means = [statistics.geometric_mean(column) if column else None for column in columns]
        table.add_row(
            "geometric mean", *[""] * (1 + len(times)), *spell_ratios(means), style="bold"
        )
    if any(row.calls > 1 for row in rows) and all(row.framework_us for row in rows):
        each = ([row.calls * (us or 0) for us in _times(row)] for row in rows)
        totals = [sum(column) for column in zip(*each, strict=True)]
        gains = (spell_speedup(totals[-1] / ours) for ours in totals[:2])
        table.add_row("all calls", "", *map(spell_us, totals), *gains, style="bold")
    return table


def _times(row: Row) -> list[float | None]:
    return [row.dispatch_us, row.tuned_us, row.untuned_us, row.framework_us]


def _peers_in(rows: list[Row]) -> list[str]:
    return list(dict.fromkeys(peer for row in rows for peer in row.peers))


def _overheads(framework: FrameworkResults) -> str:
    added = framework.fallback_overhead_us
    text = f"A call that falls back to {framework.name} takes {added:.1f} µs more."
    if framework.first_call_s is None:
        return text
    return f"{text} The first call of a cached kernel takes {framework.first_call_s:.3f} s."
