"""One line of a tuning log. docs/logs.md describes the format."""

from typing import Annotated, Literal, Protocol

import msgspec
from msgspec import Meta, Struct, field

from tvmops import schedules
from tvmops.device import Device
from tvmops.ir.tensor import EPSILON
from tvmops.ops import OPERATORS
from tvmops.ops.operator import Workload

FORMAT = 1
MARGIN = 0.03  # by which a kernel must beat the framework
UNDECODABLE = msgspec.DecodeError, UnicodeDecodeError, RecursionError

Microseconds = Annotated[float, Meta(gt=0)]
#: GPU time under a CUDA graph; an engine's time for calls that were queued ahead; wall time of
#: calls issued back to back; and with a wait after each.
TimingMode = Literal["kernel", "bulked", "queued", "waited"]


# None of these can be in a cycle, and collecting would double the time to read a large log.
class Settings(Struct, frozen=True, omit_defaults=True, gc=False):
    """What, in a framework's state, changes the speed of its operators."""

    threads: int = 0  # on a CPU
    precision: str = ""  # empty for the framework's default
    #: Which of the framework's operators computes the workload, if not that of its own name.
    opponent: str = ""

    def __str__(self) -> str:
        threads = f"{self.threads} thread{'s' * (self.threads != 1)}" if self.threads else ""
        opponent = self.opponent and f"in {self.opponent}"
        return ", ".join(filter(None, [threads, self.precision, opponent])) or "default settings"


class Timing(Struct, frozen=True, gc=False):
    """Our time and the framework's, from one interleaved run."""

    tuned_us: Microseconds
    native_us: Microseconds
    speedup: Annotated[float, Meta(ge=0)]  # the median of the rounds' ratios
    noise: Annotated[float, Meta(ge=0)]  # of the speed-up, relative to it

    @property
    def won(self) -> bool:
        return self.speedup > 1 + max(MARGIN, self.noise)


class Comparison(Struct, frozen=True, gc=False):
    framework: str
    version: str
    settings: Settings
    tuned_error: float
    native_error: float
    timings: dict[TimingMode, Timing] = field(name="races")

    def deciding_timing(self, capturing: bool) -> Timing | None:
        """Eager callers may queue or wait, so their worse timing decides.

        A GPU that is busy with other work hides what the host saves, so a slower kernel loses too.
        """
        timings = [each for mode, each in self.timings.items() if (mode == "kernel") == capturing]
        if timings and (kernel := self.timings.get("kernel")) and kernel.speedup < 1 - MARGIN:
            return kernel
        return min(timings, key=lambda each: (each.won, each.speedup), default=None)

    def is_accurate(self, dtype: str) -> bool:
        return self.tuned_error <= max(2 * self.native_error, EPSILON[dtype])


class KernelName(Protocol):
    @property
    def family(self) -> str: ...
    @property
    def config(self) -> dict[str, int | str]: ...


class Record(Struct, frozen=True, omit_defaults=True, gc=False):
    format: Literal[1]
    kind: Literal["trial", "winner"]  # trials only guide and resume the search
    workload: str
    device: str
    arch: str
    family: str
    revision: int
    config: dict[str, int | str]
    tvm: str
    date: str
    threads: int = 0
    source_hash: str = ""
    definition: str = ""  # the fingerprint of a user's operator
    kernel_us: Microseconds | None = None
    error: float | None = None
    failure: str = ""
    comparisons: tuple[Comparison, ...] = ()

    @property
    def operator(self) -> str:
        return self.workload.partition(" ")[0]

    def is_of(self, workload: Workload) -> bool:
        """A user's operator may have the name of one of ours."""
        return (
            self.workload == str(workload) and bool(self.definition) == workload.operator.is_custom
        )

    def is_for(self, kind: str) -> bool:
        """Of device."""
        return self.family.startswith(f"{kind}.")

    def staleness(self, device: Device) -> str:
        """Why the record does not hold on this device today; empty if it does."""
        if (self.device, self.arch) != (device.name, device.arch):
            return f"measured on {self.device} ({self.arch})"
        family = schedules.named(self.family)
        if family is None or family.revision != self.revision:
            return f"measured with revision {self.revision} of {self.family}"
        operator = OPERATORS.get(self.operator)
        if self.definition and operator and operator.fingerprint != self.definition:
            return f"measured with another definition of {self.operator}"
        return ""


class _Header(Struct):
    format: int


def explain_rejection(content: bytes, newest: int, otherwise: str) -> str:
    """For JSON that does not decode as a format up to the newest."""
    try:
        version = msgspec.json.decode(content, type=_Header).format
    except UNDECODABLE:
        return otherwise
    if version > newest:
        return f"format {version} is newer than this tvmops reads ({newest}); upgrade tvmops"
    return otherwise
