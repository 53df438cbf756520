"""From the work that a call asks for to loaded kernels, counters and a native route."""

from __future__ import annotations

import functools
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, NamedTuple

from msgspec.structs import replace as replace_settings

from tvmops import schedules
from tvmops.errors import TvmopsError
from tvmops.ir.gemm import Contraction
from tvmops.ir.problem import Problem
from tvmops.ir.tensor import ITEM_BYTES
from tvmops.ops.operator import Workload
from tvmops.ops.options import Options
from tvmops.runtime import counters, policy, table
from tvmops.runtime.loading import Loader
from tvmops.runtime.policy import Caller, Choice

if TYPE_CHECKING:
    from tvmops.runtime.launch import Launch

_DETOUR = "the kernel would need a copy: an array is misaligned, shared, added to, or oneDNN's"


class KernelCall(NamedTuple):
    """One kernel's part of a framework's operator."""

    workload: Workload  # by which the logs decide, and calls are counted
    arrays: Mapping[str, int]  # the position of each operand among the call's arrays
    options: Options | None = None  # for the kernel's scalars
    variant: Problem | None = None  # what the kernel computes, if the arrays are in another form
    opponent: str = ""
    obstacle: str = ""  # why the logs' verdict does not hold for this call
    output: int = table.SCRATCH  # that is left to the framework, if others may not be
    tf32: bool = False  # whether the framework would round float32 so, on a GPU that can
    follows_precision: bool = True  # whether the operator's setting bears on this part of it

    @property
    def problem(self) -> Problem:
        return self.workload.called_with(self.options, self.variant)

    def in_precision_of(self, other: Workload) -> KernelCall:
        workload = replace(self.workload, tf32=other.tf32)
        return self._replace(workload=workload, variant=_in_precision_of(other, self.variant))


@dataclass
class Lowered:
    """A call of a framework's operator."""

    #: Kernels serve all of a group's calls or none, and the framework the rest.
    groups: Sequence[Sequence[KernelCall]]
    has_operator: bool = True
    results: Sequence[table.Layout | None] = ()
    copies: Mapping[int, table.Layout] = field(default_factory=dict)


def without_precision(caller: Caller) -> Caller:
    """As for a tf32 workload, whose word says all about the precision in which it was compared."""
    return replace(caller, settings=replace_settings(caller.settings, precision=""))


