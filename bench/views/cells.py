"""Cells and tables that several views share."""

import statistics
from collections.abc import Callable, Iterator, Sequence

from rich.console import RenderableType

from tvmops.bench.results import COPY_PEER, NCHW_PEER, Row
from tvmops.display import new_table, spell_speedup, spell_us

REASON = "why auto\nfalls back"
FALLS_BACK, DEFAULT = "*", "†"
LEGEND = {
    FALLS_BACK: "Mode auto runs the framework's operator, and not this kernel.",
    DEFAULT: "The workload was not tuned, so this is the time of its default kernel.",
}
_HEADINGS = {"compiled": "torch.compile"}  # where a peer's key in saved results says too little


def marks(row: Row) -> str:
    return FALLS_BACK * row.falls_back + DEFAULT * bool(row.is_default)


def tuned_time(row: Row) -> str:
    """The marks come first, so that the digits line up."""
    return marks(row) + spell_us(row.tuned_us)


def framework_time(row: Row) -> str:
    return row.lack or spell_us(row.framework_us)


def reason(row: Row) -> str:
    return (row.reason or "") if row.falls_back else ""


def share(fraction: float | None) -> str:
    return f"{fraction:.0%}" if fraction else "-"


def geometric_mean(speedups: Sequence[float | None]) -> float | None:
    known = [each for each in speedups if each and each > 0]
    return statistics.geometric_mean(known) if known else None


def peers_tables(
    rows: Sequence[Row],
    headings: Sequence[str] = ("workload",),
    subject: Callable[[Row], Sequence[str]] = lambda row: [row.workload],
) -> Iterator[RenderableType]:
    """Of what `--peers` adds, if anything."""
    timed = dict.fromkeys(peer for row in rows for peer in row.peers)
    if not (peers := [each for each in timed if each not in (COPY_PEER, NCHW_PEER)]):
        return
    table = new_table(list(headings), [_HEADINGS.get(each, each) for each in peers])
    for row in rows:
        if any(speedups := list(map(row.against, peers))):
            table.add_row(*subject(row), *map(spell_speedup, speedups))
    if table.row_count > 1:
        means = (geometric_mean([row.against(peer) for row in rows]) for peer in peers)
        blanks = [""] * (len(headings) - 1)
        table.add_row("geometric mean", *blanks, *map(spell_speedup, means), style="bold")
    yield "\nThe speed-up of mode tuned over each peer"
    yield table
