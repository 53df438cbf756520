"""A process that runs functions for its parent, so that a crash or a hang costs only itself.

multiprocessing's pools would import the user's script again and cannot give up on one task.
"""

import importlib
import math
import os
import pickle
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Mapping
from multiprocessing.connection import Connection, Pipe
from typing import Any, NamedTuple, TypeVar

from tvmops.errors import InputError, TvmopsError
from tvmops.folders import PACKAGE

Result = TypeVar("Result")

_PATIENCE_SECONDS = 1.0

#: By name, what every worker calls before anything else: users' operators get there so.
initialisers: dict[str, Callable[[], object]] = {}


class WorkerTimeoutError(TvmopsError):
    pass


# Its own packages come first, but for tvmops, which must be this very one.
_AS_GUEST = """
import importlib.util, sys
_, descriptor, first_file, *borrowed = sys.argv
sys.path += borrowed
spec = importlib.util.spec_from_file_location("tvmops", first_file)
sys.modules["tvmops"] = importlib.util.module_from_spec(spec)
spec.loader.exec_module(sys.modules["tvmops"])
importlib.import_module("tvmops.worker").serve(int(descriptor))
"""


class OtherPython(NamedTuple):
    executable: str
    borrows: bool  # from this environment, the packages that it lacks


class Worker:
    """Starts at its first call, and again at the call after one that it did not survive.

    One that something has stopped is continued, since a new one would lack its state.
    """

    def __init__(
        self, environment: Mapping[str, str] | None = None, python: OtherPython | None = None
    ) -> None:
        self._environment, self._python = dict(environment or {}), python
        self._process: subprocess.Popen[bytes] | None = None
        self._one_call = threading.Lock()
        self._closed = False

    def call(
        self, function: Callable[..., Result], *args: Any, timeout: float | None = None
    ) -> Result:
        with self._one_call:
            process = self._process or self._start()
            unsent = [each for each in initialisers.values() if each not in self._sent]
            request = pickle.dumps((unsent, pickle.dumps((function, args))))
            self._sent += unsent
            try:
                process.send_signal(signal.SIGCONT)
                self._connection.send_bytes(request)
                self._await_answer(process, math.inf if timeout is None else timeout)
                error, result = self._connection.recv()
            except (EOFError, OSError):
                message = self._describe_death(process)
                self._stop()
                raise TvmopsError(message) from None
            except BaseException:
                self._stop()  # its late answer would be taken for the next call's
                raise
        if error:
            raise error
        return result  # type: ignore[no-any-return]

    def start_importing(self, module: str) -> None:
        """Ahead of the first call, while the caller does something else."""
        with self._one_call:
            self._start(module)

    def restart(self) -> None:
        with self._one_call:
            self._stop()

    def close(self) -> None:
        """End the process for good, also in the middle of another thread's call."""
        self._closed = True
        if process := self._process:
            process.kill()
        self.restart()

    def _await_answer(self, process: "subprocess.Popen[bytes]", timeout: float) -> None:
        end = time.monotonic() + timeout
        while not self._connection.poll(min(_PATIENCE_SECONDS, max(0, end - time.monotonic()))):
            if time.monotonic() >= end:
                raise WorkerTimeoutError(f"no answer within {timeout:.1f} s")
            process.send_signal(signal.SIGCONT)

    def _start(self, *modules: str) -> "subprocess.Popen[bytes]":
        if self._closed:
            raise TvmopsError("the worker is closed")
        self._connection, theirs = Pipe()
        self._sent: list[Callable[[], object]] = []
        self._output = tempfile.TemporaryFile("w+", errors="replace")  # noqa: SIM115
        inherited = os.environ | {"TVMOPS_RUN": ""} if self._python else child_environment()
        with theirs:
            self._connection.send(modules)
            self._process = subprocess.Popen(
                self._command(theirs.fileno()),
                env=inherited | self._environment,
                stdin=subprocess.PIPE,
                stdout=self._output,
                stderr=self._output,
                pass_fds=[theirs.fileno()],
                start_new_session=True,  # Ctrl-C is the parent's to handle
            )
        return self._process

    def _command(self, descriptor: int) -> list[str]:
        if not self._python:
            return [sys.executable, "-P", "-c", f"import {__name__} as w; w.serve({descriptor})"]
        borrowed = filter(None, sys.path) if self._python.borrows else ()
        arguments = str(descriptor), str(PACKAGE / "__init__.py"), *borrowed
        return [self._python.executable, "-P", "-c", _AS_GUEST, *arguments]

    def _stop(self) -> None:
        if process := self._process:
            with process, self._connection, self._output:
                process.kill()
            self._process = None

    def _describe_death(self, process: "subprocess.Popen[bytes]") -> str:
        status = process.wait()
        self._output.seek(0)
        last_words = self._output.read().strip().rpartition("\n")[2]
        cause = signal.strsignal(-status) if status < 0 else f"exit status {status}"
        return f"the worker died ({cause}) {last_words}".strip()


def child_environment() -> dict[str, str]:
    """In which another Python finds the same packages as this one, and is not patched."""
    search_path = os.pathsep.join([*filter(None, sys.path), str(PACKAGE.parent)])
    return os.environ | {"PYTHONPATH": search_path, "TVMOPS_RUN": ""}


def serve(descriptor: int) -> None:
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    connection = Connection(descriptor)
    for module in connection.recv():
        importlib.import_module(module)
    while True:
        request = connection.recv_bytes()
        try:
            unsent, call = pickle.loads(request)
            for initialise in unsent:
                initialise()
            function, args = pickle.loads(call)
            connection.send((None, function(*args)))
        except (TvmopsError, InputError) as error:
            connection.send((error, None))
        except Exception as error:
            connection.send((TvmopsError(f"{type(error).__name__}: {error}"), None))


def _exit_with_parent() -> None:
    """However the parent ends, the pipe closes, and this works even while a kernel hangs."""
    os.read(sys.stdin.fileno(), 1)
    os._exit(1)
