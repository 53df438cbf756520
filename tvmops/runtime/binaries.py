"""A candidate's binary, from the cache or else from a worker that builds it."""

import atexit
import functools
import inspect
import logging
import os
import threading
from collections.abc import Callable
from pathlib import Path

from tvmops.folders import PACKAGE
from tvmops.runtime import cache, compiler, glue
from tvmops.schedules.family import Candidate
from tvmops.worker import Result, Worker

_BUILD_SECONDS = 300


def find(candidate: Candidate) -> cache.Binary | None:
    return cache.find(_path(candidate))


def build(candidate: Candidate, worker: Worker) -> cache.Binary:
    return worker.call(compiler.build, candidate, _path(candidate), timeout=_BUILD_SECONDS)


def obtain(candidate: Candidate) -> cache.Binary:
    if binary := find(candidate):
        return binary
    glue.library()  # finds a missing compiler before a worker has spent seconds on starting
    worker, one_at_a_time = _builder(os.getpid())
    with one_at_a_time:
        if binary := find(candidate):  # another thread was first
            return binary
        logging.getLogger("tvmops").warning("tvmops: compiling %s, once", candidate)
        return build(candidate, worker)


def in_builder(function: Callable[..., Result], *args: object) -> Result:
    """For other work that needs TVM."""
    worker, _ = _builder(os.getpid())
    return worker.call(function, *args, timeout=_BUILD_SECONDS)


def _path(candidate: Candidate) -> Path:
    family, device = candidate.family, candidate.device
    target = device.arch, device.multiprocessors
    sources = _hash_sources(Path(inspect.getfile(type(family))))
    return cache.path_for(
        family.name, (candidate.config, candidate.variant, target, glue.tvm_version(), sources)
    )


@functools.cache
def _hash_sources(family_file: Path) -> str:
    """Kernels share pieces, so any edit to the code that writes one rebuilds them all."""
    shared = [*(PACKAGE / "schedules").rglob("*.py"), *(PACKAGE / "ops").glob("*.py")]
    shared.append(PACKAGE / "custom" / "compute.py")
    builders = [PACKAGE / "runtime" / "compiler.py", PACKAGE / "runtime" / "nvrtc.py"]
    return cache.digest_files({family_file, *shared, *builders})


@functools.cache
def _builder(owner: int) -> "tuple[Worker, threading.Lock]":
    """One for each process: a forked child must neither use nor end its parent's."""
    worker = Worker()
    atexit.register(lambda: worker.close() if os.getpid() == owner else None)
    return worker, threading.Lock()
