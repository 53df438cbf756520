"""How many calls took which path, and why."""

import ctypes
import os
from collections import Counter as Totals
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from tvmops.device import Device
from tvmops.ir.problem import Problem
from tvmops.runtime.policy import Caller
from tvmops.runtime.prediction import Times

#: A program with endless shapes must not fill memory.
MOST, MOST_RECORDED = 10_000, 100_000
OVERFLOW = "other"  # the subject of the calls past that


class Wanted(NamedTuple):
    """What to tune, to speed a call up."""

    workload: str
    module: str  # that defines a user's operator
    device: Device
    caller: Caller
    variant: Problem | None  # what the kernel is to compute, if the arrays are in another form


class Outcome(NamedTuple):
    subject: str  # a workload, or the framework's function if the call has none
    path: str
    reason: str = ""  # in a few words
    times: Times | None = None
    is_default: bool = False  # whether the kernel is one that nobody tuned
    can_be_tuned: bool = False  # whether nothing on record bears on it
    wanted: Wanted | None = None  # only while recording
    #: Of a fusion that was not made, the subject under which its calls are counted too.
    replaces: str = ""


class _NativeCounter(ctypes.Structure):
    """It mirrors `Counter` in native/route.h."""

    _fields_ = (("calls", ctypes.c_int64), ("nanoseconds", ctypes.c_int64))


@dataclass(slots=True, eq=False)
class Counter:
    outcome: Outcome
    calls: int = 0  # that Python has counted
    native: _NativeCounter = field(default_factory=_NativeCounter)

    @property
    def address(self) -> int:
        return ctypes.addressof(self.native)


#: Never emptied, since an engine may hold a counter's address at any time.
_by_outcome: dict[Outcome, Counter] = {}
_in_use: dict[Outcome, Counter] = {}
#: Functions that wait until a framework's queued calls have been counted.
waiters: list[Callable[[], object]] = []
#: Whether every call is looked at closely, even one that no logged kernel could serve.
is_recording = False
#: Whether native code times the calls on a CPU. It is read once, before the first call.
is_timing = False


def of(outcome: Outcome) -> Counter:
    if len(_in_use) >= (MOST_RECORDED if is_recording else MOST) and outcome not in _in_use:
        outcome = Outcome(OVERFLOW, outcome.path, "too many different calls to list")
    return _in_use.get(outcome) or _in_use.setdefault(outcome, lasting(outcome))


def lasting(outcome: Outcome) -> Counter:
    """Whatever the limit."""
    return _by_outcome.get(outcome) or _by_outcome.setdefault(outcome, Counter(outcome))


def wanted(counts: Iterable[tuple[Outcome, int]]) -> Totals[str]:
    workloads: Totals[str] = Totals()
    for outcome, calls in counts:
        if outcome.wanted:
            workloads[outcome.wanted.workload] += calls
    return workloads


def wait() -> None:
    """An engine counts a call when it runs it. This raises that call's error, as any wait does."""
    for waiter in waiters:
        waiter()


def timed() -> list[tuple[Outcome, int, float]]:
    """With the calls and their seconds. Only a CPU's are timed, and only under `tvmops run`."""
    wait()
    return [
        (each.outcome, calls, each.native.nanoseconds / 1e9)
        for each in list(_by_outcome.values())
        if (calls := each.calls + each.native.calls)
    ]


def counted() -> list[tuple[Outcome, int]]:
    return [(outcome, calls) for outcome, calls, _ in timed()]


def reset() -> None:
    _in_use.clear()
    for counter in list(_by_outcome.values()):
        counter.calls = counter.native.calls = counter.native.nanoseconds = 0


os.register_at_fork(after_in_child=reset)
