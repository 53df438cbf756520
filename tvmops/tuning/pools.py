"""The workers of one command that run frameworks, one for each."""

import contextlib
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from tvmops import frontends
from tvmops.device import Device
from tvmops.errors import TvmopsError
from tvmops.logs.records import Settings
from tvmops.tuning import framework_benchmark
from tvmops.worker import OtherPython, Worker

Result = TypeVar("Result")

_IMPORT_SECONDS = 300
# OpenBLAS's idle threads spin for 2^25 cycles, not 2^28. That is over 10 ms, so they stay awake
# between a sample's calls, and contenders can take turns far more often.
_BRIEF_SPIN = {"OPENBLAS_THREAD_TIMEOUT": "25"}
# The fork's pool keeps four arrays of a size, so a bulk of calls would time cudaMalloc.
_WHOLE_POOL = {"MXNET_GPU_MEM_POOL_PER_BUCKET_LIMIT": "0"}


class FrameworkWorker(Worker):
    """A process in which one framework runs with the given settings, or else with its own."""

    def __init__(
        self,
        name: str,
        device: Device,
        settings: Settings | None,
        python: OtherPython | None = None,
    ) -> None:
        counted = ["OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"]
        threads = settings.threads if settings else 0
        counts = dict.fromkeys(counted, str(threads)) if threads else {}
        super().__init__(_BRIEF_SPIN | _WHOLE_POOL | counts, python)
        self.name, self._device = name, device
        self._precision = settings.precision if settings else None

    def reaches_device(self) -> bool:
        arguments = self.name, self._device, self._precision
        return self.call(framework_benchmark.reaches, *arguments, timeout=_IMPORT_SECONDS)

    def run(self, function: Callable[..., Result], *args: object) -> Result:
        """Call `function(framework's name, *args)` there."""
        self.reaches_device()  # applies the settings again if the process is a new one
        return self.call(function, self.name, *args)


@contextlib.contextmanager
def framework_workers(
    device: Device, only: str | None = None, settings: Settings | None = None
) -> Iterator[list[FrameworkWorker]]:
    """The named framework, or every installed one that reaches the device."""
    if only and only not in frontends.installed():
        raise TvmopsError(f"{only} is not installed")
    names = [only] if only else frontends.installed()
    workers = [FrameworkWorker(name, device, settings) for name in names]
    threads = ThreadPoolExecutor(len(workers))
    try:
        answers = [threads.submit(worker.reaches_device) for worker in workers]
        reaching = []
        for worker, answer in zip(workers, answers, strict=True):
            error = answer.exception()
            if not error and answer.result():
                reaching.append(worker)
                continue
            worker.close()
            if only:
                raise TvmopsError(f"{only} cannot use {device}{f': {error}' if error else ''}")
            if error:
                warnings.warn(f"tvmops skips {worker.name}: {error}", RuntimeWarning, stacklevel=2)
        yield reaching
    finally:
        threads.shutdown(wait=False)
        for worker in workers:
            worker.close()
