"""The schedule families, and which of them can run a problem."""

from tvmops.device import Device
from tvmops.ir.problem import Opaque, Problem
from tvmops.schedules.cpu.attention.families import DecodeAttention, TiledAttention
from tvmops.schedules.cpu.gemm.depthwise import CpuDepthwise, CpuDirectDepthwise
from tvmops.schedules.cpu.gemm.direct import CpuDirectConv
from tvmops.schedules.cpu.gemm.gemv import CpuGemv
from tvmops.schedules.cpu.gemm.generic import GenericCpuDot
from tvmops.schedules.cpu.gemm.packed import PackedGemm
from tvmops.schedules.cpu.gemm.winograd import CpuWinograd
from tvmops.schedules.cpu.reduce.families import CpuSplitRows, CpuWholeRows
from tvmops.schedules.cpu.reduce.total import CpuTotal
from tvmops.schedules.cuda.attention.families import MmaAttention, MmaAttentionBackward
from tvmops.schedules.cuda.attention.hopper import HopperAttention
from tvmops.schedules.cuda.attention.hopper_backward import HopperAttentionBackward
from tvmops.schedules.cuda.gemm.depthwise import Depthwise
from tvmops.schedules.cuda.gemm.depthwise_wgrad import DepthwiseWgrad
from tvmops.schedules.cuda.gemm.direct import DirectConv
from tvmops.schedules.cuda.gemm.fma import FmaGemm
from tvmops.schedules.cuda.gemm.generic import GenericCudaDot
from tvmops.schedules.cuda.gemm.hopper import HopperConvAsGemm, HopperGemm
from tvmops.schedules.cuda.gemm.mma import MmaConvAsGemm, MmaGemm
from tvmops.schedules.cuda.gemm.tma_mma import TmaMmaGemm
from tvmops.schedules.cuda.reduce.families import CudaSplitRows, CudaWholeRows
from tvmops.schedules.elementwise import CpuElementwise, CudaElementwise
from tvmops.schedules.family import AnyFamily, Candidate
from tvmops.schedules.generic import GenericCpu, GenericCuda
from tvmops.schedules.generic_attention import GenericCpuAttention, GenericCudaAttention
from tvmops.schedules.generic_conv2d import GenericCpuConv2d, GenericCudaConv2d
from tvmops.schedules.metaschedule import CpuMetaSchedule, CudaMetaSchedule

#: For each kind of problem and of device: the most promising family first, the generic one last.
#: MetaSchedule's have a default only for users' operators.
FAMILIES: list[AnyFamily] = [
    CpuDirectDepthwise(),
    CpuDepthwise(),
    CpuWinograd(),
    CpuDirectConv(),
    CpuGemv(),
    PackedGemm(),
    GenericCpuDot(),
    GenericCpuConv2d(),
    Depthwise(),
    DepthwiseWgrad(),
    DirectConv(),
    HopperConvAsGemm(),
    HopperGemm(),
    MmaConvAsGemm(),
    TmaMmaGemm(),
    FmaGemm(),
    MmaGemm(),
    GenericCudaDot(),
    GenericCudaConv2d(),
    DecodeAttention(),
    TiledAttention(),
    GenericCpuAttention(),
    HopperAttention(),
    HopperAttentionBackward(),
    MmaAttention(),
    MmaAttentionBackward(),
    GenericCudaAttention(),
    CpuTotal(),
    CpuWholeRows(),
    CpuSplitRows(),
    CpuElementwise(),
    GenericCpu(),
    CudaWholeRows(),
    CudaSplitRows(),
    CudaElementwise(),
    GenericCuda(),
    CpuMetaSchedule(),
    CudaMetaSchedule(),
]


def named(name: str) -> AnyFamily | None:
    return next((family for family in FAMILIES if family.name == name), None)


def space(problem: Problem, device: Device) -> list[Candidate]:
    """Every kernel that can run the problem."""
    return [
        each for family in _families_for(problem, device) for each in family.space(problem, device)
    ]


def defaults(problem: Problem, device: Device) -> list[Candidate]:
    """Each family's default, from the most promising to the generic one."""
    found = (family.default_candidate(problem, device) for family in _families_for(problem, device))
    return list(filter(None, found))


def unscheduled(problem: Problem, device: Device) -> Candidate | None:
    """Where MetaSchedule's search begins."""
    family = next(each for each in FAMILIES if each.kind == device.kind and not each.is_listed)
    return family.default_candidate(problem, device)


def _families_for(problem: Problem, device: Device) -> list[AnyFamily]:
    return [
        family
        for family in FAMILIES
        if family.kind == device.kind and (family.is_listed or isinstance(problem, Opaque))
    ]
