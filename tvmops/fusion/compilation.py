"""All the graphs of one compiled model: measuring for them, building for them, and the report."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Protocol

from tvmops.compiler.builders import build_missing
from tvmops.errors import TvmopsError
from tvmops.fusion.choosing import Target
from tvmops.fusion.planning import Plan, is_unmeasured, plan
from tvmops.fusion.report import FusionExplanation, Report
from tvmops.ir.graph import Graph
from tvmops.ops.operator import Workload
from tvmops.runtime import counters, loading, modes
from tvmops.runtime.policy import Choice
from tvmops.runtime.routing import KernelCall

#: The second is for what takes the place of the fusions that lost in the first.
_MEASURING_ROUNDS = 2


class Measure(Protocol):
    def __call__(self, workloads: Counter[Workload], target: Target) -> bool:
        """Tune as many as the budget reaches, and log them. False if it reached none."""


@dataclass
class Compilation:
    measure: Measure | None = None  # None only reads the logs
    #: By a workload, the operators that it stands for, and what was chosen.
    _counts: Counter[tuple[str, tuple[str, ...], Choice]] = field(default_factory=Counter)
    _tried: set[Workload] = field(default_factory=set)
    _missed: list[counters.Counter] = field(default_factory=list)

    def plan(self, graph: Graph, target: Target, mode: modes.Mode) -> Plan:
        """Its kernels are built."""
        for _ in range(_MEASURING_ROUNDS if self.measure and mode.name == "auto" else 0):
            if not self._measure(plan(graph, target, mode, expects_wins=True).unmeasured, target):
                break
        found = plan(graph, target, mode)
        if not _build((own.choice for each in found.taken for own in each.passes), mode):
            return Plan()
        decisions = [*(own for each in found.taken for own in each.passes), *found.refused.values()]
        for group, call, choice, _ in sorted(decisions, key=lambda own: own.group.anchor.position):
            self._note(tuple(node.name for node in group.nodes), call, choice)
        if counters.is_recording:
            self._missed += _missed(plan(graph, target, mode, expects_wins=True), target, mode)
        return found

    def take_missed(self) -> list[counters.Counter]:
        """Of the fusions that the latest plans lack a record for, while a program is recorded.

        No hook sees those as calls, so each run of the graph is to count one for each.
        """
        missed, self._missed = self._missed, []
        return missed

    def prepare(
        self, calls: Sequence[tuple[str, KernelCall]], target: Target, mode: modes.Mode
    ) -> bool:
        """For a graph that is left as it is, whose named operators make these calls of the hook.

        False if no kernel will serve any.
        """

        def decisions() -> list[tuple[KernelCall, Choice]]:
            return [target.router(call.workload, mode).decide(call) for _, call in calls]

        if mode.name == "auto":
            new = (call.workload for call, choice in decisions() if is_unmeasured(call, choice))
            self._measure(Counter(new), target)
        decided = decisions()
        for (name, _), (call, choice) in zip(calls, decided, strict=True):
            self._note((name,), call, choice)
        winners = [choice for _, choice in decided if choice.candidate]
        return bool(winners) and _build(winners, mode)

    def report(self) -> Report:
        return Report(
            FusionExplanation(**vars(choice.explanation()), workload=text, operators=names, count=n)
            for (text, names, choice), n in self._counts.items()
        )

    def _note(self, operators: tuple[str, ...], call: KernelCall, choice: Choice) -> None:
        """Without advice, since `tvmops tune` would not compare it with a compiler's code."""
        self._counts[str(call.workload), operators, replace(choice, advice=None)] += 1

    def _measure(self, unmeasured: Counter[Workload], target: Target) -> bool:
        """False if the logs have gained nothing."""
        new = Counter({each: n for each, n in unmeasured.items() if each not in self._tried})
        self._tried.update(new)
        return bool(new and self.measure and self.measure(new, target))


def _missed(hopeful: Plan, target: Target, mode: modes.Mode) -> Iterator[counters.Counter]:
    for group, call, choice, _ in (own for each in hopeful.taken for own in each.passes):
        if len(group.nodes) > 1 and not choice.candidate:
            core = next(iter(group.core.calls.values())) if group.core else call
            replaced = call.workload.core() if call.workload.is_backward else core.workload
            router = target.router(call.workload, mode)
            yield router.counter(str(call.workload), choice, call, str(replaced))


def _build(choices: Iterable[Choice], mode: modes.Mode) -> bool:
    """False if a kernel fails to build."""
    try:
        build_missing(each.candidate for each in choices if each.candidate)
    except TvmopsError as error:
        if mode.name == "tuned":
            raise
        loading.warn_once(f"tvmops fuses nothing: {error}")
        return False
    return True
