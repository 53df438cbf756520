"""The measurements of `tvmops bench`. Each runs in a framework's worker."""

import functools
import statistics
import timeit
from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from tvmops import api, frameworks
from tvmops.bench.results import COPY_PEER, Row
from tvmops.device import Device
from tvmops.ops.dot import DOT
from tvmops.ops.elementwise import MUL
from tvmops.records import Race
from tvmops.runtime import dispatch, modes, policy
from tvmops.tuning import arena, timing
from tvmops.tuning.invocation import Invocation
from tvmops.workload import Workload

TINY = Workload("dot", ((8, 7), (7, 8)), "float32")
_OUR_COPY = "our copy"
_BURST = 200  # calls in one sample of an overhead


def version(framework_name: str) -> str:
    return frameworks.load(framework_name).version


def rows(
    framework_name: str, workload: Workload, device: Device, seconds: float, with_peers: bool
) -> list[Row]:
    """One row for each clock. Every result of ours is checked before it is timed."""
    ring = arena.Arena(framework_name, workload, device)
    contenders = {"auto": ring.ours(modes.AUTO), "tuned": ring.ours(modes.TUNED)}
    if ring.has_operator:
        contenders["native"] = ring.native()
    peers = _peers(ring, workload, with_peers)
    untuned = {"untuned": ring.ours(modes.UNTUNED)}
    for contender in [*contenders.values(), *untuned.values()]:
        ring.error_of(contender)
    samples = ring.time(contenders | peers, seconds)
    # Apart, or the contender after it would find the chip cool.
    untuned_samples = ring.time(untuned, 0.1, min_rounds=1)

    call = ring.invocation
    with modes.using(modes.AUTO):
        choose = functools.partial(
            dispatch.route_of, call.operator, call.arrays, call.options, None
        )
        overhead = timing.microseconds(timeit.repeat(choose, number=_BURST, repeat=25)) / _BURST

    eager, results = arena.caller(framework_name, workload, device), []
    for clock, times in samples.items():
        caller = replace(eager, capturing=clock == "kernel")
        auto, race = (
            timing.race(times[ours], times["native"]) if ring.has_operator else None
            for ours in ("auto", "tuned")
        )
        results.append(
            Row(
                str(workload),
                clock,
                path=policy.choose(workload, device, caller, modes.AUTO).explanation().path,
                dispatch_us=timing.microseconds(times["auto"]),
                tuned_us=timing.microseconds(times["tuned"]),
                untuned_us=timing.microseconds(untuned_samples[clock]["untuned"]),
                framework_us=race.native_us if race else None,
                dispatch_speedup=auto.speedup if auto else None,
                tuned_speedup=race.speedup if race else None,
                noise=race.noise if race else None,
                overhead_us=round(overhead, 3),
                flops=sum(map(call.operator.flops, workload.passes())),
                bytes=sum(map(call.operator.bytes_moved, workload.passes())),
                peers=_races(times, peers),
            )
        )
    return results


def _races(times: dict[str, list[float]], peers: Iterable[str]) -> dict[str, Race]:
    """The floor is the faster of the two copies."""
    races = {name: timing.race(times["tuned"], times[name]) for name in peers}
    if ours := races.pop(_OUR_COPY, None):
        races[COPY_PEER] = min(races[COPY_PEER], ours, key=lambda race: race.speedup)
    return races


def _peers(
    ring: arena.Arena, workload: Workload, with_compilers: bool
) -> dict[str, arena.Contender]:
    """What else the tuned kernel is measured against, in the same run."""
    framework, operator, peers = ring.framework, ring.invocation.operator, {}
    if operator.is_memory_bound:
        # An element-wise pass, because in a CUDA graph the framework's own copy is no kernel.
        values = np.ones(sum(map(operator.bytes_moved, workload.passes())) // 8 + 1, "float32")
        sets = [(framework.from_numpy(values, ring.device),) * 2 for _ in ring.sets]
        square = framework.native(frameworks.describe_call(MUL, sets[0], (), None)[1])
        peers[COPY_PEER] = arena.Contender(square, sets)
        peers[_OUR_COPY] = arena.Contender(api.copy, [pair[:1] for pair in sets], modes.TUNED)
    if ring.has_operator and workload.get("channels_last"):
        nchw = Invocation(framework, workload.without("channels_last"), ring.device, ring.example)
        peers["NCHW"] = arena.Contender(nchw.native(), [nchw.new_arguments() for _ in ring.sets])
    if with_compilers and (compiled := ring.invocation.compiled()):
        peers["compiled"] = arena.Contender(compiled, ring.sets)
    return peers


def fallback_overhead_us(framework_name: str, device: Device) -> float:
    """What going through tvmops adds to a call, seen on arrays small enough to show it."""
    framework = frameworks.load(framework_name)
    wait = framework.waiter(device) or (lambda: None)
    a, b = (framework.from_numpy(np.ones(shape, "float32"), device) for shape in TINY.shapes)
    native = framework.native(frameworks.describe_call(DOT, (a, b), (False, False), None)[1])

    def sampler(call: timing.Sampler) -> timing.Sampler:
        return lambda: timeit.timeit(call, setup=wait, number=_BURST) / _BURST

    contenders = {"ours": sampler(lambda: api.dot(a, b)), "native": sampler(lambda: native(a, b))}
    with modes.using(modes.AUTO):
        samples = timing.interleave(contenders, 1)
    pairs = zip(samples["ours"], samples["native"], strict=True)
    return round(statistics.median(ours - theirs for ours, theirs in pairs) * 1e6, 2)
