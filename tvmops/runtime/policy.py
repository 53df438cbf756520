"""Which kernel, if any, the logs choose for a call, and why."""

import functools
import shlex
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

from tvmops import log, schedules
from tvmops.device import Device
from tvmops.ops import OPERATORS
from tvmops.records import MARGIN, Comparison, Record, Settings
from tvmops.runtime.modes import AUTO, FALLBACK, TUNED, Mode
from tvmops.schedules.family import Candidate
from tvmops.workload import Workload


@dataclass(frozen=True)
class Explanation:
    """What `tvmops.explain` returns."""

    path: str  # "tuned" or "fallback"
    reason: str
    config: dict[str, str | int] | None = None  # the family and its fields, on the tuned path
    speedup: float | None = None  # the framework's time over the kernel's, if it is on record


@dataclass(frozen=True)
class Caller:
    framework: str
    settings: Settings
    has_operator: bool = True
    capturing: bool = False


@dataclass(frozen=True)
class Choice:
    candidate: Candidate | None  # None is the framework's operator
    reason: str
    speedup: float | None = None
    saved_us: float = 0  # by the kernel, in one call

    def explanation(self) -> Explanation:
        if self.candidate is None:
            return Explanation("fallback", self.reason, None, self.speedup)
        config: dict[str, str | int] = {"family": self.candidate.family.name}
        return Explanation("tuned", self.reason, config | self.candidate.fields, self.speedup)


@functools.cache
def winners() -> dict[str, list[Record]]:
    """Each workload's winners on any device, the highest in rank first."""
    table = defaultdict(list)
    for record in reversed(log.read_all()):
        if record.kind == "winner":
            table[record.workload].append(record)
    return dict(table)


def candidate_of(record: Record, workload: Workload, device: Device) -> Candidate | None:
    """The kernel with the record's config, if it can run here."""
    family = schedules.named(record.family)
    if family is None or family.kind != device.kind:
        return None
    config = family.read_config(record.config)
    return None if config is None else family.candidate(config, workload, device)


def wins(workload: str, framework: str, capturing: bool) -> Iterator[Record]:
    """The records, of any device and settings, in which a kernel beat the framework."""
    for record in winners().get(workload, []):
        for comparison in record.comparisons:
            race = comparison.deciding_race(capturing)
            if comparison.framework == framework and race and race.won:
                yield record


def choose(workload: Workload, device: Device, caller: Caller, mode: Mode) -> Choice:
    if mode is FALLBACK:
        return Choice(None, "the mode is fallback")
    if mode.pick and (named := mode.pick(workload, device)):
        return Choice(named, "the caller named the kernel")

    fresh = [
        (record, candidate)
        for record in winners().get(str(workload), [])
        if not record.staleness(device) and (candidate := candidate_of(record, workload, device))
    ]
    timed = (
        _judge(workload, candidate, comparison, caller)
        for record, candidate in fresh
        for comparison in record.comparisons
        if (comparison.framework, comparison.settings) == (caller.framework, caller.settings)
    )
    kernel, verdict = next(timed, (None, None))
    if mode is AUTO and caller.has_operator:
        return verdict or Choice(None, _explain_absence(workload, device, caller, bool(fresh)))

    forced = "the mode is tuned" if mode is not AUTO else f"{caller.framework} has no such operator"
    if kernel or fresh:
        speedup = verdict.speedup if verdict else None
        return Choice(kernel or fresh[0][1], f"{forced}: the logged kernel runs", speedup)
    return Choice(schedules.defaults(workload, device)[0], f"{forced}: the default kernel runs")


def partner(forward: Workload, device: Device, caller: Caller, mode: Mode) -> Candidate:
    """The forward kernel that runs with a chosen backward one, whether or not it wins alone."""
    candidate = choose(forward, device, caller, mode if mode.pick else TUNED).candidate
    assert candidate
    return candidate


def _judge(
    workload: Workload, candidate: Candidate, comparison: Comparison, caller: Caller
) -> tuple[Candidate, Choice]:
    race = comparison.deciding_race(caller.capturing)
    if race is None:
        return candidate, Choice(None, f"no time under {caller.framework}'s clock is on record")
    measured = (
        f"the kernel took {race.tuned_us:.1f} µs and {caller.framework} {comparison.version} "
        f"{race.native_us:.1f} µs ({caller.settings})"
    )
    if not race.won:
        margin = max(MARGIN, race.noise)
        return candidate, Choice(None, f"{measured}: no win by over {margin:.0%}", race.speedup)
    if not comparison.is_accurate(workload.dtype):
        reason = f"the kernel's error is more than twice {caller.framework}'s"
        return candidate, Choice(None, reason, race.speedup)
    return candidate, Choice(candidate, measured, race.speedup, race.native_us - race.tuned_us)


def _explain_absence(workload: Workload, device: Device, caller: Caller, is_tuned: bool) -> str:
    if reason := OPERATORS[workload.operator].why_untunable(workload):
        return reason
    stale = [
        record.staleness(device)
        for record in winners().get(str(workload), [])
        if candidate_of(record, workload, device)
    ]
    if is_tuned:
        cause = f"no time is on record for {caller.framework} with {caller.settings}"
    elif stale:
        cause = f"the record is stale, {stale[0]}"
    else:
        cause = f"this workload is not tuned for {device}"
    if caller.settings.precision:
        return f"{cause}; call tvmops.tune on these arrays, with these settings in force"
    threads = f"OMP_NUM_THREADS={caller.settings.threads} " if caller.settings.threads else ""
    target = "llvm" if device.kind == "cpu" else "cuda"
    command = ["tvmops", "tune", str(workload), "--target", target, "--framework", caller.framework]
    return f"{cause}; run: {threads}{shlex.join(command)}{' --refresh' if stale else ''}"
