"""Reading and appending to tuning logs: JSON Lines files, one for each device."""

import fcntl
import functools
import os
import re
import warnings
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

import msgspec

from tvmops import folders, parsing, schedules
from tvmops.device import Device
from tvmops.errors import InputError, TvmopsError
from tvmops.records import FORMAT, Record

_decode = msgspec.json.Decoder(Record).decode
_check_workload = functools.lru_cache(parsing.parse_workload)  # its trials stand together


class _Header(msgspec.Struct):
    format: int


@dataclass
class Log:
    path: Path
    records: list[Record] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)  # each names the file and the line


def paths() -> list[Path]:
    """Every log, in rising order of rank: the shipped ones, then the user's."""
    ranked = (folders.SHIPPED_LOGS, folders.log_dir())
    return [path for folder in ranked for path in sorted(folder.glob("*.jsonl"))]


def path_for(device: Device) -> Path:
    return path_of(device.name, device.arch)


def path_of(device_name: str, arch: str) -> Path:
    name = re.sub(r"[^a-z0-9_]+", "-", f"{device_name} {arch}".lower())
    return folders.log_dir() / f"{name}.jsonl"


def read(path: Path) -> Log:
    log = Log(path)
    try:
        with path.open(encoding="utf-8-sig", errors="replace") as file:
            fcntl.flock(file, fcntl.LOCK_SH)
            lines = file.readlines()
    except OSError as error:
        return Log(path, problems=[f"{path}: {error.strerror}"])
    for number, line in enumerate(lines, start=1):
        try:
            if line.strip():
                log.records.append(_parse(line))
        except ValueError as error:
            log.problems.append(f"{path}, line {number}: {error}")
    if not (log.records or log.problems):
        log.problems.append(f"{path}, line 1: the log is empty")
    return log


def read_all() -> list[Record]:
    """The good records in rising order of rank, with one warning for each damaged file."""
    records: list[Record] = []
    for log in map(read, paths()):
        records += filter(_is_usable, log.records)
        if log.problems:
            more = f" (and {len(log.problems) - 1} more lines)" if log.problems[1:] else ""
            warnings.warn(f"tvmops skips {log.problems[0]}{more}", RuntimeWarning, stacklevel=2)
    return records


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
        return not record.definition or bool(parsing.parse_workload(record.workload))
    except (InputError, TypeError):
        return False


def _parse(line: str) -> Record:
    try:
        record = _decode(line)
    except msgspec.DecodeError as error:
        raise ValueError(_explain_rejection(line, error)) from None
    if not record.definition:  # a user's operator may be unknown here, or have changed
        _check_workload(record.workload)
    family = schedules.named(record.family)
    if family is None:
        raise ValueError(f"unknown family {record.family!r}")
    if family.revision == record.revision and family.read_config(record.config) is None:
        raise ValueError(f"unknown config {record.config} of {record.family}")
    return record


def _explain_rejection(line: str, error: Exception) -> str:
    try:
        version = msgspec.json.decode(line, type=_Header).format
    except msgspec.DecodeError:
        version = FORMAT
    if version > FORMAT:
        return f"format {version} is newer than this tvmops reads ({FORMAT}); upgrade tvmops"
    return f"not a tuning record ({error})"
