"""`tvmops bench`."""

import contextlib
import shutil
import signal
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import click

from tvmops.bench import files, regressions, runner, views
from tvmops.bench.results import Results
from tvmops.cli import common
from tvmops.device import Device
from tvmops.display import progress_bar, show
from tvmops.errors import InputError, TvmopsError
from tvmops.tuning.targets import Target, devices_here

Outputs = list[tuple[Path, Callable[[Results], bytes]]]
_PICTURES = (".png", ".svg", ".pdf")


def _find_python(context: click.Context, option: click.Parameter, text: str | None) -> str | None:
    """An interpreter's name or path, or its environment's folder."""
    if text is None:
        return None
    path = Path(text).expanduser()
    found = shutil.which(
        path / "bin" / "python" if path.is_dir() else path if "/" in text else text
    )
    if not found:
        raise click.BadParameter(f"{text} is neither a program nor an environment")
    return str(Path(found).absolute())


@click.command()
@common.workload_options
@common.target_options
@common.framework_option
@click.option("--mxnet-python", callback=_find_python, help="The Python that has MXNet.")
@click.option("--torch-python", callback=_find_python, help="The Python that has PyTorch.")
@click.option("--peers", is_flag=True, help="Time torch.compile, Liger-Kernel and FlagGems too.")
@click.option("--merge", "saved", multiple=True, type=Path, help="Saved JSON, not to be run again.")
@click.option("--compare", type=Path, help="Saved JSON. Fail on a regression since then.")
@click.option("--json", "json_path", type=common.OUTPUT, help="Save the results as JSON.")
@click.option("--csv", "csv_path", type=common.OUTPUT, help="Save the rows as CSV.")
@click.option("--plot", "plot_path", type=common.OUTPUT, help="Save a PNG, SVG or PDF.")
def bench(
    selection: common.Selection,
    target: Target,
    framework: str | None,
    mxnet_python: str | None,
    torch_python: str | None,
    peers: bool,
    saved: tuple[Path, ...],
    compare: Path | None,
    json_path: Path | None,
    csv_path: Path | None,
    plot_path: Path | None,
) -> None:
    """Time tvmops beside the frameworks' operators.

    With no workloads or suite, it runs the standard suite, or only reports what --merge names.
    """
    data, pictures = _outputs(json_path, csv_path, plot_path)
    old, results = compare and files.load(compare), _merged(saved)
    device = _device_to_run_on(target, selection, results)
    if not results:
        assert device
        results = runner.new_results(device)
    if old:
        regressions.require_same_device(old, results.device)

    problems = []
    if device:
        given = {"mxnet": mxnet_python, "torch": torch_python}
        pythons = {name: python for name, python in given.items() if python}
        request = runner.Request(selection.by_suite(device.kind), device, framework, pythons, peers)
        # A pipe or a terminal would get every state of the results.
        kept = [(path, spell) for path, spell in data if path.is_file() or not path.exists()]
        try:
            with progress_bar() as report, _stopping_as_on_ctrl_c():
                runner.Run(request, results, report, partial(_write, results, kept)).measure()
        except KeyboardInterrupt:
            resume = f"; add `--merge {json_path}` to go on from there" if json_path else ""
            problems.append(f"interrupted{resume}")
        except TvmopsError as error:
            problems.append(str(error))
    if results.frameworks:
        show(*views.tables(results))
        problems += _write(results, data + pictures)
        problems += _compare(old, results) if old else []
    if problems := results.failures + problems:
        raise TvmopsError("\n".join(problems))


def _outputs(json: Path | None, csv: Path | None, picture: Path | None) -> tuple[Outputs, Outputs]:
    """The files of data, and of pictures."""
    paths = [path for path in (json, csv, picture) if path]
    for path in paths:
        common.require_folder_of(path)
    if len({path.resolve() for path in paths}) < len(paths):
        raise InputError("--json, --csv and --plot each need a file of their own")
    if picture and picture.suffix.lower() not in _PICTURES:
        raise InputError(f"--plot takes a name that ends in one of {', '.join(_PICTURES)}")

    def draw(results: Results) -> bytes:
        from tvmops.bench import plot  # Matplotlib takes a second to import

        assert picture
        return plot.draw(views.heading(results), views.charts(results), picture)

    data = [(path, spell) for path, spell in [(json, files.as_json), (csv, files.as_csv)] if path]
    return list(data), [(picture, draw)] if picture else []


def _merged(paths: tuple[Path, ...]) -> Results | None:
    """What failed or was skipped then has no rows, so it is tried again."""
    if not paths:
        return None
    first, *others = map(files.load, paths)
    for each in others:
        first.merge(each)
    first.failures = []
    return first


def _device_to_run_on(
    target: Target, selection: common.Selection, saved: Results | None
) -> Device | None:
    if not saved:
        return target.find()
    if not selection:
        return None
    devices = [target.find()] if target.is_named else devices_here()
    device = next((each for each in devices if str(each) == saved.device), None)
    if not device and target.is_named:
        raise InputError(f"results from {saved.device} and {devices[0]} do not merge")
    if not device:
        show(f"This machine has no {saved.device}, so nothing is run.")
    return device


def _write(results: Results, outputs: Outputs) -> list[str]:
    """Returns what went wrong: a full disk must not end the run, or hide its tables."""
    problems = []
    for path, spell in outputs:
        try:
            files.write(path, spell(results))
        except OSError as error:
            problems.append(f"cannot write {path}: {error.strerror}")
    return problems


def _compare(old: Results, new: Results) -> list[str]:
    changes = regressions.changes(old, new)
    if not changes:
        return ["nothing to compare: the results share no workload, framework and settings"]
    show(*regressions.tables(changes))
    return ["tvmops has become slower"] * any(each.is_regression for each in changes)


@contextlib.contextmanager
def _stopping_as_on_ctrl_c() -> Iterator[None]:
    before = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, before)
