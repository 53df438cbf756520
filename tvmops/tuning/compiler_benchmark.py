"""A kernel inside a compiled graph, timed against the code that the compiler would generate."""

from dataclasses import replace

from tvmops import frontends
from tvmops.logs.records import Comparison
from tvmops.ops.operator import Workload
from tvmops.schedules.family import Candidate
from tvmops.tuning import timing, turns
from tvmops.tuning.framework_benchmark import FrameworkBenchmark, picking


@turns.taken()
def compare(
    framework_name: str, workload: Workload, candidate: Candidate, seconds: float
) -> list[Comparison]:
    adapter = frontends.load(framework_name).benchmarking
    if not adapter.compiler:
        return []
    rounds = timing.rounds_within(seconds)
    benchmark = FrameworkBenchmark(framework_name, workload, candidate.device, rounds)
    ours, native = benchmark.ours(picking(workload, candidate)), benchmark.native()
    if workload.is_backward or workload.operator.constants:  # its graph has state
        tuned, generated = ours.function, benchmark.invocation.compiled()
    else:
        with benchmark.entered(native.entered), turns.given_up():
            tuned, generated = adapter.in_graphs(ours.function, native.function, native.sets[0])
    pair = {"tuned": replace(ours, function=tuned), "native": replace(native, function=generated)}
    # A graph's decisions read only the most exact timing mode.
    return [benchmark.compare(adapter.compiler, pair, seconds, benchmark.timing_modes[:1])]
