"""Loading the kernels that the policy chooses, for one caller."""

from __future__ import annotations

import contextlib
import functools
import os
import warnings
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from tvmops import schedules
from tvmops.device import Device
from tvmops.errors import TvmopsError
from tvmops.ir.problem import Problem
from tvmops.ir.tensor import ITEM_BYTES, TensorSpec
from tvmops.ops.elementwise import ADD
from tvmops.ops.operator import Workload
from tvmops.runtime import modes, policy
from tvmops.runtime.policy import Caller
from tvmops.schedules.family import Candidate

if TYPE_CHECKING:
    from tvmops.runtime.launch import Launch

_FIRST_PROCESS = os.getpid()


@dataclass(frozen=True)
class Loader:
    device: Device
    caller: Caller
    mode: modes.Mode

    @property
    def may_fall_back(self) -> bool:
        return self.mode.name == "auto" and self.caller.has_operator

    @property
    def why_no_record_holds(self) -> str:
        has_fewer = self.may_fall_back and self._threads != self.caller.settings.threads
        return "a forked child runs kernels on one thread, unlike the record" * has_fewer

    @property
    def _threads(self) -> int:
        wanted = self.caller.settings.threads
        return wanted if os.getpid() == _FIRST_PROCESS else min(wanted, 1)

    def load(self, kernel: Candidate, problem: Problem) -> Launch:
        from tvmops.runtime.launch import Launch  # a third of `import tvmops`, if it were there

        if reason := self.why_no_record_holds:
            raise TvmopsError(reason)
        try:
            return Launch(kernel, problem, self._threads)
        except TvmopsError as error:
            if self.mode.name == "auto":
                warn_once(f"tvmops falls back: {error}")
            raise

    def load_adds(self, outputs: Iterable[TensorSpec]) -> list[Launch]:
        """For outputs that accumulate: one for each dtype, which serves any size."""
        dtypes = ITEM_BYTES.keys() & {each.dtype for each in outputs}
        return [self.load(add_kernel(each, self.device), _vector_add(each)) for each in dtypes]

    def load_for_graphs(self, workload: Workload, variant: Problem | None = None) -> None:
        """Warm-up loads a graph's winner. Not a predicted one, which few programs would use."""
        if not (self.may_fall_back and self.caller.has_graphs) or self.caller.capturing:
            return
        if winner := policy.winner(workload, self.device, replace(self.caller, capturing=True)):
            problem = variant or workload.problem
            with contextlib.suppress(TvmopsError):
                if kernel := winner.adapted(problem):
                    self.load(kernel, problem)


def add_kernel(dtype: str, device: Device) -> Candidate:
    return schedules.defaults(_vector_add(dtype), device)[0]


def _vector_add(dtype: str) -> Problem:
    size = 1 << 31  # so that its offsets have 64 bits
    return ADD.workload(((size,), (size,)), dtype).problem


@functools.cache
def warn_once(message: str) -> None:
    warnings.warn(message, RuntimeWarning, stacklevel=2)
