"""What `tvmops run` says and writes when the program has ended."""

import contextlib
import sys
import tempfile
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from rich.console import RenderableType

from tvmops import display
from tvmops.runtime import counters, policy
from tvmops.runtime.counters import Outcome

_MOST_ROWS = 15  # for each path
_HEADING = "# Written by `tvmops run --record`, for `tvmops tune --file`.\n"


def show(totals: Counter[Outcome], record: Path | None) -> None:
    parts = [*_describe(totals), _save(totals, record) if record else _advise(totals)]
    with contextlib.suppress(OSError, ValueError):  # the program may have closed either stream
        sys.stdout.flush()
    with contextlib.suppress(OSError, ValueError):
        display.show(*filter(None, parts), file=sys.__stderr__)


def _describe(totals: Counter[Outcome]) -> Iterator[RenderableType]:
    tuned = sum(calls for outcome, calls in totals.items() if outcome.path == "tuned")
    yield f"tvmops: {tuned:,} of {totals.total():,} calls ran tuned kernels."
    for path in ("tuned", "fallback"):
        rows: Counter[tuple[str, str]] = Counter()
        for outcome, calls in totals.items():
            if outcome.path == path:
                rows[outcome.subject, outcome.reason] += calls
        table = display.new_table([path, "why"], ["calls"])
        for cells, calls in rows.most_common(_MOST_ROWS):
            table.add_row(*cells, f"{calls:,}")
        if rest := rows.most_common()[_MOST_ROWS:]:
            table.add_row(f"{len(rest):,} more", "", f"{sum(calls for _, calls in rest):,}")
        if rows:
            yield table


def _advise(totals: Counter[Outcome]) -> str:
    is_untuned = any(outcome.can_be_tuned for outcome in totals)
    return "To tune the others, begin with `tvmops run --record FILE`." if is_untuned else ""


def _save(totals: Counter[Outcome], path: Path) -> str:
    """A log is for one device, so of a program that uses a GPU, only that part is saved."""
    tunable = [outcome for outcome, _ in totals.most_common() if outcome.wanted]
    tunable = [outcome for outcome in tunable if outcome.kind == "cuda"] or tunable
    if not tunable:
        return f"No call could be tuned, so {path} was not written."
    workloads = counters.wanted((outcome, totals[outcome]) for outcome in tunable)
    lines = (f"{workload} calls={calls}\n" for workload, calls in workloads.most_common())
    try:
        _write_whole(path, "".join([_HEADING, *lines]))
    except OSError as error:
        return f"tvmops cannot write {path}: {error.strerror}"
    first = tunable[0]
    command = policy.tune_command(["--file", str(path)], first.kind, first.framework, first.threads)
    return f"Recorded {len(workloads)} workload(s). Next: {command}"


def _write_whole(path: Path, text: str) -> None:
    target = path.resolve()
    if target.exists() and not target.is_file():  # such as /dev/stdout
        path.write_text(text, encoding="utf-8")
        return
    with tempfile.TemporaryDirectory(dir=target.parent) as scratch:
        Path(scratch, target.name).write_text(text, encoding="utf-8")
        Path(scratch, target.name).replace(target)
