"""`tvmops build`."""

import contextlib
import shutil
import tempfile
from pathlib import Path

import click

from tvmops import device as devices
from tvmops import folders
from tvmops.cli import common
from tvmops.cli.logs import serving
from tvmops.compiler.builders import Builders
from tvmops.custom.problem import UserProblem
from tvmops.display import progress_bar, show
from tvmops.errors import TvmopsError
from tvmops.logs import log
from tvmops.logs.records import Record
from tvmops.runtime import native_runtime, policy
from tvmops.tuning import framework_benchmark
from tvmops.tuning.pools import framework_workers
from tvmops.tuning.targets import devices_here


@click.command()
@click.option(
    "--output",
    type=click.Path(file_okay=False, path_type=Path),
    help="Also gather the logs and binaries here, to serve on a host with no compiler.",
)
@common.import_option
def build(output: Path | None) -> None:
    """Compile every logged kernel for this machine, so that no call has to."""
    winners = {device: list(serving(device)) for device in devices_here()}
    files, candidates = [native_runtime.build().path], set()
    for device, records in winners.items():
        with framework_workers(device) as workers:
            files += [
                path
                for worker in workers
                for path in worker.run(framework_benchmark.build_native_libraries)
            ]
            for record in records:
                workload = log.workload_of(record)
                if candidate := policy.candidate_of(record, workload, device):
                    candidates.add(candidate)
                    candidates.update(
                        *(
                            each.run(framework_benchmark.companions, workload, candidate)
                            for each in workers
                        )
                    )
                    if isinstance(workload.problem, UserProblem):
                        files.append(workload.problem.cached_outline())
    with contextlib.closing(Builders(len(candidates))) as builders, progress_bar() as report:
        for done, binary in enumerate(list(map(builders.build, candidates))):
            report(done / len(candidates), "compiling")
            files.append(binary.result().path)
    if output:
        _gather(output, files, winners)
    show(f"{len(candidates)} kernel(s) are ready in {output or folders.cache_dir()}")
    if output:
        show("To serve from that folder, point both TVMOPS_LOG_DIR and TVMOPS_CACHE_DIR at it.")


def _gather(folder: Path, files: list[Path], winners: dict[devices.Device, list[Record]]) -> None:
    """By renaming, since a running program may have the folder's files mapped."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder) as scratch:
            for file in set(files):
                shutil.copy(file, scratch)
            for device, records in winners.items():
                if records:  # a log's last line ranks highest
                    log.append(Path(scratch, f"built-{log.path_for(device).name}"), records[::-1])
            for file in Path(scratch).iterdir():
                file.replace(folder / file.name)
    except OSError as error:
        raise TvmopsError(f"cannot write to {folder}: {error.strerror}") from error
