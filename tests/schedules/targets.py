"""Where a test runs its kernels: on the CPU, on the CUDA emulator or on a GPU."""

import dataclasses

import pytest

from tests.schedules import emulator, launching
from tvmops import device, schedules
from tvmops.runtime.launch import Launch

NAMES = ["cpu", "emulator", pytest.param("cuda", marks=pytest.mark.gpu)]
on_gpus = pytest.mark.parametrize("target", NAMES[1:], indirect=True)


class Target:
    def __init__(self, name, worker):
        self._worker = worker if name == "emulator" else None
        small_hopper = dataclasses.replace(device.nominal_gpu(90), multiprocessors=4)
        self.device = small_hopper if self._worker else device.find(name, 0)

    def defaults(self, problem):
        """The emulator does not run the generic families."""
        candidates = schedules.defaults(problem, self.device)
        return [each for each in candidates if not (self._worker and "generic" in each.family.name)]

    def run(self, candidate, problem, *calls):
        """The outputs of each call, which is what `launching.run` takes after the device."""
        if self._worker:
            return self._worker.call(emulator.run_each, candidate, problem, calls)
        launch = Launch(candidate, problem, 2)
        return [launching.run(launch, self.device, *call) for call in calls]
