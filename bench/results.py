"""What a benchmark measured. As JSON it is the file that `--json` saves."""

from typing import Literal

from msgspec import Struct

from tvmops.records import Clock, Settings


class Row(Struct):
    workload: str
    clock: Clock
    path: str  # the one that mode auto took
    dispatch_us: float  # mode auto
    tuned_us: float
    untuned_us: float
    framework_us: float | None  # None if the framework has no such operator
    noise: float | None  # of `framework_us / tuned_us`
    overhead_us: float  # of choosing the path
    flops: int

    def speedup(self, ours_us: float) -> float | None:
        return None if self.framework_us is None else self.framework_us / ours_us


class FrameworkResults(Struct):
    name: str
    version: str
    settings: Settings
    fallback_overhead_us: float
    first_call_s: float | None
    rows: list[Row]


class Results(Struct):
    format: Literal[1]
    device: str
    tvm: str
    import_s: float
    frameworks: list[FrameworkResults]
    failures: list[str]
