"""`tvmops run`."""

from pathlib import Path

import click

from tvmops import running
from tvmops.cli import common
from tvmops.errors import InputError
from tvmops.logs import parsing
from tvmops.running import supervising
from tvmops.runtime import modes
from tvmops.tuning.budget import parse_duration


@click.command(context_settings={"allow_interspersed_args": False})
@click.option("--tune", "budget", metavar="BUDGET", help="Then tune it for this long, such as 2m.")
@click.option("--record", type=common.OUTPUT, help="Write its workloads, for `tune --file`.")
@click.option("-m", "is_module", is_flag=True, help="SCRIPT names a module, as for python -m.")
@click.argument("script")
@click.argument("arguments", nargs=-1, type=click.UNPROCESSED)
def run(
    budget: str | None,
    record: Path | None,
    is_module: bool,
    script: str,
    arguments: tuple[str, ...],
) -> None:
    """Run a Python program, with MXNet's and PyTorch's operators going through the dispatcher.

    It keeps its arguments and its exit status. A summary follows on stderr.
    """
    modes.current()  # a wrong TVMOPS_MODE is our error, not the program's
    seconds = None if budget is None else parse_duration(budget)
    if not (is_module or Path(script).exists()):
        raise InputError(f"{script}: No such file or directory")
    if record:
        common.require_folder_of(record)
        _spare_other_files(record)
    for_python = ["-m" if is_module else "--", script, *arguments]
    if seconds:
        supervising.run_then_tune(for_python, record, seconds)
    running.become(for_python, record)


def _spare_other_files(record: Path) -> None:
    """`--record infer.py data.txt` must not cost anyone a script."""
    if record.is_file() and record.stat().st_size:
        try:
            parsing.read_workloads(record)
        except InputError as error:
            raise InputError(f"--record replaces only a workload file ({error})") from None
