"""GEMMs on Hopper: TMA loads feeding wgmma, on a persistent grid."""

import math
from dataclasses import dataclass
from typing import Any

from tvmops.device import Device
from tvmops.ir.convolution import ConvolutionPass
from tvmops.ir.gemm import Contraction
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
from tvmops.schedules.cuda.gemm.variant import LINE, Variant, halves, multiplied
from tvmops.schedules.implicit_gemm import ImplicitGemm
from tvmops.schedules.traversal import Traversal

TILE_K = LINE  # one 128-byte row, the widest that TMA swizzles
SUBTILE = 16 * LINE  # elements in the unit of a warp's stores
STORE_SUBTILES = 2  # per warp: one is filled while the other leaves

_WORKING_REGISTERS = 32  # of a thread, besides its accumulators
_FRAGMENT_REGISTERS = 16  # of one band's stage, if it is multiplied from registers
_DEEP = 1024  # a k at which the main loop outweighs the epilogue


@dataclass(frozen=True)
class Config:
    tile_m: int
    tile_n: int
    consumers: int  # warpgroups that multiply, each on its own rows of the tile
    stages: int
    cluster_m: int  # blocks that share one load of B
    cluster_n: int  # blocks that share one load of A
    group: int  # see `TileScheduler`
    split: int = 1
    joined: int = 0
    waves: int = 1

    @property
    def extents(self) -> tuple[int, int]:
        return self.tile_m * self.cluster_m, self.tile_n * self.cluster_n

    @property
    def shared_bytes(self) -> int:
        operands = self.stages * (self.tile_m + self.tile_n) * TILE_K
        subtiles = 4 * self.consumers * STORE_SUBTILES * SUBTILE
        return 2 * (operands + subtiles) + 16 * self.stages + split_k_shared_bytes(self)

    def wgmma_rows(self, variant: Variant) -> int:
        """The side of the tile that the consumers share out."""
        return self.tile_n if is_swapped(variant) else self.tile_m

    def bands(self, variant: Variant) -> int:
        """Of 64 rows, that each consumer has."""
        return self.wgmma_rows(variant) // (64 * self.consumers)

    def resident(self, variant: Variant, device: Device) -> int:
        """The blocks that fit a multiprocessor. With two, one multiplies while the other stores."""

        def fit(blocks: int) -> bool:
            ceded = self._registers_with_ceded(variant, blocks) if is_swapped(variant) else None
            has_registers = self._needed_registers(variant) <= (ceded or self._registers(blocks))
            return has_registers and blocks <= limits.resident_blocks(self.shared_bytes, device)

        return sum(map(fit, (1, 2)))

    def spare_registers(self, variant: Variant, device: Device) -> int:
        """Of a consumer thread, during the main loop."""
        own = self.consumer_registers(variant, device) or self._registers(
            self.resident(variant, device)
        )
        return own - self._needed_registers(variant)

    def consumer_registers(self, variant: Variant, device: Device) -> int | None:
        """The producer cedes some, if fragments, addresses or inputs would crowd the rest."""
        inputs, resident = variant.problem.fusion.inputs, self.resident(variant, device)
        has_large_inputs = len(inputs) > 1 or any(each.is_full for each in inputs)
        is_hungry = is_swapped(variant) or variant.phases > 1 or has_large_inputs
        return self._registers_with_ceded(variant, resident) if is_hungry else None

    def _registers_with_ceded(self, variant: Variant, blocks: int) -> int | None:
        if self.consumers * blocks != 2:
            return None
        at_launch = limits.thread_registers(blocks * 4 * (self.consumers + 1))
        return at_launch + (at_launch - producer_registers(variant)) // self.consumers

    def _registers(self, blocks: int) -> int:
        return limits.thread_registers(blocks * (4 * self.consumers + 1))

    def _needed_registers(self, variant: Variant) -> int:
        copies = 2 if variant.terms > 1 else 1
        accumulators = copies * self.tile_m * self.tile_n // (128 * self.consumers)
        fragments = _FRAGMENT_REGISTERS * self.bands(variant) if is_swapped(variant) else 0
        return accumulators + fragments + _WORKING_REGISTERS


