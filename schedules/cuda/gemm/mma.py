"""GEMMs on sm_80 and later: cp.async stages feeding mma.sync."""

from dataclasses import dataclass
from typing import Any

from tvmops.device import Device
from tvmops.ir.gemm import Contraction, Gemm
from tvmops.schedules.cuda import limits
from tvmops.schedules.cuda.gemm.lowering import Lowering
from tvmops.schedules.cuda.gemm.tensor_cores import (
    SPLITS,
    WAVES,
    TensorCoreFamily,
    filling_split,
    split_k_shared_bytes,
)
from tvmops.schedules.cuda.gemm.tiling import count_tiles
from tvmops.schedules.cuda.gemm.variant import VECTOR, Variant, halves, multiplied

_MOST_NARROW_COLUMNS = 160  # each tile across reads A again


@dataclass(frozen=True)
class Config:
    tile_m: int
    tile_n: int
    tile_k: int  # in half-precision elements; of TF32 it has half as many
    warps_m: int
    warps_n: int
    stages: int
    split: int = 1
    joined: int = 0
    waves: int = 1

    @property
    def extents(self) -> tuple[int, int]:
        return self.tile_m, self.tile_n

    @property
    def threads(self) -> int:
        return 32 * self.warps_m * self.warps_n

    @property
    def shared_bytes(self) -> int:
        return 2 * self.stages * (self.tile_m + self.tile_n) * self.tile_k + split_k_shared_bytes(
            self
        )


_NARROW = Config(128, 32, tile_k=32, warps_m=4, warps_n=1, stages=3)
#: Each has as many waves as fit a multiprocessor at once.
_FOR_WGRAD = [
    Config(128, 128, tile_k=64, warps_m=2, warps_n=4, stages=3, waves=1),
    Config(64, 128, tile_k=32, warps_m=2, warps_n=2, stages=4, waves=2),
    Config(128, 64, tile_k=32, warps_m=2, warps_n=2, stages=4, waves=2),
    Config(64, 64, tile_k=64, warps_m=2, warps_n=2, stages=3, waves=2),
    Config(32, 64, tile_k=64, warps_m=1, warps_n=2, stages=4, waves=2),
    Config(16, 64, tile_k=64, warps_m=1, warps_n=2, stages=4, waves=2),
]


class MmaGemm(TensorCoreFamily[Config]):
    name = "cuda.mma_gemm"
    revision = 2
    config_type = Config
    choices = {
        "tile_m": (16, 32, 64, 128, 256),
        "tile_n": (32, 64, 128, 256),
        "tile_k": (32, 64),
        "warps_m": (1, 2, 4),
        "warps_n": (1, 2, 4),
        "stages": (3, 4, 5, 8),
        "split": SPLITS,
        "joined": (0, 1),
        "waves": WAVES,
    }

    def lowering(self, problem: Contraction) -> Lowering:
        return Lowering(box=VECTOR // halves(problem))

    def fits(self, config: Config, variant: Variant, device: Device) -> bool:
        rows, columns = config.tile_m // config.warps_m, config.tile_n // config.warps_n
        return (
            super().fits(config, variant, device)
            and config.threads <= 256
            and rows in ((config.tile_m,) if config.tile_m <= 32 else (32, 64))
            and columns in (32, 64)
            and (config.warps_n > 1 or config.tile_n == _NARROW.tile_n)
            and (
                variant.terms == 1 or rows * columns < 64 * 64
            )  # float32 holds its accumulators twice
            and min(config.tile_m, config.tile_n) * config.tile_k >= config.threads * VECTOR
            and config.shared_bytes <= limits.BLOCK_SHARED_BYTES
        )

    def suits(self, config: Config, variant: Variant, problem: Contraction) -> bool:
        """Low tiles are for few rows, and narrow ones for columns that they pad less."""
        _, rows, columns, _ = multiplied(problem, variant.lowering).sizes
        return (
            config.tile_m >= min(64, rows // 4)
            and (config.tile_n > _NARROW.tile_n or _suits_narrow_tiles(columns))
            and super().suits(config, variant, problem)
        )

    def default(self, problem: Contraction, device: Device) -> Config:
        variant = self.variant(problem, device)
        assert variant
        if variant.is_wgrad:
            return self.fullest(_FOR_WGRAD, problem, device)
        gemm = multiplied(problem, variant.lowering)
        # BF16x3's totals, TF32's rounding and im2col's addresses each need more registers.
        # So do some epilogues, and the code for Blackwell.
        is_plain = isinstance(problem, Gemm) and problem.dtype != "float32"
        has_room = is_plain and not variant.has_hungry_epilogue and device.capability < 100
        large = Config(128, 128, tile_k=32, warps_m=2, warps_n=2 if has_room else 4, stages=4)
        is_busy = count_tiles(128, 128, gemm) >= device.multiprocessors
        tall = _NARROW if gemm.sizes.n <= _NARROW.tile_n else large
        if is_busy and self.candidate(tall, problem, device):
            return tall
        tile_m, warps_m = (16, 1) if gemm.sizes.m <= 32 else (64, 2)
        split = filling_split(tile_m, 64, gemm, variant)
        return Config(tile_m, 64, tile_k=64, warps_m=warps_m, warps_n=2, stages=4, split=split)

    def features(
        self, config: Config, variant: Variant, problem: Contraction, device: Device
    ) -> dict[str, float]:
        accumulators = config.tile_m * config.tile_n / config.threads
        return super().features(config, variant, problem, device) | {
            "accumulators_per_thread": accumulators
        }

    def prim_func(self, config: Config, variant: Variant, device: Device) -> Any:
        from tvmops.schedules.cuda.gemm.mma_kernel import mma_gemm

        return mma_gemm(config, variant, device)


def _suits_narrow_tiles(columns: int) -> bool:
    return columns <= _MOST_NARROW_COLUMNS and 0 < columns % 64 <= 32


class MmaConvAsGemm(MmaGemm):
    """For first layers, patch embeddings and pointwise NCHW convolutions."""

    name = "cuda.mma_conv_as_gemm"
    is_for_one_tap = True
    takes_in_nchw = ("x", "weight")  # staging reads any strides
