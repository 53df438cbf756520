"""The pass itself: from a graph to the groups whose kernels win."""

from collections import Counter
from collections.abc import Container
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from tvmops.fusion import chains, layout
from tvmops.fusion.choosing import Target
from tvmops.fusion.groups import Core, Group
from tvmops.fusion.patterns import PATTERNS, Matcher
from tvmops.ir.convolution import Convolution
from tvmops.ir.graph import Graph, Node, Value
from tvmops.ops.operator import Workload
from tvmops.runtime import modes
from tvmops.runtime.policy import Choice
from tvmops.runtime.routing import KernelCall


class Decision(NamedTuple):
    group: Group
    call: KernelCall  # the group's, in the precision that was chosen
    choice: Choice
    backward: "Decision | None" = None  # of the group's gradient

    @property
    def passes(self) -> list["Decision"]:
        return [self, self.backward] if self.backward else [self]


@dataclass
class Plan:
    taken: list[Decision] = field(default_factory=list)
    #: The first refusal round each node that no group as large has taken.
    refused: dict[Node, Decision] = field(default_factory=dict)
    #: The framework's own nodes that are to run channels-last.
    channels_last: set[Node] = field(default_factory=set)
    #: What has no comparison of its own on record, with its number of groups.
    unmeasured: Counter[Workload] = field(default_factory=Counter)

    @property
    def groups(self) -> list[Group]:
        return [each.group for each in self.taken]


def plan(graph: Graph, target: Target, mode: modes.Mode, expects_wins: bool = False) -> Plan:
    """With `expects_wins`, what is unmeasured is taken, to see what is worth measuring."""

    def with_layout(seeds: Container[Node]) -> Plan:
        return _match(graph, target, mode, expects_wins, layout.propagated(graph, seeds))

    seeds = layout.convolutions(graph)
    found = with_layout(seeds)
    if target.compiler or not seeds:  # a compiler would run the convolutions channels-last too
        return found
    if (winners := seeds & {each.core for each in found.groups}) != seeds:
        found = with_layout(winners)
    pays = layout.saves_transposes(graph, found.groups, found.channels_last)
    return found if pays else with_layout(())


def is_unmeasured(call: KernelCall, choice: Choice) -> bool:
    return choice.speedup is None and not call.obstacle


def with_operands_in_place(decision: Decision, channels_last: Container[Node] = ()) -> Decision:
    """Some channels-last kernels read NCHW operands, which saves a transpose at every call."""
    group, call, choice, _ = decision
    if not (choice.candidate and group.channels_last and isinstance(call.problem, Convolution)):
        return decision
    positions = {name: call.arrays[name] for name in choice.candidate.family.takes_in_nchw}
    in_nchw = {
        name: position
        for name, position in positions.items()
        if _is_in_nchw(group.inputs[position], channels_last)
    }
    # An image that is saved for the backward pass, say, is transposed all the same.
    if "x" in in_nchw and group.inputs[in_nchw["x"]].users.difference(group.nodes):
        del in_nchw["x"]
    variant = replace(call.problem, in_nchw=tuple(in_nchw))
    if not (kernel := in_nchw and choice.candidate.adapted(variant)):
        return decision
    group = replace(group, images=group.images.difference(in_nchw.values()))
    return Decision(group, call._replace(variant=variant), replace(choice, candidate=kernel))


def _is_in_nchw(value: Value, channels_last: Container[Node]) -> bool:
    is_produced_so = value.order == "contiguous" and value.producer not in channels_last
    return value.has_two_formats and is_produced_so


def _match(
    graph: Graph, target: Target, mode: modes.Mode, expects_wins: bool, channels_last: set[Node]
) -> Plan:
    found, matcher = Plan(), Matcher(graph.needs_gradients)
    for pattern in PATTERNS:
        for node in graph.nodes:
            group = matcher.match(pattern, node, node in channels_last)
            if group is None:
                continue
            decision = _decide(group, target, mode, matcher)
            decision = with_operands_in_place(decision, channels_last)
            new = [
                own.call.workload for own in decision.passes if is_unmeasured(own.call, own.choice)
            ]
            found.unmeasured.update(new)
            if all(
                own.choice.candidate or (expects_wins and own.call.workload in new)
                for own in decision.passes
            ):
                matcher.take(group)
                found.taken.append(decision)
            elif not any(each in found.refused for each in group.nodes):
                found.refused |= dict.fromkeys(group.nodes, decision)
    sizes = {node: len(group.nodes) for group in found.groups for node in group.nodes}
    found.refused = {
        node: decision
        for node, decision in found.refused.items()
        if node is decision.group.anchor and sizes.get(node, 0) < len(decision.group.nodes)
    }
    own = channels_last - matcher.fused
    found.channels_last = {each for each in own if target.compiler or not isinstance(each, Core)}
    return found


def _decide(group: Group, target: Target, mode: modes.Mode, matcher: Matcher) -> Decision:
    call = group.call
    neighbours = (each for each in chains.beside(group.nodes) if each not in matcher.fused)
    splits = any(each.is_fused_anyway for each in neighbours)
    if target.compiler and splits and call.workload.problem.is_memory_bound:
        call = call._replace(obstacle=f"{target.compiler} fuses it with more than a kernel can")
    decision = Decision(group, *target.decide(call, mode))
    if not group.gradient:
        return decision
    backward = Decision(group, *target.decide(group.gradient, mode))
    if decision.choice.candidate and not backward.choice.candidate:
        refusal = replace(
            decision.choice, candidate=None, reason="its backward kernel does not win"
        )
        decision = decision._replace(choice=refusal)
    return decision._replace(backward=backward)
