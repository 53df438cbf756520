"""Processes that measure on one GPU take turns with it. For any other process this does nothing."""

import contextlib
import fcntl
import functools
import os
from collections.abc import Iterator

from tvmops import worker

_lock: list[int] = []  # the file's descriptor, once this process has joined


def join(lock_path: str) -> None:
    """The workers that this process starts join too."""
    _lock[:] = [os.open(lock_path, os.O_RDONLY)]
    worker.initialisers[__name__] = functools.partial(join, lock_path)


@contextlib.contextmanager
def taken() -> Iterator[None]:
    """Waits until the GPU is free, and then has it alone."""
    _flock(fcntl.LOCK_EX)
    try:
        yield
    finally:
        _flock(fcntl.LOCK_UN)


@contextlib.contextmanager
def given_up() -> Iterator[None]:
    """Within a turn, for work that needs only the host and copies from the GPU."""
    _flock(fcntl.LOCK_UN)
    try:
        yield
    finally:
        _flock(fcntl.LOCK_EX)


def _flock(operation: int) -> None:
    for descriptor in _lock:
        fcntl.flock(descriptor, operation)
