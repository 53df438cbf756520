"""What `tvmops run` says when the program has ended."""

import contextlib
import os
import re
import sys
from collections import Counter, defaultdict
from collections.abc import Iterator

from rich.console import RenderableType

from tvmops import display
from tvmops.running import Run, recording
from tvmops.running.usage import Usage

_MOST_ROWS = 10
_LEAST_LENGTHS = 8  # that share a row
_SIZE = "(?<=[ x=]){}(?=[ x:]|$)"  # in a workload's shape
_LEAST_WORTH_TUNING = 0.02  # of the run
_NO_CALLS = "tvmops has nothing to gain here: the program called no operator that it covers."


def report(run: Run, usages: list[Usage], seconds: float) -> None:
    """`seconds` are those of the whole run."""
    made = [each for each in usages if not each.outcome.replaces]
    parts = [*_headline(made, seconds), _table(made)] if made else [_NO_CALLS]
    if run.record:
        parts.append(recording.save(run, usages))
    elif made and not run.will_tune:
        parts.append(_advice(run, made, seconds))
    say(*parts)


def say(*parts: RenderableType) -> None:
    with contextlib.suppress(OSError, ValueError):  # the program may have closed either stream
        sys.stdout.flush()
    with contextlib.suppress(OSError, ValueError):
        display.show(*parts, file=sys.__stderr__)


def spell_seconds(seconds: float | None) -> str:
    if seconds is None:
        return "-"
    size = abs(seconds)
    if size < 0.9995:
        return f"{seconds * 1000:.{1 if size < 0.01 else 0}f} ms"
    return f"{seconds:,.{1 if size < 100 else 0}f} s"


def spell_share(part: float, whole: float) -> str:
    return f"{part / whole:.0%}" if abs(part) >= whole / 100 else "under 1%"


def _headline(usages: list[Usage], seconds: float) -> Iterator[str]:
    saved, whole = sum(each.saved for each in usages), f"this run of {spell_seconds(seconds)}"
    if saved:
        verb = "saved" if saved > 0 else "cost"
        amount = f"{spell_seconds(abs(saved))} ({spell_share(abs(saved), seconds + saved)})"
        yield f"tvmops {verb} about {amount} in {whole}."
    elif any(each.ran_a_kernel for each in usages):
        yield f"tvmops cannot tell what it saved in {whole}: its kernels have no times on record."
    else:
        yield f"tvmops saved no time in {whole}."
    if covered := sum(each.seconds or 0 for each in usages):
        share = spell_share(covered, seconds)
        yield f"The operators that it covers took {spell_seconds(covered)}, or {share} of the run."
    if untimed := sum(each.calls for each in usages if each.seconds is None):
        yield f"It has no time for {untimed:,} call(s), which these figures leave out."


def _table(usages: list[Usage]) -> RenderableType:
    patterns = _length_patterns({each.outcome.subject for each in usages})
    rows = defaultdict[tuple[str, ...], list[Usage]](list)
    for each in usages:
        path = "default kernel" if each.outcome.is_default else each.outcome.path
        subject = patterns.get(each.outcome.subject, each.outcome.subject)
        rows[subject, path, each.outcome.reason].append(each)

    def cost(cells: tuple[str, ...]) -> tuple[float, int]:
        own = rows[cells]
        return sum(each.seconds or 0 for each in own), sum(each.calls for each in own)

    ranked = sorted(rows, key=cost, reverse=True)
    table = display.new_table(["workload", "path", "why"], ["calls", "time", "saved"])
    for cells in ranked[:_MOST_ROWS]:
        table.add_row(*cells, *_numbers(rows[cells]))
    if rest := ranked[_MOST_ROWS:]:
        others = [each for cells in rest for each in rows[cells]]
        table.add_row(f"{len(rest):,} more", "", "", *_numbers(others))
    return table


def _length_patterns(subjects: set[str]) -> dict[str, str]:
    """For each that differs from many others in only one size, its text with an N for that size."""

    def patterns_of(subject: str) -> list[str]:
        sizes = dict.fromkeys(re.findall(_SIZE.format("[0-9]+"), subject))
        return [re.sub(_SIZE.format(size), "N", subject) for size in sizes]

    own = {subject: patterns_of(subject) for subject in subjects}
    counts = Counter(pattern for each in own.values() for pattern in each)
    best = {subject: max(each, key=counts.__getitem__) for subject, each in own.items() if each}
    return {subject: each for subject, each in best.items() if counts[each] >= _LEAST_LENGTHS}


def _numbers(usages: list[Usage]) -> tuple[str, ...]:
    seconds, saved = sum(each.seconds or 0 for each in usages), sum(each.saved for each in usages)
    calls = f"{sum(each.calls for each in usages):,}"
    return calls, spell_seconds(seconds or None), spell_seconds(saved or None)


def _advice(run: Run, usages: list[Usage], seconds: float) -> str:
    untuned = [each.seconds for each in usages if each.outcome.can_be_tuned]
    known = sum(filter(None, untuned))
    if not untuned:
        return "Nothing new is left to tune."
    if None not in untuned and known < _LEAST_WORTH_TUNING * seconds:
        return f"Tuning has little to gain: what is not tuned took only {spell_seconds(known)}."
    return f"To tune the rest, run: {os.fsdecode(run.tune_command)}"
