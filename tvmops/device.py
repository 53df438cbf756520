"""What kernels need to know about the processor that they run on."""

import ctypes
import functools
import os
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from tvmops.errors import TvmopsError

Kind = Literal["cpu", "cuda"]


@dataclass(frozen=True)
class VectorUnit:
    lanes: int  # float32 values in one register
    registers: int
    cpu_flags: tuple[str, ...]  # as Linux names them

    def is_filled_by(self, rows: int, vectors: int) -> bool:
        """Whether a register tile, a row of B and an element of A about fill the registers."""
        return 0.75 * self.registers <= (rows + 1) * vectors + 1 <= self.registers


#: CPU architectures, from the most capable down. The x86 ones are the psABI's levels.
VECTOR_UNITS = {
    "x86-64-v4": VectorUnit(16, 32, ("avx512f", "avx512bw", "avx512cd", "avx512dq", "avx512vl")),
    "x86-64-v3": VectorUnit(8, 16, ("avx2", "fma", "f16c", "bmi2", "movbe")),
    "x86-64": VectorUnit(4, 16, ("sse2",)),
    "neon": VectorUnit(4, 32, ("asimd",)),
}


@dataclass(frozen=True)
class Device:
    """Two devices are equal when one's measurements hold for the other."""

    kind: Kind
    name: str
    arch: str
    multiprocessors: int = 0
    shared_bytes: int = 0  # the most that one block may use
    l2_bytes: int = 0
    memory_bytes: int = field(default=0, compare=False)
    index: int = field(default=0, compare=False)

    def __str__(self) -> str:
        return f"{self.name} ({self.arch})"

    @property
    def capability(self) -> int:
        """A GPU's compute capability, as 90 for sm_90a."""
        return int(self.arch.removeprefix("sm_").removesuffix("a"))

    @property
    def has_tf32(self) -> bool:
        return self.kind == "cuda" and self.capability >= 80


@functools.cache
def cpu() -> Device:
    info = Path("/proc/cpuinfo").read_text()

    def entry(key: str) -> str:
        found = re.search(rf"^(?:{key})\s*: *(.*)$", info, re.MULTILINE)
        return found[1].strip() if found else ""

    flags = set(entry("flags|Features").split())
    for arch, unit in VECTOR_UNITS.items():
        if flags.issuperset(unit.cpu_flags):
            name = entry("model name") or f"Arm {entry('CPU implementer')} {entry('CPU part')}"
            memory = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
            return Device("cpu", name, arch, memory_bytes=memory)
    raise TvmopsError(f"there are no kernels for {os.uname().machine} processors")


def usable_cores() -> int:
    """Within this process's affinity and its container's quota."""
    import loky  # which a program that only calls kernels never needs

    return int(loky.cpu_count())


@functools.cache
def gpus() -> tuple[Device, ...]:
    """The visible NVIDIA GPUs. Asking creates no CUDA context."""
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return ()
    count = ctypes.c_int()
    if driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count)):
        return ()
    return tuple(_query_gpu(driver, index) for index in range(count.value))


def require_recent_driver() -> None:
    """With no driver at all, kernels can still be compiled."""
    version = ctypes.c_int()
    if gpus() and not ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.byref(version)):
        major, minor = divmod(version.value // 10, 100)
        if major < 13:
            raise TvmopsError(
                f"CUDA kernels need NVIDIA's driver 580 or later, for CUDA 13, and this one "
                f"supports CUDA {major}.{minor}"
            )


def find(kind: str, index: int) -> Device:
    """The device behind a framework's name for it."""
    if kind == "cpu":
        return cpu()
    if kind == "cuda" and index < len(gpus()):
        return gpus()[index]
    raise TvmopsError(f"there are no kernels for the device {kind}:{index}")


def gpu_arch(capability: int) -> str:
    """The architecture to compile for. Hopper's wgmma exists only in its "a" variant."""
    return "sm_90a" if capability == 90 else f"sm_{capability}"


def nominal_gpu(capability: int) -> Device:
    """A GPU that is not here, good for compiling: nothing depends on its count of SMs but speed."""
    shared_kb = {75: 64, 80: 163, 87: 163, 90: 227, 100: 227, 103: 227}.get(capability, 99)
    return Device("cuda", "any GPU", gpu_arch(capability), 128, shared_kb * 1024)


def _query_gpu(driver: ctypes.CDLL, index: int) -> Device:
    handle, memory, name = ctypes.c_int(), ctypes.c_size_t(), ctypes.create_string_buffer(256)
    driver.cuDeviceGet(ctypes.byref(handle), index)
    driver.cuDeviceGetName(name, len(name), handle)
    driver.cuDeviceTotalMem_v2(ctypes.byref(memory), handle)

    def attribute(number: int) -> int:
        value = ctypes.c_int()
        driver.cuDeviceGetAttribute(ctypes.byref(value), number, handle)
        return value.value

    # The numbers are those of CUdevice_attribute in cuda.h.
    return Device(
        "cuda",
        name.value.decode(),
        arch=gpu_arch(10 * attribute(75) + attribute(76)),
        multiprocessors=attribute(16),
        shared_bytes=attribute(97),
        l2_bytes=attribute(38),
        memory_bytes=memory.value,
        index=index,
    )
