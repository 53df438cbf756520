"""What a view asks to have plotted."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

from tvmops.bench.results import Row
from tvmops.display import spell_speedup, spell_us

FALLS_BACK = "*"  # marks a kernel that mode auto does not run


class Bar(NamedTuple):
    value: float | None
    text: str
    quartiles: tuple[float, float] | None = None


@dataclass(frozen=True)
class Chart:
    title: str
    labels: list[str]
    series: dict[str, list[Bar]]  # each has a bar for every label
    are_times: bool = False  # or else speed-ups

    def in_parts(self, most: int) -> Iterator["Chart"]:
        for start in range(0, len(self.labels), most):
            series = {name: bars[start : start + most] for name, bars in self.series.items()}
            yield replace(self, labels=self.labels[start : start + most], series=series)


def mark(row: Row) -> str:
    return FALLS_BACK * (row.path != "tuned")


def speedup_bar(speedup: float | None, suffix: str = "") -> Bar:
    return Bar(speedup, spell_speedup(speedup) + suffix if speedup else "")


def tuned_bar(row: Row) -> Bar:
    return Bar(row.tuned_us, spell_us(row.tuned_us) + mark(row), row.quartiles.get("tuned"))


def framework_bar(row: Row) -> Bar:
    text = row.lack or spell_us(row.framework_us)
    return Bar(row.framework_us, text, row.quartiles.get("framework"))
