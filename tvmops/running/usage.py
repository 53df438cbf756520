"""The calls of all of a program's processes, with the time that they took and that was saved."""

import contextlib
import pickle
import shutil
import uuid
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from pathlib import Path

from tvmops import worker
from tvmops.errors import TvmopsError
from tvmops.running import Run
from tvmops.runtime import counters, loading
from tvmops.runtime.counters import Outcome
from tvmops.runtime.prediction import Times


@dataclass
class Usage:
    """Of the calls with one outcome."""

    outcome: Outcome
    calls: int = 0
    measured: float = 0  # seconds, if they were timed
    times: Times | None = None  # of one call, from the logs

    @property
    def ran_a_kernel(self) -> bool:
        return self.outcome.path == "tuned"

    @property
    def seconds(self) -> float | None:
        if self.measured or not self.times:
            return self.measured or None
        return self._expected(self.times)

    @property
    def saved(self) -> float:
        return self.saving(self.times) if self.ran_a_kernel and self.times else 0

    def saving(self, times: Times) -> float:
        """The seconds that a kernel with these times saves over the framework.

        In a program, calls may take longer than on record, on cold caches or at first use. That
        costs both sides alike. If they take less, so does the saving.
        """
        on_record = self.calls * (times.framework_us - times.kernel_us) / 1e6
        share = min(1, self.measured / self._expected(times)) if self.measured else 1
        return on_record * share

    def _expected(self, times: Times) -> float:
        """The calls' seconds on the path that they took."""
        return self.calls * (times.kernel_us if self.ran_a_kernel else times.framework_us) / 1e6


def hand_in(run: Run) -> None:
    """Users' operators go along, since only the program's processes have their definitions."""
    if timed := counters.timed():
        with contextlib.suppress(FileNotFoundError):  # the first process has ended
            draft = Path(run.folder, str(uuid.uuid4()))
            initialisers = _portable_initialisers() if run.will_tune else []
            draft.write_bytes(pickle.dumps((timed, initialisers)))
            draft.rename(draft.with_suffix(".pickle"))


def collect(run: Run) -> list[Usage]:
    """This process's, and what the others have handed in. Only this user can write their folder."""
    timed = counters.timed()
    for path in Path(run.folder).glob("*.pickle"):
        theirs, initialisers = pickle.loads(path.read_bytes())
        timed += theirs
        for initialise in initialisers:
            initialise()
    shutil.rmtree(run.folder, ignore_errors=True)
    totals: dict[Outcome, Usage] = {}
    for outcome, calls, seconds in timed:
        total = totals.setdefault(outcome, Usage(outcome, times=outcome.times))
        total.calls += calls
        total.measured += seconds
    return with_each_pass_once(totals.values())


def with_each_pass_once(usages: Iterable[Usage]) -> list[Usage]:
    """A backward workload's record times the forward pass too, which is counted by itself."""
    usages = list(usages)
    times = {each.outcome.subject: each.times for each in usages}

    def own(usage: Usage) -> Usage:
        subject = usage.outcome.subject
        forward = " backward" in subject and times.get(subject.replace(" backward", ""))
        if not (usage.times and forward):
            return usage
        alone = Times(*(both - first for both, first in zip(usage.times, forward, strict=True)))
        return replace(usage, times=alone if min(alone) > 0 else None)

    return list(map(own, usages))


def _portable_initialisers() -> list[Callable[[], object]]:
    portable = []
    for each in worker.initialisers.values():
        try:
            pickle.dumps(each)
            portable.append(each)
        except TvmopsError as error:
            loading.warn_once(f"tvmops cannot tune one of your operators: {error}")
    return portable
