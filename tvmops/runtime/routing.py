"""From the work that a call asks for to loaded kernels, counters and a native route."""

from __future__ import annotations

import contextlib
import functools
import os
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, NamedTuple

from tvmops import schedules
from tvmops.device import Device
from tvmops.errors import TvmopsError
from tvmops.ops import OPERATORS
from tvmops.records import Settings
from tvmops.runtime import counters, modes, policy, table
from tvmops.runtime.policy import Caller, Choice
from tvmops.schedules.family import Candidate
from tvmops.workload import ITEM_BYTES, Options, Workload

if TYPE_CHECKING:
    from tvmops.runtime.launch import Launch

_FIRST_PROCESS = os.getpid()
_DETOUR = "the kernel would need a copy: an array is misaligned, shared, added to, or oneDNN's"


class Problem(NamedTuple):
    """One kernel's part of a framework's operator."""

    workload: Workload  # by which the logs decide, and calls are counted
    arrays: Mapping[str, int]  # the position of each operand among the call's arrays
    options: Options = {}  # for the kernel's scalars
    variant: Workload | None = None  # what the kernel computes, if the arrays are in another form
    opponent: str = ""
    obstacle: str = ""  # why the logs' verdict does not hold for this call
    output: int = table.SCRATCH  # that is left to the framework, if others may not be


@dataclass
class Lowered:
    """A call of a framework's operator."""

    #: Kernels serve all of a group's problems or none, and the framework the rest.
    groups: Sequence[Sequence[Problem]]
    has_operator: bool = True
    results: Sequence[table.Layout | None] = ()
    copies: Mapping[int, table.Layout] = field(default_factory=dict)


