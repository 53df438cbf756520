"""A CPU GEMM of a few rows, which streams B from memory once and does not pack it."""

import math
from dataclasses import dataclass
from typing import Any

from tvmops.device import VECTOR_UNITS, Device
from tvmops.ir.gemm import Gemm
from tvmops.schedules.family import Family

_MOST_ROWS = 16
_FEWEST_WEIGHTS = 1 << 13  # below which packing costs next to nothing


@dataclass(frozen=True)
class Config:
    rows: int  # of A, that are multiplied at once
    streams: int  # rows of B as it is stored, that are read at once
    prefetch: int  # whether what follows those is fetched meanwhile


class CpuGemv(Family[Gemm, Gemm, Config]):
    name = "cpu.gemv"
    revision = 1
    problem_types = (Gemm,)
    kind = "cpu"
    config_type = Config
    choices = {"rows": (1, 2, 3, 4, 6, 8), "streams": (1, 2, 3, 4, 6, 8), "prefetch": (0, 1)}

    def variant(self, problem: Gemm, device: Device) -> Gemm | None:
        _, m, n, k = problem.sizes
        return problem.unsized if m <= _MOST_ROWS and n * k >= _FEWEST_WEIGHTS else None

    def fits(self, config: Config, variant: Gemm, device: Device) -> bool:
        registers = VECTOR_UNITS[device.arch].registers
        if not variant.transpose_b:  # the streams are summed, so they share accumulators
            return config.streams >= 4
        return (config.rows + 1) * config.streams < registers and config.rows * config.streams >= 4

    def suits(self, config: Config, variant: Gemm, problem: Gemm) -> bool:
        return config.rows < 2 * max(1, problem.sizes.m)

    def default(self, problem: Gemm, device: Device) -> Config:
        m = max(1, problem.sizes.m)
        share = math.ceil(m / math.ceil(m / 8))
        rows = min(each for each in self.choices["rows"] if each >= share)
        most = 4 if problem.transpose_b else 8
        configs = (Config(rows, each, 1) for each in self.choices["streams"][::-1] if each <= most)
        return next(each for each in configs if self.fits(each, problem, device))

    def features(
        self, config: Config, variant: Gemm, problem: Gemm, device: Device
    ) -> dict[str, float]:
        m = problem.sizes.m
        return {"useful_share": m / (math.ceil(m / config.rows) * config.rows)}

    def prim_func(self, config: Config, variant: Gemm, device: Device) -> Any:
        from tvmops.schedules.cpu.gemm.gemv_kernel import gemv

        return gemv(config, variant, VECTOR_UNITS[device.arch].lanes)
