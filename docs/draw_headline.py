"""Draws headline.svg from the table that ends benchmarks.md."""

import re
from pathlib import Path

from tvmops.bench import plot
from tvmops.bench.views.chart import Bar, Chart, speedup_bar

PICTURE = Path(__file__).with_name("headline.svg")


def headlines() -> dict[str, float]:
    table = PICTURE.with_name("benchmarks.md").read_text().partition("## Headline results")[2]
    rows = re.findall(r"^\| (.*) \| ([0-9.]+)x \|$", table, re.MULTILINE)
    return {work: float(speedup) for work, speedup in rows}


def bar(work: str, speedup: float) -> Bar:
    if work.endswith("*"):
        return speedup_bar(speedup, "falls back")._replace(is_unused=True)
    return speedup_bar(speedup, "predicted" if "nobody tuned" in work else "")


if __name__ == "__main__":
    speedups = headlines()
    bars = {"tvmops, after tuning": list(map(bar, speedups, speedups.values()))}
    chart = Chart("* The kernel does not win, so the framework's runs", list(speedups), bars)
    PICTURE.write_bytes(plot.draw("Speed-up over the framework", [chart], PICTURE))
