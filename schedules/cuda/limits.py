"""Limits that hold on every GPU since sm_80, and the occupancy that follows from them."""

import math

from tvmops.device import Device

REGISTER_FILE = 1 << 16  # of a multiprocessor
THREAD_REGISTERS = 255
BLOCK_SHARED_BYTES = 99 << 10  # what sm_86, sm_89 and sm_120 give
STATIC_SHARED_BYTES = 48 << 10  # that a kernel may declare

_RESERVED_SHARED_BYTES = 1 << 10  # that CUDA keeps for each block
_RESIDENT_THREADS = 1536
_SCHEDULERS = 4  # of a multiprocessor, each with an equal part of its registers


def resident_blocks(shared_bytes: int, device: Device) -> int:
    """As many as a multiprocessor's shared memory holds."""
    return (device.shared_bytes + _RESERVED_SHARED_BYTES) // (shared_bytes + _RESERVED_SHARED_BYTES)


def resident_threads(registers: int) -> int:
    """On a multiprocessor, with that many registers each."""
    return min(_RESIDENT_THREADS, REGISTER_FILE // registers)


def thread_registers(resident_warps: int) -> int:
    """They are given out in eights."""
    warps_per_scheduler = math.ceil(resident_warps / _SCHEDULERS)
    share = REGISTER_FILE // (_SCHEDULERS * warps_per_scheduler * 32)
    return min(THREAD_REGISTERS, share // 8 * 8)
