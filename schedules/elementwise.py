"""Element-wise problems on tensors of one shape, in the widest vectors."""

from dataclasses import dataclass
from typing import Any

from tvmops.device import VECTOR_UNITS, Device
from tvmops.ir.elementwise import Elementwise
from tvmops.schedules.family import Config, Family


@dataclass(frozen=True)
class CpuConfig:
    vectors: int  # registers in one step


@dataclass(frozen=True)
class CudaConfig:
    threads: int
    depth: int  # 16-byte vectors for each thread


class _ElementwiseFamily(Family[Elementwise, Elementwise, Config]):
    revision = 1
    problem_types = (Elementwise,)

    def variant(self, problem: Elementwise, device: Device) -> Elementwise | None:
        return problem.unsized if problem.is_flat else None

    def works_in_place(self, config: Config, variant: Elementwise) -> bool:
        """The tail is done in single elements, so no two vectors overlap."""
        return variant.works_in_place


class CpuElementwise(_ElementwiseFamily[CpuConfig]):
    name = "cpu.elementwise"
    kind = "cpu"
    config_type = CpuConfig
    choices = {"vectors": (1, 4)}

    def default(self, problem: Elementwise, device: Device) -> CpuConfig:
        return CpuConfig(vectors=4)

    def prim_func(self, config: CpuConfig, variant: Elementwise, device: Device) -> Any:
        from tvmops.schedules.cpu.elementwise_kernel import elementwise

        return elementwise(variant, config.vectors * VECTOR_UNITS[device.arch].lanes)


class CudaElementwise(_ElementwiseFamily[CudaConfig]):
    name = "cuda.elementwise"
    kind = "cuda"
    pipeline = "tirx"
    config_type = CudaConfig
    choices = {"threads": (128, 256, 512), "depth": (1, 2, 4)}

    def default(self, problem: Elementwise, device: Device) -> CudaConfig:
        return CudaConfig(threads=256, depth=1)

    def alignment(self, problem: Elementwise, variant: Elementwise) -> int:
        return 16

    def prim_func(self, config: CudaConfig, variant: Elementwise, device: Device) -> Any:
        from tvmops.schedules.cuda.elementwise_kernel import elementwise

        return elementwise(variant, config.threads, config.depth, device.capability)
