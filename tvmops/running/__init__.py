"""`tvmops run`. Python itself runs the script, which keeps its arguments, signals and status.

`site/sitecustomize.py` patches that process, and every one that it starts with the same Python.
"""

import os
import shlex
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

import msgspec

from tvmops.folders import PACKAGE

VARIABLE = "TVMOPS_RUN"
_SITE = Path(__file__).parent / "site"
_SUGGESTED_BUDGET = "2m"


class Run(msgspec.Struct):
    process: int  # the first, which reports for all
    folder: str  # where the others leave their counters
    start: float  # on the monotonic clock, which all processes share
    record: bytes  # the path of the workload file to write, if any
    will_tune: bool
    tune_command: bytes  # that would run the same program, and tune it
    prefix: str  # of the Python that has tvmops
    package_folder: str

    @classmethod
    def of(cls, arguments: Sequence[str], record: Path | None, will_tune: bool) -> "Run":
        """The arguments are Python's, and begin with `--` or `-m`."""
        is_plain = arguments[0] == "--" and not arguments[1].startswith("-")
        command = shlex.join(["tvmops", "run", "--tune", _SUGGESTED_BUDGET, *arguments[is_plain:]])
        return cls(
            os.getpid(),
            tempfile.mkdtemp(prefix="tvmops-run-"),
            time.monotonic(),
            os.fsencode(record.absolute()) if record else b"",
            will_tune,
            os.fsencode(command),
            sys.prefix,
            str(PACKAGE.parent),
        )

    @property
    def environment(self) -> dict[str, str]:
        search_path = os.pathsep.join(filter(None, [str(_SITE), os.environ.get("PYTHONPATH")]))
        return os.environ | {
            VARIABLE: msgspec.json.encode(self).decode(),
            "PYTHONPATH": search_path,
        }


def become(arguments: Sequence[str], record: Path | None) -> NoReturn:
    """Replace this process with `python ARGUMENTS`."""
    run = Run.of(arguments, record, will_tune=False)
    os.execve(sys.executable, [sys.executable, *arguments], run.environment)
