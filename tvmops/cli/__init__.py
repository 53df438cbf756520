"""The `tvmops` command."""

import warnings
from typing import Any

import click

from tvmops.cli.bench import bench
from tvmops.cli.build import build
from tvmops.cli.doctor import doctor
from tvmops.cli.explain import explain
from tvmops.cli.logs import logs
from tvmops.cli.run import run
from tvmops.cli.tune import tune
from tvmops.cli.worker import worker
from tvmops.errors import InputError, TvmopsError


class _Program(click.Group):
    def invoke(self, context: click.Context) -> Any:
        try:
            with warnings.catch_warnings():
                warnings.showwarning = lambda text, *_, **__: click.echo(
                    f"Warning: {text}", err=True
                )
                return super().invoke(context)
        except InputError as error:
            raise click.UsageError(str(error)) from error
        except TvmopsError as error:
            raise click.ClickException(str(error)) from error


@click.group(cls=_Program, commands=[run, tune, bench, explain, logs, build, doctor, worker])
@click.version_option(package_name="tvmops")
def main() -> None:
    """Tune TVM kernels for this machine, and compare them with your framework's operators."""
