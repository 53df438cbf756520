"""The suite `frameworks`: MXNet, PyTorch and tvmops side by side."""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from rich.console import RenderableType

from tvmops.bench.results import TIMING_MODES, Results, Row
from tvmops.bench.suites import RIVALS
from tvmops.bench.views import cells
from tvmops.bench.views.chart import Bar, Chart, framework_bar, tuned_bar
from tvmops.display import new_table, spell_us
from tvmops.logs.records import TimingMode

_GAP = 2


@dataclass(frozen=True)
class _Column:
    """One framework in one timing mode."""

    name: str
    rows: dict[str, Row]
    why_empty: str

    def cell(self, workload: str, spell: Callable[[Row], str], otherwise: str) -> str:
        return spell(self.rows[workload]) if workload in self.rows else otherwise

    def bars(self, workloads: list[str], of_tvmops: bool) -> list[Bar]:
        bar, empty = tuned_bar if of_tvmops else framework_bar, Bar(None, self.why_empty)
        return [bar(self.rows[each]) if each in self.rows else empty for each in workloads]


def tables(results: Results, workloads: list[str]) -> Iterator[RenderableType]:
    gaps = []
    for timing_mode, columns in _columns(results, workloads):
        measured = [each for each in columns if each.rows]
        ours = [f"tvmops from\n{each.name}" for each in measured]
        theirs = [each.name.replace(" ", "\n", 1) for each in columns]
        table = new_table(["workload", cells.REASON], [*theirs, *ours, "gap"])
        for workload in workloads:
            found = list(_gaps(columns, workload))
            gaps += [f"  {workload}, {TIMING_MODES[timing_mode]}: {each}" for each in found]
            reasons = (each.cell(workload, cells.reason, "") for each in measured)
            table.add_row(
                workload,
                "; ".join(dict.fromkeys(filter(None, reasons))),
                *(each.cell(workload, cells.framework_time, each.why_empty) for each in columns),
                *(each.cell(workload, cells.tuned_time, each.why_empty) for each in measured),
                f"over {_GAP}x" if found else "",
            )
        yield f"\nSide by side: {TIMING_MODES[timing_mode]}, µs"
        yield table
        for each in measured:
            yield from cells.peers_tables(list(each.rows.values()))
    yield from _kernels_alone(results, workloads)
    yield ""
    yield from (str(own) for own in results.frameworks if own.subjects().intersection(workloads))
    yield f"\nGaps of more than {_GAP}x:{'' if gaps else ' none'}"
    yield from gaps


def charts(results: Results, workloads: list[str]) -> Iterator[Chart]:
    for timing_mode, columns in _columns(results, workloads):
        yield Chart(
            f"Side by side: {TIMING_MODES[timing_mode]}",
            workloads,
            _series(columns, workloads),
            True,
        )


def _columns(results: Results, workloads: list[str]) -> Iterator[tuple[TimingMode, list[_Column]]]:
    """For kernel time if any framework has it, and for each other timing mode that all have."""
    present = [own for own in results.frameworks if own.subjects().intersection(workloads)]
    names = [own.name for own in present]
    for timing_mode in TIMING_MODES:
        columns = []
        for own in present:
            rows = {
                row.workload: row
                for row in dict(own.by_timing_mode(workloads)).get(timing_mode, [])
            }
            name = f"{own.name} {own.version}" if names.count(own.name) == 1 else str(own)
            columns.append(_Column(name, rows, "not run" if rows else "no graphs"))
        if columns and (any if timing_mode == "kernel" else all)(each.rows for each in columns):
            for name in set(RIVALS).difference(names):
                why = results.absent.get(name, "not run").partition(":")[0]
                columns.append(_Column(name, {}, why))
            yield timing_mode, sorted(columns, key=lambda column: column.name)


def _series(columns: list[_Column], workloads: list[str]) -> dict[str, list[Bar]]:
    ours = {f"tvmops from {each.name}": each.bars(workloads, True) for each in columns if each.rows}
    return {each.name: each.bars(workloads, False) for each in columns} | ours


def _kernels_alone(results: Results, workloads: list[str]) -> Iterator[RenderableType]:
    rows = (row for own in results.frameworks for row in own.rows)
    times = {row.workload: row.kernel_us for row in rows if row.kernel_us}
    table = new_table(["workload"], ["µs"])
    for workload in filter(times.__contains__, workloads):
        table.add_row(workload, spell_us(times[workload]))
    if table.row_count:
        yield "\nThe kernel alone, with no framework"
        yield table


def _gaps(columns: list[_Column], workload: str) -> Iterator[str]:
    """Between the frameworks, and between each and the kernel that it called."""
    rows = [(each.name, each.rows[workload]) for each in columns if workload in each.rows]
    natives = [(row.framework_us, name) for name, row in rows if row.framework_us]
    pairs = list(itertools.combinations(natives, 2))
    pairs += [
        ((row.framework_us, name), (row.tuned_us, "tvmops"))
        for name, row in rows
        if row.framework_us
    ]
    for (fast_us, fast), (slow_us, slow) in map(sorted, pairs):
        if slow_us > _GAP * fast_us:
            yield f"{fast} is {slow_us / fast_us:.1f}x as fast as {slow}"
