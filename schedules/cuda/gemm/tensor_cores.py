"""What the families that multiply on tensor cores share. Nothing here imports TVM."""

import math
from abc import abstractmethod
from dataclasses import replace
from typing import TypeVar

from tvmops.device import Device
from tvmops.ir.convolution import ConvolutionPass, WeightGradient
from tvmops.ir.gemm import Contraction, Gemm
from tvmops.ir.tensor import TensorSpec
from tvmops.schedules.cuda.gemm.folded_windows import can_fold
from tvmops.schedules.cuda.gemm.lowering import Lowering, is_pointwise, staged_columns
from tvmops.schedules.cuda.gemm.tiling import count_tiles, tile_features
from tvmops.schedules.cuda.gemm.variant import (
    ABREAST,
    LINE,
    VECTOR,
    Tiled,
    Variant,
    halves,
    is_bf16x3,
    multiplied,
)
from tvmops.schedules.family import Family
from tvmops.schedules.implicit_gemm import Operand

SPLITS = (1, 2, 4, 8, 16)
WAVES = (1, 2)

_LEAST_DEPTH = 256  # along k, of one split
_MOST_CLUSTERED = 8  # blocks in a portable cluster
_MOST_SPLITS = 640  # of all tiles together, which is plenty to fill any GPU
_LEAST_PIXELS = 128  # of a sample that is a GEMM of its own

Config = TypeVar("Config", bound=Tiled)


class TensorCoreFamily(Family[Contraction, Variant, Config]):
    problem_types = (Gemm, ConvolutionPass)
    kind = "cuda"
    pipeline = "tirx"
    #: Whether it is for the convolutions that can be a GEMM of one tap, and runs them as that.
    is_for_one_tap = False

    @abstractmethod
    def lowering(self, problem: Contraction) -> Lowering:
        """What the main loop asks of any problem."""

    def variant(self, problem: Contraction, device: Device) -> Variant | None:
        if device.capability < 80 or problem.is_depthwise:
            return None
        own = self.lowering(problem)
        lowering = _with_one_tap(problem, own) if self.is_for_one_tap else own
        if lowering is None or not _counts_in_32_bits(problem, lowering):
            return None
        return Variant.of(problem, lowering, device)

    def fits(self, config: Config, variant: Variant, device: Device) -> bool:
        unused = config.split if variant.is_wgrad else config.waves
        if unused != 1:
            return False
        if config.joined:
            return device.capability >= 90 and 1 < config.split <= _MOST_CLUSTERED
        return config.split == 1 or variant.phases == 1

    def suits(self, config: Config, variant: Variant, problem: Contraction) -> bool:
        """Only the smallest tiles may be mostly empty."""
        gemm = multiplied(problem, variant.lowering)
        fills_m = config.tile_m < 2 * gemm.sizes.m or config.tile_m == self.choices["tile_m"][0]
        fills_n = config.tile_n < 2 * gemm.sizes.n or config.tile_n <= LINE
        is_filled = fills_m and fills_n
        return is_filled and config.split <= most_splits(config.tile_m, config.tile_n, gemm)

    def covers(self, built: Variant, wanted: Variant) -> bool:
        """Narrow vectors can move what wider ones could."""
        widths = zip(
            (*built.vectors, built.y_vector), (*wanted.vectors, wanted.y_vector), strict=True
        )
        is_alike = replace(wanted, vectors=built.vectors, y_vector=built.y_vector) == built
        return is_alike and all(own <= widest for own, widest in widths)

    def alignment(self, problem: Contraction, variant: Variant) -> int:
        return 16

    def workspaces(
        self, config: Config, variant: Variant, problem: Contraction
    ) -> tuple[TensorSpec, ...]:
        splits = count_splits(config, variant, problem)
        return tuple(variant.workspaces(problem, config, _pitch, splits))

    def features(
        self, config: Config, variant: Variant, problem: Contraction, device: Device
    ) -> dict[str, float]:
        splits, gemm = count_splits(config, variant, problem), multiplied(problem, variant.lowering)
        return tile_features(config.tile_m, config.tile_n, splits, gemm, device)

    def fullest(self, configs: list[Config], problem: Contraction, device: Device) -> Config:
        """For a deep k: the first that does the most useful work for each byte that it moves."""

        def merit(config: Config) -> float:
            candidate = self.candidate(config, problem, device)
            if candidate is None:
                return 0
            own = candidate.features(problem)
            return own["useful_share"] * own["reuse"] * own["depth"] / (own["depth"] + _LEAST_DEPTH)

        return max(configs, key=merit)


