"""How many calls took which path, and why."""

import ctypes
import os
from collections import Counter as Totals
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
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


@dataclass(slots=True, eq=False)
class Counter:
    outcome: Outcome
    calls: int = 0  # that Python has counted
    #: Those that native code has, at `address`.
    native_calls: ctypes.c_int64 = field(default_factory=ctypes.c_int64)

    @property
    def address(self) -> int:
        return ctypes.addressof(self.native_calls)


#: Never emptied, since an engine may hold a counter's address at any time.
_by_outcome: dict[Outcome, Counter] = {}
_in_use: dict[Outcome, Counter] = {}
#: Functions that wait until a framework's queued calls have been counted.
waiters: list[Callable[[], object]] = []
#: Whether every call is looked at closely, even one that no logged kernel could serve.
is_recording = False


def of(outcome: Outcome) -> Counter:
    if len(_in_use) >= MOST and outcome not in _in_use:
        outcome = Outcome("other", outcome.path)
    return _in_use.get(outcome) or _in_use.setdefault(outcome, lasting(outcome))


def lasting(outcome: Outcome) -> Counter:
    """Whatever the limit."""
    return _by_outcome.get(outcome) or _by_outcome.setdefault(outcome, Counter(outcome))


def wanted(counts: Iterable[tuple[Outcome, int]]) -> Totals[str]:
    workloads: Totals[str] = Totals()
    for outcome, calls in counts:
        for workload in outcome.wanted:
            workloads[workload] += calls
    return workloads


def wait() -> None:
    """An engine counts a call when it runs it. This raises that call's error, as any wait does."""
    for waiter in waiters:
        waiter()


def counted() -> list[tuple[Outcome, int]]:
    wait()
    counts = [
        (each.outcome, each.calls + each.native_calls.value) for each in list(_by_outcome.values())
    ]
    return [(outcome, calls) for outcome, calls in counts if calls]


def reset() -> None:
    _in_use.clear()
    for counter in list(_by_outcome.values()):
        counter.calls = counter.native_calls.value = 0


os.register_at_fork(after_in_child=reset)
