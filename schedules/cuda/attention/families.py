"""Attention on sm_80 and later: cp.async stages feeding mma.sync, within 99 KB."""

import dataclasses
import functools
import math
from abc import abstractmethod
from dataclasses import dataclass
from typing import Any, TypeVar

from tvmops.device import Device
from tvmops.ir.attention import Attention
from tvmops.ir.tensor import ITEM_BYTES, TensorSpec
from tvmops.schedules.cuda.attention.layout import (
    DKV,
    DQ,
    FORWARD,
    FRAGMENT,
    VECTOR_BYTES,
    Layout,
    Tiling,
    Variant,
    workspaces,
)
from tvmops.schedules.family import Family

_WIDEST = 512
_SPLITS = (1, 2, 4, 8, 16, 32, 64)
_LEAST_KEYS = 256  # of one split
_MOST_SPLITS = 1024  # of all tiles together, which is plenty to fill any GPU
_GOOD_SHARE = 0.75  # of the best `useful_share`, with which an earlier default is preferred

_CHOICES = {
    "tile_m": (16, 32, 64, 128),
    "tile_n": (16, 32, 64, 128),
    "warps_m": (1, 2, 4, 8),
    "warps_n": (1, 2, 4, 8),
    "stages": (1, 2, 3, 4),
    "in_registers": (0, 1),
}


@dataclass(frozen=True)
class ForwardConfig(Tiling):
    """m counts queries, and n keys."""

    split: int = 1


@dataclass(frozen=True, kw_only=True)
class BackwardConfig(Tiling):
    """For dk and dv, m counts keys, and n queries. The kernel for dq has the same warps."""

    dq_tile_m: int  # queries
    dq_tile_n: int  # keys

    @property
    def for_dq(self) -> Tiling:
        shared = self.warps_m, self.warps_n, self.stages, self.in_registers
        return Tiling(self.dq_tile_m, self.dq_tile_n, *shared)

    @property
    def is_valid(self) -> bool:
        return super().is_valid and self.for_dq.is_valid

    @property
    def preference(self) -> tuple[int, ...]:
        pairs = zip(super().preference, self.for_dq.preference, strict=True)
        return tuple(map(sum, pairs))


Config = TypeVar("Config", bound=Tiling)


class _MmaAttention(Family[Attention, Variant, Config]):
    revision = 1
    problem_types = (Attention,)
    kind = "cuda"
    pipeline = "tirx"
    is_backward: bool

    @abstractmethod
    def layouts(self, config: Config, problem: Attention) -> list[Layout]:
        """Of its kernels."""

    def split(self, config: Config) -> int:
        return 1

    def for_sizes(self, config: Config, problem: Attention, device: Device) -> Config:
        return config

    def variant(self, problem: Attention, device: Device) -> Variant | None:
        is_own = device.capability >= 80 and problem.backward == self.is_backward
        if not (
            is_own and problem.has_work and has_vectors(problem) and counts_in_32_bits(problem)
        ):
            return None
        is_grouped = problem.sizes.heads > problem.sizes.key_heads
        return Variant(problem.unsized, is_grouped) if self._likely(problem.unsized) else None

    def fits(self, config: Config, variant: Variant, device: Device) -> bool:
        return all(each.fits for each in self.layouts(config, variant.problem))

    def alignment(self, problem: Attention, variant: Variant) -> int:
        return VECTOR_BYTES

    def workspaces(
        self, config: Config, variant: Variant, problem: Attention
    ) -> tuple[TensorSpec, ...]:
        return workspaces(problem, self.split(config))

    def features(
        self, config: Config, variant: Variant, problem: Attention, device: Device
    ) -> dict[str, float]:
        layouts = self.layouts(config, problem)
        return {
            "useful_share": self._useful_share(config, problem, device),
            "resident_warps": min(each.resident_blocks(device) for each in layouts)
            * config.threads
            / 32,
            "warp_rows": config.warp_rows,
            "registers": max(each.registers for each in layouts),
        }

    def default(self, problem: Attention, device: Device) -> Config:
        """The first that fills its tiles and the GPU about as well as any."""
        configs = (self.for_sizes(each, problem, device) for each in self._likely(problem.unsized))
        shares = {each: self._useful_share(each, problem, device) for each in configs}
        return next(each for each in shares if shares[each] >= _GOOD_SHARE * max(shares.values()))

    @functools.cached_property
    def configs(self) -> list[Config]:
        return [each for each in super().configs if each.is_valid]

    @functools.cache  # noqa: B019 (families live as long as the process)
    def _likely(self, problem: Attention) -> list[Config]:
        """For each height of tile, the likeliest that fits, in order of preference."""
        plain = (each for each in self.configs if each.stages <= 2 and self.split(each) == 1)
        fitting = [each for each in plain if all(own.fits for own in self.layouts(each, problem))]
        roomy = [
            each for each in fitting if all(own.is_roomy for own in self.layouts(each, problem))
        ]
        found: dict[int, Config] = {}
        for config in sorted(roomy or fitting, key=lambda each: each.preference):
            found.setdefault(config.tile_m, config)
        return list(found.values())

    def _useful_share(self, config: Config, problem: Attention, device: Device) -> float:
        layouts = self.layouts(config, problem)
        return min(_useful_share(each, self.split(config), device) for each in layouts)


