"""A CPU matrix product that packs its operands and keeps a tile of sums in vector registers."""

import math
from dataclasses import dataclass
from typing import Any

from tvmops.device import VECTOR_UNITS, Device
from tvmops.ops.dot import Gemm, GemmLayout
from tvmops.ops.operator import Operand
from tvmops.schedules.family import Family
from tvmops.workload import Workload


@dataclass(frozen=True)
class Config:
    rows: int  # of the register tile
    vectors: int  # across the register tile
    depth: int  # of one packed block, along k
    width: int  # of one packed block of B, which should stay in L2 or L3
    strips: int  # register tiles down one packed band of A


class PackedGemm(Family[GemmLayout, Config]):
    name = "cpu.packed_gemm"
    revision = 1
    operators = ("dot",)
    kind = "cpu"
    config_type = Config
    choices = {
        "rows": (4, 6, 8, 12, 14),
        "vectors": (2, 3, 4),
        "depth": (256, 384, 768, 1152),
        "width": (192, 384, 576, 1152),
        "strips": (1, 2, 4, 8),
    }

    def variant(self, workload: Workload, device: Device) -> GemmLayout:
        return GemmLayout.of(workload)

    def fits(self, config: Config, variant: GemmLayout, device: Device) -> bool:
        # The sums, one row of B and one broadcast element of A should about fill the registers.
        registers = VECTOR_UNITS[device.arch].registers
        needed = (config.rows + 1) * config.vectors + 1
        return 0.75 * registers <= needed <= registers

    def default(self, workload: Workload, device: Device) -> Config:
        vectors = VECTOR_UNITS[device.arch].registers // 8
        return Config(rows=6, vectors=vectors, depth=1152, width=1152, strips=4)

    def workspaces(
        self, config: Config, variant: GemmLayout, workload: Workload
    ) -> tuple[Operand, ...]:
        """Half-precision results keep their partial sums in float32 between blocks of k."""
        gemm = Gemm.of(workload)
        return (
            () if workload.dtype == "float32" else (Operand("sums", (gemm.m, gemm.n), "float32"),)
        )

    def features(self, config: Config, workload: Workload, device: Device) -> dict[str, float]:
        gemm, columns = Gemm.of(workload), config.vectors * VECTOR_UNITS[device.arch].lanes
        tiles = math.ceil(gemm.m / config.rows) * math.ceil(gemm.n / columns)
        return {
            "useful_share": gemm.m * gemm.n / (tiles * config.rows * columns),
            "block_size": config.depth * config.width,
            "k_blocks": math.ceil(gemm.k / config.depth),
        }

    def prim_func(self, config: Config, variant: GemmLayout, device: Device) -> Any:
        from tvmops.schedules.cpu.packed_gemm_kernel import packed_gemm

        return packed_gemm(config, variant, VECTOR_UNITS[device.arch].lanes)
