"""Which kernel, if any, the logs choose for a call, and why."""

import functools
import shlex
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace

from tvmops import schedules
from tvmops.device import Device
from tvmops.errors import TvmopsError
from tvmops.logs import log
from tvmops.logs.records import MARGIN, Comparison, KernelName, Record, Settings
from tvmops.ops.dense import synonym
from tvmops.ops.operator import Workload
from tvmops.runtime import prediction
from tvmops.runtime.modes import AUTO, TUNED, Mode
from tvmops.runtime.prediction import Times
from tvmops.schedules.family import Candidate

_REMEMBERED = 4096  # workloads
_NO_WIN = "no clear win"
_CHECKED_AT_FIRST_CALL = 2000  # workloads of each log; a misspelled later one matches no call


@dataclass(frozen=True)
class Explanation:
    """What `tvmops.explain` returns."""

    path: str  # "tuned" or "fallback"
    reason: str
    config: dict[str, str | int] | None = None  # the family and its fields, on the tuned path
    speedup: float | None = None  # the framework's time over the kernel's, if it is on record


@dataclass(frozen=True)
class Caller:
    framework: str
    settings: Settings
    has_operator: bool = True
    capturing: bool = False
    has_graphs: bool = False  # whether it may capture the same call later
    has_one_gemm: bool = True  # whether a comparison holds for a workload's synonym too


@dataclass(frozen=True)
class Choice:
    candidate: Candidate | None  # None is the framework's operator
    reason: str
    speedup: float | None = None
    advice: Callable[[], str] | None = None  # how to get the workload tuned
    brief: str = ""  # the reason in a few words, if it is long
    times: Times | None = None  # on record, or predicted
    is_default: bool = False  # whether the kernel is one that nobody tuned
    caller: Caller | None = None  # as the logs were asked, while a program is recorded

    def explanation(self) -> Explanation:
        if self.candidate is None:
            reason = "; ".join(filter(None, [self.reason, self.advice and self.advice()]))
            return Explanation("fallback", reason, None, self.speedup)
        config: dict[str, str | int] = {"family": self.candidate.family.name}
        return Explanation("tuned", self.reason, config | self.candidate.fields, self.speedup)


@functools.cache
def winners() -> dict[str, list[Record]]:
    return log.winners_in(log.read_all(_CHECKED_AT_FIRST_CALL))


def candidate_of(record: KernelName, workload: Workload, device: Device) -> Candidate | None:
    """The kernel with the record's config, if it can run here."""
    family = schedules.named(record.family)
    if family is None or family.kind != device.kind or workload.why_untunable:
        return None
    config = family.read_config(record.config)
    return None if config is None else family.candidate(config, workload.problem, device)


def forget() -> None:
    for cached in (winners, _latest, _neighbourhood, _neighbours, _evidence):
        cached.cache_clear()


def settings_on_record(workload: Workload, device: Device, framework: str) -> set[Settings]:
    """Those under which anything bears on the workload."""
    return {
        comparison.settings
        for name in _names(workload)
        for each in [name, *(near for _, near in _neighbours(name, device.name))]
        for record in _latest(each)
        for comparison in record.comparisons
        if comparison.framework == framework
    }


def winner(workload: Workload, device: Device, caller: Caller) -> Candidate | None:
    """The kernel that the workload's own record chooses."""
    verdict = _verdict(workload, device, caller)
    return verdict[1].candidate if verdict else None


def choose(workload: Workload, device: Device, caller: Caller, mode: Mode) -> Choice:
    if mode.name == "fallback":
        return Choice(None, "the mode is fallback")
    if mode.pick and (named := mode.pick(workload, device)):
        return Choice(named, "the caller named the kernel")

    kernel, verdict = _verdict(workload, device, caller) or (None, None)
    if mode.name == "auto" and caller.has_operator:
        return verdict or _predict(workload, device, caller)

    forced = (
        "the mode is tuned" if mode.name == "tuned" else f"{caller.framework} has no such operator"
    )
    fresh = [each for name in _names(workload) for each in _fresh(name, device)]
    if kernel or fresh:
        logged = Choice(kernel or fresh[0][1], f"{forced}: the logged kernel runs", brief=forced)
        return replace(logged, speedup=verdict.speedup, times=verdict.times) if verdict else logged
    if borrowed := _borrow(workload, device, caller, mode):
        return borrowed
    reason = f"{forced}: the default kernel runs"
    return Choice(default_kernels(workload, device)[0], reason, brief=forced, is_default=True)


