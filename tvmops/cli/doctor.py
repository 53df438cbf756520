"""`tvmops doctor`."""

import contextlib
import os
import platform
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

import click

from tvmops import device as devices
from tvmops import folders, frontends
from tvmops.bench import probes
from tvmops.cli import selftest
from tvmops.compiler import toolchain
from tvmops.device import Device
from tvmops.display import show
from tvmops.errors import TvmopsError
from tvmops.runtime import native_runtime
from tvmops.tuning.pools import FrameworkWorker

_SELF_TEST_SECONDS = 300


@click.command()
def doctor() -> None:
    """Check the installation, and run kernels through every installed framework and device."""
    here = [devices.cpu(), *devices.gpus()]
    show(f"Python {platform.python_version()}, TVM {toolchain.tvm_version()}")
    show(f"Devices: {', '.join(map(str, here))}")
    checks: dict[str, Callable[[], str]] = {
        "log folder": partial(_check_folder, folders.log_dir),
        "cache folder": partial(_check_folder, folders.cache_dir),
        "compiler and runtime": lambda: os.path.basename(native_runtime.library()._name),
    }
    if devices.gpus():
        checks["CUDA driver and runtime"] = _check_cuda
    for name in frontends.installed():
        for device in here:
            checks[f"{name} on {device.kind}:{device.index}"] = partial(_self_test, name, device)

    failed = 0
    for subject, check in checks.items():
        try:
            show(f"ok      {subject}: {check()}")
        except (TvmopsError, OSError) as error:
            show(f"FAILED  {subject}: {error}")
            failed += 1
    if failed:
        raise TvmopsError(f"{failed} check(s) failed")


def _check_folder(find: Callable[[], Path]) -> str:
    folder = find()
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryFile(dir=folder):
        return str(folder)


def _check_cuda() -> str:
    toolchain.load_cuda_runtime()
    return "CUDA 13"


def _self_test(name: str, device: Device) -> str:
    with contextlib.closing(FrameworkWorker(name, device, None)) as worker:
        version = worker.run(probes.version)
        if not worker.reaches_device():
            return f"{version} does not use this device, so nothing ran"
        passed = worker.call(selftest.run, name, device, timeout=_SELF_TEST_SECONDS)
    return f"{version} passed {', '.join(passed)}"
