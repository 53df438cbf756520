"""How many calls took which path, and why."""

import os
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

#: A program with endless shapes must not fill memory.
MOST = 10_000


class Outcome(NamedTuple):
    subject: str  # a workload, or the framework's function if the call has none
    path: str
    reason: str = ""
    framework: str = ""
    kind: str = ""  # of device
    threads: int = 0
    can_be_tuned: bool = False  # whether the call fell back for want of a record
    #: The workloads whose tuning could speed such a call up. Complete only while recording.
    wanted: tuple[str, ...] = ()


@dataclass(slots=True)
class Tally:
    outcome: Outcome
    calls: int = 0


by_outcome: dict[Outcome, Tally] = {}
#: Whether every call is looked at closely, even one that no logged kernel could serve.
is_recording = False

os.register_at_fork(after_in_child=by_outcome.clear)


def of(outcome: Outcome) -> Tally:
    if len(by_outcome) >= MOST and outcome not in by_outcome:
        outcome = Outcome("other", outcome.path)
    return by_outcome.setdefault(outcome, Tally(outcome))


def overruled(tally: Tally, reason: str) -> Tally:
    """For calls that fall back after all."""
    return of(tally.outcome._replace(path="fallback", reason=reason))


def wanted(counts: Iterable[tuple[Outcome, int]]) -> Counter[str]:
    workloads: Counter[str] = Counter()
    for outcome, calls in counts:
        for workload in outcome.wanted:
            workloads[workload] += calls
    return workloads


def counted() -> list[tuple[Outcome, int]]:
    return [(outcome, tally.calls) for outcome, tally in list(by_outcome.items()) if tally.calls]
