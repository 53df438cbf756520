"""A CPU product that packs its factors and keeps a tile of sums in vector registers."""

import math
from dataclasses import dataclass
from typing import Any

from tvmops.device import VECTOR_UNITS, Device
from tvmops.ops.convolution import Convolution
from tvmops.ops.operator import Operand
from tvmops.ops.products import Gemm, Product
from tvmops.schedules.family import Family
from tvmops.schedules.products import (
    PRODUCTS,
    is_depthwise,
    layouts_of,
    product_of,
    sizes_of,
    strides_of,
)
from tvmops.workload import Workload

_MANY = 32  # products, which occupy most teams of threads


@dataclass(frozen=True)
class Variant:
    product: Product[Any]
    is_strided: bool


@dataclass(frozen=True)
class Config:
    rows: int  # of the register tile
    vectors: int  # across the register tile
    depth: int  # of one packed block, along k
    width: int  # of one packed block of B, which should stay in L2 or L3
    strips: int  # register tiles down one packed band of A
    apart: int = 0  # whether each of a batch's products is one thread's task


class PackedGemm(Family[Variant, Config]):
    name = "cpu.packed_gemm"
    revision = 2
    operators = PRODUCTS
    kind = "cpu"
    config_type = Config
    choices = {
        "rows": (4, 6, 8, 12, 14),
        "vectors": (2, 3, 4),
        "depth": (256, 384, 768, 1152),
        "width": (192, 384, 576, 1152),
        "strips": (1, 2, 4, 8),
        "apart": (0, 1),
    }

    def variant(self, workload: Workload, device: Device) -> Variant | None:
        if is_depthwise(workload):
            return None
        return Variant(product_of(workload), is_strided=bool(strides_of(workload)))

    def fits(self, config: Config, variant: Variant, device: Device) -> bool:
        # The sums, one row of B and one broadcast element of A should about fill the registers.
        registers = VECTOR_UNITS[device.arch].registers
        needed = (config.rows + 1) * config.vectors + 1
        return 0.75 * registers <= needed <= registers

    def suits(self, config: Config, variant: Variant, workload: Workload) -> bool:
        return not config.apart or matrices(variant.product, sizes_of(workload)).batch > 1

    def default(self, workload: Workload, device: Device) -> Config:
        vectors = VECTOR_UNITS[device.arch].registers // 8
        if matrices(product_of(workload), sizes_of(workload)).batch >= _MANY:
            return Config(rows=6, vectors=vectors, depth=384, width=384, strips=4, apart=1)
        return Config(rows=6, vectors=vectors, depth=1152, width=1152, strips=4, apart=0)

    def workspaces(
        self, config: Config, variant: Variant, workload: Workload
    ) -> tuple[Operand, ...]:
        return *partial_sums(variant.product, sizes_of(workload)), *layouts_of(workload)

    def features(
        self, config: Config, variant: Variant, workload: Workload, device: Device
    ) -> dict[str, float]:
        gemm = matrices(variant.product, sizes_of(workload))
        columns = config.vectors * VECTOR_UNITS[device.arch].lanes
        tiles = math.ceil(gemm.m / config.rows) * math.ceil(gemm.n / columns)
        return {
            "useful_share": gemm.m * gemm.n / (tiles * config.rows * columns),
            "block_size": config.depth * config.width,
            "k_blocks": math.ceil(gemm.k / config.depth),
        }

    def prim_func(self, config: Config, variant: Variant, device: Device) -> Any:
        from tvmops.schedules.cpu.packed_gemm_kernel import packed_gemm

        return packed_gemm(config, variant, VECTOR_UNITS[device.arch].lanes)


def matrices(product: Product[Any], sizes: Any) -> Gemm:
    """In NCHW, each sample's group is a product of its own, so that y's rows are contiguous."""
    if not isinstance(product, Convolution) or product.channels_last:
        return product.gemm(sizes)
    return product.gemm(sizes._replace(samples=1))._replace(batch=sizes.samples * sizes.groups)


def partial_sums(product: Product[Any], sizes: Any) -> tuple[Operand, ...]:
    """Half-precision results keep theirs in float32 between blocks of k."""
    y = product.operands(sizes)[-1]
    return () if y.dtype == "float32" else (Operand("sums", y.shape, "float32"),)
