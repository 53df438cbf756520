"""Products on Hopper: TMA loads feeding wgmma, on a persistent grid."""

import math
from dataclasses import dataclass
from typing import Any

from tvmops.device import Device
from tvmops.ops.convolution import Convolution, Slide
from tvmops.schedules.cuda.tensor_cores import (
    LINE,
    SPLITS,
    TensorCoreFamily,
    Variant,
    filling_split,
    joining_bytes,
)
from tvmops.schedules.cuda.tiling import count_tiles
from tvmops.schedules.products import gemm_of, product_of
from tvmops.workload import Workload

TILE_K = LINE  # one 128-byte row, the widest that TMA swizzles
SLAB = 16 * LINE  # elements in the unit of a warp's stores
STORE_SLABS = 2  # per warp: one is filled while the other leaves

_WORKING_REGISTERS = 32  # of a thread, besides its sums
_RESERVED_BYTES = 1024  # of shared memory, for each block


@dataclass(frozen=True)
class Config:
    tile_m: int
    tile_n: int
    consumers: int  # warpgroups that multiply, each on its own rows of the tile
    stages: int
    cluster_m: int  # blocks that share one load of B
    cluster_n: int  # blocks that share one load of A
    group: int  # see `Grid`
    split: int = 1
    joined: int = 0

    @property
    def shared_bytes(self) -> int:
        operands = self.stages * (self.tile_m + self.tile_n) * TILE_K
        slabs = 4 * self.consumers * STORE_SLABS * SLAB
        return 2 * (operands + slabs) + 16 * self.stages + joining_bytes(self)

    def resident(self, variant: Variant, device: Device) -> int:
        """The blocks that fit a multiprocessor. With two, one multiplies while the other stores."""
        copies = 2 if variant.planes > 1 else 1
        sums = copies * self.tile_m * self.tile_n // (128 * self.consumers)

        def fit(blocks: int) -> bool:
            warps_per_scheduler = math.ceil(blocks * (4 * self.consumers + 1) / 4)
            registers = min(255, 512 // warps_per_scheduler)
            shared_bytes = blocks * self.shared_bytes + (blocks - 1) * _RESERVED_BYTES
            return sums + _WORKING_REGISTERS <= registers and shared_bytes <= device.shared_bytes

        return sum(map(fit, (1, 2)))


class HopperGemm(TensorCoreFamily[Config]):
    name = "cuda.hopper_gemm"
    revision = 2
    config_type = Config
    choices = {
        "tile_m": (64, 128, 256),
        "tile_n": (64, 128, 192, 256),
        "consumers": (1, 2),
        "stages": (3, 4, 6, 8),
        "cluster_m": (1, 2),
        "cluster_n": (1, 2),
        "group": (8, 16),
        "split": SPLITS,
        "joined": (0, 1),
    }

    def variant(self, workload: Workload, device: Device) -> Variant | None:
        product = product_of(workload)
        slides = (product.down, product.across) if isinstance(product, Convolution) else ()
        is_reachable = device.arch == "sm_90a" and all(map(_tma_can_follow, slides))
        return super().variant(workload, device) if is_reachable else None

    def fits(self, config: Config, variant: Variant, device: Device) -> bool:
        return (
            super().fits(config, variant, device)
            and config.tile_m >= 64 * config.consumers
            and not (config.joined and config.cluster_m * config.cluster_n > 1)
            and config.resident(variant, device) > 0
        )

    def suits(self, config: Config, variant: Variant, workload: Workload) -> bool:
        gemm = gemm_of(workload)
        rows, columns = math.ceil(gemm.m / config.tile_m), math.ceil(gemm.n / config.tile_n)
        return (
            config.cluster_m <= rows
            and config.cluster_n <= columns
            and (config.group == 8 or min(rows, columns) > 8)
            and super().suits(config, variant, workload)
        )

    def default(self, workload: Workload, device: Device) -> Config:
        """The largest tile that keeps most of the GPU busy."""
        variant = self.variant(workload, device)
        assert variant
        for config in [
            Config(128, 256, 2, stages=4, cluster_m=2, cluster_n=1, group=8),
            Config(128, 128, 2, stages=6, cluster_m=1, cluster_n=1, group=8),
            Config(64, 128, 1, stages=8, cluster_m=1, cluster_n=1, group=8),
        ]:
            tiles = count_tiles(config.tile_m, config.tile_n, workload)
            is_busy = tiles >= 0.9 * device.multiprocessors
            if is_busy and self.candidate(config, workload, device):
                return config
        split = filling_split(64, 64, workload, device)
        return Config(64, 64, 1, 6, 1, 1, group=8, split=split, joined=int(split == 2))

    def features(
        self, config: Config, variant: Variant, workload: Workload, device: Device
    ) -> dict[str, float]:
        return super().features(config, variant, workload, device) | {
            "cluster": config.cluster_m * config.cluster_n,
            "resident": config.resident(variant, device),
        }

    def prim_func(self, config: Config, variant: Variant, device: Device) -> Any:
        from tvmops.schedules.cuda.hopper_gemm_kernel import hopper_gemm

        return hopper_gemm(config, variant, device)


def _tma_can_follow(slide: Slide) -> bool:
    """The limits of cuTensorMapEncodeIm2col, for an image."""
    return slide.stride <= 8 and slide.padding <= 127 and slide.reach - slide.padding <= 128
