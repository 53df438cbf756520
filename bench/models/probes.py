"""The measurements of the suite `models`. Each runs in a framework's worker."""

import contextlib
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import Any
from unittest import mock

import numpy as np

from tvmops import api, frontends
from tvmops.bench import models
from tvmops.bench.results import COMPILED, FUSED, ModelRow, ShapeRow
from tvmops.device import Device
from tvmops.errors import TvmopsError
from tvmops.frontends import dispatch
from tvmops.frontends.call import Array
from tvmops.frontends.framework import Framework
from tvmops.logs import log
from tvmops.logs.records import Timing
from tvmops.ops.operator import Workload
from tvmops.runtime import counters, modes, policy
from tvmops.tuning import framework_benchmark, timing

_SAMPLE_SECONDS = 0.05
_COMPARED = 1 << 20  # elements of a result, spread over all of it
_FLOAT32_DRIFT = 1e-4  # relative, over a whole model


def names(framework_name: str, device: Device) -> dict[str, str]:
    """Each model's name, with the package that it lacks here, if any."""
    frontends.load(framework_name)
    found = models.of(framework_name, device)
    return {model.name: "" if model.is_installed else model.package for model in found}


def workloads(framework_name: str, name: str, device: Device) -> Counter[str]:
    """What `tvmops run --record` would write for one run of the model."""
    run = _named(framework_name, name, device).build().run
    counters.reset()
    with mock.patch.object(counters, "is_recording", True), _patched(modes.FALLBACK):
        dispatch.forget()
        run()
        counted = counters.counted()
    dispatch.forget()
    return counters.wanted(counted)


def model_row(
    framework_name: str, name: str, device: Device, seconds: float, with_peers: bool
) -> ModelRow:
    framework, model = frontends.load(framework_name), _named(framework_name, name, device)
    framework.benchmarking.tune_itself()
    program, wait = model.build(), framework.benchmarking.waiter(device) or (lambda: None)
    reference = _Reference(framework, program)
    error, paths = _check_patched(reference, program)

    def sampler(run: Callable[[], Array], is_patched: bool = False) -> timing.Sampler:
        sample = timing.one_by_one(lambda: (run(), wait()), _SAMPLE_SECONDS)

        def in_setting() -> float:
            with _patched(modes.AUTO) if is_patched else contextlib.nullcontext():
                return sample()

        in_setting()
        return in_setting

    native = sampler(program.run)

    def interleaved(**contenders: timing.Sampler) -> dict[str, list[float]]:
        return timing.interleave(contenders | {"native": native}, seconds)

    timings = _against_native(interleaved(auto=sampler(program.run, is_patched=True)))
    with _without_logs():
        timings |= _against_native(interleaved(empty_log=sampler(program.run, is_patched=True)))
    row = ModelRow(name, paths["tuned"], paths["fallback"], error, reference.native_error, timings)
    if with_peers:
        compilers = models.compilers(framework_name, device)
        runs = {key: program.compiled(each) for key, each in compilers.items()}
        row.fused_error = max(reference.error_of(runs[key]()) for key in FUSED if key in runs)
        samples = interleaved(**{key: sampler(run) for key, run in runs.items()})
        row.timings |= _against_native(samples)
        ours, theirs = (row.fastest(keys) for keys in (FUSED, COMPILED))
        if ours and theirs:
            row.against_compiler = timing.compare(samples[ours], samples[theirs])
    return row


def shape_row(framework_name: str, workload: Workload, device: Device, seconds: float) -> ShapeRow:
    """Mode auto against the framework, in its most exact timing mode."""
    benchmark = framework_benchmark.FrameworkBenchmark(framework_name, workload, device)
    timing_mode = benchmark.timing_modes[0]
    caller = replace(
        framework_benchmark.caller(framework_name, workload, device),
        capturing=timing_mode == "kernel",
    )
    choice = policy.choose(workload, device, caller, modes.AUTO)
    if choice.candidate:  # an eager call in mode auto might not run the graph's kernel
        benchmark.error_of(benchmark.ours(modes.Mode("tuned", lambda *_: choice.candidate)))
    contenders = {"auto": benchmark.ours(modes.AUTO), "native": benchmark.native()}
    samples = benchmark.time(contenders, seconds, timing_modes=[timing_mode])[timing_mode]
    timed = timing.compare(samples["auto"], samples["native"])
    return ShapeRow(str(workload), timing_mode, choice.explanation().path, timed)


class _Reference:
    """The result in a wider dtype, and how far the plain model's is from it."""

    def __init__(self, framework: Framework, program: models.Program) -> None:
        self._framework = framework
        self._exact = self._values(program.run_exactly())
        self.native_error = self._distance(program.run())

    def error_of(self, result: Array) -> float:
        error = self._distance(result)
        if not error <= max(2 * self.native_error, _FLOAT32_DRIFT):
            raise TvmopsError(
                f"wrong result: its error is {error}, and unpatched {self.native_error}"
            )
        return error

    def _distance(self, result: Array) -> float:
        distance = np.linalg.norm(self._values(result) - self._exact) / np.linalg.norm(self._exact)
        return float(f"{distance:.3g}")

    def _values(self, result: Array) -> Any:
        flat = result.reshape(-1)
        some = flat[:: flat.shape[0] // _COMPARED | 1]
        return self._framework.arrays.to_numpy(some).astype(np.float64)


def _check_patched(reference: _Reference, program: models.Program) -> tuple[float, Counter[str]]:
    """The error, and the paths that one run's calls take."""
    dispatch.forget()
    counters.reset()
    with _patched(modes.AUTO):
        error = reference.error_of(program.run())
    paths: Counter[str] = Counter()
    for outcome, calls in counters.counted():
        paths[outcome.path] += calls
    return error, paths


def _against_native(samples: dict[str, list[float]]) -> dict[str, Timing]:
    native = samples["native"]
    return {key: timing.compare(own, native) for key, own in samples.items() if key != "native"}


def _named(framework_name: str, name: str, device: Device) -> models.Model:
    frontends.load(framework_name)
    return next(model for model in models.of(framework_name, device) if model.name == name)


@contextlib.contextmanager
def _patched(mode: modes.Mode) -> Iterator[None]:
    with api.patch(), modes.using(mode):
        yield


def _without_logs() -> AbstractContextManager[object]:
    hiding = contextlib.ExitStack()
    hiding.callback(dispatch.forget)
    hiding.enter_context(mock.patch.object(log, "paths", list))
    dispatch.forget()
    return hiding