def default_kernels(workload: Workload, device: Device) -> list[Candidate]:
    """From the most promising to the generic one."""
    if kernels := schedules.defaults(workload.problem, device):
        return kernels
    raise TvmopsError(f"no kernel takes '{workload}' on {device}")


def partner(forward: Workload, device: Device, caller: Caller, mode: Mode) -> Candidate:
    """The forward kernel that runs with a chosen backward one, whether or not it wins alone."""
    if mode.name == "auto" and not _fresh(forward, device):
        logged = (
            each
            for _, near in _neighbours(forward, device.name)
            for _, each in _fresh(near, device)
        )
        if borrowed := next((each for each in logged if each.serves(forward.problem)), None):
            return borrowed
    candidate = choose(forward, device, caller, mode if mode.pick else TUNED).candidate
    assert candidate
    return candidate


def tune_command(
    arguments: Sequence[str], device: Device, threads: int, modules: Iterable[str]
) -> str:
    """`modules` are those of the workloads' operators."""
    imports = [word for each in dict.fromkeys(modules) if each for word in ("--import", each)]
    target = ["--target", "llvm" if device.kind == "cpu" else "cuda"]
    command = shlex.join(["tvmops", "tune", *arguments, *imports, *target])
    return f"OMP_NUM_THREADS={threads} {command}" if threads else command


def command_can_tune(module: str, caller: Caller) -> bool:
    """It cannot set a framework's precision, and to import a script would be to run it."""
    return module != "__main__" and not caller.settings.precision


@functools.cache
def _neighbourhood(device_name: str) -> prediction.Neighbourhood:
    """A trace serves one shape, so a user's operator that has only those has no neighbours."""
    traced = {family.name for family in schedules.FAMILIES if not family.is_listed}
    logged = (
        (each.workload, each.definition)
        for own in winners().values()
        for each in own
        if each.device == device_name and not (each.definition and each.family in traced)
    )
    return prediction.Neighbourhood(dict.fromkeys(logged))


@functools.lru_cache(_REMEMBERED)
def _neighbours(workload: Workload, device_name: str) -> list[tuple[float, Workload]]:
    return _neighbourhood(device_name).around(workload)


@functools.lru_cache(_REMEMBERED)
def _latest(workload: Workload) -> list[Record]:
    """The workload's winners, less those that a higher-ranking one of the same kind replaces."""
    latest: dict[object, Record] = {}
    named = winners().get(str(workload), [])
    for each in (record for record in named if record.is_of(workload)):
        kernel = each.device, each.arch, each.family, each.revision, each.definition
        callers = [(own.framework, own.settings) for own in each.comparisons]
        latest.setdefault((kernel, *callers), each)
    return list(latest.values())


def _names(workload: Workload, caller: Caller | None = None) -> tuple[Workload, ...]:
    """Those whose records hold for the workload."""
    other = (not caller or caller.has_one_gemm) and synonym(workload)
    return (workload, other) if other else (workload,)


def _fresh(workload: Workload, device: Device) -> list[tuple[Record, Candidate]]:
    return [
        (record, candidate)
        for record in _latest(workload)
        if not record.staleness(device) and (candidate := candidate_of(record, workload, device))
    ]


def _verdict(workload: Workload, device: Device, caller: Caller) -> tuple[Candidate, Choice] | None:
    """The highest-ranking kernel that was timed for this caller, and what that comparison says."""
    for name in _names(workload, caller):
        for record, candidate in _fresh(name, device):
            for comparison in record.comparisons:
                if (comparison.framework, comparison.settings) == (
                    caller.framework,
                    caller.settings,
                ):
                    return candidate, _judge(workload, candidate, comparison, caller)
    return None


@functools.lru_cache(_REMEMBERED)
def _evidence(
    workload: Workload, device: Device, caller: Caller
) -> tuple[Candidate, float, str, Times] | None:
    """A win of the host's alone says nothing of a larger shape, so kernel time bounds it."""
    kernel, choice = _verdict(workload, device, caller) or (None, None)
    if not (kernel and choice and choice.speedup and choice.times):
        return None
    alone = _verdict(workload, device, replace(caller, capturing=True))
    speedup = min(choice.speedup, (alone and alone[1].speedup) or choice.speedup)
    loss = "" if choice.candidate else choice.brief or choice.reason
    return kernel, speedup, loss, choice.times