_LARGEST = Config(128, 256, 2, stages=4, cluster_m=2, cluster_n=1, group=8)
_LARGEST_SWAPPED = Config(256, 128, 2, stages=4, cluster_m=1, cluster_n=2, group=8)
#: An epilogue that loads a full input from unaligned rows spills with any larger tile.
_FOR_NARROW_LOADS = Config(128, 64, 2, stages=8, cluster_m=1, cluster_n=1, group=8)
_FOR_FEW_FILTERS = [Config(64, 256, 1, 4, 1, 2, group=8), Config(256, 64, 2, 4, 2, 1, group=8)]
_FOR_DEEP_K = [
    Config(tile_m, tile_n, consumers, stages, 1, 1, group=8, waves=waves)
    for waves in WAVES
    for tile_m, tile_n, consumers, stages in [
        (128, 256, 2, 4),
        (256, 128, 2, 4),
        (128, 192, 2, 4),
        (128, 128, 2, 6),
        (64, 256, 2, 4),
        (64, 256, 1, 4),
        (64, 192, 1, 6),
        (64, 128, 1, 8),
        (128, 64, 1, 8),
        (64, 64, 1, 8),
    ]
]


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
        "waves": WAVES,
    }

    def lowering(self, problem: Contraction) -> Lowering:
        return Lowering(box=LINE // halves(problem), needs_k_major_a=problem.tf32)

    def variant(self, problem: Contraction, device: Device) -> Variant | None:
        variant = super().variant(problem, device) if device.arch == "sm_90a" else None
        return variant if variant and tma_can_load(problem, variant.lowering) else None

    def fits(self, config: Config, variant: Variant, device: Device) -> bool:
        return (
            super().fits(config, variant, device)
            and config.wgmma_rows(variant) % (64 * config.consumers) == 0
            and not (config.joined and config.cluster_m * config.cluster_n > 1)
            and config.resident(variant, device) > 0
        )

    def suits(self, config: Config, variant: Variant, problem: Contraction) -> bool:
        gemm = multiplied(problem, variant.lowering).sizes
        rows, columns = math.ceil(gemm.m / config.tile_m), math.ceil(gemm.n / config.tile_n)
        return (
            config.cluster_m <= rows
            and config.cluster_n <= columns
            and (config.group == 8 or min(rows, columns) > 8)
            and super().suits(config, variant, problem)
        )

    def default(self, problem: Contraction, device: Device) -> Config:
        """The largest tile that keeps most of the GPU busy."""
        variant = self.variant(problem, device)
        assert variant
        largest = _LARGEST_SWAPPED if is_swapped(variant) else _LARGEST
        gemm = multiplied(problem, variant.lowering)
        if variant.is_wgrad:
            return self.fullest([largest, *_FOR_DEEP_K], problem, device)
        if variant.is_for_training and variant.phases == 1 and gemm.sizes.k >= _DEEP:
            config = self.fullest([largest, *_FOR_DEEP_K], problem, device)
            if 2 * count_tiles(config.tile_m, config.tile_n, gemm) >= device.multiprocessors:
                return config
        # A phase's tiles are shallow, and slow to store. With few stages, two blocks take turns.
        stages = 4 if variant.phases > 1 else 8
        first = [largest]
        if variant.loads_full_inputs_to_registers:
            first = [] if variant.has_whole_y_vectors else [_FOR_NARROW_LOADS]
        for config in [
            *first,
            Config(128, 128, 2, stages=6, cluster_m=1, cluster_n=1, group=8),
            *(_FOR_FEW_FILTERS if isinstance(problem, ConvolutionPass) else []),
            Config(64, 128, 1, stages, cluster_m=1, cluster_n=1, group=8),
            Config(128, 64, 1, stages=4, cluster_m=1, cluster_n=1, group=8),
        ]:
            tiles = count_tiles(config.tile_m, config.tile_n, gemm)
            is_busy = tiles >= 0.9 * device.multiprocessors
            if is_busy and self.candidate(config, problem, device):
                return config
        split = filling_split(64, 64, gemm, variant)
        return Config(64, 64, 1, 6, 1, 1, group=8, split=split, joined=int(split == 2))

    def features(
        self, config: Config, variant: Variant, problem: Contraction, device: Device
    ) -> dict[str, float]:
        return super().features(config, variant, problem, device) | {
            "cluster": config.cluster_m * config.cluster_n,
            "resident": config.resident(variant, device),
        }

    def prim_func(self, config: Config, variant: Variant, device: Device) -> Any:
        from tvmops.schedules.cuda.gemm.hopper_kernel import hopper_gemm

        return hopper_gemm(config, variant, device)


class HopperConvAsGemm(HopperGemm):
    """For first layers, patch embeddings and pointwise NCHW convolutions."""

    name = "cuda.hopper_conv_as_gemm"
    is_for_one_tap = True
    takes_in_nchw = ("x", "weight")  # staging reads any strides


def is_swapped(variant: Variant) -> bool:
    """wgmma reads TF32 from shared memory only if it is k-major, and has registers only for A.

    So a B that is not k-major changes places with A, which transposes the accumulators.
    """
    return variant.problem.tf32 and not variant.k_major[1]


def producer_registers(variant: Variant) -> int:
    """That it keeps, if it cedes any. A wgrad's holds a tap and a channel for each box."""
    return 56 if variant.is_wgrad else 40


def tma_can_load(problem: Contraction, lowering: Lowering) -> bool:
    if not isinstance(problem, ConvolutionPass):
        return True
    images, folded = ImplicitGemm.of(problem).im2col, lowering.folded(problem)
    return all(map(_tma_can_follow, (folded.staged(images) if folded else images).traversals))


def _tma_can_follow(traversal: Traversal) -> bool:
    """The limits of cuTensorMapEncodeIm2col, for an image."""
    return traversal.stride <= 8 and all(abs(corner) <= 127 for corner in traversal.corners)
