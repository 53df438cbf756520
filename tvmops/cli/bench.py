"""`tvmops bench`."""

from pathlib import Path

import click

from tvmops.bench import report
from tvmops.bench.runner import Request, run_bench
from tvmops.cli import common
from tvmops.display import show
from tvmops.errors import TvmopsError
from tvmops.targets import Target


@click.command()
@common.workload_options
@common.target_options
@common.framework_option
@click.option("--peers", is_flag=True, help="Time torch.compile too.")
@click.option("--json", "json_path", type=common.OUTPUT, help="Save the results as JSON.")
@click.option("--csv", "csv_path", type=common.OUTPUT, help="Save the rows as CSV.")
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
        if path:
            common.require_folder_of(path)
    device = target.find()
    with common.progress_bar() as progress:
        request = Request(selection.counted(device.kind), selection.has_models, device, peers)
        results = run_bench(request, framework, progress)
    show(*report.tables(results))
    failures = list(results.failures)
    for path, save in outputs:
        try:
            if path:
                save(results, path)
        except OSError as error:
            failures.append(f"cannot write {path}: {error.strerror}")
    if failures:
        raise TvmopsError("\n".join(failures))
