"""The dispatch modes, and each thread's current one."""

import contextlib
import os
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from tvmops import schedules
from tvmops.device import Device
from tvmops.errors import InputError
from tvmops.schedules.family import Candidate
from tvmops.workload import Workload


@dataclass(frozen=True, eq=False)
class Mode:
    name: str
    pick: Callable[[Workload, Device], Candidate | None] | None = None  # overrides the log


AUTO, FALLBACK, TUNED = Mode("auto"), Mode("fallback"), Mode("tuned")
UNTUNED = Mode("tuned", lambda workload, device: schedules.defaults(workload, device)[-1])


def named(name: str, origin: str = "mode") -> Mode:
    for mode in (AUTO, FALLBACK, TUNED):
        if mode.name == name:
            return mode
    raise InputError(f"{origin} must be auto, fallback or tuned, not {name!r}")


class _ThreadState(threading.local):
    mode: Mode | None = None  # None follows TVMOPS_MODE
    name = ""  # the mode's, since torch.compile can watch only plain values here


thread = _ThreadState()


def current() -> Mode:
    return thread.mode or named(
        os.environ.get("TVMOPS_MODE", "").strip().lower() or "auto", "TVMOPS_MODE"
    )


@contextlib.contextmanager
def using(mode: Mode) -> Iterator[None]:
    previous = thread.mode, thread.name
    thread.mode, thread.name = mode, mode.name
    try:
        yield
    finally:
        thread.mode, thread.name = previous
