"""A candidate's binary, from the cache or else from a worker that builds it."""

import atexit
import functools
import logging
import os
import threading
from collections.abc import Callable
from pathlib import Path

from tvmops.compiler import cache, codegen, sources, toolchain
from tvmops.schedules.family import Candidate
from tvmops.worker import Result, Worker

_BUILD_SECONDS = 300


def find(candidate: Candidate) -> cache.Binary | None:
    return cache.find(_path(candidate))


def build(candidate: Candidate, worker: Worker) -> cache.Binary:
    return worker.call(codegen.build, candidate, _path(candidate), timeout=_BUILD_SECONDS)


def obtain(candidate: Candidate, anew: bool = False) -> cache.Binary:
    if not anew and (binary := find(candidate)):
        return binary
    toolchain.find_compiler()  # before a worker has spent seconds on starting
    worker, one_at_a_time = _builder(os.getpid())
    with one_at_a_time:
        if not anew and (binary := find(candidate)):  # another thread was first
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
    code = sources.digest(type(family), codegen, *sources.types_in(candidate.variant))
    return cache.path_for(
        family.name, (candidate.config, candidate.variant, target, toolchain.tvm_version(), code)
    )


@functools.cache
def _builder(owner: int) -> "tuple[Worker, threading.Lock]":
    """One for each process: a forked child must neither use nor end its parent's."""
    worker = Worker()
    atexit.register(lambda: worker.close() if os.getpid() == owner else None)
    return worker, threading.Lock()