class MmaAttention(_MmaAttention[ForwardConfig]):
    name = "cuda.mma_attention"
    config_type = ForwardConfig
    choices = _CHOICES | {"split": _SPLITS}
    is_backward = False

    def layouts(self, config: ForwardConfig, problem: Attention) -> list[Layout]:
        return [Layout(problem, FORWARD, config)]

    def split(self, config: ForwardConfig) -> int:
        return config.split

    def suits(self, config: ForwardConfig, variant: Variant, problem: Attention) -> bool:
        blocks, _, keys = _count_blocks(*self.layouts(config, problem))
        return config.split <= max(1, min(keys // _LEAST_KEYS, _MOST_SPLITS // max(1, blocks)))

    def for_sizes(self, config: ForwardConfig, problem: Attention, device: Device) -> ForwardConfig:
        """Split until each multiprocessor has two blocks."""
        blocks, _, keys = _count_blocks(*self.layouts(config, problem))
        most = min(
            keys // _LEAST_KEYS, min(4 * device.multiprocessors, _MOST_SPLITS) // max(1, blocks)
        )
        is_idle = blocks < device.multiprocessors or config.tile_m == FRAGMENT
        split = max(each for each in _SPLITS if each <= max(1, most * is_idle))
        return dataclasses.replace(config, split=split)

    def prim_func(self, config: ForwardConfig, variant: Variant, device: Device) -> Any:
        from tvmops.schedules.cuda.attention.forward_kernel import attention

        (layout,) = self.layouts(config, variant.problem)
        return attention(layout, config.split, variant, device)


class MmaAttentionBackward(_MmaAttention[BackwardConfig]):
    name = "cuda.mma_attention_backward"
    config_type = BackwardConfig
    choices = _CHOICES | {"dq_tile_m": _CHOICES["tile_m"], "dq_tile_n": (16, 32, 64)}
    is_backward = True

    def layouts(self, config: BackwardConfig, problem: Attention) -> list[Layout]:
        return [Layout(problem, DQ, config.for_dq), Layout(problem, DKV, config)]

    def prim_func(self, config: BackwardConfig, variant: Variant, device: Device) -> Any:
        from tvmops.schedules.cuda.attention.backward_kernel import attention

        dq, dkv = self.layouts(config, variant.problem)
        return attention(dq, dkv, variant, device)


def has_vectors(problem: Attention) -> bool:
    """Whether cp.async or TMA can copy every row, in a width that the tiles hold."""
    size = VECTOR_BYTES // ITEM_BYTES[problem.dtype]
    views = (problem.view(name) for name in problem.operands if name not in ("mask", "statistics"))
    is_aligned = all(each % size == 0 for view in views for each in (view.offset, *view.strides))
    widths = problem.width, problem.value_width
    return is_aligned and all(each % 8 == 0 and each <= _WIDEST for each in widths)


def counts_in_32_bits(problem: Attention) -> bool:
    """The rows of a key head, and the blocks of the smallest tile."""
    stacks, group, queries, keys = problem.extents
    rows = max(group * queries, keys)
    return max(rows, stacks * math.ceil(rows / FRAGMENT)) < 2**30


def _count_blocks(layout: Layout) -> tuple[int, int, int]:
    """With the numbers of resident and of streamed rows of a key head."""
    stacks, group, queries, keys = layout.problem.extents
    own, streamed = (keys, queries) if layout.roles == DKV else (group * queries, keys)
    return stacks * math.ceil(own / layout.tiling.tile_m), own, streamed


def _useful_share(layout: Layout, split: int, device: Device) -> float:
    (blocks, own, streamed), tiling = _count_blocks(layout), layout.tiling
    return filled_share(
        (own, tiling.tile_m), (streamed, tiling.tile_n), (blocks * split, device.multiprocessors)
    )


def filled_share(*sizes: tuple[int, int]) -> float:
    """What is not padding, when each size is rounded up to a multiple of its step."""
    return math.prod(size / (math.ceil(size / step) * step) for size, step in sizes if size)
