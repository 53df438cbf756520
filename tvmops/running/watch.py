"""Inside each process of `tvmops run`: patch at the start, and hand in the counters at the end."""

import collections
import contextlib
import importlib
import multiprocessing.util
import os
import shutil
import sys
import uuid
from pathlib import Path

import msgspec
import wrapt

from tvmops.frontends import compiled
from tvmops.frontends.patch import Patch
from tvmops.running import VARIABLE, Run
from tvmops.runtime import counters
from tvmops.runtime.counters import Outcome

_FIRST_PATH = list(sys.path)


def begin() -> None:
    run = msgspec.json.decode(os.environ[VARIABLE], type=Run)
    counters.is_recording = bool(run.record)
    Patch()
    wrapt.register_post_import_hook(lambda _: importlib.import_module("tvmops.mxnet"), "mxnet")
    compiled.fuse_everywhere()
    _end_at_exit(run)
    multiprocessing.util.register_after_fork(_end_at_exit, lambda register: register(run))


def _end_at_exit(run: Run) -> None:
    """Unlike atexit, this serves forked data loaders, and comes after children are joined."""
    multiprocessing.util.Finalize(None, _end, (run,), exitpriority=-1)


def _end(run: Run) -> None:
    with contextlib.suppress(RuntimeError):  # of an operator that the program never waited for
        counters.wait()
    counted = counters.counted()
    if os.getpid() == run.process:
        _report(run, counted)
    elif counted:
        with contextlib.suppress(FileNotFoundError):  # the first process has ended
            draft = Path(run.folder, str(uuid.uuid4()))
            draft.write_bytes(msgspec.json.encode(counted))
            draft.rename(draft.with_suffix(".json"))


def _report(run: Run, counted: list[tuple[Outcome, int]]) -> None:
    sys.path[:] = _FIRST_PATH  # the script's folder may hold a rich.py
    from tvmops.running import summary  # rich would slow every start

    for path in Path(run.folder).glob("*.json"):
        counted += msgspec.json.decode(path.read_bytes(), type=list[tuple[Outcome, int]])
    shutil.rmtree(run.folder, ignore_errors=True)
    totals: collections.Counter[Outcome] = collections.Counter()
    for outcome, calls in counted:
        totals[outcome] += calls
    summary.show(totals, Path(os.fsdecode(run.record)) if run.record else None)
