"""What tvmops adds to calls that fall back, seen on arrays small enough to show it."""

import contextlib
import itertools
import random
import statistics
import time
from collections.abc import Callable, Iterable, Sequence

import numpy as np

from tvmops import api, frontends
from tvmops.bench.probes import TINY
from tvmops.device import Device
from tvmops.frontends import dispatch
from tvmops.frontends.benchmarking import Setting
from tvmops.frontends.call import Arrays, Runner
from tvmops.frontends.describing import describe_call
from tvmops.ops.dot import DOT
from tvmops.runtime import modes

_BURST = 200  # calls in one sample
_SECONDS = 0.5

Timer = Callable[[Sequence[Arrays]], float]


class _Contenders:
    """Each timer gives the seconds for one of some GEMMs."""

    def __init__(self, framework_name: str, device: Device) -> None:
        self._framework, self._device = frontends.load(framework_name), device
        self._wait = self._framework.benchmarking.waiter(device) or (lambda: None)
        self.pair = tuple(map(self.ones, TINY.shapes))
        own = self._framework.native(describe_call(DOT, self.pair, (False, False), None)[1])
        self.own = self._timer(own)
        self.ours = {"function": self._timer(api.dot)}
        if self._framework.hook and self._framework.hook.install():
            self.ours["patched"] = self._timer(own, api.patch)

    def ones(self, shape: tuple[int, ...]) -> object:
        return self._framework.arrays.from_numpy(np.ones(shape, "float32"), self._device)

    def added_us(self, name: str, bursts: Iterable[Sequence[Arrays]]) -> float:
        """The framework meets each burst first, since it too keeps something for each shape."""
        ours, differences = self.ours[name], []
        for position, burst in enumerate(bursts):
            self.own(burst)
            first, second = (ours, self.own) if position % 2 else (self.own, ours)
            differences.append((first(burst) - second(burst)) * (1 if position % 2 else -1))
        return round(statistics.median(differences) * 1e6, 2)

    def _timer(self, multiply: Runner, setting: Setting = contextlib.nullcontext) -> Timer:
        def seconds(pairs: Sequence[Arrays]) -> float:
            with setting():
                start = time.perf_counter()
                for a, b in pairs:
                    multiply(a, b)
                self._wait()
                return (time.perf_counter() - start) / len(pairs)

        return seconds


def for_one_shape(framework_name: str, device: Device) -> dict[str, float]:
    """In µs, for a tvmops function and for a patched call."""
    contenders = _Contenders(framework_name, device)

    def bursts() -> Iterable[Sequence[Arrays]]:
        end = time.monotonic() + _SECONDS
        while time.monotonic() < end:
            yield [contenders.pair] * _BURST

    with modes.using(modes.AUTO):
        return {name: contenders.added_us(name, bursts()) for name in contenders.ours}


def for_many_shapes(framework_name: str, device: Device, count: int) -> dict[str, float]:
    """In µs, when each of many shapes is first met, and when it comes round again."""
    contenders, sizes = (
        _Contenders(framework_name, device),
        range(1, round(count ** (1 / 3)) + 2),
    )
    matrices = {shape: contenders.ones(shape) for shape in itertools.product(sizes, repeat=2)}
    triples = random.Random(0).sample(list(itertools.product(sizes, repeat=3)), count)
    pairs = [(matrices[m, k], matrices[k, n]) for m, n, k in triples]
    bursts = [pairs[start : start + _BURST] for start in range(0, len(pairs), _BURST)]
    added = {}
    with modes.using(modes.AUTO):
        for name in contenders.ours:
            dispatch.forget()
            for stage in ("new shape", "in rotation"):
                added[f"{name}, {stage}"] = contenders.added_us(name, bursts)
    return added
