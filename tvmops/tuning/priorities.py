"""Which of many workloads a budget is spent on, and in which order."""

import math
from collections import Counter, defaultdict
from collections.abc import Hashable, Mapping, Sequence

from tvmops.device import Device
from tvmops.logs.records import Record
from tvmops.ops.operator import Workload
from tvmops.runtime import prediction

_RANGE_RADIUS = 0.75  # in the doublings of prediction
_LEAST_IN_RANGE = 4  # fewer are likely to be different layers, and not one whose length varies
_MINOR_SHARE = 0.03  # of all the cost, which the cheapest workloads have together


class Priorities:
    def __init__(
        self, calls: Mapping[Workload, int], device: Device, records: Sequence[Record]
    ) -> None:
        self._calls = calls
        #: If so, they are a program's. Otherwise they are a list, whose lines matter equally.
        self.are_counted = any(count > 1 for count in calls.values())
        self.costs = {
            each: count * prediction.rough_cost(each, device.kind) for each, count in calls.items()
        }
        self._last_won = {
            record.workload: rank
            for rank, record in enumerate(records)
            if record.kind == "winner" and not record.staleness(device)
        }

    def in_order(self, by_cost: bool = True) -> list[Workload]:
        """Those with no winner, by cost or as listed. Then those whose winner is oldest.

        A backward kernel is timed together with its forward one, which therefore comes before it.
        """

        def rank(workload: Workload) -> tuple[int, float]:
            return self._last_won.get(str(workload), -1), -self.costs[workload] * by_cost

        ranked = sorted(self.costs, key=rank)
        return list(dict.fromkeys(own for each in ranked for own in each.passes()))

    def minor(self) -> set[Workload]:
        """Those that a program spends next to no time in."""
        left, found = _MINOR_SHARE * sum(self.costs.values()), set()
        for workload in sorted(self.costs, key=self.costs.__getitem__) if self.are_counted else ():
            if (left := left - self.costs[workload]) < 0:
                break
            found.add(workload)
        return found - {each.forward() for each in self.costs if each not in found}

    def representatives(self) -> Counter[Workload]:
        """One workload of each range of similar ones, with the calls that the whole range is worth.

        Prediction serves the others.
        """
        chosen = Counter(self._calls)
        for first, *others in self._ranges() if self.are_counted else ():
            if 1 + len(others) >= _LEAST_IN_RANGE:
                worth = sum(self.costs[each] for each in others) / self.costs[first]
                chosen[first] += round(worth * self._calls[first])
                for each in others:
                    del chosen[each]
        return chosen

    def _ranges(self) -> list[list[Workload]]:
        """Each begins with its centre: one that has a winner already, or else the costliest."""

        def rank(workload: Workload) -> tuple[bool, float]:
            return str(workload) in self._last_won, self.costs[workload]

        by_kind = defaultdict[Hashable, dict[Sequence[float], list[Workload]]](dict)
        for workload in sorted(filter(self.costs.get, self.costs), key=rank, reverse=True):
            ranges, here = by_kind[prediction.kind_of(workload)], prediction.position_of(workload)
            nearest = min(ranges, key=lambda centre: math.dist(centre, here), default=here)
            centre = nearest if math.dist(nearest, here) <= _RANGE_RADIUS else here
            ranges.setdefault(centre, []).append(workload)
        return [each for ranges in by_kind.values() for each in ranges.values()]
