"""`tvmops run --tune`. The program is a child, so that its memory is free for the tuning."""

import contextlib
import os
import signal
import subprocess
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

from tvmops.errors import InputError, TvmopsError
from tvmops.running import Run, summary, usage

_FORWARDED = signal.SIGHUP, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2
_FROM_KEYS = signal.SIGINT, signal.SIGQUIT  # a terminal sends these to the child too


def run_then_tune(arguments: Sequence[str], record: Path | None, budget: float) -> NoReturn:
    """Ends as the program did, whatever becomes of the tuning."""
    run = Run.of(arguments, record, will_tune=True)
    status, was_told_to_stop = _run_to_its_end([sys.executable, *arguments], run.environment)
    seconds, usages = time.monotonic() - run.start, usage.collect(run)
    if usages or status >= 0:
        summary.report(run, usages, seconds)
    if status < 0 or was_told_to_stop:
        summary.say("tvmops tunes nothing, because the program was stopped.")
    elif usages:
        from tvmops.running import forecast  # XGBoost takes a second to import

        try:
            forecast.tune(usages, budget)
            summary.say(forecast.prepare_next_run(usages, seconds))
        except KeyboardInterrupt:
            summary.say("The tuning was interrupted. What it had measured is in the log.")
        except (InputError, TvmopsError) as error:
            summary.say(f"tvmops cannot tune this program: {error}")
    if status < 0:
        with contextlib.suppress(OSError):  # SIGKILL has no handler to reset
            signal.signal(-status, signal.SIG_DFL)
        signal.raise_signal(-status)
    sys.exit(status)


def _run_to_its_end(command: list[str], environment: dict[str, str]) -> tuple[int, bool]:
    """Its status, and whether it was asked to terminate, which it may have done cleanly."""
    child = subprocess.Popen(command, env=environment, close_fds=False)
    has_terminal, received = os.isatty(0) or os.isatty(2), set()

    def forward(number: int, frame: object) -> None:
        received.add(number)
        if not (has_terminal and number in _FROM_KEYS):
            child.send_signal(number)

    before = {number: signal.signal(number, forward) for number in (*_FORWARDED, *_FROM_KEYS)}
    status = child.wait()
    for number, handler in before.items():
        signal.signal(number, handler)
    return status, signal.SIGTERM in received
