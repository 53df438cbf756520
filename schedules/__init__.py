"""The schedule families, and which of them can run a workload."""

from typing import Any

from tvmops.device import Device
from tvmops.errors import TvmopsError
from tvmops.ops import OPERATORS
from tvmops.schedules.cpu import lines as cpu_lines
from tvmops.schedules.cpu.generic_dot import GenericCpuDot
from tvmops.schedules.cpu.packed_gemm import PackedGemm
from tvmops.schedules.cuda import lines as cuda_lines
from tvmops.schedules.cuda.depthwise import Depthwise
from tvmops.schedules.cuda.generic_dot import GenericCudaDot
from tvmops.schedules.cuda.hopper_gemm import HopperGemm
from tvmops.schedules.cuda.mma_gemm import MmaGemm
from tvmops.schedules.elementwise import CpuElementwise, CudaElementwise
from tvmops.schedules.family import Candidate, Family
from tvmops.schedules.generic import GenericCpu, GenericCuda
from tvmops.schedules.generic_conv2d import GenericCpuConv2d, GenericCudaConv2d
from tvmops.schedules.metaschedule import CpuMetaSchedule, CudaMetaSchedule
from tvmops.workload import Workload

#: For each operator and kind of device: the most promising family first, the generic one last.
#: MetaSchedule's have a default only for users' operators.
FAMILIES: list[Family[Any, Any]] = [
    PackedGemm(),
    GenericCpuDot(),
    GenericCpuConv2d(),
    Depthwise(),
    HopperGemm(),
    MmaGemm(),
    GenericCudaDot(),
    GenericCudaConv2d(),
    cpu_lines.WholeLines(),
    cpu_lines.SplitLines(),
    CpuElementwise(),
    GenericCpu(),
    cuda_lines.WholeLines(),
    cuda_lines.SplitLines(),
    CudaElementwise(),
    GenericCuda(),
    CpuMetaSchedule(),
    CudaMetaSchedule(),
]


def named(name: str) -> Family[Any, Any] | None:
    return next((family for family in FAMILIES if family.name == name), None)


def space(workload: Workload, device: Device) -> list[Candidate]:
    """Every kernel that can run the workload."""
    return [
        candidate
        for family in _accepting(workload, device)
        for config in family.configs
        if (candidate := family.candidate(config, workload, device))
    ]


def defaults(workload: Workload, device: Device) -> list[Candidate]:
    """Each family's default, from the most promising to the generic one."""
    return [
        candidate
        for family in _accepting(workload, device)
        if (candidate := family.candidate(family.default(workload, device), workload, device))
    ]


def unscheduled(workload: Workload, device: Device) -> Candidate | None:
    """Where MetaSchedule's search begins."""
    family = next(each for each in FAMILIES if each.kind == device.kind and not each.is_listed)
    return family.candidate(family.default(workload, device), workload, device)


def _accepting(workload: Workload, device: Device) -> list[Family[Any, Any]]:
    families = [
        family
        for family in FAMILIES
        if family.kind == device.kind
        and workload.operator in family.operators
        and (family.is_listed or OPERATORS[workload.operator].is_custom)
        and family.variant(workload, device) is not None
    ]
    if not families:
        raise TvmopsError(f"no kernel takes '{workload}' on {device}")
    return families