@dataclass(frozen=True)
class Router:
    device: Device
    caller: Caller
    mode: modes.Mode

    @property
    def may_fall_back(self) -> bool:
        return self.mode.name == "auto" and self.caller.has_operator

    def route(self, lowered: Lowered, may_accumulate: bool) -> table.Route:
        steps, fallbacks = [], list[tuple[counters.Counter, int]]()
        for group in lowered.groups:
            choices = list(map(self._choose, group))
            if all(choice.candidate for choice in choices):
                try:
                    steps += [self._step(*each) for each in zip(group, choices, strict=True)]
                    continue
                except TvmopsError as error:
                    if self.mode.name == "tuned":
                        raise
                    choices = [Choice(None, str(error))] * len(group)
            fallbacks += map(self._fallback, group, choices)
        if not steps:
            return falling_back(*fallbacks)

        route = table.Route()
        for step in steps:
            route.add_step(*step, may_copy=not self.may_fall_back)
        for fallback in fallbacks:
            route.add_fallback(*fallback)
        for position, layout in lowered.copies.items():
            route.add_copy(position, layout)
        for result in lowered.results:
            route.add_result(result)
        if may_accumulate and not self.may_fall_back:
            route.set_add(self.load_add(lowered.groups[0][0].workload.dtype))
        return route

    def load(self, kernel: Candidate, workload: Workload, options: Options) -> Launch:
        from tvmops.runtime.launch import Launch  # a third of `import tvmops`, if it were there

        wanted = self.caller.settings.threads
        threads = wanted if os.getpid() == _FIRST_PROCESS else min(wanted, 1)
        if self.may_fall_back and threads != wanted:
            raise TvmopsError("a forked child runs kernels on one thread, unlike the record")
        try:
            return Launch(kernel, workload, threads, options)
        except TvmopsError as error:
            if self.mode.name == "auto":
                warn_once(f"tvmops falls back: {error}")
            raise

    def load_add(self, dtype: str) -> Launch:
        """For outputs that accumulate. It serves any size."""
        return self.load(add_kernel(dtype, self.device), _vector_add(dtype), {})

    def load_for_graphs(self, workload: Workload, variant: Workload | None = None) -> None:
        """Warm-up loads a graph's winner. Not a predicted one, which few programs would use."""
        capturing = replace(self.caller, capturing=True)
        if self.may_fall_back and (kernel := policy.winner(workload, self.device, capturing)):
            with contextlib.suppress(TvmopsError):
                kernel = adapt(kernel, variant) if variant else kernel
                if kernel:
                    self.load(kernel, variant or workload, {})

    def counter(self, subject: str, choice: Choice, wanted: Workload | None) -> counters.Counter:
        is_wanted = wanted and counters.is_recording
        is_tunable = is_wanted and wanted and not OPERATORS[wanted.operator].why_untunable(wanted)
        outcome = counters.Outcome(
            subject,
            "tuned" if choice.candidate else "fallback",
            choice.reason,
            self.caller.framework,
            self.device.kind,
            self.caller.settings.threads,
            bool(choice.advice),
            (str(wanted),) if is_tunable else (),
        )
        return counters.of(outcome)

    def _choose(self, problem: Problem) -> Choice:
        workload, caller = problem.workload, self.caller
        if workload.dtype not in ITEM_BYTES:
            return Choice(None, f"there are no kernels for {workload.dtype}")
        if problem.obstacle and (self.may_fall_back or self.mode.name == "fallback"):
            return Choice(None, problem.obstacle)
        if problem.opponent:
            threads, precision = caller.settings.threads, caller.settings.precision
            caller = replace(caller, settings=Settings(threads, precision, problem.opponent))
        try:
            choice = policy.choose(workload, self.device, caller, self.mode)
        except TvmopsError as error:  # no kernel takes it
            return Choice(None, str(error))
        if caller.has_graphs and not caller.capturing:
            self.load_for_graphs(workload, problem.variant)
        if not (choice.candidate and problem.variant):
            return choice
        kernel = adapt(choice.candidate, problem.variant)
        if not (kernel or self.may_fall_back):
            kernel = next(iter(schedules.defaults(problem.variant, self.device)), None)
        return (
            replace(choice, candidate=kernel)
            if kernel
            else Choice(None, "its kernel cannot take the arrays in this form")
        )

    def _step(
        self, problem: Problem, choice: Choice
    ) -> tuple[Launch, list[int], counters.Counter, counters.Counter]:
        assert choice.candidate
        workload = problem.workload
        launch = self.load(choice.candidate, problem.variant or workload, problem.options)
        operands = (*launch.inputs, *launch.outputs)
        arrays = [problem.arrays.get(each.name, table.SCRATCH) for each in operands]
        subject = self.mode.subjects.get(workload) or str(workload)
        detours = self.counter(subject, Choice(None, _DETOUR), None)
        return launch, arrays, self.counter(subject, choice, workload), detours

    def _fallback(self, problem: Problem, choice: Choice) -> tuple[counters.Counter, int]:
        workload = problem.workload
        if choice.candidate:
            choice = Choice(None, "another part of the operator has no kernel that wins")
        subject = self.mode.subjects.get(workload) or str(workload)
        is_hopeless = problem.obstacle or workload.dtype not in ITEM_BYTES
        return self.counter(subject, choice, None if is_hopeless else workload), problem.output


def adapt(kernel: Candidate, variant: Workload) -> Candidate | None:
    return kernel.family.candidate(kernel.config, variant, kernel.device)


def add_kernel(dtype: str, device: Device) -> Candidate:
    return schedules.defaults(_vector_add(dtype), device)[0]


def _vector_add(dtype: str) -> Workload:
    size = 1 << 31  # so that its offsets have 64 bits
    return Workload("add", ((size,), (size,)), dtype)


@functools.lru_cache(1024)  # past the counters' limit, all calls share one
def falling_back(*parts: tuple[counters.Counter, int]) -> table.Route:
    route = table.Route()
    for counter, output in parts:
        route.add_fallback(counter, output)
    return route


def passing_through(subject: str, reason: str) -> table.Route:
    """For a call that has no workload. Without a reason, it is not counted."""
    if not reason:
        return falling_back()
    return falling_back((counters.of(counters.Outcome(subject, "fallback", reason)), table.SCRATCH))


@functools.cache
def warn_once(message: str) -> None:
    warnings.warn(message, RuntimeWarning, stacklevel=2)
