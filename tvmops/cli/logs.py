"""`tvmops logs`."""

import collections
import contextlib
import importlib.metadata
from collections.abc import Iterator
from pathlib import Path

import click
import msgspec
from packaging.version import Version

from tvmops import display, folders
from tvmops.cli import common
from tvmops.cli.winners import show_winners
from tvmops.device import Device
from tvmops.errors import InputError, TvmopsError
from tvmops.logs import log
from tvmops.logs.records import Record
from tvmops.ops import OPERATORS
from tvmops.runtime import policy
from tvmops.tuning.targets import Target, devices_here


@click.group(invoke_without_command=True)
@click.pass_context
def logs(context: click.Context) -> None:
    """Look into the tuning logs. With no subcommand, show them."""
    if context.invoked_subcommand is None:
        context.invoke(show)


@logs.command()
@common.import_option
def show() -> None:
    """List the winners that serve this machine."""
    display.show(f"Your logs are in {folders.log_dir()}")
    for device in devices_here():
        winners = list(serving(device))
        display.show(f"\n{device}: {len(winners) or 'no'} winner(s)")
        if winners:
            show_winners(winners)


@logs.command()
@common.import_option
def check() -> None:
    """Report damaged lines and stale records. Fails on damage."""
    problems, in_use = [], [each for device in devices_here() for each in serving(device)]
    for found in map(log.read, log.paths()):
        won = [record for record in found.records if record.kind == "winner"]
        display.show(
            f"{found.path}: {len(won)} winner(s), {len(found.records) - len(won)} trial(s)"
        )
        notes = collections.Counter(_notes_on(won, in_use))
        display.show(*(f"  {count} {note}" for note, count in notes.items()))
        problems += found.problems
    if problems:
        raise TvmopsError("\n".join(problems))


@logs.command()
@click.argument(
    "sources",
    metavar="LOG...",
    nargs=-1,
    required=True,
    type=click.Path(exists=True, path_type=Path),
)
@click.option(
    "--output", type=common.OUTPUT, help="A log to add to. Default: yours for each device."
)
def merge(sources: tuple[Path, ...], output: Path | None) -> None:
    """Add the records of logs, or of folders of them, that the target lacks. Later ones outrank."""
    paths = [
        p for each in sources for p in (sorted(each.glob("*.jsonl")) if each.is_dir() else [each])
    ]
    found = list(map(log.read, paths))
    by_target = collections.defaultdict(list)
    for record in (record for each in found for record in each.records):
        by_target[output or log.path_of(record.device, record.arch)].append(record)
    if not by_target:
        raise InputError(
            "\n".join(
                ["there is no record to merge", *(p for each in found for p in each.problems)]
            )
        )
    for path, records in by_target.items():
        display.show(f"{_add_new(path, records)} of {len(records)} record(s) added to {path}")
    if problems := [problem for each in found for problem in each.problems]:
        raise TvmopsError("\n".join(["these were left out:", *problems]))


@logs.command()
@common.target_options
@click.option("--output", type=common.OUTPUT, help="A new file. Default: named for the device.")
def export(target: Target, output: Path | None) -> None:
    """Write your winners for a device, in the form in which tvmops ships logs."""
    device = target.find()
    path = output or Path(log.path_for(device).name)
    if not (winners := _to_contribute(device)):
        raise InputError(
            f"your logs have no winner for {device} that was timed against a framework"
        )
    if path.exists():
        raise InputError(f"{path} exists already; name a new file with --output")
    log.append(path, winners)
    display.show(f"{len(winners)} winner(s) for {device} written to {path}")


def _to_contribute(device: Device) -> list[Record]:
    """Each workload's latest, with every caller's latest comparison of that same kernel."""
    yours = (path for path in log.paths() if path.parent == folders.log_dir())
    records = (record for path in yours for record in log.read(path).records)
    usable = [r for r in records if r.comparisons and not (r.definition or r.staleness(device))]
    winners = []
    for _, (latest, *earlier) in sorted(log.winners_in(usable).items()):
        alike = [r for r in earlier if (r.family, r.config) == (latest.family, latest.config)]
        comparisons = (each for record in (*alike[::-1], latest) for each in record.comparisons)
        by_caller = {(each.framework, each.settings): each for each in comparisons}
        winners.append(msgspec.structs.replace(latest, comparisons=tuple(by_caller.values())))
    return winners


def _add_new(path: Path, records: list[Record]) -> int:
    target = log.read(path) if path.exists() and path.stat().st_size else log.Log(path)
    if target.problems and not target.records:
        raise InputError(f"{path} is no log to add to ({target.problems[0]})")
    names = sorted({f"{each.device} ({each.arch})" for each in [*target.records, *records]})
    if len(names) > 1:
        raise InputError(
            f"a log is for one kind of device, but {path} would have {', '.join(names)}"
        )
    present = set(map(msgspec.json.encode, target.records))
    new = {line: each for each in records if (line := msgspec.json.encode(each)) not in present}
    if new:
        log.append(path, new.values())
    return len(new)


def serving(device: Device) -> Iterator[Record]:
    """The fresh winners, less those that a higher-ranking one replaces for every caller."""
    for records in reversed(log.winners_in(log.read_all()).values()):
        served: set[object] = set()
        for record in records:
            compared = [None, *((each.framework, each.settings) for each in record.comparisons)]
            callers = {(record.definition, each) for each in compared}
            if not record.staleness(device) and not callers <= served:
                served |= callers
                yield record


def _notes_on(winners: list[Record], in_use: list[Record]) -> Iterator[str]:
    """None on a record that a later one has replaced."""
    here = {(each.name, each.arch): each for each in devices_here()}
    served = {(each.device, each.workload) for each in in_use}
    latest = set(map(msgspec.json.encode, in_use))
    for record in winners:
        device = here.get((record.device, record.arch))
        operator = OPERATORS.get(record.operator)
        if record.definition and not (operator and operator.is_custom):
            yield f"of the operator {record.operator}, which --import can make known"
        elif not device:
            yield f"for {record.device} ({record.arch}), which this machine does not have"
        elif msgspec.json.encode(record) in latest:
            for version in _replaced_versions(record):
                yield f"still used, but {version}. {_how_to_refresh(record, device)}"
        elif (stale := record.staleness(device)) and (device.name, record.workload) not in served:
            yield f"stale and unused: {stale}. {_how_to_refresh(record, device)}"


def _replaced_versions(record: Record) -> Iterator[str]:
    for comparison in record.comparisons:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError, ValueError):
            installed = importlib.metadata.version(comparison.framework)
            if Version(installed).public != Version(comparison.version).public:
                timed = f"{comparison.framework} {comparison.version}"
                yield f"timed against {timed}, and {installed} is installed"


def _how_to_refresh(record: Record, device: Device) -> str:
    workload = log.workload_of(record)
    arguments = ["--refresh"] if policy.candidate_of(record, workload, device) else [str(workload)]
    command = policy.tune_command(arguments, device, record.threads, [workload.operator.module])
    return f"Run: {command}"
