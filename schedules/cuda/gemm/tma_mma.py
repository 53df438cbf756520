"""GEMMs for sm_120, which has TMA but no wgmma: TMA loads feeding mma.sync, on a persistent grid.

They keep to its 99 KB and use no multicast on any GPU, so Hopper can run every one of them.
"""

import math
from dataclasses import dataclass, replace
from typing import Any, ClassVar

from tvmops.device import Device
from tvmops.ir.gemm import Contraction
from tvmops.schedules.cuda import limits
from tvmops.schedules.cuda.gemm.hopper import (
    STORE_SUBTILES,
    SUBTILE,
    TILE_K,
    tma_can_load,
)
from tvmops.schedules.cuda.gemm.lowering import Lowering
from tvmops.schedules.cuda.gemm.tensor_cores import SPLITS, WAVES, TensorCoreFamily, filling_split
from tvmops.schedules.cuda.gemm.tiling import count_tiles
from tvmops.schedules.cuda.gemm.variant import LINE, Variant, halves, is_bf16x3, multiplied

_GROUPS = (8, 16, 32)
_MOST_RESIDENT = 3
_WORKING_REGISTERS = 56  # of a thread, besides its accumulators and fragments


@dataclass(frozen=True)
class Config:
    tile_m: int
    tile_n: int
    warps_m: int
    warps_n: int
    stages: int
    group: int = _GROUPS[0]  # see `TileScheduler`
    split: int = 1
    waves: int = 1
    joined: ClassVar[int] = 0  # a cluster's partial sums would not fit beside the stages

    @property
    def extents(self) -> tuple[int, int]:
        return self.tile_m, self.tile_n

    @property
    def warps(self) -> int:
        return self.warps_m * self.warps_n

    @property
    def warp_tile(self) -> tuple[int, int]:
        return self.tile_m // self.warps_m, self.tile_n // self.warps_n

    @property
    def stage_size(self) -> int:
        """In half-precision elements: a tile of A, then one of B."""
        return (self.tile_m + self.tile_n) * TILE_K

    @property
    def shared_bytes(self) -> int:
        """Each stage has two barriers. The epilogue borrows a stage."""
        return self.stages * (2 * self.stage_size + 16)

    def resident(self, device: Device) -> int:
        """The blocks that fit a multiprocessor. With two, one multiplies while the other stores."""
        room = limits.resident_blocks(self.shared_bytes, device)
        return sum(self.spare_registers(n + 1) >= 0 for n in range(min(room, _MOST_RESIDENT)))

    def spare_registers(self, resident: int) -> int:
        """Of a thread, during the main loop."""
        rows, columns = self.warp_tile
        own = limits.thread_registers(resident * self.warps)
        return own - rows * columns // 32 - (rows + columns) // 2 - _WORKING_REGISTERS


_LARGEST = [Config(256, 128, 4, 2, stages=2), Config(128, 256, 2, 4, stages=2)]
_LARGE = [
    Config(128, 128, 4, 2, stages=3),
    Config(128, 64, 4, 1, stages=4),
    Config(64, 128, 2, 2, stages=4),
]
_SMALLEST = Config(64, 64, 2, 2, stages=4)


class TmaMmaGemm(TensorCoreFamily[Config]):
    name = "cuda.tma_mma_gemm"
    revision = 1
    config_type = Config
    choices = {
        "tile_m": (64, 96, 128, 160, 256),
        "tile_n": (64, 128, 256),
        "warps_m": (1, 2, 4),
        "warps_n": (1, 2, 4),
        "stages": (2, 3, 4, 6),
        "group": _GROUPS,
        "split": SPLITS,
        "waves": WAVES,
    }

    def lowering(self, problem: Contraction) -> Lowering:
        return Lowering(box=LINE // halves(problem), needs_k_major_a=problem.tf32)

    def variant(self, problem: Contraction, device: Device) -> Variant | None:
        """On sm_120, BF16x3's six products are no match for plain float32."""
        if device.capability < 90 or is_bf16x3(problem):
            return None
        variant = super().variant(problem, device)
        if variant is None or not tma_can_load(problem, variant.lowering):
            return None
        # ldmatrix transposes only 16-bit elements.
        return None if problem.tf32 and not all(variant.k_major) else variant

    def fits(self, config: Config, variant: Variant, device: Device) -> bool:
        rows, columns = config.warp_tile
        return (
            super().fits(config, variant, device)
            and config.warps in (4, 8)
            and rows in ((32, 48, 64, 80) if variant.k_major[0] else (32, 64))
            and columns in (32, 64)
            and config.warps * STORE_SUBTILES * SUBTILE <= config.stage_size
            and config.shared_bytes <= limits.BLOCK_SHARED_BYTES
            and config.resident(device) > 0
        )

    def suits(self, config: Config, variant: Variant, problem: Contraction) -> bool:
        """Larger groups are for results in which they change the order of the tiles."""
        gemm = multiplied(problem, variant.lowering).sizes
        rows, columns = math.ceil(gemm.m / config.tile_m), math.ceil(gemm.n / config.tile_n)
        is_grouped = config.group == _GROUPS[0] or (rows > config.group // 2 and columns > 8)
        return is_grouped and super().suits(config, variant, problem)

    def default(self, problem: Contraction, device: Device) -> Config:
        """The largest tile that keeps most of the GPU busy."""
        variant = self.variant(problem, device)
        assert variant
        if variant.is_wgrad:
            return self.fullest([*_LARGE, _SMALLEST], problem, device)
        gemm = multiplied(problem, variant.lowering)
        # The largest tiles leave no registers for a phase's addresses or an epilogue's loads.
        is_hungry = variant.phases > 1 or variant.has_hungry_epilogue
        for config in _LARGE if is_hungry else _LARGEST + _LARGE:
            is_busy = count_tiles(*config.extents, gemm) >= 0.9 * device.multiprocessors
            if is_busy and self.candidate(config, problem, device):
                return self._grouped(config, variant, problem, device)
        return replace(_SMALLEST, split=filling_split(*_SMALLEST.extents, gemm, variant))

    def features(
        self, config: Config, variant: Variant, problem: Contraction, device: Device
    ) -> dict[str, float]:
        return super().features(config, variant, problem, device) | {
            "accumulators_per_thread": math.prod(config.warp_tile) / 32,
            "resident": config.resident(device),
        }

    def prim_func(self, config: Config, variant: Variant, device: Device) -> Any:
        from tvmops.schedules.cuda.gemm.tma_mma_kernel import tma_mma_gemm

        return tma_mma_gemm(config, variant, device)

    def _grouped(
        self, config: Config, variant: Variant, problem: Contraction, device: Device
    ) -> Config:
        """With the largest group whose rows of A stay in half of L2 while B streams past them."""
        row_bytes = 2 * variant.halves * multiplied(problem, variant.lowering).sizes.k
        most = device.l2_bytes // 2 // (config.tile_m * row_bytes)
        grouped = (replace(config, group=group) for group in reversed(_GROUPS) if group <= most)
        return next((each for each in grouped if self.suits(each, variant, problem)), config)
