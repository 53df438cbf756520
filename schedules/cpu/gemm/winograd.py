"""3x3 convolutions on a CPU by Winograd's F(2x2, 3x3), which multiplies 16 times in place of 36.

Larger tiles would save more, but their results would depend on pixels outside their windows, and
would be less accurate than the frameworks'.
"""

import math
from dataclasses import dataclass
from typing import Any

from tvmops.device import VECTOR_UNITS, Device
from tvmops.ir.convolution import Convolution
from tvmops.schedules.family import Family

_FEWEST_CHANNELS = 16
#: With fewer, transforming the filters costs more than it saves.
_FEWEST_TILES = 32


@dataclass(frozen=True)
class Config:
    rows: int  # of the register tile
    vectors: int  # across it, which is a panel of filters
    strips: int  # register tiles down one task's block of Winograd tiles
    apart: int = 0  # whether each task transforms its filters itself, as suits a single block


class CpuWinograd(Family[Convolution, Convolution, Config]):
    name = "cpu.winograd"
    revision = 1
    problem_types = (Convolution,)
    takes_in_nchw = ("weight",)
    kind = "cpu"
    config_type = Config
    choices = {
        "rows": (4, 5, 6, 7, 12),
        "vectors": (2, 3, 4),
        "strips": (2, 4, 6, 10),
        "apart": (0, 1),
    }

    def variant(self, problem: Convolution, device: Device) -> Convolution | None:
        _, groups, channels, filters, *_ = problem.sizes
        windows = {
            (each.taps, each.stride, each.dilation) for each in (problem.down, problem.across)
        }
        is_taken = windows == {(3, 1, 1)} and groups == 1
        return problem.unsized if is_taken and min(channels, filters) >= _FEWEST_CHANNELS else None

    def fits(self, config: Config, variant: Convolution, device: Device) -> bool:
        return VECTOR_UNITS[device.arch].is_filled_by(config.rows, config.vectors)

    def suits(self, config: Config, variant: Convolution, problem: Convolution) -> bool:
        most = 2 * config.rows * config.strips if config.apart else math.inf
        return bool(_FEWEST_TILES <= count_tiles(problem) <= most)

    def default(self, problem: Convolution, device: Device) -> Config:
        vectors, tiles = VECTOR_UNITS[device.arch].registers // 8, count_tiles(problem)
        if tiles > 120:
            return Config(rows=6, vectors=vectors, strips=4)
        return Config(rows=5 if 40 < tiles <= 50 else 6, vectors=vectors, strips=10, apart=1)

    def features(
        self, config: Config, variant: Convolution, problem: Convolution, device: Device
    ) -> dict[str, float]:
        samples, _, _, filters, *_, height, width = problem.sizes
        panel = config.vectors * VECTOR_UNITS[device.arch].lanes
        tiles = math.ceil(count_tiles(problem) / config.rows) * config.rows
        computed = 4 * tiles * math.ceil(filters / panel) * panel
        return {"useful_share": samples * height * width * filters / computed}

    def prim_func(self, config: Config, variant: Convolution, device: Device) -> Any:
        from tvmops.schedules.cpu.gemm.winograd_kernel import winograd

        return winograd(config, variant, VECTOR_UNITS[device.arch].lanes)


def count_tiles(conv: Convolution) -> Any:
    samples, *_, height, width = conv.sizes
    return samples * ((height + 1) // 2) * ((width + 1) // 2)
