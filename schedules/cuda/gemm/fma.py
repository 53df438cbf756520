"""Full float32 GEMMs and convolutions on the CUDA cores: an SGEMM of plain FMAs.

It is for the GPUs on which BF16x3's six products cost more than one in float32.
"""

import math
from dataclasses import replace
from typing import Any

from tvmops.device import Device
from tvmops.ir.convolution import Convolution
from tvmops.ir.gemm import Contraction, Gemm
from tvmops.ir.tensor import TensorSpec
from tvmops.schedules.cuda.gemm.fma_layout import (
    LANES_M,
    LANES_N,
    VECTOR,
    Config,
    Loads,
    Variant,
)
from tvmops.schedules.cuda.gemm.lowering import is_pointwise
from tvmops.schedules.cuda.gemm.tiling import count_tiles, tile_features
from tvmops.schedules.cuda.limits import THREAD_REGISTERS
from tvmops.schedules.family import Family
from tvmops.schedules.implicit_gemm import ImplicitGemm, Operand

_SHARED_BYTES = 48 * 1024  # two such blocks fit a multiprocessor of any GPU
_FEW_REGISTERS = 128  # with which two blocks of eight warps are resident
_SQUEEZED = 12  # registers that the compiler can often save on the estimate
_SMALL_TILE = 80  # registers, by the estimate
_LEAST_DEPTH = 128  # along k, of one split
_MOST_SPLITS = 1024  # of all tiles together, which is plenty to fill any GPU
#: Guesses of what a tile's prologue and epilogue cost, and a split-K's last kernel, in steps of k.
_TILE_OVERHEAD, _SPLIT_OVERHEAD = 32, 96

#: Each has eight warps, so that a lone block gives every warp scheduler two.
_DEFAULTS = [
    Config(128, 128, tile_k=8, thread_m=8, thread_n=8),
    Config(128, 80, tile_k=16, thread_m=8, thread_n=10, slices=2),
    Config(96, 96, tile_k=16, thread_m=12, thread_n=6, slices=2),
    Config(128, 64, tile_k=16, thread_m=8, thread_n=8, slices=2),
    Config(64, 128, tile_k=16, thread_m=8, thread_n=8, slices=2),
    Config(64, 64, tile_k=16, thread_m=8, thread_n=4, slices=2),
    Config(32, 64, tile_k=16, thread_m=4, thread_n=4, slices=2),
    Config(64, 32, tile_k=16, thread_m=4, thread_n=4, slices=2),
    Config(32, 32, tile_k=32, thread_m=4, thread_n=4, slices=4),
]


