"""Whether a kernel that won on neighbouring workloads will win on one that nobody tuned."""

import contextlib
import itertools
import math
from collections import defaultdict
from collections.abc import Collection, Hashable, Sequence
from typing import NamedTuple

from tvmops.errors import InputError, TvmopsError
from tvmops.ir.problem import Opaque, Problem
from tvmops.ir.tensor import ITEM_BYTES
from tvmops.logs import parsing
from tvmops.ops.operator import Operator, Workload
from tvmops.schedules.family import Candidate

_MOST_CONSULTED = 1000  # logged workloads of one operator and dtype
_MOST_NEIGHBOURS = 100

# Distances are Euclidean, in doublings of the problem's extents.
_REACH = 2.5  # of any record
_WITNESS_RANGE = 0.75  # beyond the nearest record, within which all must agree
_MOST_DONORS = 3
_MARGIN, _MARGIN_PER_DOUBLING = 1.03, 0.04
_FLOPS_PER_BYTE = {"cuda": 200, "cpu": 10}  # that take about as long


class Times(NamedTuple):
    """Of one call."""

    kernel_us: float
    framework_us: float


class Evidence(NamedTuple):
    """A neighbour's comparison, in the caller's timing mode."""

    distance: float
    workload: Workload
    kernel: Candidate
    speedup: float
    loss: str  # why it falls back, in a few words, or empty if the kernel won
    times: Times


class Prediction(NamedTuple):
    kernel: Candidate | None
    reason: str
    times: Times  # of the neighbour that decided, scaled to this size
    loss: str = ""  # that neighbour's


#: By what a prediction needs to be equal, each workload after its position.
_Kinds = dict[Hashable, list[tuple[Sequence[float], Workload]]]


class Neighbourhood:
    """The logged workloads, the highest in rank first. Each is read only when it may matter."""

    def __init__(self, logged: Collection[tuple[str, str]]) -> None:
        """Each is a workload's text and its operator's fingerprint."""
        self._logged = logged
        self._read: dict[tuple[Operator, str], _Kinds] = {}

    def around(self, workload: Workload) -> list[tuple[float, Workload]]:
        """The others within reach, each after its distance, the nearest first."""
        key = workload.operator, workload.dtype
        if key not in self._read:
            self._read[key] = self._kinds_of(*key)
        if not (self._read[key] and _has_kernels(workload)):
            return []
        here, alike = position_of(workload), self._read[key].get(kind_of(workload), ())
        apart = ((math.dist(here, there), each) for there, each in alike)
        near = [pair for pair in apart if pair[0] <= _REACH and pair[1] != workload]
        return sorted(near, key=lambda pair: pair[0])[:_MOST_NEIGHBOURS]

    def _kinds_of(self, operator: Operator, dtype: str) -> _Kinds:
        start, word, kinds = f"{operator.name} ", f" {dtype}", defaultdict(list)
        texts = (
            text
            for text, fingerprint in self._logged
            if text.startswith(start) and word in text and fingerprint == operator.fingerprint
        )
        for text in itertools.islice(texts, _MOST_CONSULTED):
            with contextlib.suppress(InputError):  # `tvmops logs check` names it
                workload = parsing.parse_workload(text, {operator.name: operator})
                if _has_kernels(workload):
                    kinds[kind_of(workload)].append((position_of(workload), workload))
        return kinds


def predict(workload: Workload, evidence: Sequence[Evidence]) -> Prediction:
    """`evidence` has the nearest first."""
    witnesses = [
        each for each in evidence if each.distance <= evidence[0].distance + _WITNESS_RANGE
    ]
    if loser := next((each for each in witnesses if each.loss), None):
        reason = f"its neighbour {_cite(loser)} falls back: {loser.loss}"
        return Prediction(None, reason, _scaled(loser, workload), loser.loss)
    able = (_as_donor(each, workload.problem) for each in evidence if not each.loss)
    donors = list(itertools.islice(filter(None, able), _MOST_DONORS))
    if not donors:
        return Prediction(None, "no neighbour's kernel can run it", _scaled(evidence[0], workload))

    floor = min(each.speedup for each in witnesses)

    def clearance(donor: Evidence) -> float:
        expected = min(floor, donor.speedup) * _fit(donor, workload)
        return expected - _MARGIN - _MARGIN_PER_DOUBLING * donor.distance

    best, donor = max(((clearance(each), each) for each in donors), key=lambda pair: pair[0])
    if best <= 0:
        reason = f"the win on its neighbour {_cite(donor)} is too small to carry"
        return Prediction(None, reason, _scaled(donor, workload))
    sources = ", ".join(map(_cite, dict.fromkeys([donor, *witnesses[:3]])))
    return Prediction(donor.kernel, f"predicted from {sources}", _scaled(donor, workload))


def _as_donor(evidence: Evidence, problem: Problem) -> Evidence | None:
    """With a kernel for the problem. Lengths vary without end, so they get no new binary."""
    kernel = evidence.kernel
    if kernel.serves(problem):
        return evidence
    adapted = kernel.family.fixes_channels and kernel.adapted(problem)
    return evidence._replace(kernel=adapted) if adapted else None


def rough_cost(workload: Workload, kind: str) -> float:
    """In bytes that take as long to move. Zero for what cannot be tuned."""
    try:
        if not workload.why_untunable:
            return workload.problem.bytes_moved + workload.problem.flops / _FLOPS_PER_BYTE[kind]
    except TvmopsError:  # a user's definition fails, which tuning it will say
        pass
    return 0


def _scaled(evidence: Evidence, workload: Workload) -> Times:
    kind = evidence.kernel.device.kind
    factor = rough_cost(workload, kind) / rough_cost(evidence.workload, kind)
    return Times(*(factor * each for each in evidence.times))


def _fit(donor: Evidence, workload: Workload) -> float:
    """How much of its speed a kernel keeps on sizes that fill its tiles less well."""
    there, here = (
        donor.kernel.features(each.problem).get("useful_share", 1)
        for each in (donor.workload, workload)
    )
    # Idle threads leave their share of the memory's speed to the others.
    exponent = 0.5 if workload.problem.is_memory_bound else 1
    return float(min(1, here / there) ** exponent)


def _cite(evidence: Evidence) -> str:
    return f"'{evidence.workload}' ({evidence.speedup:.2f}x)"


def kind_of(workload: Workload) -> Hashable:
    """The unsized problem holds the dtype, the options and the fusion."""
    problem = _as_tuned(workload)
    aligned = (run * ITEM_BYTES[workload.dtype] % 16 == 0 for run in problem.runs)
    return problem.unsized, workload.is_backward, *aligned


def position_of(workload: Workload) -> Sequence[float]:
    return tuple(map(math.log2, _as_tuned(workload).extents))


def _has_kernels(workload: Workload) -> bool:
    try:
        return not workload.why_untunable and bool(_as_tuned(workload))
    except TvmopsError:  # a user's definition refuses these shapes, which its fallback may take
        return False


def _as_tuned(workload: Workload) -> Problem:
    problem = workload.problem
    return (isinstance(problem, Opaque) and problem.lowered) or problem
