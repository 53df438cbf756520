"""Fair timing: contenders take turns, and ratios come from neighbouring samples."""

import math
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, TypeVar

from tvmops.device import Device
from tvmops.logs.records import Timing

Name = TypeVar("Name")
#: Measures once, and returns the seconds that one call takes.
Sampler = Callable[[], float]

MIN_ROUNDS = 5
SAMPLE_SECONDS = 0.01
_MAX_SETS = 256


class Rounds(NamedTuple):
    least: int
    sample_seconds: float


USUAL = Rounds(MIN_ROUNDS, SAMPLE_SECONDS)
_BRIEF = Rounds(7, 0.003)


def rounds_within(seconds: float) -> Rounds:
    """With no time to spare, a GPU's samples can be short, since its times vary little."""
    return USUAL if seconds else _BRIEF


def count_input_sets(bytes_moved: int, device: Device) -> int:
    """How many copies of a workload's arrays to rotate through, so that L2 cannot hold them."""
    return min(_MAX_SETS, 1 + device.l2_bytes * 2 // bytes_moved)


def repeating(seconds_of: Callable[[int], float], calls: int, length: float) -> Sampler:
    """From a function that times n repeats of `calls` calls, samples of about `length` seconds."""
    repeats = math.ceil(length / seconds_of(1))
    return lambda: seconds_of(repeats) / (repeats * calls)


def one_by_one(call: Callable[[], object], length: float) -> Sampler:
    """The median of calls that each finish before they return."""

    def sample() -> float:
        times: list[float] = []
        end = time.perf_counter() + length
        while not times or time.perf_counter() < end:
            start = time.perf_counter()
            call()
            times.append(time.perf_counter() - start)
        return statistics.median(times)

    return sample


def undisturbed(sampler: Sampler, warm_up: Callable[[], object]) -> Sampler:
    """A pool's idle threads spin for a while, and would slow a contender with another pool."""

    def sample() -> float:
        for _ in range(60):
            busy_before = time.process_time()
            time.sleep(0.005)
            if time.process_time() - busy_before < 0.001:
                break
        warm_up()
        return sampler()

    return sample


def interleave(
    samplers: Mapping[Name, Sampler], seconds: float, min_rounds: int = MIN_ROUNDS
) -> dict[Name, list[float]]:
    samples: dict[Name, list[float]] = {name: [] for name in samplers}
    order, end, rounds = list(samplers), time.monotonic() + seconds, 0
    while rounds < min_rounds or time.monotonic() < end:
        for name in order:
            samples[name].append(samplers[name]())
        order.reverse()  # nobody always inherits the same neighbour's heat
        rounds += 1
    return samples


def microseconds(samples: Sequence[float]) -> float:
    return round(statistics.median(samples) * 1e6, 3)


def quartiles_us(samples: Sequence[float]) -> tuple[float, float]:
    low, _, high = statistics.quantiles(samples, n=4, method="inclusive")
    return round(low * 1e6, 3), round(high * 1e6, 3)


def compare(tuned: Sequence[float], native: Sequence[float]) -> Timing:
    """The noise is the half-width of a 95% interval for the median of the rounds' ratios."""
    ratios = [theirs / ours for ours, theirs in zip(tuned, native, strict=True)]
    low, middle, high = statistics.quantiles(ratios, n=4)
    noise = 1.57 * (high - low) / middle / math.sqrt(len(ratios))
    return Timing(microseconds(tuned), microseconds(native), round(middle, 4), round(noise, 4))
