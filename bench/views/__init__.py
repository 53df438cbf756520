"""Benchmark results as tables and charts. Some suites have a view of their own."""

import textwrap
from collections import defaultdict
from collections.abc import Iterator
from typing import Protocol

from rich.console import RenderableType

from tvmops.bench.pacing import OUT_OF_TIME
from tvmops.bench.results import FrameworkResults, Results
from tvmops.bench.views import cells, frameworks, general, groupnorm, models, operators, training
from tvmops.bench.views.chart import Chart
from tvmops.display import WIDTH


class View(Protocol):
    def tables(self, results: Results, workloads: list[str]) -> Iterator[RenderableType]: ...

    def charts(self, results: Results, workloads: list[str]) -> Iterator[Chart]: ...


OWN_VIEWS: dict[str, View] = {
    "frameworks": frameworks,
    "operators": operators,
    "groupnorm": groupnorm,
    "models": models,
    "training": training,
}


def heading(results: Results) -> str:
    return f"{results.device}, tvmops {results.tvmops or 'of no known version'}, TVM {results.tvm}"


def tables(results: Results) -> Iterator[RenderableType]:
    for part in _parts(results):
        yield _wrapped(part) if isinstance(part, str) else part


def charts(results: Results) -> list[Chart]:
    return [each for view, names in _views(results) for each in view.charts(results, names)]


def _parts(results: Results) -> Iterator[RenderableType]:
    yield heading(results)
    for view, workloads in _views(results):
        yield from view.tables(results, workloads)
    yield ""
    used = "".join(cells.marks(row) for own in results.frameworks for row in own.rows)
    yield from (f"{mark} {meaning}" for mark, meaning in cells.LEGEND.items() if mark in used)
    yield f"`import tvmops` takes {results.import_s:.3f} s."
    for own in results.frameworks:
        yield from _overheads(own)
    for own in results.frameworks:
        yield from _peers_left_out(own)
        yield from _skipped(own)
    for name, why in results.absent.items():
        yield f"No results from {name}: {why}"


def _wrapped(text: str) -> str:
    wrapper = textwrap.TextWrapper(WIDTH, subsequent_indent="    ", break_on_hyphens=False)
    return "\n".join(map(wrapper.fill, text.split("\n")))


def _views(results: Results) -> Iterator[tuple[View, list[str]]]:
    suites = results.suites
    own = {each for name in suites.keys() & OWN_VIEWS.keys() for each in suites[name]}
    plain = [each for name in suites if name not in OWN_VIEWS for each in suites[name]]
    plain += [
        row.workload for by in results.frameworks for row in by.rows if row.workload not in own
    ]
    yield general, list(dict.fromkeys(plain))
    for name, view in OWN_VIEWS.items():
        if name in suites or name == "models":
            yield view, suites.get(name, [])


def _overheads(own: FrameworkResults) -> Iterator[str]:
    yield f"A call that falls back to {own.name} takes {own.fallback_overhead_us:.1f} µs more."
    for kind, added in own.overheads().items():
        is_of_many = own.rotated_shapes and kind != "patched"
        among = f" ({own.rotated_shapes:,} shapes)" if is_of_many else ""
        yield f"  {kind}{among}: {added:.2f} µs more"
    if own.first_call_s is not None:
        yield f"The first call of a cached kernel from {own.name} takes {own.first_call_s:.3f} s."


def _peers_left_out(own: FrameworkResults) -> Iterator[str]:
    """A broken install fails alike on every workload, which is said once."""
    workloads: dict[tuple[str, str], dict[str, None]] = defaultdict(dict)
    for row in own.rows:
        for cause in (row.peers_left_out or {}).items():
            workloads[cause][row.workload] = None
    for (peer, why), (first, *others) in workloads.items():
        yield f"Left out {peer} on {first}{f' and {len(others)} more' * bool(others)}: {why}"


def _skipped(own: FrameworkResults) -> Iterator[str]:
    skipped = own.still_skipped()
    for subject, why in skipped.items():
        if why != OUT_OF_TIME:
            yield f"Skipped {subject} from {own.name}: {why}"
    if late := list(skipped.values()).count(OUT_OF_TIME):
        yield f"Skipped {late} workload(s) from {own.name}: {OUT_OF_TIME}"
