"""The table of winners that `tvmops tune` and `tvmops logs` print."""

from tvmops.display import new_table, show, spell_speedup, spell_us
from tvmops.logs import log
from tvmops.logs.records import MARGIN, Comparison, Record, Settings


def show_winners(winners: list[Record]) -> None:
    table = new_table(["workload", "against", "eager path", "graph path"], ["kernel µs"])
    for record in winners:
        workload, kernel_us = record.workload, spell_us(record.kernel_us)
        dtype = log.workload_of(record).dtype
        if not record.comparisons:
            table.add_row(workload, "no framework was timed", "", "", kernel_us)
        for comparison in record.comparisons:
            paths = (_path(comparison, dtype, capturing) for capturing in (False, True))
            table.add_row(workload, _opponent(comparison), *paths, kernel_us)
            workload = kernel_us = ""
    show(table)
    if not all(record.comparisons for record in winners):
        show("An untimed kernel serves mode auto only where a framework has no such operator.")


def _opponent(comparison: Comparison) -> str:
    settings = comparison.settings
    return f"{comparison.framework}, {settings}" if settings != Settings() else comparison.framework


def _path(comparison: Comparison, dtype: str, capturing: bool) -> str:
    timing = comparison.deciding_timing(capturing)
    if timing is None:
        return ""
    speedup = spell_speedup(timing.speedup)
    if not timing.won:
        return f"fallback: {'too noisy at' if timing.speedup > 1 + MARGIN else 'only'} {speedup}"
    return f"tuned: {speedup}" if comparison.is_accurate(dtype) else "fallback: less accurate"
