"""Channels-last convolutions whose filters are so small that a warp keeps its own in registers.

These are first layers, and the narrow layers of mobile networks. A GEMM's tiles would be mostly
padding for them, and staging would write the image out again.
"""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

from tvmops.device import Device
from tvmops.ir.convolution import Convolution
from tvmops.schedules.cuda import limits
from tvmops.schedules.cuda.gemm.tiling import index_type
from tvmops.schedules.family import Family

CHUNK = 4  # channels of one tap, which are a thread's share of an mma.sync's k
STRIP = 8  # columns of results; a warp's mma.sync covers two rows of them

_GEMM_TILE = 64  # of k and of n, which a layer with that many channels and filters fills
_MOST_STEPS, _MOST_FILTERS, _MOST_THREADS = 16, 128, 512
_SHARED_BYTES = 96 << 10  # of a multiprocessor, for its resident blocks
_WORKING_REGISTERS = 40  # for addresses, fragments and the epilogue's arithmetic


@dataclass(frozen=True)
class Variant:
    conv: Convolution
    channels: int
    filters: int

    @property
    def chunks(self) -> int:
        """In a pixel, whose last one is padded with zeros."""
        return math.ceil(self.channels / CHUNK)

    @property
    def steps(self) -> int:
        """Along k, of one mma.sync each."""
        return math.ceil(self.conv.taps * self.chunks / 4)

    def vector(self, operand: str) -> int:
        """The channels that one load takes."""
        return math.gcd(CHUNK, self.channels) if self.conv.is_channels_last(operand) else 1


@dataclass(frozen=True)
class Config:
    rows: int  # of a block's tile of results
    strips: int  # across it
    filters: int  # of a warp


class Block(NamedTuple):
    """It has a warp for each strip and each slice of the filters."""

    config: Config
    variant: Variant

    @property
    def threads(self) -> int:
        return 32 * self.config.strips * math.ceil(self.variant.filters / self.config.filters)

    @property
    def patch(self) -> tuple[int, int]:
        """The height and the width of the pixels that its tile reads."""
        down, across = self.variant.conv.down, self.variant.conv.across
        rows, columns = self.config.rows, self.config.strips * STRIP
        return (rows - 1) * down.stride + down.reach, (columns - 1) * across.stride + across.reach

    @property
    def patch_chunks(self) -> int:
        return math.prod(self.patch) * self.variant.chunks

    @property
    def loads(self) -> int:
        """The chunks of a patch that each thread fetches."""
        return math.ceil(self.patch_chunks / self.threads)

    @property
    def shared_bytes(self) -> int:
        return 2 * CHUNK * self.patch_chunks

    @property
    def registers(self) -> int:
        """An estimate, for a thread."""
        variant, lanes = self.variant, self.config.filters // 4
        fetched = min(CHUNK, variant.channels) if variant.vector("x") == 1 else 2
        inputs = variant.conv.fusion.inputs
        full = sum(each.is_full for each in inputs)
        epilogue = lanes * (min(len(inputs) - full, 3) + 2 + full * self.config.rows // 2)
        return (
            _WORKING_REGISTERS + variant.steps * (lanes + 1) + self.loads * (fetched + 2) + epilogue
        )

    @property
    def resident(self) -> int:
        """On one multiprocessor."""
        threads = limits.resident_threads(self.registers)
        return min(threads // self.threads, _SHARED_BYTES // self.shared_bytes, 16)


class DirectConv(Family[Convolution, Variant, Config]):
    name = "cuda.direct_conv"
    revision = 1
    problem_types = (Convolution,)
    kind = "cuda"
    pipeline = "tirx"
    config_type = Config
    choices = {"rows": (2, 4, 8, 14), "strips": (1, 2, 4, 7), "filters": (16, 32)}
    fixes_channels = True
    takes_in_nchw = ("x", "weight")

    def variant(self, problem: Convolution, device: Device) -> Variant | None:
        sizes = problem.sizes
        variant = Variant(problem.unsized, sizes.channels, sizes.filters)
        takes = (
            device.capability >= 80
            and problem.dtype != "float32"
            and problem.channels_last
            and sizes.groups == 1
            and sizes.filters <= _MOST_FILTERS
            and min(sizes.channels, sizes.filters) < _GEMM_TILE
            and sizes.y_width >= STRIP
            and variant.steps <= _MOST_STEPS
            and index_type(problem) == "int32"
        )
        has_configs = takes and any(self.fits(each, variant, device) for each in self.configs)
        return variant if has_configs else None

    def fits(self, config: Config, variant: Variant, device: Device) -> bool:
        block = Block(config, variant)
        return (
            variant.filters % (config.filters // 4) == 0  # a thread stores all of its own, or none
            and config.filters < variant.filters + 16
            and block.threads <= _MOST_THREADS
            and block.shared_bytes <= limits.STATIC_SHARED_BYTES
            and block.registers <= limits.THREAD_REGISTERS
            and block.resident > 0
        )

    def default(self, problem: Convolution, device: Device) -> Config:
        variant = self.variant(problem, device)
        assert variant

        def promise(config: Config) -> tuple[float, ...]:
            block = Block(config, variant)
            has_overlap = min(block.resident, 2) * min(block.resident * block.threads, 256)
            shape = config.filters, -abs(config.rows - 8), -abs(block.threads - 128)
            return has_overlap * _useful_share(config, problem), *shape

        return max((each for each in self.configs if self.fits(each, variant, device)), key=promise)

    def alignment(self, problem: Convolution, variant: Variant) -> int:
        return 16

    def features(
        self, config: Config, variant: Variant, problem: Convolution, device: Device
    ) -> dict[str, float]:
        block = Block(config, variant)
        return {
            "useful_share": _useful_share(config, problem),
            "resident_threads": block.resident * block.threads,
        }

    def prim_func(self, config: Config, variant: Variant, device: Device) -> Any:
        from tvmops.schedules.cuda.gemm.direct_kernel import direct_conv

        return direct_conv(Block(config, variant), device)


def _useful_share(config: Config, conv: Convolution) -> float:
    sizes = conv.sizes.y_height, conv.sizes.y_width, conv.sizes.filters
    tile = config.rows, config.strips * STRIP, config.filters
    shares = (size / (math.ceil(size / own) * own) for size, own in zip(sizes, tile, strict=True))
    return float(math.prod(shares))
