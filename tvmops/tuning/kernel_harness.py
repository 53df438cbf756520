"""Verifying and timing candidates. This runs in a worker, which a bad candidate may kill."""

import itertools
import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tvmops.device import Device
from tvmops.errors import TvmopsError
from tvmops.ir import reference
from tvmops.ops.operator import Workload
from tvmops.runtime.launch import Launch
from tvmops.schedules.family import Candidate
from tvmops.tuning import timing, turns, verify
from tvmops.tuning.memory import Addresses, open_memory
from tvmops.worker import Worker

_GUARD_BYTES = 1 << 16
_ALIGNMENT = 512  # of the frameworks' arrays on a GPU
_POISON = 0xFF  # a NaN in every dtype
_TRIAL_SAMPLES = 3
_HOPELESS = 1.5  # times the best so far: one sample is enough
_REMEMBERED_OUTPUTS = 3


@dataclass(frozen=True)
class Measurement:
    kernel_us: float
    error: float


class KernelHarness:
    """One workload's arrays on the device, each between two bands of poison."""

    def __init__(self, workload: Workload, device: Device) -> None:
        problem = workload.problem
        self.workload, self.device = workload, device
        self._example = reference.example(problem)
        self._inputs, self._outputs = problem.inputs, problem.outputs
        self._workspaces: dict[tuple[int, int], int] = {}
        self._accepted: list[tuple[list[NDArray[Any]], float]] = []
        count = timing.count_input_sets(problem.bytes_moved, device)
        with turns.taken():
            self.memory = open_memory(device)
            try:
                self._sets = self._upload_sets(count)
            except TvmopsError:
                self.memory.free_all()  # the next workload may fit
                raise

    def verify(self, launch: Launch) -> float:
        addresses = self._operands(launch)[0]
        sizes = [each.nbytes for each in (*self._outputs, *launch.workspaces)]
        written = list(zip(addresses[len(self._inputs) :], sizes, strict=True))
        for address, size in written:
            self.memory.fill(address, size, _POISON)
        launch(addresses, self.memory.stream)
        for address, size in written:
            for band in (address - _GUARD_BYTES, address + size):
                if (self._download(band, _GUARD_BYTES) != _POISON).any():
                    raise TvmopsError("wrong result: the kernel wrote outside its arrays")
        with turns.given_up():
            return self._check(self.download_outputs())

    def download_outputs(self) -> list[NDArray[Any]]:
        """As bytes."""
        places = zip(self._sets[0][len(self._inputs) :], self._outputs, strict=True)
        return [self._download(address, output.nbytes) for address, output in places]

    def sampler(self, launch: Launch, length: float) -> timing.Sampler:
        return self.memory.sampler(launch, self._operands(launch), length)

    def _check(self, outputs: list[NDArray[Any]]) -> float:
        """Kernels that sum in the same order agree to the bit, which is far quicker to check."""
        for accepted, error in self._accepted:
            if all(map(_are_identical, outputs, accepted)):
                return error
        typed = [raw.view(each.dtype) for raw, each in zip(outputs, self._outputs, strict=True)]
        error = verify.check(typed, self._example)
        self._accepted = [(outputs, error), *self._accepted][:_REMEMBERED_OUTPUTS]
        return error

    def _operands(self, launch: Launch) -> list[Addresses]:
        wanted = list(enumerate(each.nbytes for each in launch.workspaces))
        for key in wanted:
            if key not in self._workspaces:
                (self._workspaces[key],) = self._allocate([key[1]])
        return [addresses + [self._workspaces[key] for key in wanted] for addresses in self._sets]

    def _upload_sets(self, count: int) -> list[Addresses]:
        sizes = [each.nbytes for each in (*self._inputs, *self._outputs)]
        addresses = self._allocate(sizes * count)
        sets = [addresses[at : at + len(sizes)] for at in range(0, len(addresses), len(sizes))]
        for position, operand in enumerate(self._inputs):
            source = self._example.inputs[operand.name].ctypes.data
            for own in sets:
                self.memory.copy(own[position], source, sizes[position])
                source = sets[0][position]
        return sets

    def _allocate(self, sizes: list[int]) -> Addresses:
        """In one block, since a GPU takes long over each."""
        spans = (math.ceil(size / _ALIGNMENT) * _ALIGNMENT + 2 * _GUARD_BYTES for size in sizes)
        *offsets, total = itertools.accumulate(spans, initial=0)
        start = self.memory.allocate(total)
        self.memory.fill(start, total, _POISON)
        return [start + offset + _GUARD_BYTES for offset in offsets]

    def _download(self, address: int, size: int) -> NDArray[Any]:
        content = np.empty(size, np.uint8)
        self.memory.copy(content.ctypes.data, address, size)
        return content


def _are_identical(a: NDArray[Any], b: NDArray[Any]) -> bool:
    """A difference usually shows early."""
    return np.array_equal(a[:_GUARD_BYTES], b[:_GUARD_BYTES]) and np.array_equal(a, b)


def new_worker() -> Worker:
    """After a reference, OpenBLAS's threads would spin, and make a CPU kernel 30 times as slow."""
    return Worker({"OPENBLAS_THREAD_TIMEOUT": "4"})


_current: list[KernelHarness] = []  # at most one, since a workload may fill the device


def prepare(workload: Workload, device: Device) -> None:
    if _current and (_current[0].workload, _current[0].device) != (workload, device):
        with turns.taken():
            _current.pop().memory.free_all()
    if not _current:
        _current.append(KernelHarness(workload, device))


@turns.taken()
def try_candidate(candidate: Candidate, threads: int, best_us: float) -> Measurement:
    """Verify, then time, on the prepared workload."""
    (harness,) = _current
    launch = Launch(candidate, harness.workload.problem, threads)
    error = harness.verify(launch)
    sample = harness.sampler(launch, timing.SAMPLE_SECONDS / 2)
    samples = [sample()]
    if samples[0] * 1e6 < _HOPELESS * best_us:
        samples += [sample() for _ in range(_TRIAL_SAMPLES - 1)]
    return Measurement(timing.microseconds(samples), error)


@turns.taken()
def play_off(candidates: list[Candidate], threads: int, seconds: float) -> list[Measurement]:
    """Verify the candidates and time them in turns, so that no lucky trial decides."""
    (harness,) = _current
    launches = [Launch(candidate, harness.workload.problem, threads) for candidate in candidates]
    errors = [harness.verify(launch) for launch in launches]
    rounds = timing.rounds_within(seconds)
    samplers = [harness.sampler(launch, rounds.sample_seconds) for launch in launches]
    samples = timing.interleave(dict(enumerate(samplers)), seconds, rounds.least)
    return [Measurement(timing.microseconds(samples[i]), error) for i, error in enumerate(errors)]
