"""The suite `operators`: how near the memory's speed each kernel is."""

from collections.abc import Iterator

from rich.console import RenderableType

from tvmops.bench.results import COPY_PEER, TIMING_MODES, Results, Row, Words
from tvmops.bench.views import cells, general
from tvmops.display import new_table, spell_speedup, spell_us

charts = general.charts


def tables(results: Results, workloads: list[str]) -> Iterator[RenderableType]:
    backend = "cuda" if "(sm_" in results.device else "llvm"
    for own in results.frameworks:
        for timing_mode, rows in own.by_timing_mode(workloads):
            times = ["kernel\nalone\nµs", "tvmops\nµs", f"{own.name}\nµs", "speed-up"]
            rates = ["GB/s", "GFLOP/s", "share of\nceiling"]
            table = new_table(["workload", cells.REASON], times + rates)
            for row in rows:
                table.add_row(
                    _briefly(row),
                    cells.reason(row),
                    spell_us(row.kernel_us),
                    cells.tuned_time(row),
                    cells.framework_time(row),
                    spell_speedup(row.tuned_speedup),
                    f"{row.gb_per_s:,.1f}",
                    f"{row.gflop_per_s:,.1f}",
                    cells.share(row.against(COPY_PEER)),
                )
            yield f"\n{own}: {TIMING_MODES[timing_mode]}, backend {backend}"
            yield table
            yield from cells.peers_tables(rows, subject=lambda row: [_briefly(row)])


def _briefly(row: Row) -> str:
    """The operands of an add have one shape."""
    words = Words.of(row.workload)
    return f"{words.operator} {words.shapes.partition(' ')[0]} {words.dtype}"
