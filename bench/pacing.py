"""How long a benchmark may take, and how its rows share that."""

import contextlib
import threading
import time
from collections.abc import Iterator
from dataclasses import dataclass, field

from tvmops.worker import Worker

OUT_OF_TIME = "a suite has two minutes on a CPU, unless --framework is given"

_LIMIT_SECONDS = 110.0  # of a suite, which leaves time for Python's start and for the report
_CPU_SUITE_SECONDS = 30  # of those for samples. Builds, references and checks take the rest.
_WORKLOADS_AT_LEISURE = 50


def in_suites(most: float, suites: int, rows: int) -> float:
    """The seconds of samples for each row of some suites on a CPU, from all frameworks together."""
    return min(most, _CPU_SUITE_SECONDS * suites / max(1, rows))


def at_leisure(most: float, workloads: int) -> float:
    """A long list shares the time of a shorter one, down to a second for each workload."""
    return min(most, max(1, most * _WORKLOADS_AT_LEISURE / workloads))


@dataclass(frozen=True)
class Limit:
    """Short samples cannot bound a run: one call of a framework's operator may take seconds."""

    suites: int  # 0 for no limit
    start: float = field(default_factory=time.monotonic)

    @property
    def is_reached(self) -> bool:
        return bool(self.suites) and self._seconds_left() <= 0

    @contextlib.contextmanager
    def closing(self, worker: Worker) -> Iterator[None]:
        """Closes the worker at the end, or at the limit, where its call then raises."""
        timer = threading.Timer(self._seconds_left(), worker.close)
        if self.suites:
            timer.start()
        try:
            yield
        finally:
            timer.cancel()
            worker.close()

    def _seconds_left(self) -> float:
        return self.start + self.suites * _LIMIT_SECONDS - time.monotonic()
