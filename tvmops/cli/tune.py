"""`tvmops tune`."""

import contextlib
import re
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import click

from tvmops import device as devices
from tvmops import schedules
from tvmops.bench.models import runner as models
from tvmops.cli import common
from tvmops.cli.winners import show_winners
from tvmops.compiler.builders import Builders
from tvmops.device import Device
from tvmops.display import new_table, progress_bar, show
from tvmops.errors import InputError, TvmopsError
from tvmops.logs import log, parsing
from tvmops.ops.operator import Workload
from tvmops.tuning.budget import parse_duration
from tvmops.tuning.priorities import Priorities
from tvmops.tuning.seeds import Seeds
from tvmops.tuning.targets import Target, parse_target


@click.command()
@common.workload_options
@common.target_options
@common.framework_option
@click.option("--budget", help="For the whole command, such as 90s or 5m.")
@click.option("--refresh", is_flag=True, help="Verify and time logged configs, without searching.")
@click.option("--compile-only", is_flag=True, help="Build to machine code; needs no such device.")
@click.option(
    "--search",
    type=click.Choice(["families", "metaschedule"]),
    default="families",
    help="With metaschedule, TVM's own search competes with the logged or default kernel.",
)
@click.option("--space", metavar="ARCH", help="Try only kernels that this GPU could run too.")
@click.option("--tracker", metavar="HOST:PORT", help="Tune on the workers of TVM's RPC tracker.")
@click.option("--key", help="Those workers' key.")
@click.option("--devices", "indices", metavar="0,1", help="Tune on these GPUs of this machine.")
def tune(
    selection: common.Selection,
    target: Target,
    framework: str | None,
    budget: str | None,
    refresh: bool,
    compile_only: bool,
    search: str,
    space: str | None,
    tracker: str | None,
    key: str | None,
    indices: str | None,
) -> None:
    """Find the fastest kernel for each workload, and time it against the framework.

    A workload is written like 'dot 1024x512 512x256 float16'. With none, the standard suite is
    tuned. An interrupted run resumes where it stopped.
    """
    from tvmops.tuning import tuner  # XGBoost takes a second to import

    seconds = parse_duration(budget) if budget is not None else None
    if space and target.kind != "cuda" and (target.is_named or not tracker):
        raise InputError("--space is for GPUs")
    other_gpu = parse_target(f"cuda -arch={space}").nominal() if space else None
    if compile_only:
        if selection.has_models:
            raise InputError("the suite models has to run, so it does not go with --compile-only")
        _compile(list(selection.counted(target.kind)), target.nominal())
        return

    with _tuning_place(target, tracker, key, indices) as (device, run):
        if selection.workloads and not refresh:
            selection = _with_ranges_represented(selection, device)
        calls = selection.counted(device.kind)
        if selection.has_models:
            if tracker:
                raise InputError("the suite models runs here, so it does not go with --tracker")
            calls |= models.workloads(device, framework)
        workloads = _logged_workloads(device) if refresh and not selection else list(calls)
        seconds = seconds or tuner.default_budget(len(workloads))
        show(f"Tuning {len(workloads):,} workload(s) on {device}: at most about {seconds:.0f} s.")
        evolves = search == "metaschedule"
        request = tuner.Request(
            workloads, device, seconds, framework, None, refresh, other_gpu, calls, evolves
        )
        try:
            with progress_bar() as report:
                outcomes = run(request, report)
        except KeyboardInterrupt:
            raise TvmopsError(
                "interrupted; the same command resumes from the logged trials"
            ) from None

    if winners := [outcome.winner for outcome in outcomes if outcome.winner]:
        show_winners(winners)
        show(f"Logged in {log.path_for(device)}")
    if unreached := [each.workload for each in outcomes if not (each.winner or each.failure)]:
        others = f" and {len(unreached) - 1:,} more" if unreached[1:] else ""
        show(f"Not reached within the budget: {unreached[0]}{others}.")
    if failures := [f"{each.workload}: {each.failure}" for each in outcomes if each.failure]:
        raise TvmopsError("\n".join(failures))


def _with_ranges_represented(selection: common.Selection, device: Device) -> common.Selection:
    chosen = Priorities(selection.workloads, device, log.read_all()).representatives()
    if others := len(selection.workloads) - len(chosen):
        show(f"{others:,} workload(s) differ little from others, and are left to prediction.")
    return replace(selection, workloads=chosen)


@contextlib.contextmanager
def _tuning_place(
    target: Target, tracker: str | None, key: str | None, indices: str | None
) -> Iterator[tuple[Device, Callable[..., Any]]]:
    """The device, and the function that runs a request on it, alone or on a fleet."""
    from tvmops.tuning import parallel_refresh
    from tvmops.tuning.rpc import coordinator, links
    from tvmops.tuning.rpc import tracker as rpc_tracker

    if (tracker is None) != (key is None):
        raise InputError("--tracker and --key go together")
    if tracker is None and indices is None:
        yield target.find(), parallel_refresh.run
        return
    if tracker is not None and indices is not None:
        raise InputError("--devices is for this machine, so it does not go with --tracker")
    with contextlib.ExitStack() as stack:
        source: links.Source
        if tracker is not None and key is not None:
            source = rpc_tracker.Tracker(
                rpc_tracker.parse_address(tracker), rpc_tracker.check_key(key)
            )
        else:
            source = stack.enter_context(links.on_this_machine(_gpus_at(indices or "")))
        device, first = coordinator.agree_on_device(
            source.first(), target if target.is_named else None
        )
        yield (
            device,
            lambda request, report: coordinator.Coordinator(request, source, report).run(first),
        )


def _gpus_at(text: str) -> list[Device]:
    words = text.replace(",", " ").split()
    if not words or not all(re.fullmatch("[0-9]{1,3}", word) for word in words):
        raise InputError(f"--devices takes the numbers of GPUs, such as 0,1, not {text!r}")
    return [devices.find("cuda", index) for index in dict.fromkeys(map(int, words))]


def _logged_workloads(device: Device) -> list[Workload]:
    seeds = Seeds(log.read_all(), device)
    logged = [each for each in map(parsing.parse_workload, seeds.workloads) if seeds.of(each, each)]
    if not logged:
        raise TvmopsError(f"the logs hold nothing to refresh on {device}")
    return logged


def _compile(workloads: list[Workload], device: Device) -> None:
    candidates = dict.fromkeys(
        (workload, candidate)
        for workload in workloads
        for candidate in schedules.defaults(workload.problem, device)
    )
    numbers = ["registers", "shared\nbytes", "spilled\nbytes", "code\nbytes"]
    table = new_table(["workload", f"family for {device.arch}"], numbers)
    distinct = {candidate for _, candidate in candidates}
    with contextlib.closing(Builders(len(distinct))) as builders, progress_bar() as report:
        builds = {candidate: builders.inspect(candidate) for candidate in distinct}
        previous = None
        for done, (workload, candidate) in enumerate(candidates):
            report(done / len(candidates), f"{workload}: compiling")
            used = builds[candidate].result()
            sizes = used.registers, used.shared_bytes, used.spilled_bytes, used.code_bytes
            cells = ("-" if size is None else f"{size:,}" for size in sizes)
            table.add_row(
                "" if workload == previous else str(workload), candidate.family.name, *cells
            )
            previous = workload
    show(table, "Nothing was run, timed or logged.")
