"""Workers that build kernels, one for each core."""

import contextlib
import queue
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor

from tvmops import device as devices
from tvmops.compiler import binaries, codegen
from tvmops.compiler.cache import Binary
from tvmops.schedules.family import Candidate
from tvmops.worker import Result, Worker

_MOST_BUILDERS = 16
_BUILDER_BYTES = 1 << 30


class Builders:
    def __init__(self, most: int = _MOST_BUILDERS) -> None:
        affordable = devices.cpu().memory_bytes // (2 * _BUILDER_BYTES)
        self.size = max(1, min(devices.usable_cores(), affordable, most, _MOST_BUILDERS))
        self._workers = [Worker({"OPENBLAS_NUM_THREADS": "1"}) for _ in range(self.size)]
        self._idle: queue.SimpleQueue[Worker] = queue.SimpleQueue()
        for worker in self._workers:
            self._idle.put(worker)
        self._threads = ThreadPoolExecutor(self.size)

    def start(self) -> list[Future[None]]:
        """Have every builder import TVM now, and not when the first candidate is waiting."""
        return [self._threads.submit(worker.call, codegen.start) for worker in self._workers]

    def build(self, candidate: Candidate) -> Future[Binary]:
        return self._threads.submit(
            lambda: (
                binaries.find(candidate)
                or self._with_worker(lambda worker: binaries.build(candidate, worker))
            )
        )

    def inspect(self, candidate: Candidate) -> Future[codegen.Resources]:
        return self._threads.submit(
            self._with_worker, lambda worker: worker.call(codegen.inspect, candidate)
        )

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)
        for worker in self._workers:
            worker.close()

    def _with_worker(self, task: Callable[[Worker], Result]) -> Result:
        worker = self._idle.get()
        try:
            return task(worker)
        finally:
            self._idle.put(worker)


def build_missing(kernels: Iterable[Candidate]) -> None:
    """On every core, where calls would build them one by one."""
    if missing := [each for each in set(kernels) if not binaries.find(each)]:
        with contextlib.closing(Builders(len(missing))) as builders:
            for build in list(map(builders.build, missing)):
                build.result()