def count_splits(config: Tiled, variant: Variant, problem: Contraction) -> int:
    """The split-K factor. A wgrad has few tiles, so its own is whatever fills the GPU."""
    if not variant.is_wgrad:
        return config.split
    gemm = multiplied(problem, variant.lowering)
    cluster = math.prod(config.extents) // (config.tile_m * config.tile_n)
    room = config.waves * variant.multiprocessors // (cluster * count_tiles(*config.extents, gemm))
    return max(1, min(room, int(gemm.sizes.k) // _LEAST_DEPTH))


def split_k_cluster(config: Tiled) -> int:
    """The blocks that add their accumulators within a cluster."""
    return config.split if config.joined else 1


def split_k_shared_bytes(config: Tiled) -> int:
    """Of shared memory, for `ClusterSplitK`."""
    return config.joined * (16 + 4 * (config.split - 1) * config.tile_m * config.tile_n)


def most_splits(tile_m: int, tile_n: int, gemm: Gemm) -> int:
    tiles = count_tiles(tile_m, tile_n, gemm)
    return max(1, min(_MOST_SPLITS // tiles, int(gemm.sizes.k) // _LEAST_DEPTH))


def filling_split(tile_m: int, tile_n: int, gemm: Gemm, variant: Variant) -> int:
    """The largest split-K factor that leaves each block a multiprocessor of its own."""
    room = variant.multiprocessors // count_tiles(tile_m, tile_n, gemm)
    most = max(1, min(room, most_splits(tile_m, tile_n, gemm))) if variant.phases == 1 else 1
    return max(split for split in SPLITS if split <= most)


def _with_one_tap(conv: Contraction, lowering: Lowering) -> Lowering | None:
    if not isinstance(conv, ConvolutionPass) or is_bf16x3(conv):
        return None
    if can_fold(conv):
        return replace(lowering, folded_channels=conv.sizes.channels)
    if conv.channels_last or isinstance(conv, WeightGradient):
        return None  # these read a pointwise convolution's images in place already
    pixels = conv.sizes.height * conv.sizes.width
    is_readable = pixels >= _LEAST_PIXELS and pixels * halves(conv) % VECTOR == 0
    is_plain = is_pointwise(conv) and conv.sizes.groups == 1
    return replace(lowering, by_sample=True) if is_plain and is_readable else None


def _pitch(operand: Operand) -> int:
    """Long rows begin at cache lines."""
    columns = staged_columns(operand)
    unit = LINE if columns > 4 * LINE else VECTOR
    return int(math.ceil(columns / unit) * unit)


def _counts_in_32_bits(problem: Contraction, lowering: Lowering) -> bool:
    """Offsets have 64 bits, but sizes, and the numbers of tiles and threads, do not."""
    gemm, vector = lowering.gemm(problem), VECTOR // halves(problem)
    batch, m, n, k = gemm.sizes
    counts = [m, n, k * gemm.taps, gemm.phases * batch * math.ceil(m / 16) * math.ceil(n / 64)]
    counts += [each.spec(problem.domain).size for each in problem.fusion.inputs if not each.is_full]
    for each in (gemm.a, gemm.b):
        abreast = 1 if each.contiguous == "column" else ABREAST
        vectors = math.ceil(each.sizes.column / (abreast * vector)) * abreast
        counts += [math.prod(each.sizes[:3]) * vectors]
        if folded := lowering.folded(problem, each):
            counts += [math.prod(folded.shape(each)) // vector, math.prod(each.sizes)]
    if gemm.phases > 1:
        counts += [gemm.phases * max(m, n)]
    if isinstance(problem, WeightGradient):
        counts += [batch * m * n]
    return all(0 < count < 2**30 for count in counts)
