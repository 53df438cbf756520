"""`tvmops logs` and `tvmops build`."""

import collections
import contextlib
import importlib.metadata
from collections.abc import Iterator

import click
from packaging.version import Version

from tvmops import device as devices
from tvmops import display, folders, log, parsing
from tvmops.cli import common
from tvmops.cli.tune import show_winners
from tvmops.device import Device
from tvmops.errors import TvmopsError
from tvmops.records import Record
from tvmops.runtime import glue, policy
from tvmops.tuning import arena
from tvmops.tuning.pools import Builders, framework_workers


@click.group(invoke_without_command=True)
@click.pass_context
def logs(context: click.Context) -> None:
    """Look into the tuning logs. With no subcommand, show them."""
    if context.invoked_subcommand is None:
        context.invoke(show)


@logs.command()
def show() -> None:
    """List the winners that serve this machine."""
    display.show(f"Your logs are in {folders.log_dir()}")
    for device in _devices_here():
        serving = list(_serving(device))
        display.show(f"\n{device}: {len(serving) or 'no'} winner(s)")
        if serving:
            show_winners(serving)


@logs.command()
def check() -> None:
    """Report damaged lines and stale records. Fails on damage."""
    problems = []
    for found in map(log.read, log.paths()):
        won = [record for record in found.records if record.kind == "winner"]
        display.show(
            f"{found.path}: {len(won)} winner(s), {len(found.records) - len(won)} trial(s)"
        )
        notes = collections.Counter(note for record in won for note in _notes_on(record))
        display.show(*(f"  {count} {note}" for note, count in notes.items()))
        problems += found.problems
    if problems:
        raise TvmopsError("\n".join(problems))


@click.command()
def build() -> None:
    """Compile every logged kernel for this machine, so that no call has to."""
    candidates = {
        candidate
        for device in _devices_here()
        for record in _serving(device)
        for workload in [parsing.parse_workload(record.workload)]
        if (candidate := policy.candidate_of(record, workload, device))
    }
    glue.build()
    with framework_workers(devices.cpu()) as workers:
        for worker in workers:
            worker.run(arena.build_glue)
    with contextlib.closing(Builders(len(candidates))) as builders, common.progress_bar() as report:
        for done, binary in enumerate(list(map(builders.build, candidates))):
            report(done / len(candidates), "compiling")
            binary.result()
    display.show(f"{len(candidates)} kernel(s) are ready in {folders.cache_dir()}")


def _devices_here() -> list[Device]:
    return list(dict.fromkeys([*devices.gpus(), devices.cpu()]))


def _serving(device: Device) -> Iterator[Record]:
    """The fresh winners, less those that a higher-ranking one replaces for every caller."""
    for records in reversed(policy.winners().values()):
        served: set[object] = set()
        for record in records:
            callers = {None, *((each.framework, each.settings) for each in record.comparisons)}
            if not record.staleness(device) and not callers <= served:
                served |= callers
                yield record


def _notes_on(record: Record) -> Iterator[str]:
    staleness = [record.staleness(device) for device in _devices_here()]
    if all(staleness):
        cause = next((each for each in staleness if "revision" in each), staleness[0])
        yield f"stale and unused: {cause}; `tvmops tune --refresh` tries the config here"
        return
    for comparison in record.comparisons:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError, ValueError):
            installed = importlib.metadata.version(comparison.framework)
            if Version(installed).public != Version(comparison.version).public:
                yield (
                    f"timed against {comparison.framework} {comparison.version}, but {installed} "
                    "is installed: still used, though `tvmops tune --refresh` is advised"
                )
