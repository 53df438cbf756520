"""add, mul and copy on operands of one shape, in the widest vectors."""

from dataclasses import dataclass
from typing import Any

from tvmops.device import VECTOR_UNITS, Device
from tvmops.ops import OPERATORS
from tvmops.ops.elementwise import Pointwise
from tvmops.schedules.family import Config, Family
from tvmops.workload import Workload


@dataclass(frozen=True)
class CpuConfig:
    vectors: int  # registers in one step


@dataclass(frozen=True)
class CudaConfig:
    threads: int
    depth: int  # 16-byte vectors for each thread


class _Elementwise(Family[Pointwise, Config]):
    revision = 1
    operators = [name for name, operator in OPERATORS.items() if operator.is_elementwise]

    def variant(self, workload: Workload, device: Device) -> Pointwise | None:
        definition = OPERATORS[workload.operator].definition(workload)
        return definition if isinstance(definition, Pointwise) and definition.is_flat else None

    def works_in_place(self, config: Config, variant: Pointwise) -> bool:
        """The tail is done in single elements, so no two vectors overlap."""
        return True


class CpuElementwise(_Elementwise[CpuConfig]):
    name = "cpu.elementwise"
    kind = "cpu"
    config_type = CpuConfig
    choices = {"vectors": (1, 4)}

    def default(self, workload: Workload, device: Device) -> CpuConfig:
        return CpuConfig(vectors=4)

    def prim_func(self, config: CpuConfig, variant: Pointwise, device: Device) -> Any:
        from tvmops.schedules.cpu.elementwise_kernel import elementwise

        return elementwise(variant, config.vectors * VECTOR_UNITS[device.arch].lanes)


class CudaElementwise(_Elementwise[CudaConfig]):
    name = "cuda.elementwise"
    kind = "cuda"
    pipeline = "tirx"
    config_type = CudaConfig
    choices = {"threads": (128, 256, 512), "depth": (1, 2, 4)}

    def default(self, workload: Workload, device: Device) -> CudaConfig:
        return CudaConfig(threads=256, depth=1)

    def alignment(self, workload: Workload, variant: Pointwise) -> int:
        return 16

    def prim_func(self, config: CudaConfig, variant: Pointwise, device: Device) -> Any:
        from tvmops.schedules.cuda.elementwise_kernel import elementwise

        return elementwise(variant, config.threads, config.depth, device.capability)
