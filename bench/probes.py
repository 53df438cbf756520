"""The measurements of `tvmops bench`. Each runs in a worker."""

import functools
import timeit
from collections.abc import Iterable
from dataclasses import dataclass, replace

import numpy as np

from tvmops import api, frontends
from tvmops.bench.results import COPY_PEER, NCHW_PEER, Row
from tvmops.device import Device
from tvmops.frontends import dispatch
from tvmops.ops.elementwise import MUL
from tvmops.records import Race
from tvmops.runtime import modes, policy
from tvmops.schedules.family import Candidate
from tvmops.tuning import arena, testbed, timing
from tvmops.tuning.invocation import Invocation
from tvmops.workload import Workload

TINY = Workload("dot", ((8, 7), (7, 8)), "float32")
_OUR_COPY = "our copy"
_BURST = 200  # calls in one sample of an overhead


@dataclass(frozen=True)
class Extras:
    """What is timed besides dispatch, the tuned kernel and the framework's operator."""

    untuned: bool
    floor: bool
    peers: bool


def version(framework_name: str) -> str:
    return frontends.load(framework_name).version


def kernels(
    framework_name: str, workload: Workload, device: Device, extras: Extras
) -> list[Candidate]:
    """Those that `rows` will run, so that they can be built at once."""
    eager = arena.caller(framework_name, workload, device)
    chosen = (
        policy.choose(each, device, replace(eager, capturing=capturing), mode).candidate
        for each in workload.passes()
        for capturing in {False, device.kind == "cuda"}
        for mode in [modes.TUNED, modes.AUTO, *[modes.UNTUNED] * extras.untuned]
    )
    return list(filter(None, chosen))


def rows(
    framework_name: str, workload: Workload, device: Device, seconds: float, extras: Extras
) -> list[Row]:
    """One row for each clock. Every result is checked before it is timed."""
    ring = arena.Arena(framework_name, workload, device)
    contenders = {"dispatch": ring.ours(modes.AUTO), "tuned": ring.ours(modes.TUNED)}
    untuned = {"untuned": ring.ours(modes.UNTUNED)} if extras.untuned else {}
    for contender in (contenders | untuned).values():
        ring.error_of(contender)
    if not (lack := _lack(ring, workload)):
        contenders["framework"] = ring.native()
    peers = _floors(ring, workload) if extras.floor else {}
    if not lack:
        peers |= _peers(ring, workload, extras.peers)
    samples = ring.time(contenders | peers, seconds)
    # Apart, or the contender after it would find the chip cool.
    untuned_samples = ring.time(untuned, 0.1, min_rounds=1) if untuned else {}

    call = ring.invocation
    with modes.using(modes.AUTO):
        choose = dispatch.chooser(call.operator, call.arrays, call.options)
        overhead = timing.microseconds(timeit.repeat(choose, number=_BURST, repeat=25)) / _BURST

    eager, results = arena.caller(framework_name, workload, device), []
    for clock, times in samples.items():
        caller = replace(eager, capturing=clock == "kernel")
        auto, race = (
            None if lack else timing.race(times[ours], times["framework"])
            for ours in ("dispatch", "tuned")
        )
        results.append(
            Row(
                str(workload),
                clock,
                path=policy.choose(workload, device, caller, modes.AUTO).explanation().path,
                dispatch_us=timing.microseconds(times["dispatch"]),
                tuned_us=timing.microseconds(times["tuned"]),
                untuned_us=timing.microseconds(untuned_samples[clock]["untuned"])
                if untuned
                else None,
                framework_us=race.native_us if race else None,
                dispatch_speedup=auto.speedup if auto else None,
                tuned_speedup=race.speedup if race else None,
                noise=race.noise if race else None,
                overhead_us=round(overhead, 3),
                flops=sum(map(call.operator.flops, workload.passes())),
                bytes=sum(map(call.operator.bytes_moved, workload.passes())),
                peers=_races(times, peers),
                quartiles={name: timing.quartiles_us(times[name]) for name in contenders},
                lack=lack,
            )
        )
    return results


def kernel_us(workload: Workload, device: Device, caller: policy.Caller, seconds: float) -> float:
    """The tuned kernel with no framework, as the tuner times it."""
    total = 0.0
    for each in workload.passes():
        candidate = policy.choose(each, device, caller, modes.TUNED).candidate
        assert candidate
        testbed.prepare(each, device)
        total += testbed.play_off([candidate], caller.settings.threads, seconds)[0].kernel_us
    return round(total, 3)


def _lack(ring: arena.Arena, workload: Workload) -> str:
    if ring.has_operator:
        return "" if ring.agrees(ring.native()) else "wrong result"
    in_float32 = arena.caller(ring.framework.name, replace(workload, dtype="float32"), ring.device)
    return f"no {workload.dtype if in_float32.has_operator else workload.operator}"


def _races(times: dict[str, list[float]], peers: Iterable[str]) -> dict[str, Race]:
    """The floor is the faster of the two copies."""
    races = {name: timing.race(times["tuned"], times[name]) for name in peers}
    if ours := races.pop(_OUR_COPY, None):
        races[COPY_PEER] = min(races[COPY_PEER], ours, key=lambda race: race.speedup)
    return races


def _floors(ring: arena.Arena, workload: Workload) -> dict[str, arena.Contender]:
    """Element-wise passes, because in a CUDA graph the framework's own copy is no kernel."""
    framework, operator = ring.framework, ring.invocation.operator
    if not operator.is_memory_bound:
        return {}
    values = np.ones(sum(map(operator.bytes_moved, workload.passes())) // 8 + 1, "float32")
    sets = [(framework.from_numpy(values, ring.device),) * 2 for _ in ring.sets]
    square = framework.native(frontends.describe_call(MUL, sets[0], (), None)[1])
    in_tuned_mode = functools.partial(modes.using, modes.TUNED)
    return {
        COPY_PEER: arena.Contender(square, sets),
        _OUR_COPY: arena.Contender(api.copy, [pair[:1] for pair in sets], in_tuned_mode),
    }


def _peers(ring: arena.Arena, workload: Workload, with_tuners: bool) -> dict[str, arena.Contender]:
    """The framework's other ways to the same result."""
    peers = {}
    if workload.get("channels_last"):
        plain = workload.without("channels_last")
        nchw = Invocation(ring.framework, plain, ring.device, ring.example)
        peers[NCHW_PEER] = arena.Contender(nchw.native(), [nchw.new_arguments() for _ in ring.sets])
    for name, (function, setting) in ring.invocation.peers().items() if with_tuners else []:
        if ring.agrees(contender := arena.Contender(function, ring.sets, setting)):
            peers[name] = contender
    return peers
