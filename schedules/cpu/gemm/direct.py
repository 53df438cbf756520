"""A direct convolution on a CPU, which reads its windows from the images and makes no im2col."""

import math
from dataclasses import dataclass
from typing import Any

from tvmops.device import VECTOR_UNITS, Device
from tvmops.ir.convolution import Convolution
from tvmops.schedules.family import Family

_BLOCK_ELEMENTS = 1 << 16  # of the images under a task's pixels, which should stay in L2


@dataclass(frozen=True)
class Config:
    rows: int  # of the register tile, which are pixels
    vectors: int  # across it, which is a panel of filters
    pixels: int  # of one task, at most


class CpuDirectConv(Family[Convolution, Convolution, Config]):
    name = "cpu.direct_conv"
    revision = 1
    problem_types = (Convolution,)
    takes_in_nchw = ("weight",)
    kind = "cpu"
    config_type = Config
    choices = {"rows": (4, 5, 6, 7, 12), "vectors": (2, 3, 4), "pixels": (128, 256, 512)}

    def variant(self, problem: Convolution, device: Device) -> Convolution | None:
        _, groups, channels, filters, *_ = problem.sizes
        has_panel = filters >= 2 * VECTOR_UNITS[device.arch].lanes
        return problem.unsized if groups == 1 and channels > 0 and has_panel else None

    def fits(self, config: Config, variant: Convolution, device: Device) -> bool:
        return VECTOR_UNITS[device.arch].is_filled_by(config.rows, config.vectors)

    def default(self, problem: Convolution, device: Device) -> Config:
        vectors = VECTOR_UNITS[device.arch].registers // 8
        is_deep = 256 * problem.sizes.channels > _BLOCK_ELEMENTS < 256 * count_pixels(problem)
        configs = (Config(rows, vectors, 128 if is_deep else 256) for rows in (6, 5))
        return max(configs, key=lambda each: round(_useful_share(each, problem, device), 1))

    def features(
        self, config: Config, variant: Convolution, problem: Convolution, device: Device
    ) -> dict[str, float]:
        return {"useful_share": _useful_share(config, problem, device)}

    def prim_func(self, config: Config, variant: Convolution, device: Device) -> Any:
        from tvmops.schedules.cpu.gemm.direct_kernel import direct_conv

        return direct_conv(config, variant, VECTOR_UNITS[device.arch].lanes)


def count_pixels(conv: Convolution) -> Any:
    """Of the result."""
    return conv.sizes.samples * conv.sizes.y_height * conv.sizes.y_width


def _useful_share(config: Config, conv: Convolution, device: Device) -> float:
    sizes = max(1, count_pixels(conv)), conv.sizes.filters
    tile = config.rows, config.vectors * VECTOR_UNITS[device.arch].lanes
    return float(math.prod(a / (math.ceil(a / b) * b) for a, b in zip(sizes, tile, strict=True)))
