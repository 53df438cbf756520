"""Tuning what a program spent its time in, and what its next run will save."""

import time
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import replace

from tvmops import device as devices
from tvmops.compiler.builders import build_missing
from tvmops.device import Device
from tvmops.display import progress_bar
from tvmops.errors import InputError, TvmopsError
from tvmops.logs import log, parsing
from tvmops.logs.records import Settings
from tvmops.ops.operator import Workload
from tvmops.running import summary, usage
from tvmops.running.usage import Usage
from tvmops.runtime import modes, policy
from tvmops.runtime.policy import Choice
from tvmops.tuning import tuner
from tvmops.tuning.priorities import Priorities

#: A record holds for one device, one framework and its settings.
_Conditions = tuple[Device, str, Settings]
_LEAST_SHARE = 0.05  # of the time in covered operators, for which other conditions are worth tuning


def tune(usages: list[Usage], budget: float) -> None:
    calls = defaultdict[_Conditions, Counter[Workload]](Counter)
    for each in usages:
        if (wanted := each.outcome.wanted) and (workload := _parsed(wanted.workload)):
            settings = Settings(wanted.caller.settings.threads, wanted.caller.settings.precision)
            calls[wanted.device, wanted.caller.framework, settings][workload] += each.calls
    records = log.read_all()
    priorities = {key: Priorities(own, key[0], records) for key, own in calls.items()}
    costs = Counter({key: round(sum(own.costs.values())) for key, own in priorities.items()})
    chosen = {
        key: cost for key, cost in costs.most_common() if cost >= _LEAST_SHARE * costs.total()
    }
    end, left = time.monotonic() + budget, sum(chosen.values())
    for (device, framework, settings), cost in chosen.items():
        seconds, left = max(1, (end - time.monotonic()) * cost / (left or 1)), left - cost
        counts = priorities[device, framework, settings].representatives()
        summary.say(f"Tuning {len(counts):,} workload(s) on {device}, for about {seconds:.0f} s.")
        here = _as_numbered_here(device)
        request = tuner.Request(list(counts), here, seconds, framework, settings, calls=counts)
        with progress_bar() as report:
            outcomes = tuner.run_tuner(request, report)
        summary.say(*(f"{each.workload}: {each.failure}" for each in outcomes if each.failure))
        if unreached := sum(not (each.winner or each.failure) for each in outcomes):
            summary.say(f"The budget did not reach {unreached:,} of them. Run this again to go on.")


def prepare_next_run(usages: list[Usage], seconds: float) -> str:
    """Build its kernels, and say what it will save. `seconds` are those of the run that ended."""
    policy.forget()
    choices = list(map(_choice_now, usages))
    build_missing(each.candidate for each in choices if each and each.candidate)
    saving = _next_saving(map(_decided_again, usages, choices))
    unpatched = seconds + sum(each.saved for each in usages)
    if saving <= 0:
        return "There is nothing to gain: no kernel has beaten the framework on this program."
    amount = f"{summary.spell_seconds(saving)} ({summary.spell_share(saving, unpatched)})"
    if saving < unpatched / 100:
        return f"There is little to gain: the next `tvmops run` should save about {amount}."
    return f"The next `tvmops run` should save about {amount}."


def _as_numbered_here(device: Device) -> Device:
    """The program may have set CUDA_VISIBLE_DEVICES for itself."""
    equal = [each for each in (*devices.gpus(), devices.cpu()) if each == device]
    if not equal:
        raise TvmopsError(f"it used {device}, which this command cannot see")
    return min(equal, key=lambda each: each.index != device.index)


def _next_saving(usages: Iterable[Usage]) -> float:
    """A fusion that wins takes its calls away from the operator that it replaces."""
    decided = usage.with_each_pass_once(usages)
    fused: Counter[str] = Counter()
    for each in decided:
        fused[each.outcome.replaces] += each.calls * bool(each.times)

    def unfused_share(each: Usage) -> float:
        return 1 if each.outcome.replaces else max(0, 1 - fused[each.outcome.subject] / each.calls)

    return sum(each.saving(each.times) * unfused_share(each) for each in decided if each.times)


def _decided_again(earlier: Usage, choice: Choice | None) -> Usage:
    """With the times of the kernel that serves it now, or with none."""
    if choice:
        return replace(earlier, times=choice.times if choice.candidate else None)
    return replace(earlier, times=earlier.outcome.times if earlier.ran_a_kernel else None)


def _choice_now(earlier: Usage) -> Choice | None:
    """None if tuning had no bearing on it."""
    wanted = earlier.outcome.wanted
    if not (wanted and (workload := _parsed(wanted.workload))):
        return None
    choice = policy.choose(workload, wanted.device, wanted.caller, modes.AUTO)
    if choice.candidate and wanted.variant:
        return replace(choice, candidate=choice.candidate.adapted(wanted.variant))
    return choice


def _parsed(text: str) -> Workload | None:
    try:
        return parsing.parse_workload(text)
    except InputError:
        return None
