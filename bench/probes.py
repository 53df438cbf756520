"""The measurements of `tvmops bench`. Each runs in a worker."""

import functools
import time
import timeit
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

import numpy as np
from msgspec import UNSET

from tvmops import api, frontends
from tvmops.bench.results import COPY_PEER, NCHW_PEER, Row
from tvmops.device import Device
from tvmops.frontends import dispatch
from tvmops.frontends.call import Array
from tvmops.frontends.describing import describe_call
from tvmops.logs.records import Timing, TimingMode
from tvmops.ops.dot import DOT
from tvmops.ops.elementwise import MUL
from tvmops.ops.operator import Workload
from tvmops.runtime import modes, policy
from tvmops.schedules.family import Candidate
from tvmops.tuning import framework_benchmark, kernel_harness, timing
from tvmops.tuning.framework_benchmark import Contender, FrameworkBenchmark
from tvmops.tuning.invocation import Invocation

TINY = DOT.workload(((8, 7), (7, 8)), "float32")
SLOW_US = 100_000  # one such call shows an untuned schedule's time, and hides any framework's cost
_OUR_COPY = "our copy"
_BURST = 200  # calls in one sample of an overhead


@dataclass(frozen=True)
class Extras:
    """What is timed besides dispatch, the tuned kernel and the framework's operator."""

    untuned: bool
    yardsticks: bool  # a copy of as many bytes, and the framework on NCHW arrays
    peers: bool


def version(framework_name: str) -> str:
    return frontends.load(framework_name).version


def kernels(
    framework_name: str, workload: Workload, device: Device, extras: Extras
) -> list[Candidate]:
    """Those that `rows` will run, so that they can be built at once."""
    eager = framework_benchmark.caller(framework_name, workload, device)
    chosen = (
        policy.choose(each, device, replace(eager, capturing=capturing), mode).candidate
        for each in workload.passes()
        for capturing in {False, device.kind == "cuda"}
        for mode in [modes.TUNED, modes.AUTO, *[modes.UNTUNED] * extras.untuned]
    )
    found = list(filter(None, chosen))
    for each in workload.passes() if extras.untuned and device.kind == "cpu" else ():
        if untuned := policy.choose(each, device, eager, modes.UNTUNED).candidate:
            found += framework_benchmark.companions(framework_name, each, untuned)
    return found


def rows(
    framework_name: str, workload: Workload, device: Device, seconds: float, extras: Extras
) -> list[Row]:
    """One row for each timing mode. Every result is checked before it is timed."""
    benchmark = FrameworkBenchmark(framework_name, workload, device)
    contenders = {"dispatch": benchmark.ours(modes.AUTO), "tuned": benchmark.ours(modes.TUNED)}
    for contender in contenders.values():
        benchmark.error_of(contender)
    if not (lack := _lack(benchmark, workload)):
        contenders["framework"] = benchmark.native()
    peers = _floors(benchmark, workload) if extras.yardsticks else {}
    left_out: dict[str, str] = {}
    if benchmark.has_function and not lack:
        peers |= _in_nchw(benchmark, workload) if extras.yardsticks else {}
        peers |= _peers(benchmark, left_out) if extras.peers else {}
    samples = benchmark.time(contenders | peers, seconds)
    # Apart, or the contender after it would find the chip cool.
    untuned_us = _untuned_us(benchmark) if extras.untuned else {}

    call = benchmark.invocation
    with modes.using(modes.AUTO):
        choose = dispatch.chooser(call.operator, call.arrays, call.options)
        overhead = timing.microseconds(timeit.repeat(choose, number=_BURST, repeat=9)) / _BURST

    eager, results = framework_benchmark.caller(framework_name, workload, device), []
    for timing_mode, times in samples.items():
        caller = replace(eager, capturing=timing_mode == "kernel")
        choice = policy.choose(workload, device, caller, modes.AUTO)
        auto, timed = (
            None if lack else timing.compare(times[ours], times["framework"])
            for ours in ("dispatch", "tuned")
        )
        results.append(
            Row(
                str(workload),
                timing_mode,
                path=choice.explanation().path,
                dispatch_us=timing.microseconds(times["dispatch"]),
                tuned_us=timing.microseconds(times["tuned"]),
                untuned_us=untuned_us.get(timing_mode),
                framework_us=timed.native_us if timed else None,
                dispatch_speedup=auto.speedup if auto else None,
                tuned_speedup=timed.speedup if timed else None,
                noise=timed.noise if timed else None,
                overhead_us=round(overhead, 3),
                flops=sum(each.problem.flops for each in workload.passes()),
                bytes=_bytes_moved(workload),
                peers=_timings(times, peers),
                quartiles={name: timing.quartiles_us(times[name]) for name in contenders},
                lack=lack,
                reason=choice.brief or choice.reason,
                is_default=policy.choose(workload, device, caller, modes.TUNED).is_default,
                peers_left_out=left_out or UNSET,
            )
        )
    return results


