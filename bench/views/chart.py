"""What a view asks to have plotted."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

from msgspec import UNSET

from tvmops.bench.results import Row
from tvmops.display import spell_speedup, spell_us


class Bar(NamedTuple):
    value: float | None
    text: str
    quartiles: tuple[float, float] | None = None
    note: str = ""  # which of our kernels it shows
    is_unused: bool = False  # by mode auto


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


def speedup_bar(speedup: float | None, note: str = "") -> Bar:
    return Bar(speedup, spell_speedup(speedup), note=note) if speedup else Bar(None, "")


def kernel_speedup_bar(row: Row) -> Bar:
    text = row.lack or spell_speedup(row.tuned_speedup)
    return Bar(row.tuned_speedup, text, None, _status(row), row.falls_back)


def tuned_bar(row: Row) -> Bar:
    spread = row.quartiles.get("tuned")
    return Bar(row.tuned_us, spell_us(row.tuned_us), spread, _status(row), row.falls_back)


def framework_bar(row: Row) -> Bar:
    text = row.lack or spell_us(row.framework_us)
    return Bar(row.framework_us, text, row.quartiles.get("framework"))


def _status(row: Row) -> str:
    """Older files do not say whether the kernel was the default one."""
    if row.is_default is UNSET:
        return "falls back" if row.falls_back else "runs in mode auto"
    kernel = "default kernel" if row.is_default else "tuned"
    return f"{kernel}, falls back" if row.falls_back else kernel
