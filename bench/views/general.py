"""Any workloads: modes auto and tuned beside the framework, and how fast the kernel is."""

from collections.abc import Iterator

from rich.console import RenderableType
from rich.table import Table

from tvmops.bench.results import COPY_PEER, NCHW_PEER, TIMING_MODES, Results, Row
from tvmops.bench.views import cells
from tvmops.bench.views.chart import Chart, kernel_speedup_bar
from tvmops.display import new_table, spell_speedup, spell_us


def tables(results: Results, workloads: list[str]) -> Iterator[RenderableType]:
    for own in results.frameworks:
        timed = list(own.by_timing_mode(workloads))
        for timing_mode, rows in timed:
            yield f"\n{own}: {TIMING_MODES[timing_mode]}"
            yield _times(own.name, rows)
            yield from cells.peers_tables(rows)
        for timing_mode, rows in timed[:1]:  # a host's delays say nothing of a kernel's rates
            yield f"\n{own}: the kernels of mode tuned, by {TIMING_MODES[timing_mode]}"
            yield _kernels(rows)


def charts(results: Results, workloads: list[str]) -> Iterator[Chart]:
    for own in results.frameworks:
        timing_modes = dict(own.by_timing_mode(workloads))
        series = {
            TIMING_MODES[timing_mode]: list(map(kernel_speedup_bar, rows))
            for timing_mode, rows in timing_modes.items()
        }
        if timing_modes:
            labels = [row.workload for row in next(iter(timing_modes.values()))]
            yield Chart(f"Mode tuned against {own}", labels, series)


def _times(framework: str, rows: list[Row]) -> Table:
    numbers = ["auto\nµs", "tuned\nµs", f"{framework}\nµs", "auto\nspeed-up", "tuned\nspeed-up"]
    table = new_table(["workload", cells.REASON], numbers)
    for row in rows:
        table.add_row(
            row.workload + (f" ({row.calls} times)" if row.calls > 1 else ""),
            cells.reason(row),
            spell_us(row.dispatch_us),
            cells.tuned_time(row),
            cells.framework_time(row),
            *map(spell_speedup, (row.dispatch_speedup, row.tuned_speedup)),
        )
    speedups = [(row.dispatch_speedup, row.tuned_speedup) for row in rows if row.tuned_speedup]
    if len(speedups) > 1:
        means = map(cells.geometric_mean, zip(*speedups, strict=True))
        table.add_row("geometric mean", *[""] * 4, *map(spell_speedup, means), style="bold")
    if any(row.calls > 1 for row in rows) and all(row.framework_us for row in rows):
        *ours, theirs = totals = [
            sum(row.calls * row.dispatch_us for row in rows),
            sum(row.calls * row.tuned_us for row in rows),
            sum(row.calls * (row.framework_us or 0) for row in rows),
        ]
        gains = (spell_speedup(theirs / each) for each in ours)
        table.add_row("all calls", "", *map(spell_us, totals), *gains, style="bold")
    return table


def _kernels(rows: list[Row]) -> Table:
    is_fast = any(row.gflop_per_s > 1e4 for row in rows)
    flop_unit, flop_scale = ("TFLOP/s", 1e3) if is_fast else ("GFLOP/s", 1)
    numbers = ["kernel\nalone µs", "untuned\nµs", flop_unit, "GB/s", "share\nof copy"]
    table = new_table(["workload"], [*numbers, "against\nNCHW", "dispatch\ncost µs"])
    for row in rows:
        table.add_row(
            row.workload,
            *map(spell_us, (row.kernel_us, row.untuned_us)),
            f"{row.gflop_per_s / flop_scale:,.1f}",
            f"{row.gb_per_s:,.1f}",
            cells.share(row.against(COPY_PEER)),
            spell_speedup(row.against(NCHW_PEER)),
            spell_us(row.overhead_us),
        )
    return table