def _predict(workload: Workload, device: Device, caller: Caller) -> Choice:
    evidence = [
        prediction.Evidence(distance, near, *found)
        for name in _names(workload, caller)
        for distance, near in _neighbours(name, device.name)
        if (found := _evidence(near, device, caller))
    ]
    if not evidence:
        return _borrow(workload, device, caller, AUTO) or _without_record(workload, device, caller)
    evidence.sort(key=lambda each: each.distance)
    kernel, reason, times, loss = prediction.predict(workload, evidence)
    if kernel is None:
        refusal = _without_record(workload, device, caller, f", and {reason}")
        return replace(refusal, brief=f"{loss or _NO_WIN} on a similar shape", times=times)
    # Equal GPUs share the remembered evidence.
    kernel = replace(kernel, device=device)
    return Choice(kernel, reason, brief="won on a similar shape", times=times)


def _borrow(workload: Workload, device: Device, caller: Caller, mode: Mode) -> Choice | None:
    """A fusion saves passes over memory, so it wins wherever its core does."""
    if not workload.is_fused or workload.why_untunable:
        return None
    core = workload.core()
    choice = choose(core, device, caller, AUTO if mode.name == "auto" else TUNED)
    if choice.candidate and (kernel := choice.candidate.adapted(workload.problem)):
        return with_config_of(core, choice, kernel)
    return None


def with_config_of(core: Workload, choice: Choice, kernel: Candidate) -> Choice:
    reason = f"it has the config of '{core}', where {choice.reason}"
    return replace(choice, candidate=kernel, reason=reason, speedup=None)


def _judge(
    workload: Workload, candidate: Candidate, comparison: Comparison, caller: Caller
) -> Choice:
    timing = comparison.deciding_timing(caller.capturing)
    if timing is None:
        return Choice(None, f"no time in this timing mode is on record for {caller.framework}")
    measured = (
        f"the kernel took {timing.tuned_us:.1f} µs and {caller.framework} {comparison.version} "
        f"{timing.native_us:.1f} µs ({caller.settings})"
    )
    # A program seldom waits after each call.
    usual = timing if caller.capturing else comparison.timings.get("queued", timing)
    # Wins are picked from noisy measurements, so they are likelier to be too large than too small.
    speedup = timing.speedup / (1 + timing.noise) if timing.won else timing.speedup
    times = Times(usual.native_us / (speedup or 1), usual.native_us)
    judged = functools.partial(Choice, speedup=timing.speedup, times=times)
    if not timing.won:
        reason = f"{measured}: no win by over {max(MARGIN, timing.noise):.0%}"
        return judged(None, reason, brief=_NO_WIN)
    if not comparison.is_accurate(workload.dtype):
        reason = (
            f"the kernel's error of {comparison.tuned_error:.2g} is more than twice "
            f"{caller.framework}'s, {comparison.native_error:.2g}"
        )
        return judged(None, reason, brief="the kernel is less accurate")
    return judged(candidate, measured, brief="won when it was timed")


def _without_record(workload: Workload, device: Device, caller: Caller, doubt: str = "") -> Choice:
    if reason := workload.why_untunable:
        return Choice(None, reason)
    brief, reason = _why_no_record_serves(workload, device, caller)
    advice = functools.partial(_advice, workload, device, caller)
    return Choice(None, reason + doubt, advice=advice, brief=brief)


def _why_no_record_serves(workload: Workload, device: Device, caller: Caller) -> tuple[str, str]:
    """In brief, and in full."""
    if _fresh(workload, device):
        missing = f"no time is on record for {caller.framework} with {caller.settings}"
        return "tuned for other settings", missing
    for record in _latest(workload):
        if record.is_for(device.kind) and (stale := record.staleness(device)):
            return "its record is stale", f"the record is stale, {stale}"
    return "not tuned", f"this workload is not tuned for {device}"


def _advice(workload: Workload, device: Device, caller: Caller) -> str:
    module = workload.operator.module
    if not command_can_tune(module, caller):
        return "call tvmops.tune on these arrays, with these settings in force"
    can_refresh = all(
        any(candidate_of(record, each, device) for record in _latest(each))
        for each in workload.passes()
    )
    arguments = [str(workload), "--framework", caller.framework, *["--refresh"] * can_refresh]
    return f"run: {tune_command(arguments, device, caller.settings.threads, [module])}"
