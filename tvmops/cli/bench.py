"""`tvmops bench`."""

import os
from pathlib import Path

import click

from tvmops.bench import report
from tvmops.bench.runner import run_bench
from tvmops.cli import common
from tvmops.errors import InputError, TvmopsError
from tvmops.targets import Target

_OUTPUT = click.Path(dir_okay=False, writable=True, path_type=Path)


@click.command()
@common.workload_options
@common.target_options
@common.framework_option
@click.option("--peers", is_flag=True, help="Time torch.compile too.")
@click.option("--json", "json_path", type=_OUTPUT, help="Save the results as JSON.")
@click.option("--csv", "csv_path", type=_OUTPUT, help="Save the rows as CSV.")
def bench(
    selection: common.Selection,
    target: Target,
    framework: str | None,
    peers: bool,
    json_path: Path | None,
    csv_path: Path | None,
) -> None:
    """Time dispatch, the tuned kernel, the untuned schedule and the framework's operator."""
    outputs = [(json_path, report.save_json), (csv_path, report.save_csv)]
    for path, _ in outputs:
        if path and not (path.parent.is_dir() and os.access(path.parent, os.W_OK)):
            raise InputError(f"cannot write {path}: {path.parent} is not a writable folder")
    device = target.find()
    with common.progress_bar() as progress:
        results = run_bench(selection.counted(device.kind), device, framework, peers, progress)
    common.show(*report.tables(results))
    failures = list(results.failures)
    for path, save in outputs:
        try:
            if path:
                save(results, path)
        except OSError as error:
            failures.append(f"cannot write {path}: {error.strerror}")
    if failures:
        raise TvmopsError("\n".join(failures))