def tuned_kernels(framework_name: str, workload: Workload, device: Device) -> tuple[Candidate, ...]:
    """For each pass, the one that mode tuned runs."""
    caller = framework_benchmark.caller(framework_name, workload, device)
    chosen = (policy.choose(each, device, caller, modes.TUNED) for each in workload.passes())
    return tuple(each.candidate for each in chosen if each.candidate)


def kernel_us(
    workload: Workload, kernels: Sequence[Candidate], threads: int, seconds: float
) -> float | None:
    """The passes' kernels with no framework, as the tuner times them."""
    if _has_own_gradient(workload):
        return None
    total = 0.0
    for each, kernel in zip(workload.passes(), kernels, strict=True):
        kernel_harness.prepare(each, kernel.device)
        total += kernel_harness.play_off([kernel], threads, seconds)[0].kernel_us
    return round(total, 3)


def first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0]


def _untuned_us(benchmark: FrameworkBenchmark) -> dict[TimingMode, float]:
    """On a CPU it can take seconds, so the call that is checked is timed. Its kernels are built."""
    untuned, seconds = benchmark.ours(modes.UNTUNED), list[float]()
    wait = benchmark.framework.benchmarking.waiter(benchmark.device) or (lambda: None)

    def timed(*arrays: Array) -> Array:
        start = time.perf_counter()
        result = untuned.function(*arrays)
        wait()
        seconds.append(time.perf_counter() - start)
        return result

    benchmark.error_of(replace(untuned, function=timed))
    if benchmark.device.kind == "cpu" and (once := timing.microseconds(seconds)) > SLOW_US:
        return dict.fromkeys(benchmark.timing_modes, once)
    samples = benchmark.time({"untuned": untuned}, 0.1, min_rounds=1)
    return {mode: timing.microseconds(own["untuned"]) for mode, own in samples.items()}


def _has_own_gradient(workload: Workload) -> bool:
    """If so, its problem is only the forward one."""
    return workload.is_backward and workload.operator.is_custom


def _bytes_moved(workload: Workload) -> int:
    gradients = workload.problem.inputs if _has_own_gradient(workload) else ()
    passes = sum(each.problem.bytes_moved for each in workload.passes())
    return passes + sum(each.nbytes for each in gradients)


def _lack(benchmark: FrameworkBenchmark, workload: Workload) -> str:
    if benchmark.has_operator:
        return "" if benchmark.agrees(benchmark.native()) else "wrong result"
    in_float32 = framework_benchmark.caller(
        benchmark.framework.name, replace(workload, dtype="float32"), benchmark.device
    )
    return f"no {workload.dtype if in_float32.has_operator else workload.operator.name}"


def _timings(times: dict[str, list[float]], peers: Iterable[str]) -> dict[str, Timing]:
    """The floor is the faster of the two copies."""
    timings = {name: timing.compare(times["tuned"], times[name]) for name in peers}
    if ours := timings.pop(_OUR_COPY, None):
        timings[COPY_PEER] = min(timings[COPY_PEER], ours, key=lambda timed: timed.speedup)
    return timings


def _floors(benchmark: FrameworkBenchmark, workload: Workload) -> dict[str, Contender]:
    """Element-wise passes, because in a CUDA graph the framework's own copy is no kernel."""
    framework = benchmark.framework
    if not workload.problem.is_memory_bound:
        return {}
    values = np.ones(_bytes_moved(workload) // 8 + 1, "float32")
    sets = [(framework.arrays.from_numpy(values, benchmark.device),) * 2 for _ in benchmark.sets]
    square = framework.native(describe_call(MUL, sets[0], (), None)[1])
    in_tuned_mode = functools.partial(modes.using, modes.TUNED)
    return {
        COPY_PEER: Contender(square, sets),
        _OUR_COPY: Contender(api.copy, [pair[:1] for pair in sets], in_tuned_mode),
    }


def _in_nchw(benchmark: FrameworkBenchmark, workload: Workload) -> dict[str, Contender]:
    if workload.is_fused or not getattr(workload.options, "channels_last", False):
        return {}
    plain = workload.with_options(channels_last=False)
    nchw = Invocation(benchmark.framework, plain, benchmark.device, benchmark.example)
    return {NCHW_PEER: Contender(nchw.native(), [nchw.new_arguments() for _ in benchmark.sets])}


def _peers(benchmark: FrameworkBenchmark, left_out: dict[str, str]) -> dict[str, Contender]:
    """Those that give the right result and can be timed. The others are noted in `left_out`."""
    peers, call = {}, benchmark.invocation
    for name, (function, setting) in call.peers().items():
        overwrites = name in benchmark.framework.benchmarking.overwriting_peers
        sets = [call.new_arguments() for _ in benchmark.sets] if overwrites else benchmark.sets
        contender = Contender(function, sets, setting)
        try:
            if benchmark.agrees(contender):
                benchmark.time({name: contender}, 0, min_rounds=1)  # it may refuse a CUDA graph
                peers[name] = contender
            else:
                left_out[name] = "wrong result"
        except Exception as error:  # whatever a library raises
            left_out[name] = f"{type(error).__name__}: {first_line(error)}"
    return peers