class FmaGemm(Family[Contraction, Variant, Config]):
    name = "cuda.fma_gemm"
    revision = 1
    problem_types = (Gemm, Convolution)
    kind = "cuda"
    pipeline = "tirx"
    config_type = Config
    choices = {
        "tile_m": (32, 64, 96, 128, 256),
        "tile_n": (32, 64, 80, 96, 128),
        "tile_k": (8, 16, 32),
        "thread_m": (4, 6, 8, 12, 16),
        "thread_n": (4, 6, 8, 10),
        "slices": (1, 2, 4),
        "split": (1, 2, 3, 4, 8),
        "registers": (_FEW_REGISTERS, 168, THREAD_REGISTERS),
    }

    def variant(self, problem: Contraction, device: Device) -> Variant | None:
        if device.capability < 80 or problem.dtype != "float32" or problem.tf32:
            return None
        if problem.is_depthwise or not _counts_in_32_bits(problem):
            return None
        gemm = ImplicitGemm.of(problem)
        a, b = _loads(gemm.a, gemm.taps), _loads(gemm.b, gemm.taps)
        return Variant(problem.unsized, a, b, y_vector=_vector(gemm.y.run))

    def fits(self, config: Config, variant: Variant, device: Device) -> bool:
        return (
            config.tile_m % (LANES_M * config.thread_m) == 0
            and config.tile_n % (LANES_N * config.thread_n) == 0
            and config.threads in (128, 256)
            and config.slice_k in (8, 16)
            and config.shared_bytes <= _SHARED_BYTES
            and variant.registers(config) <= min(config.registers + _SQUEEZED, THREAD_REGISTERS)
            and (config.registers == THREAD_REGISTERS or config.resident > 1)
        )

    def suits(self, config: Config, variant: Variant, problem: Contraction) -> bool:
        """Only the smallest tiles may be mostly empty, and every split has a k tile of its own."""
        _, m, n, k = problem.gemm_sizes
        sides = ("tile_m", config.tile_m, m), ("tile_n", config.tile_n, n)
        is_filled = all(
            tile < 2 * size or tile == self.choices[name][0] for name, tile, size in sides
        )
        tiles = count_tiles(config.tile_m, config.tile_n, problem)
        return is_filled and config.split <= max(1, min(_MOST_SPLITS // tiles, k // _LEAST_DEPTH))

    def covers(self, built: Variant, wanted: Variant) -> bool:
        """Scalar accesses can move what vectors could."""
        return built.problem == wanted.problem and all(
            own <= widest for own, widest in zip(built.vectors, wanted.vectors, strict=True)
        )

    def default(self, problem: Contraction, device: Device) -> Config:
        """The one that gives the busiest multiprocessor the fewest instructions."""

        def cost(config: Config) -> float:
            own = tile_features(config.tile_m, config.tile_n, config.split, problem, device)
            depth = own["depth"] + _TILE_OVERHEAD + _SPLIT_OVERHEAD * (config.split > 1)
            loads = (config.thread_m + config.thread_n) / config.accumulators + 8 / own["reuse"]
            return own["waves"] * config.tile_m * config.tile_n * depth * (1 + loads)

        configs = (replace(each, split=n) for each in _DEFAULTS for n in self.choices["split"])
        best = min((each for each in configs if self.candidate(each, problem, device)), key=cost)
        variant = self.variant(problem, device)
        assert variant
        # Under the tighter bound, the addresses of scalar loads, im2col or more inputs may spill.
        is_plain = isinstance(problem, Gemm) and min(variant.vectors) == VECTOR
        is_plain &= len(problem.fusion.inputs) <= 1
        has_room = variant.registers(best) <= (_FEW_REGISTERS if is_plain else _SMALL_TILE)
        return replace(best, registers=_FEW_REGISTERS) if has_room else best

    def alignment(self, problem: Contraction, variant: Variant) -> int:
        return 16

    def workspaces(
        self, config: Config, variant: Variant, problem: Contraction
    ) -> tuple[TensorSpec, ...]:
        return config.workspaces(problem)

    def features(
        self, config: Config, variant: Variant, problem: Contraction, device: Device
    ) -> dict[str, float]:
        return tile_features(config.tile_m, config.tile_n, config.split, problem, device) | {
            "accumulators_per_thread": config.accumulators,
            "resident_threads": config.resident * config.threads,
        }

    def prim_func(self, config: Config, variant: Variant, device: Device) -> Any:
        from tvmops.schedules.cuda.gemm.fma_kernel import fma_gemm

        return fma_gemm(config, variant, device.capability)


def _loads(operand: Operand, taps: int) -> Loads:
    """k runs over a convolution's taps and channels in the weight's own order."""
    conv, sizes, strides = operand.images, operand.sizes, operand.strides
    if conv is None:
        vector = _vector(taps * sizes.column, strides.row, strides.batch)
        return Loads(operand.k_major, vector)
    if conv.channels_last:
        return Loads(k_major=True, vector=_vector(sizes.column), is_im2col=True)
    return Loads(False, vector=_vector(sizes.tap) if is_pointwise(conv) else 1, is_im2col=True)


def _vector(*lengths: int) -> int:
    return VECTOR if math.gcd(*lengths) % VECTOR == 0 else 1


def _counts_in_32_bits(problem: Contraction) -> bool:
    """Only the result's offsets have 64 bits. The operands' would take too many registers."""
    counts = [*problem.gemm_sizes, count_tiles(32, 32, problem)]
    counts += [each.size for each in problem.operands]
    counts += [each.spec(problem.domain).size for each in problem.fusion.inputs if not each.is_full]
    if isinstance(problem, Convolution):
        samples, groups, channels, _, height, width, *_ = problem.sizes
        padded = (height + 2 * problem.down.padding) * (width + 2 * problem.across.padding)
        counts += [samples * groups * channels * padded]
    return all(0 < count < 2**30 for count in counts)
