"""The measurements of `tvmops bench`. Each runs in a framework's worker."""

import functools
import statistics
import timeit
from dataclasses import replace

from tvmops import api, frameworks
from tvmops.bench.results import Row
from tvmops.device import Device
from tvmops.ops.dot import DOT
from tvmops.runtime import dispatch, modes, policy
from tvmops.tuning import arena, timing
from tvmops.workload import Workload

_TINY = Workload("dot", ((8, 7), (7, 8)), "float32")
_BURST = 200  # calls in one sample of an overhead


def version(framework_name: str) -> str:
    return frameworks.load(framework_name).version


def rows(framework_name: str, workload: Workload, device: Device, seconds: float) -> list[Row]:
    """One row for each clock. Every contender's result is checked before it is timed."""
    ring = arena.Arena(framework_name, workload, device)
    contenders: dict[str, arena.Contender] = {"auto": modes.AUTO, "tuned": modes.TUNED}
    if ring.has_operator:
        contenders["native"] = None
    for contender in [*contenders.values(), modes.UNTUNED]:
        ring.error_of(contender)
    samples = ring.time(contenders, seconds)
    # Apart, or the contender after it would find the chip cool.
    untuned = ring.time({"untuned": modes.UNTUNED}, 0.1, min_rounds=1)

    with modes.using(modes.AUTO):
        eager_path = ring.explain().path
        choose = functools.partial(dispatch.runner, ring.operator, ring.arrays, ring.options, None)
        overhead = timing.microseconds(timeit.repeat(choose, number=_BURST, repeat=25)) / _BURST
    capturing = replace(arena.caller(framework_name, workload, device), capturing=True)
    graph_path = policy.choose(workload, device, capturing, modes.AUTO).explanation().path

    results = []
    for clock, times in samples.items():
        auto, race = (
            timing.race(times[ours], times["native"]) if ring.has_operator else None
            for ours in ("auto", "tuned")
        )
        results.append(
            Row(
                str(workload),
                clock,
                path=graph_path if clock == "kernel" else eager_path,
                dispatch_us=timing.microseconds(times["auto"]),
                tuned_us=timing.microseconds(times["tuned"]),
                untuned_us=timing.microseconds(untuned[clock]["untuned"]),
                framework_us=race.native_us if race else None,
                dispatch_speedup=auto.speedup if auto else None,
                tuned_speedup=race.speedup if race else None,
                noise=race.noise if race else None,
                overhead_us=round(overhead, 3),
                flops=ring.operator.flops(workload),
            )
        )
    return results


def fallback_overhead_us(framework_name: str, device: Device) -> float:
    """What going through tvmops adds to a call, seen on arrays small enough to show it."""
    framework = frameworks.load(framework_name)
    wait = framework.waiter(device) or (lambda: None)
    a, b = (framework.from_numpy(each, device) for each in DOT.example(_TINY).inputs)
    native = framework.native(frameworks.describe_call(DOT, (a, b), (False, False), None)[1])

    def sampler(call: timing.Sampler) -> timing.Sampler:
        return lambda: timeit.timeit(call, setup=wait, number=_BURST) / _BURST

    contenders = {"ours": sampler(lambda: api.dot(a, b)), "native": sampler(lambda: native(a, b))}
    with modes.using(modes.AUTO):
        samples = timing.interleave(contenders, 1)
    pairs = zip(samples["ours"], samples["native"], strict=True)
    return round(statistics.median(ours - theirs for ours, theirs in pairs) * 1e6, 2)
