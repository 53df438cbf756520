"""What a benchmark measured. As JSON it is the file that `--json` saves."""

import re
from collections.abc import Iterable, Iterator
from typing import Literal, NamedTuple

from msgspec import UNSET, Struct, UnsetType, field

from tvmops.errors import InputError
from tvmops.logs.records import Microseconds, Settings, Timing, TimingMode

FORMAT = 1
COPY_PEER, NCHW_PEER = "copy", "NCHW"
#: The most exact first.
TIMING_MODES: dict[TimingMode, str] = {
    "kernel": "kernel time",
    "bulked": "engine time, in bulks",
    "queued": "call time, queued",
    "waited": "call time, waiting for each",
}


class Row(Struct):
    workload: str
    timing_mode: TimingMode = field(name="clock")
    path: str  # the one that mode auto took
    dispatch_us: Microseconds  # mode auto
    tuned_us: Microseconds
    untuned_us: Microseconds | None
    framework_us: Microseconds | None
    dispatch_speedup: float | None  # these are medians of the rounds' ratios
    tuned_speedup: float | None
    noise: float | None  # of `tuned_speedup`, relative to it
    overhead_us: float  # of choosing the path
    flops: int
    bytes: int  # each input read once, and each output written once
    peers: dict[str, Timing]  # the tuned kernel against others than the framework's operator
    calls: int = 1  # how often a suite or file names the workload
    #: The 25th and 75th percentiles of dispatch, tuned and framework.
    quartiles: dict[str, tuple[Microseconds, Microseconds]] = {}
    kernel_us: Microseconds | None = None  # the tuned kernel alone, where no timing mode shows that
    lack: str = ""  # why the framework has no time
    # Files that lack these are saved again without them.
    reason: str | UnsetType = UNSET  # for the path, in a few words
    is_default: bool | UnsetType = UNSET  # whether mode tuned ran a kernel that nobody tuned
    peers_left_out: dict[str, str] | UnsetType = UNSET  # each with why

    @property
    def falls_back(self) -> bool:
        return self.path != "tuned"

    @property
    def gb_per_s(self) -> float:
        return self.bytes / self.tuned_us / 1e3

    @property
    def gflop_per_s(self) -> float:
        return self.flops / self.tuned_us / 1e3

    def against(self, peer: str) -> float | None:
        return self.peers[peer].speedup if peer in self.peers else None


#: A model's timings under `tvmops.compile`, and under the framework's own compiler.
FUSED = "fused", "fused with CUDA graphs"
COMPILED = "compiled", "reduce-overhead", "max-autotune"


class ModelRow(Struct):
    name: str
    tuned_calls: int  # in one run
    fallback_calls: int
    error: float  # of the result, relative to that in float32, by their norms
    native_error: float
    #: auto, empty_log and perhaps compilers, each against the plain model.
    timings: dict[str, Timing] = field(name="races")
    fused_error: float | None = None
    #: Our fastest compiled form against the fastest of the framework's.
    against_compiler: Timing | None = None

    def fastest(self, names: Iterable[str]) -> str | None:
        timed = (each for each in names if each in self.timings)
        return max(timed, key=lambda each: self.timings[each].speedup, default=None)


class ShapeRow(Struct):
    """A shape that is in no log."""

    workload: str
    timing_mode: TimingMode = field(name="clock")
    path: str
    timing: Timing = field(name="race")  # of mode auto


class FrameworkResults(Struct):
    name: str
    version: str
    settings: Settings
    fallback_overhead_us: float
    first_call_s: float | None
    rows: list[Row]
    models: list[ModelRow] = []
    shapes: list[ShapeRow] = []
    skipped: dict[str, str] = {}  # workloads and models, each with why
    #: Of other calls that fall back, by their kinds. Files that lack it are saved again without.
    overheads_us: dict[str, float] | UnsetType = UNSET
    rotated_shapes: int | UnsetType = UNSET  # how many those overheads went through

    def __str__(self) -> str:
        return f"{self.name} {self.version}, {self.settings}"

    def subjects(self) -> set[str]:
        """The workloads and models that have a result."""
        workloads = {row.workload for row in self.rows} | {row.workload for row in self.shapes}
        return workloads | {model.name for model in self.models}

    def still_skipped(self) -> dict[str, str]:
        """Less those that a later run measured."""
        measured = self.subjects()
        return {subject: why for subject, why in self.skipped.items() if subject not in measured}

    def by_timing_mode(self, workloads: list[str]) -> Iterator[tuple[TimingMode, list[Row]]]:
        """These workloads' rows, in their order."""
        for timing_mode in TIMING_MODES:
            own = {row.workload: row for row in self.rows if row.timing_mode == timing_mode}
            if rows := [own[each] for each in workloads if each in own]:
                yield timing_mode, rows

    def absorb(self, later: "FrameworkResults") -> None:
        anew = later.subjects()
        self.rows = [row for row in self.rows if row.workload not in anew] + later.rows
        self.shapes = [row for row in self.shapes if row.workload not in anew] + later.shapes
        self.models = [model for model in self.models if model.name not in anew] + later.models
        self.skipped |= later.skipped
        self.add_overheads(later.overheads())
        self.rotated_shapes = later.rotated_shapes or self.rotated_shapes

    def overheads(self) -> dict[str, float]:
        return {} if self.overheads_us is UNSET else self.overheads_us

    def add_overheads(self, added: dict[str, float]) -> None:
        self.overheads_us = self.overheads() | added or UNSET


class Results(Struct):
    format: Literal[1]
    device: str
    tvm: str
    import_s: float
    frameworks: list[FrameworkResults]
    failures: list[str]
    #: Each suite's workloads. Those that were named one by one are under "".
    suites: dict[str, list[str]] = {}
    absent: dict[str, str] = {}  # why a framework has no results
    tvmops: str = ""  # its version

    def include(self, later: FrameworkResults) -> FrameworkResults:
        """Returns the entry that now holds them. Another version or setting has its own."""
        self.absent.pop(later.name, None)
        for own in self.frameworks:
            if str(own) == str(later):
                own.absorb(later)
                return own
        self.frameworks.append(later)
        return later

    def add_suite(self, name: str, workloads: list[str]) -> None:
        self.suites[name] = list(dict.fromkeys(self.suites.get(name, []) + workloads))

    def merge(self, later: "Results") -> None:
        if later.device != self.device:
            raise InputError(f"results from {self.device} and {later.device} do not merge")
        self.absent |= later.absent
        for each in [*self.frameworks, *later.frameworks]:
            self.absent.pop(each.name, None)
        for each in later.frameworks:
            self.include(each)
        for name, workloads in later.suites.items():
            self.add_suite(name, workloads)


class Words(NamedTuple):
    """A workload's text in parts. Saved results may name operators that are unknown here."""

    operator: str
    shapes: str
    dtype: str
    options: str

    @classmethod
    def of(cls, workload: str) -> "Words":
        found = re.fullmatch(r"(\S+) (.*?) (b?float[0-9]+) ?(.*)", workload)
        return cls(*found.groups()) if found else cls(workload, "", "", "")
