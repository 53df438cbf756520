"""A half-precision matrix product for sm_80 and later: cp.async stages feeding mma.sync."""

from dataclasses import dataclass
from typing import Any

from tvmops.device import Device
from tvmops.ops.dot import GemmLayout
from tvmops.schedules.cuda.tiling import common_vector, count_tiles, fits_int32, tile_features
from tvmops.schedules.family import Family
from tvmops.workload import Workload

SHARED_BYTES = 99 * 1024  # what sm_86, sm_89 and sm_120 give a block


@dataclass(frozen=True)
class Config:
    tile_m: int
    tile_n: int
    tile_k: int
    warps_m: int
    warps_n: int
    stages: int

    @property
    def threads(self) -> int:
        return 32 * self.warps_m * self.warps_n

    @property
    def shared_bytes(self) -> int:
        """The result leaves through the memory that held the stages."""
        operands = self.stages * (self.tile_m + self.tile_n) * self.tile_k
        return 2 * max(operands, self.tile_m * self.tile_n)


class MmaGemm(Family[GemmLayout, Config]):
    name = "cuda.mma_gemm"
    revision = 1
    operators = ("dot",)
    kind = "cuda"
    pipeline = "tirx"
    config_type = Config
    choices = {
        "tile_m": (64, 128, 256),
        "tile_n": (64, 128, 256),
        "tile_k": (32, 64),
        "warps_m": (2, 4),
        "warps_n": (2, 4),
        "stages": (3, 4, 5),
    }

    def variant(self, workload: Workload, device: Device) -> GemmLayout | None:
        if device.capability < 80 or workload.dtype == "float32":
            return None
        index = "int32" if fits_int32(workload) else "int64"
        return GemmLayout.of(workload, index, common_vector(workload))

    def fits(self, config: Config, variant: GemmLayout, device: Device) -> bool:
        warp_tile = config.tile_m // config.warps_m, config.tile_n // config.warps_n
        return (
            config.threads <= 256
            and all(side in (32, 64) for side in warp_tile)
            and config.shared_bytes <= SHARED_BYTES
        )

    def default(self, workload: Workload, device: Device) -> Config:
        if count_tiles(128, 128, workload) >= device.multiprocessors:
            return Config(128, 128, tile_k=32, warps_m=2, warps_n=2, stages=4)
        return Config(64, 64, tile_k=64, warps_m=2, warps_n=2, stages=4)

    def alignment(self, workload: Workload, variant: GemmLayout) -> int:
        return 2 * variant.vector

    def features(self, config: Config, workload: Workload, device: Device) -> dict[str, float]:
        return tile_features(config.tile_m, config.tile_n, workload, device) | {
            "sums_per_thread": config.tile_m * config.tile_n / config.threads,
            "vector": common_vector(workload),
        }

    def prim_func(self, config: Config, variant: GemmLayout, device: Device) -> Any:
        from tvmops.schedules.cuda.mma_gemm_kernel import mma_gemm

        return mma_gemm(config, variant)
