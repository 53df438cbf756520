"""Results that nobody measured."""

import re
from pathlib import Path

from tvmops.bench import files
from tvmops.bench.results import FrameworkResults, Results, Row
from tvmops.logs.records import Settings

GPU = "Some GPU (sm_120)"


def row(workload, ours, theirs, timing_mode="waited", spread=0.01, path="tuned", **changes):
    speedup = theirs and theirs / ours
    times = {"dispatch": ours, "tuned": ours} | ({"framework": theirs} if theirs else {})
    quartiles = {name: (us * (1 - spread), us * (1 + spread)) for name, us in times.items()}
    figures = ours, ours, None, theirs, speedup, speedup, 0.0, 1.0, 40_000, 80_000
    return Row(
        workload, timing_mode, path, *figures, **{"peers": {}} | changes, quartiles=quartiles
    )


def save(name, suite, *rows, framework="torch", version="2.0", device=GPU, **changes):
    own = FrameworkResults(framework, version, Settings(), 1.0, None, list(rows))
    suites = {suite: list(dict.fromkeys(each.workload for each in rows))}
    results = Results(1, device, "0.27", 0.1, [own], [], suites, tvmops="0.1", **changes)
    Path(name).write_bytes(files.as_json(results))


def cells(output, start):
    """Of the first line of a table that begins so."""
    return re.split(r"  +", re.search(rf"^{start} .*", output, re.MULTILINE)[0].strip())
