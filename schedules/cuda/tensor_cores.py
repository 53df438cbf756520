"""What the families that multiply on tensor cores share. Nothing here imports TVM.

Their main loops read half-precision factors whose rows are aligned to 16 bytes. Any other factor
is first staged: copied into a workspace in that form.
"""

import math
from dataclasses import dataclass, replace
from typing import Any, Protocol, TypeVar

from tvmops.device import Device
from tvmops.ops.operator import Operand
from tvmops.ops.products import Product
from tvmops.schedules.cuda.strided import Factor, StridedProduct
from tvmops.schedules.cuda.tiling import count_tiles, tile_features
from tvmops.schedules.family import Family
from tvmops.schedules.products import (
    PRODUCTS,
    gemm_of,
    is_depthwise,
    layouts_of,
    product_of,
    sizes_of,
    strides_of,
)
from tvmops.workload import Workload

VECTOR = 8  # half-precision elements in 16 bytes
LINE = 64  # and in a cache line
SPLITS = (1, 2, 4, 8, 16)

_LEAST_DEPTH = 256  # of one part of a split sum
_MOST_JOINED = 8  # blocks in a portable cluster
_MOST_PARTS = 640  # of all tiles' split sums, which is plenty to fill any GPU


@dataclass(frozen=True)
class Variant:
    product: Product[Any]
    #: The most elements, up to VECTOR, that divide each factor's runs and strides.
    vectors: tuple[int, int]
    staged: tuple[bool, bool]
    y_vector: int
    has_whole_lines: bool  # whether no LINE of a row of the result spans two runs
    is_strided: bool  # whether the operands' strides are arguments

    @property
    def planes(self) -> int:
        """A float32 factor is staged as three bfloat16 ones, which add up to it."""
        return 3 if self.product.dtype == "float32" else 1

    @property
    def dtype(self) -> str:
        """That the tensor cores multiply."""
        return "bfloat16" if self.planes > 1 else self.product.dtype

    def workspaces(
        self, problem: StridedProduct, config: "Tiled", pitch: Any
    ) -> tuple[Operand, ...]:
        """`pitch(factor)` is the length of its staged rows."""
        copies = (
            Operand(f"staged_{each.name}", (self.planes, *each.sizes[:3], pitch(each)), self.dtype)
            for each, is_staged in zip((problem.a, problem.b), self.staged, strict=True)
            if is_staged
        )
        parts = Operand("parts", (config.split, *problem.gemm[:3]), "float32")
        return (*copies, parts) if has_parts(config) else tuple(copies)


class Tiled(Protocol):
    @property
    def tile_m(self) -> int: ...
    @property
    def tile_n(self) -> int: ...
    @property
    def split(self) -> int:
        """The parts of k that different blocks sum. They are added in order."""

    @property
    def joined(self) -> int:
        """Whether those blocks are a cluster. If not, a last kernel adds their parts."""


Config = TypeVar("Config", bound=Tiled)


class TensorCoreFamily(Family[Variant, Config]):
    operators = PRODUCTS
    kind = "cuda"
    pipeline = "tirx"

    def variant(self, workload: Workload, device: Device) -> Variant | None:
        product, problem = product_of(workload), problem_of(workload)
        factors, y = (problem.a, problem.b), problem.y
        if device.capability < 80 or is_depthwise(workload) or not _counts_in_32_bits(problem):
            return None
        a_vector, b_vector = (math.gcd(VECTOR, each.run, *each.run_strides) for each in factors)
        a_is_staged, b_is_staged = (_needs_staging(each, product.dtype) for each in factors)
        return Variant(
            product,
            (a_vector, b_vector),
            (a_is_staged, b_is_staged),
            y_vector=math.gcd(VECTOR, y.run),
            has_whole_lines=y.run_stride is None or y.run % LINE == 0,
            is_strided=bool(strides_of(workload)),
        )

    def fits(self, config: Config, variant: Variant, device: Device) -> bool:
        return not config.joined or (device.capability >= 90 and 1 < config.split <= _MOST_JOINED)

    def suits(self, config: Config, variant: Variant, workload: Workload) -> bool:
        """Only the smallest tiles may be mostly empty."""
        gemm = gemm_of(workload)
        sides = ("tile_m", config.tile_m, gemm.m), ("tile_n", config.tile_n, gemm.n)
        is_filled = all(
            tile < 2 * size or tile == self.choices[name][0] for name, tile, size in sides
        )
        return is_filled and config.split <= most_parts(config.tile_m, config.tile_n, workload)

    def covers(self, built: Variant, wanted: Variant) -> bool:
        """Narrow vectors can move what wider ones could."""
        widths = zip(
            (*built.vectors, built.y_vector), (*wanted.vectors, wanted.y_vector), strict=True
        )
        is_alike = replace(wanted, vectors=built.vectors, y_vector=built.y_vector) == built
        return is_alike and all(own <= widest for own, widest in widths)

    def alignment(self, workload: Workload, variant: Variant) -> int:
        return 16

    def workspaces(
        self, config: Config, variant: Variant, workload: Workload
    ) -> tuple[Operand, ...]:
        return *variant.workspaces(problem_of(workload), config, _pitch), *layouts_of(workload)

    def features(
        self, config: Config, variant: Variant, workload: Workload, device: Device
    ) -> dict[str, float]:
        return tile_features(config.tile_m, config.tile_n, config.split, workload, device)


def has_parts(config: Tiled) -> bool:
    return config.split > 1 and not config.joined


def joined_blocks(config: Tiled) -> int:
    """That add their parts within a cluster."""
    return config.split if config.joined else 1


def joining_bytes(config: Tiled) -> int:
    """Of shared memory, for `ClusterSum`."""
    return config.joined * (16 + 4 * (config.split - 1) * config.tile_m * config.tile_n)


def problem_of(workload: Workload) -> StridedProduct:
    return StridedProduct.of(product_of(workload), sizes_of(workload), strides_of(workload))


def most_parts(tile_m: int, tile_n: int, workload: Workload) -> int:
    tiles = count_tiles(tile_m, tile_n, workload)
    return max(1, min(_MOST_PARTS // tiles, int(gemm_of(workload).k) // _LEAST_DEPTH))


def filling_split(tile_m: int, tile_n: int, workload: Workload, device: Device) -> int:
    """The most parts that leave each block a multiprocessor of its own."""
    room = device.multiprocessors // count_tiles(tile_m, tile_n, workload)
    most = max(1, min(room, most_parts(tile_m, tile_n, workload)))
    return max(split for split in SPLITS if split <= most)


def _needs_staging(factor: Factor, dtype: str) -> bool:
    has_groups = bool(factor.images) and factor.sizes.batch > 1
    is_aligned = all(stride % VECTOR == 0 for stride in factor.run_strides)
    return dtype == "float32" or factor.is_transposed or has_groups or not is_aligned


def _pitch(factor: Factor) -> int:
    """Long rows begin at cache lines."""
    unit = LINE if factor.sizes.column > 4 * LINE else VECTOR
    return int(math.ceil(factor.sizes.column / unit) * unit)


def _counts_in_32_bits(problem: StridedProduct) -> bool:
    """Offsets have 64 bits, but sizes, and the numbers of tiles and threads, do not."""
    batch, m, n, k = problem.gemm
    tiles = batch * math.ceil(m / 16) * math.ceil(n / 64)
    vectors = [
        math.prod(each.sizes[:3]) * math.ceil(each.sizes.column / VECTOR)
        for each in (problem.a, problem.b)
    ]
    return all(0 < count < 2**30 for count in (m, n, k * problem.taps, tiles, *vectors))
