"""A half-precision matrix product for Hopper: TMA loads feeding wgmma, on a persistent grid."""

from dataclasses import dataclass
from typing import Any

from tvmops.device import Device
from tvmops.ops.dot import DOT, Gemm, GemmLayout
from tvmops.schedules.cuda.tiling import common_vector, count_tiles, tile_features
from tvmops.schedules.family import Family
from tvmops.workload import Workload

TILE_K = 64  # one 128-byte row, the widest that TMA swizzles
SLAB = 64 * 64  # elements in the unit of the epilogue's stores
STORE_SLABS = 2  # per consumer: one is filled while the other leaves


@dataclass(frozen=True)
class Config:
    tile_m: int
    tile_n: int
    consumers: int  # warpgroups that multiply, each on its own rows of the tile
    stages: int
    cluster_m: int  # blocks that share one load of B
    cluster_n: int  # blocks that share one load of A
    group: int  # see `grouped_order`

    @property
    def sums_per_thread(self) -> int:
        return self.tile_m * self.tile_n // (128 * self.consumers)

    @property
    def shared_bytes(self) -> int:
        operands = self.stages * (self.tile_m + self.tile_n) * TILE_K
        return 2 * (operands + self.consumers * STORE_SLABS * SLAB) + 16 * self.stages


class HopperGemm(Family[GemmLayout, Config]):
    name = "cuda.hopper_gemm"
    revision = 1
    operators = ("dot",)
    kind = "cuda"
    pipeline = "tirx"
    config_type = Config
    choices = {
        "tile_m": (64, 128, 256),
        "tile_n": (64, 128, 256),
        "consumers": (1, 2),
        "stages": (4, 6, 8),
        "cluster_m": (1, 2),
        "cluster_n": (1, 2),
        "group": (8, 16),
    }

    def variant(self, workload: Workload, device: Device) -> GemmLayout | None:
        sizes = [size for operand in DOT.operands(workload) for size in operand.shape]
        accepted = (
            device.arch == "sm_90a"
            and workload.dtype != "float32"
            and common_vector(workload) == 8
            and all(0 < size < 2**30 for size in sizes)
        )
        return GemmLayout.of(workload, "int32", vector=8) if accepted else None

    def fits(self, config: Config, variant: GemmLayout, device: Device) -> bool:
        return (
            config.tile_m >= 64 * config.consumers
            and config.sums_per_thread <= 128
            and config.shared_bytes <= device.shared_bytes
        )

    def default(self, workload: Workload, device: Device) -> Config:
        if count_tiles(128, 256, workload) >= device.multiprocessors:
            return Config(128, 256, consumers=2, stages=4, cluster_m=2, cluster_n=1, group=8)
        return Config(64, 128, consumers=1, stages=8, cluster_m=1, cluster_n=1, group=8)

    def alignment(self, workload: Workload, variant: GemmLayout) -> int:
        return 16

    def features(self, config: Config, workload: Workload, device: Device) -> dict[str, float]:
        features = tile_features(config.tile_m, config.tile_n, workload, device)
        cluster = config.cluster_m * config.cluster_n
        return features | {"cluster": cluster, "steps": Gemm.of(workload).k / TILE_K}

    def prim_func(self, config: Config, variant: GemmLayout, device: Device) -> Any:
        from tvmops.schedules.cuda.hopper_gemm_kernel import hopper_gemm

        return hopper_gemm(config, variant, device.multiprocessors)
