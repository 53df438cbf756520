"""Reading and appending to tuning logs: JSON Lines files, one for each device."""

import codecs
import fcntl
import functools
import itertools
import math
import os
import re
import warnings
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import msgspec

from tvmops import folders, schedules
from tvmops.device import Device
from tvmops.errors import InputError, TvmopsError
from tvmops.logs import parsing
from tvmops.logs.records import FORMAT, UNDECODABLE, Record, explain_rejection
from tvmops.ops import BUILT_IN, OPERATORS
from tvmops.ops.operator import Workload

MAX_BYTES = 256 << 20  # of one log

_decode = msgspec.json.Decoder(Record).decode


@dataclass
class Log:
    path: Path
    records: list[Record] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)  # each names the file and the line


def paths() -> list[Path]:
    """Every log, in rising order of rank: the shipped ones, then the user's."""
    ranked = [folders.SHIPPED_LOGS]
    try:
        ranked.append(folders.log_dir())
    except TvmopsError as error:
        warnings.warn(f"tvmops skips your logs: {error}", RuntimeWarning, stacklevel=2)
    return [path for folder in ranked for path in sorted(folder.glob("*.jsonl"))]


def path_for(device: Device) -> Path:
    return path_of(device.name, device.arch)


def path_of(device_name: str, arch: str) -> Path:
    name = re.sub(r"[^a-z0-9_]+", "-", f"{device_name} {arch}".lower())
    return folders.log_dir() / f"{name}.jsonl"


def read(path: Path, workloads_to_check: float = math.inf) -> Log:
    """Checking a workload's text takes longer than all the rest, so a caller may bound it."""
    log = Log(path)
    checked: set[str] = set()
    for number, line in enumerate(_lines(log), start=1):
        try:
            record = _parse(line)
            # A user's operator may be unknown here, or have changed.
            if len(checked) < workloads_to_check and not record.definition:
                _check_workload(record.workload)
                checked.add(record.workload)
            log.records.append(record)
        except ValueError as error:
            if line.strip():
                log.problems.append(f"{path}, line {number}: {error}")
    if not (log.records or log.problems):
        log.problems.append(f"{path}, line 1: the log is empty")
    return log


def read_all(workloads_to_check: float = math.inf) -> list[Record]:
    """The good records in rising order of rank, with one warning for each damaged file."""
    records: list[Record] = []
    for path in paths():
        # The tests check the shipped ones, so a caller in a hurry need not.
        is_trusted = path.parent == folders.SHIPPED_LOGS and workloads_to_check < math.inf
        log = read(path, 0 if is_trusted else workloads_to_check)
        records += filter(_is_usable, log.records)
        if log.problems:
            more = f" (and {len(log.problems) - 1} more lines)" if log.problems[1:] else ""
            warnings.warn(f"tvmops skips {log.problems[0]}{more}", RuntimeWarning, stacklevel=2)
    return records


def winners_in(records: Sequence[Record]) -> dict[str, list[Record]]:
    """Each workload's winners on any device, the highest in rank first."""
    table: dict[str, list[Record]] = {}
    for record in reversed(records):
        if record.kind == "winner":
            table.setdefault(record.workload, []).append(record)
    return table


def workload_of(record: Record) -> Workload:
    return parsing.parse_workload(record.workload, OPERATORS if record.definition else BUILT_IN)


def append(path: Path, records: Iterable[Record]) -> None:
    """Add all of the records or none, whoever else is writing."""
    lines = msgspec.json.Encoder().encode_lines(records)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("a+b", buffering=0) as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            size = file.seek(0, os.SEEK_END)
            if size and os.pread(file.fileno(), 1, size - 1) != b"\n":
                lines = b"\n" + lines  # a line that was cut short must not swallow ours
            if size + len(lines) > MAX_BYTES:
                advice = f"Rename it to {_next_archive(path).name}, where it still serves"
                raise TvmopsError(f"{path} is full: {_limit()}. {advice}")
            try:
                while lines:
                    lines = lines[file.write(lines) :]
            except OSError:
                file.truncate(size)
                raise
    except OSError as error:
        raise TvmopsError(f"cannot write the log {path}: {error.strerror}") from error


def _is_usable(record: Record) -> bool:
    """A log never causes an import, so those of operators that nobody has defined lie idle."""
    try:
        return not record.definition or workload_of(record).operator.is_custom
    except (InputError, TypeError):
        return False


def _lines(log: Log) -> Iterator[bytes]:
    try:
        with log.path.open("rb", buffering=1 << 16) as file:
            fcntl.flock(file, fcntl.LOCK_SH)
            if os.fstat(file.fileno()).st_size > MAX_BYTES:
                log.problems.append(f"{log.path}: {_limit()}; split it into several")
            else:
                yield file.readline().removeprefix(codecs.BOM_UTF8)
                yield from file
    except OSError as error:
        log.problems.append(f"{log.path}: {error.strerror}")


def _limit() -> str:
    return f"a log holds at most {MAX_BYTES >> 20} MiB"


def _next_archive(path: Path) -> Path:
    """A free name that ranks below the log, and above its earlier archives."""
    names = (path.with_name(f"{number:03}-{path.name}") for number in itertools.count())
    return next(name for name in names if not name.exists())


def _parse(line: bytes) -> Record:
    try:
        record = _decode(line)
    except UNDECODABLE as error:
        raise ValueError(
            explain_rejection(line, FORMAT, f"not a tuning record ({error})")
        ) from None
    _check_config(record.family, record.revision, *record.config.items())
    return record


@functools.lru_cache(4096)  # logs repeat each other's
def _check_workload(text: str) -> None:
    if (spelling := str(parsing.parse_workload(text, BUILT_IN))) != text:
        raise ValueError(f"no call matches {text!r}, whose spelling is {spelling!r}")


@functools.lru_cache(16384)
def _check_config(family_name: str, revision: int, *fields: tuple[str, int | str]) -> None:
    family = schedules.named(family_name)
    if family is None:
        raise ValueError(f"unknown family {family_name!r}")
    if family.revision == revision and family.read_config(dict(fields)) is None:
        raise ValueError(f"unknown config {dict(fields)} of {family_name}")
