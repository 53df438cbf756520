"""Which workloads can be measured at all."""

from tvmops import device as devices
from tvmops.device import Device
from tvmops.errors import TvmopsError
from tvmops.ir.tensor import ITEM_BYTES
from tvmops.ops.operator import Workload

TOO_LARGE = "too large"
_DEVICE_COPIES = 3  # the measurer's, a framework's, and results held by CUDA graphs
_HOST_BYTES_PER_OUTPUT = 40  # two workers' float64 references, tolerances and downloads


def refusal(workload: Workload, device: Device, sharers: int = 1) -> str:
    """Why it cannot be measured while that many tuners share the memory; empty if it can."""
    if workload.dtype not in ITEM_BYTES:
        return f"there are no kernels for {workload.dtype}"
    if reason := workload.why_untunable:
        return reason
    if workload.tf32 and not device.has_tf32:
        return f"tf32 needs a GPU of sm_80 or later, not {device}"
    try:
        size = workload.problem.bytes_moved
    except TvmopsError as error:  # from a user's definition
        return str(error)
    outputs = workload.problem.outputs[0].size
    on_host = (_DEVICE_COPIES + 1) * size + _HOST_BYTES_PER_OUTPUT * outputs
    for where, needed in [(device, _DEVICE_COPIES * size), (devices.cpu(), on_host)]:
        if needed * sharers > where.memory_bytes:
            return (
                f"{TOO_LARGE}: its arrays take {_gib(size)}, measuring them takes {_gib(needed)}, "
                f"and {where.name} has {_gib(where.memory_bytes)}"
            )
    return ""


def _gib(size: int) -> str:
    return f"{size / 2**30:,.1f} GiB"
