"""The configs that a search begins with: those that won before, here or elsewhere."""

import functools
import itertools
import math
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import replace

import msgspec

from tvmops import folders
from tvmops.device import Device
from tvmops.ir.problem import UNFUSED
from tvmops.logs import log, parsing
from tvmops.logs.records import KernelName, Record
from tvmops.ops import BUILT_IN
from tvmops.ops.operator import Workload
from tvmops.runtime import policy, prediction
from tvmops.schedules.family import Candidate

_REACH = 2.0  # in the doublings of prediction
_MOST_READ = 4000  # of the latest workloads, when looking for neighbours


class StartingPoint(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """The best of an architecture's kernels on another GPU, whose times would mean nothing."""

    workload: str
    family: str
    config: dict[str, int | str]


def starting_points() -> list[StartingPoint]:
    decoder = msgspec.json.Decoder(StartingPoint)
    paths = sorted(folders.SHIPPED_LOGS.glob("starting_points/*.jsonl"))
    return [each for path in paths for each in decoder.decode_lines(path.read_bytes())]


class Seeds:
    def __init__(self, records: Sequence[Record], device: Device) -> None:
        self._device, self._winners = device, log.winners_in(records)
        self._starting_points = {each.workload: each for each in starting_points()}

    @property
    def workloads(self) -> list[str]:
        """All that have a config, on whatever device."""
        return list(self._winners | self._starting_points)

    def has(self, workload: Workload) -> bool:
        """Whether it has a config for this kind of device, even one that this one cannot run."""
        won = self._winners.get(str(workload), ())
        is_logged = any(each.is_of(workload) and each.is_for(self._device.kind) for each in won)
        return is_logged or bool(self.of(workload, workload))

    def of(self, source: Workload, workload: Workload) -> list[Candidate]:
        """The source's configs that can run the workload: this device's, then the latest."""
        won = [each for each in self._winners.get(str(source), ()) if each.is_of(source)]
        named: list[KernelName] = [*sorted(won, key=lambda each: each.device != self._device.name)]
        if start := self._starting_points.get(str(source)):
            named.append(start)
        found = (policy.candidate_of(each, workload, self._device) for each in named)
        return list(dict.fromkeys(filter(None, found)))

    def of_neighbours(self, workload: Workload) -> Iterator[Candidate]:
        """The best config of each workload with the same core in similar sizes, nearest first."""
        if workload.operator.is_custom:
            return
        here = prediction.position_of(workload)
        alike = (each for each in self._by_core.get(_core(workload), ()) if each != workload)
        distances = {each: math.dist(here, prediction.position_of(each)) for each in alike}
        for each in sorted(distances, key=distances.__getitem__):
            if distances[each] <= _REACH:
                yield from self.of(each, workload)[:1]

    @functools.cached_property
    def _by_core(self) -> dict[Hashable, list[Workload]]:
        ours = (
            text
            for text, (latest, *_) in self._winners.items()
            if latest.is_for(self._device.kind) and not latest.definition
        )
        found = defaultdict(list)
        for text in dict.fromkeys([*itertools.islice(ours, _MOST_READ), *self._starting_points]):
            if not (workload := parsing.parse_workload(text, BUILT_IN)).why_untunable:
                found[_core(workload)].append(workload)
        return found


def _core(workload: Workload) -> Hashable:
    """Neither the epilogue nor the kind of half precision changes which tiles are fast."""
    dtype = workload.dtype.replace("bfloat16", "float16")
    return replace(workload.problem, fusion=UNFUSED, dtype=dtype).unsized