class Router(Loader):
    def asked_for(self, workload: Workload, framework_uses_tf32: bool) -> Workload:
        """In TF32 where the framework's own operator would be."""
        may_round = framework_uses_tf32 and self.mode.tf32 is not False and self.device.has_tf32
        is_switched_off = os.environ.get("NVIDIA_TF32_OVERRIDE") == "0"  # in all their libraries
        if not may_round or is_switched_off or workload.why_no_tf32:
            return workload
        return workload.in_tf32()

    def choose(
        self, workload: Workload, opponent: str = "", variant: Problem | None = None
    ) -> tuple[Workload, Choice]:
        """With the workload whose record decided: a float32 kernel that wins may serve for TF32."""
        caller = self.caller
        if opponent:
            caller = replace(caller, settings=replace_settings(caller.settings, opponent=opponent))
        caller = without_precision(caller) if workload.tf32 else caller
        choice = policy.choose(workload, self.device, caller, self.mode)
        if counters.is_recording:
            choice = replace(choice, caller=caller)
        loader = replace(self, caller=without_precision(self.caller)) if workload.tf32 else self
        loader.load_for_graphs(workload, _in_precision_of(workload, variant))
        if workload.tf32 and not choice.candidate:
            exact, own = self.choose(replace(workload, tf32=False), opponent, variant)
            if own.candidate:
                return exact, own
        return workload, choice

    def route(self, lowered: Lowered, may_accumulate: bool) -> table.Route:
        steps, fallbacks = [], list[tuple[counters.Counter, int]]()
        for group in lowered.groups:
            calls, choices = zip(*map(self.decide, group), strict=True)
            if all(choice.candidate for choice in choices):
                try:
                    steps += [self.step(*each) for each in zip(calls, choices, strict=True)]
                    continue
                except TvmopsError as error:
                    if self.mode.name == "tuned":
                        raise
                    choices = (Choice(None, str(error)),) * len(group)
            is_hopeless = any(map(_is_hopeless, calls))
            fallbacks += (
                self._fallback(call, choice, is_hopeless)
                for call, choice in zip(calls, choices, strict=True)
            )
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
            route.set_adds(self.load_adds(each for step in steps for each in step[0].outputs))
        return route

    def counter(
        self, subject: str, choice: Choice, wanted: KernelCall | None, replaces: str = ""
    ) -> counters.Counter:
        """`wanted` is the call, unless tuning could not speed it up."""
        is_untuned = choice.is_default or (choice.advice and not choice.times)
        outcome = counters.Outcome(
            subject,
            "tuned" if choice.candidate else "fallback",
            choice.brief or choice.reason,
            choice.times,
            choice.is_default,
            bool(wanted and is_untuned),
            self._wanted(wanted, choice) if wanted and counters.is_recording else None,
            replaces,
        )
        return counters.of(outcome)

    def _wanted(self, call: KernelCall, choice: Choice) -> counters.Wanted | None:
        workload, caller = call.workload, choice.caller or self.caller
        if workload.why_untunable or self.why_no_record_holds:
            return None
        module = workload.operator.module
        return counters.Wanted(str(workload), module, self.device, caller, call.variant)

    def decide(self, call: KernelCall) -> tuple[KernelCall, Choice]:
        """The call in the precision that was chosen, and its kernel."""
        if call.workload.dtype not in ITEM_BYTES:
            return call, Choice(None, f"there are no kernels for {call.workload.dtype}")
        if call.obstacle and (self.may_fall_back or self.mode.name == "fallback"):
            return call, Choice(None, call.obstacle)
        router = (
            self if call.follows_precision else replace(self, caller=without_precision(self.caller))
        )
        try:
            asked = self.asked_for(call.workload, call.tf32)
            workload, choice = router.choose(asked, call.opponent, call.variant)
        except TvmopsError as error:  # no kernel takes it
            return call, Choice(None, str(error))
        call = call.in_precision_of(workload)
        return call, self._adapt(choice, call.variant) if call.variant else choice

    def _adapt(self, choice: Choice, variant: Problem) -> Choice:
        if not choice.candidate:
            return choice
        kernel = choice.candidate.adapted(variant)
        if not (kernel or self.may_fall_back):
            kernel = next(iter(schedules.defaults(variant, self.device)), None)
        return (
            replace(choice, candidate=kernel)
            if kernel
            else Choice(None, "its kernel cannot take the arrays in this form")
        )

    def _subject(self, workload: Workload, choice: Choice) -> str:
        """A call counts as tf32 only when such a kernel serves it."""
        exact, subjects = replace(workload, tf32=False), self.mode.subjects
        own = str(workload if choice.candidate else exact)
        return subjects.get(workload) or subjects.get(exact) or own

    def step(
        self, call: KernelCall, choice: Choice
    ) -> tuple[Launch, list[int], counters.Counter, counters.Counter]:
        assert choice.candidate
        workload = call.workload
        launch = self.load(choice.candidate, call.problem)
        operands = (*launch.inputs, *launch.outputs)
        arrays = [call.arrays.get(each.name, table.SCRATCH) for each in operands]
        subject = self._subject(workload, choice)
        detours = self.counter(subject, Choice(None, _DETOUR), None)
        return launch, arrays, self.counter(subject, choice, call), detours

    def _fallback(
        self, call: KernelCall, choice: Choice, is_hopeless: bool
    ) -> tuple[counters.Counter, int]:
        workload = call.workload
        if choice.candidate:
            choice = Choice(None, "another part of the operator has no kernel that wins")
        subject = self._subject(workload, choice)
        return self.counter(subject, choice, None if is_hopeless else call), call.output


def _is_hopeless(call: KernelCall) -> bool:
    """Whether it would fall back after any tuning."""
    return bool(call.obstacle) or call.workload.dtype not in ITEM_BYTES


def _in_precision_of(workload: Workload, variant: Problem | None) -> Problem | None:
    return replace(variant, tf32=workload.tf32) if isinstance(variant, Contraction) else variant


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
