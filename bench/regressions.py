"""Whether tvmops has become slower since an earlier benchmark."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from rich.console import RenderableType
from rich.table import Table

from tvmops.bench.results import TIMING_MODES, FrameworkResults, Results, Row
from tvmops.display import new_table, spell_us
from tvmops.errors import InputError
from tvmops.logs.records import Timing, TimingMode

_DRIFT = 0.05  # between processes, which no one run's samples show


class Subject(NamedTuple):
    caller: str  # the framework and its settings, of whatever version
    name: str
    timing_mode: TimingMode
    contender: str


class Time(NamedTuple):
    ours: float
    framework: float | None
    noise: float  # relative


@dataclass(frozen=True)
class Change:
    subject: Subject
    old: Time
    new: Time

    @property
    def noise(self) -> float:
        return _DRIFT + self.old.noise + self.new.noise

    @property
    def is_slower(self) -> bool:
        return self.new.ours / self.old.ours > 1 + self.noise

    @property
    def is_regression(self) -> bool:
        """A busy or hot machine slows the framework's operator too, so that much is excused."""
        old, new = self.old, self.new
        excused = max(1, new.framework / old.framework) if old.framework and new.framework else 1
        return new.ours / old.ours / excused > 1 + self.noise


def require_same_device(old: Results, device: str) -> None:
    if old.device != device:
        raise InputError(f"results from {old.device} do not compare with those from {device}")


def changes(old: Results, new: Results) -> list[Change]:
    before, after = (
        {subject: time for own in each.frameworks for subject, time in _times(own)}
        for each in (old, new)
    )
    return [Change(each, before[each], time) for each, time in after.items() if each in before]


def tables(compared: list[Change]) -> Iterator[RenderableType]:
    regressions = [each for each in compared if each.is_regression]
    yield f"\n{len(regressions)} of {len(compared)} time(s) regressed beyond the noise."
    if excused := sum(each.is_slower for each in compared) - len(regressions):
        yield f"{excused} other(s) grew along with the framework's, as on a busier machine."
    by_origin: dict[str, Table] = {}
    for each in regressions:
        caller, name, timing_mode, contender = each.subject
        table = by_origin.setdefault(
            f"\n{caller}: {TIMING_MODES[timing_mode]}",
            new_table(["workload", "mode"], ["before, µs", "now, µs", "growth", "noise"]),
        )
        times = spell_us(each.old.ours), spell_us(each.new.ours)
        shares = f"{each.new.ours / each.old.ours - 1:+.0%}", f"{each.noise:.0%}"
        table.add_row(name, "auto" if contender == "dispatch" else contender, *times, *shares)
    for titled in by_origin.items():
        yield from titled


def _times(results: FrameworkResults) -> Iterator[tuple[Subject, Time]]:
    caller = f"{results.name}, {results.settings}"
    for row in results.rows:
        for contender, ours in [("dispatch", row.dispatch_us), ("tuned", row.tuned_us)]:
            time = Time(ours, row.framework_us, _spread(row, contender))
            yield Subject(caller, row.workload, row.timing_mode, contender), time
    for model in results.models:
        yield Subject(caller, model.name, "waited", "dispatch"), _of_timing(model.timings["auto"])
    for shape in results.shapes:
        yield (
            Subject(caller, shape.workload, shape.timing_mode, "dispatch"),
            _of_timing(shape.timing),
        )


def _spread(row: Row, contender: str) -> float:
    low, high = row.quartiles.get(contender, (1, 1))
    return max(high / low - 1, row.noise or 0)


def _of_timing(timed: Timing) -> Time:
    return Time(timed.tuned_us, timed.native_us, timed.noise)
