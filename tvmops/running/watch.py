"""Inside each process of `tvmops run`: patch at the start, and hand in the counters at the end."""

import contextlib
import importlib
import multiprocessing.util
import os
import sys
import time

import msgspec
import wrapt

from tvmops import frontends
from tvmops.frontends import compiled
from tvmops.frontends.patch import Patch
from tvmops.running import VARIABLE, Run, usage
from tvmops.runtime import counters

_FIRST_PATH = list(sys.path)


def begin() -> None:
    run = msgspec.json.decode(os.environ[VARIABLE], type=Run)
    counters.is_recording, counters.is_timing = bool(run.record or run.will_tune), True
    Patch()
    if "mxnet" in frontends.installed():
        importlib.import_module("tvmops.frontends.mxnet")  # lets MXNet import under any NumPy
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
    seconds = time.monotonic() - run.start
    if os.getpid() != run.process:
        usage.hand_in(run)
        return
    sys.path[:] = _FIRST_PATH  # the script's folder may hold a rich.py
    from tvmops.running import summary  # rich would slow every start

    summary.report(run, usage.collect(run), seconds)
