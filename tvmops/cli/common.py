"""Options and output that the commands share."""

import functools
import importlib.util
import operator
import os
import sys
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import click

from tvmops import frontends
from tvmops.bench.suites import SUITES
from tvmops.compiler import cache
from tvmops.device import Kind
from tvmops.errors import InputError
from tvmops.logs import parsing
from tvmops.ops.operator import Workload
from tvmops.tuning.targets import parse_target

Command = Callable[..., None]
OUTPUT = click.Path(dir_okay=False, writable=True, path_type=Path)

framework_option = click.option(
    "--framework",
    type=click.Choice(frontends.NAMES, case_sensitive=False),
    help="Only this one. By default, every installed framework that reaches the device.",
)


def _import_modules(context: click.Context, option: click.Parameter, names: Iterable[str]) -> None:
    for name in names:
        is_file = name.endswith(".py")
        sys.path.append(str((Path(name).parent if is_file else Path()).absolute()))
        try:
            (_import_file if is_file else importlib.import_module)(name)
        except Exception as error:
            raise click.BadParameter(f"{name}: {type(error).__name__}: {error}") from error


def _import_file(name: str) -> None:
    """Under its own name if that leads to it, since the files beside it may import it so."""
    path = Path(name).resolve(strict=True)
    own = path.stem.isidentifier() and importlib.util.find_spec(path.stem)
    if own and own.origin and Path(own.origin).resolve() == path:
        importlib.import_module(path.stem)
    elif spec := importlib.util.spec_from_file_location(f"_{cache.digest(bytes(path))}", path):
        assert spec.loader
        sys.modules[spec.name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules[spec.name])


import_option = click.option(
    "--import",
    metavar="MODULE",
    multiple=True,
    expose_value=False,
    callback=_import_modules,
    help="A module, or a .py file, that defines operators.",
)


def target_options(command: Command) -> Command:
    """Gives the command a `target`. The shell splits an unquoted one, so -arch is an option too."""

    @click.option("--target", help="'cuda', 'cuda -arch=sm_120' or 'llvm'. Default: this machine.")
    @click.option("-arch", "--arch", hidden=True)
    @click.option("-mcpu", "--mcpu", hidden=True)
    @functools.wraps(command)
    def with_target(target: str | None, arch: str | None, mcpu: str | None, **rest: Any) -> None:
        if arch is not None:
            target = f"{target or 'cuda'} -arch={arch}"
        if mcpu is not None:
            target = f"{target or 'llvm'} -mcpu={mcpu}"
        command(target=parse_target(target), **rest)

    return with_target


@dataclass(frozen=True)
class Selection:
    workloads: Counter[Workload]
    suites: tuple[str, ...]

    def __bool__(self) -> bool:
        return bool(self.workloads or self.suites)

    @property
    def has_models(self) -> bool:
        """That suite's workloads are known only by running its models."""
        return "models" in self.suites

    def by_suite(self, kind: Kind) -> dict[str, Counter[Workload]]:
        """A list may repeat a workload, as a model repeats a layer. "" has the named ones."""
        named = {"": self.workloads} if self.workloads else {}
        suites = self.suites if self else ["standard"]
        return named | {name: Counter(SUITES[name](kind)) for name in suites}

    def counted(self, kind: Kind) -> Counter[Workload]:
        return functools.reduce(operator.or_, self.by_suite(kind).values())


def workload_options(command: Command) -> Command:
    """Gives the command a `selection`."""

    @click.argument("words", metavar="[WORKLOAD]...", nargs=-1)
    @import_option
    @click.option("--suite", "suites", multiple=True, type=click.Choice(list(SUITES)))
    @click.option("--file", "files", multiple=True, type=Path, help="Workloads, one to a line.")
    @functools.wraps(command)
    def with_selection(
        words: tuple[str, ...], suites: tuple[str, ...], files: tuple[Path, ...], **rest: Any
    ) -> None:
        workloads = parsing.parse_arguments(words)
        for file in files:
            workloads += parsing.read_workloads(file)
        command(selection=Selection(workloads, suites), **rest)

    return with_selection


def require_folder_of(path: Path) -> None:
    """Before the work whose result would be lost."""
    if not (path.parent.is_dir() and os.access(path.parent, os.W_OK)):
        raise InputError(f"cannot write {path}: {path.parent} is not a writable folder")
