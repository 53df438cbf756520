"""`tvmops doctor`."""

import contextlib
import os
import platform
import tempfile
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from pathlib import Path

import click

from tvmops import device as devices
from tvmops import folders, frontends
from tvmops.bench import probes
from tvmops.cli import selftest
from tvmops.compiler import toolchain
from tvmops.compiler.builders import build_missing
from tvmops.device import Device
from tvmops.display import show
from tvmops.errors import TvmopsError
from tvmops.runtime import native_runtime
from tvmops.tuning import framework_benchmark
from tvmops.tuning.pools import FrameworkWorker
from tvmops.tuning.targets import devices_here

_SELF_TEST_SECONDS = 300
_MOST_THREADS = 8


@click.command()
def doctor() -> None:
    """Check the installation, and run kernels through every installed framework and device."""
    here = [devices.cpu(), *devices.gpus()]
    show(f"Python {platform.python_version()}, TVM {toolchain.tvm_version()}")
    show(f"Devices: {', '.join(map(str, here))}")
    threads = ThreadPoolExecutor(_MOST_THREADS)
    kernels = [kernel for device in devices_here() for kernel in selftest.kernels(device)]
    built = threads.submit(build_missing, kernels)
    checks: dict[str, Callable[[], str]] = {
        "log folder": partial(_check_folder, folders.log_dir),
        "cache folder": partial(_check_folder, folders.cache_dir),
        "compiler and runtime": lambda: os.path.basename(native_runtime.library()._name),
    }
    if devices.gpus():
        checks["CUDA driver and runtime"] = _check_cuda
    for name in frontends.installed():
        for device in here:
            subject = f"{name} on {device.kind}:{device.index}"
            checks[subject] = partial(_self_test, name, device, built)

    failed = 0
    with threads:
        for subject, result in [(name, threads.submit(check)) for name, check in checks.items()]:
            try:
                show(f"ok      {subject}: {result.result()}")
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


def _self_test(name: str, device: Device, built: Future[None]) -> str:
    with contextlib.closing(FrameworkWorker(name, device, None)) as worker:
        version = worker.run(probes.version)
        if not worker.reaches_device():
            return f"{version} does not use this device, so nothing ran"
        native_runtime.build()  # here, so that the workers do not each build it
        worker.run(framework_benchmark.build_native_libraries)
        built.exception()  # the test meets the same failure, and names it
        passed = worker.call(selftest.run, name, device, timeout=_SELF_TEST_SECONDS)
    return f"{version} passed {', '.join(passed)}"
