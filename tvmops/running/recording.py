"""The workload file of `tvmops run --record`."""

import os
import tempfile
from pathlib import Path

from tvmops.running import Run
from tvmops.running.usage import Usage
from tvmops.runtime import counters, policy

_HEADING = "# Written by `tvmops run --record`, for `tvmops tune --file`.\n"


def save(run: Run, usages: list[Usage]) -> str:
    """Returns what to tell the user. A file is for one device, which is a GPU if any was used."""
    path = Path(os.fsdecode(run.record))
    calls = [(each.outcome, each.calls) for each in sorted(usages, key=lambda own: -own.calls)]
    on_gpu = [pair for pair in calls if (own := pair[0].wanted) and own.device.kind == "cuda"]
    wanted = [outcome.wanted for outcome, _ in on_gpu or calls if outcome.wanted]
    if not wanted:
        return f"No call could be tuned, so {path} was not written."
    workloads = counters.wanted(on_gpu or calls)
    lines = (f"{workload} calls={count}\n" for workload, count in workloads.most_common())
    try:
        _write_whole(path, "".join([_HEADING, *lines]))
    except OSError as error:
        return f"tvmops cannot write {path}: {error.strerror}"
    said = f"Recorded {len(workloads):,} workload(s)."
    if any(outcome.subject == counters.OVERFLOW for outcome, _ in calls):
        said += f" Calls after the first {counters.MOST_RECORDED:,} different ones are missing."
    return said if run.will_tune else f"{said} Next: {_next_command(run, path, wanted)}"


def _next_command(run: Run, path: Path, wanted: list[counters.Wanted]) -> str:
    if not all(policy.command_can_tune(each.module, each.caller) for each in wanted):
        return os.fsdecode(run.tune_command)
    device, caller = wanted[0].device, wanted[0].caller
    arguments = "--file", str(path), "--framework", caller.framework
    modules = (each.module for each in wanted)
    return policy.tune_command(arguments, device, caller.settings.threads, modules)


def _write_whole(path: Path, text: str) -> None:
    target = path.resolve()
    if target.exists() and not target.is_file():  # such as /dev/stdout
        path.write_text(text, encoding="utf-8")
        return
    with tempfile.TemporaryDirectory(dir=target.parent) as scratch:
        Path(scratch, target.name).write_text(text, encoding="utf-8")
        Path(scratch, target.name).replace(target)
