"""What a benchmark measured. As JSON it is the file that `--json` saves."""

from typing import Literal

from msgspec import Struct

from tvmops.records import Clock, Race, Settings

COPY_PEER = "copy"
CLOCKS = {
    "kernel": "kernel time",
    "queued": "call time, queued",
    "waited": "call time, waiting for each",
}


class Row(Struct):
    workload: str
    clock: Clock
    path: str  # the one that mode auto took
    dispatch_us: float  # mode auto
    tuned_us: float
    untuned_us: float
    framework_us: float | None  # None if the framework has no such operator
    dispatch_speedup: float | None  # these are medians of the rounds' ratios
    tuned_speedup: float | None
    noise: float | None  # of `tuned_speedup`, relative to it
    overhead_us: float  # of choosing the path
    flops: int
    bytes: int  # each input read once, and each output written once
    peers: dict[str, Race]  # the tuned kernel against others than the framework's operator
    calls: int = 1  # how often a suite or file names the workload


class ModelRow(Struct):
    name: str
    tuned_calls: int  # in one run
    fallback_calls: int
    error: float  # of the result, relative to that in float32, by their norms
    native_error: float
    races: dict[str, Race]  # auto, empty_log and perhaps compiled, each against the plain model


class ShapeRow(Struct):
    """A shape that is in no log."""

    workload: str
    clock: Clock
    path: str
    race: Race  # of mode auto


class FrameworkResults(Struct):
    name: str
    version: str
    settings: Settings
    fallback_overhead_us: float
    first_call_s: float | None
    rows: list[Row]
    models: list[ModelRow] = []
    shapes: list[ShapeRow] = []
    skipped: list[str] = []


class Results(Struct):
    format: Literal[1]
    device: str
    tvm: str
    import_s: float
    frameworks: list[FrameworkResults]
    failures: list[str]
