"""Attention's backward pass on Hopper: TMA loads feeding wgmma, with no atomics."""

import dataclasses
import math
from dataclasses import dataclass
from typing import Any

from tvmops.device import Device
from tvmops.ir.attention import Attention
from tvmops.ir.tensor import TensorSpec
from tvmops.schedules.cuda.attention.families import filled_share
from tvmops.schedules.cuda.attention.hopper import BARRIER_PAIR, CONSUMER_ROWS, hopper_variant
from tvmops.schedules.cuda.attention.layout import (
    DKV,
    DQ,
    FRAGMENT,
    VECTOR_BYTES,
    Roles,
    Variant,
    workspaces,
)
from tvmops.schedules.cuda.gemm.hopper import STORE_SUBTILES, SUBTILE
from tvmops.schedules.cuda.gemm.variant import LINE
from tvmops.schedules.family import Family

_WIDEST = 128  # of which a thread can accumulate both dk and dv
_WORKING_REGISTERS = 32  # of a thread, besides its accumulators and its resident fragments
_STAGES = (4, 3)  # the consumers are out of phase, so between them they hold two
_TILES = (64, 80, 128)
_SWIZZLE_ROWS = 8  # after which the swizzle repeats. Every tile begins at a multiple.
_LONGEST_PERSISTENT = 2048  # of causal queries


@dataclass(frozen=True)
class Config:
    """Each kernel keeps 128 rows resident, and streams the other operands past them."""

    tile_n: int  # queries, in the kernel for dk and dv
    dq_tile_n: int  # keys
    pingpong: int = 0  # whether the consumers take turns on the tensor cores
    persistent: int = 0  # whether a block takes several tiles, and loads one as it ends another

    consumers = 2
    tile_m = consumers * CONSUMER_ROWS
    resident = 1  # block on a multiprocessor
    registers = 24, 240  # of a producer's thread and a consumer's, out of 3 * 168


@dataclass(frozen=True)
class BackwardLayout:
    """The resident tiles, the stages, the results' subtiles, then the barriers. In elements."""

    problem: Attention
    roles: Roles
    config: Config
    tile_n: int
    device: Device

    def rows(self, operand: str) -> int:
        if operand == "corrections":
            return math.ceil(self.tile_n / FRAGMENT / _SWIZZLE_ROWS) * _SWIZZLE_ROWS
        return self.tile_n if operand in self.roles.streamed else self.config.tile_m

    def columns(self, operand: str) -> int:
        """TMA pads a row to whole lines with zeros."""
        return LINE if operand == "corrections" else math.ceil(self.width(operand) / LINE) * LINE

    def width(self, operand: str) -> int:
        return int(self.problem.shape(operand)[3])

    @property
    def stages(self) -> int:
        """As many as fit, or else 0."""
        fitting = (
            n for n in _STAGES if 2 * sum(self._sizes(n).values()) <= self.device.shared_bytes
        )
        return next(fitting, 0)

    def offset(self, part: str) -> int:
        sizes = self._sizes(self.stages)
        return sum(list(sizes.values())[: list(sizes).index(part)])

    @property
    def nbytes(self) -> int:
        return 2 * sum(self._sizes(self.stages).values())

    @property
    def spare_registers(self) -> int:
        """Beside the results, and one tile's scores with their gradients."""
        results = sum(map(self.columns, self.roles.results)) // 2
        return self.config.registers[1] - results - self.tile_n - _WORKING_REGISTERS

    @property
    def in_registers(self) -> bool:
        """Whether the resident operands are. That halves what a narrow wgmma reads."""
        fragments = sum(math.ceil(self.width(each) / FRAGMENT) for each in self.roles.resident)
        return 4 * fragments <= self.spare_registers

    @property
    def widest_tile(self) -> int:
        others = (dataclasses.replace(self, tile_n=each) for each in _TILES)
        return max(each.tile_n for each in others if each.stages and each.spare_registers >= 0)

    def _sizes(self, stages: int) -> dict[str, int]:
        counts = dict.fromkeys(self.roles.resident, 1) | dict.fromkeys(self.roles.streamed, stages)
        return {name: n * self.rows(name) * self.columns(name) for name, n in counts.items()} | {
            "subtiles": 4 * self.config.consumers * STORE_SUBTILES * SUBTILE,
            "resident_barriers": BARRIER_PAIR,
            "streamed_barriers": stages * BARRIER_PAIR,
        }


class HopperAttentionBackward(Family[Attention, Variant, Config]):
    """It leaves masks, float32, wider heads and few queries to `MmaAttentionBackward`."""

    name = "cuda.hopper_attention_backward"
    revision = 1
    problem_types = (Attention,)
    kind = "cuda"
    pipeline = "tirx"
    config_type = Config
    choices = {"tile_n": _TILES, "dq_tile_n": _TILES, "pingpong": (0, 1), "persistent": (0, 1)}

    def variant(self, problem: Attention, device: Device) -> Variant | None:
        return hopper_variant(problem, device, _WIDEST) if problem.backward else None

    def fits(self, config: Config, variant: Variant, device: Device) -> bool:
        """Each kernel has its narrowest tile and its widest."""
        layouts = _layouts(config, variant.problem, device)
        return all(each.tile_n in (_TILES[0], each.widest_tile) for each in layouts)

    def alignment(self, problem: Attention, variant: Variant) -> int:
        return VECTOR_BYTES

    def workspaces(
        self, config: Config, variant: Variant, problem: Attention
    ) -> tuple[TensorSpec, ...]:
        return workspaces(problem, 1)

    def features(
        self, config: Config, variant: Variant, problem: Attention, device: Device
    ) -> dict[str, float]:
        layouts = _layouts(config, problem, device)
        return {
            "useful_share": min(map(_useful_share, layouts)),
            "in_registers": sum(each.in_registers for each in layouts),
            "stages": min(each.stages for each in layouts),
        }

    def default(self, problem: Attention, device: Device) -> Config:
        # Long causal tiles are very unequal, and the GPU's own scheduler shares them out best.
        is_uneven = problem.causal and problem.sizes.queries > _LONGEST_PERSISTENT
        config = Config(64, 64, pingpong=1, persistent=int(not is_uneven))
        # Narrow heads have short GEMMs, so a wider tile saves much of the waiting between them.
        wider = dataclasses.replace(config, dq_tile_n=128)
        dq, _ = _layouts(wider, problem, device)
        is_long = problem.sizes.keys > 4 * wider.dq_tile_n
        return wider if is_long and dq.stages and dq.in_registers else config

    def prim_func(self, config: Config, variant: Variant, device: Device) -> Any:
        from tvmops.schedules.cuda.attention.hopper_backward_kernel import attention

        dq, dkv = _layouts(config, variant.problem, device)
        return attention(dq, dkv, variant, device)


def _layouts(config: Config, problem: Attention, device: Device) -> list[BackwardLayout]:
    tiles = {DQ: config.dq_tile_n, DKV: config.tile_n}
    return [BackwardLayout(problem, roles, config, tiles[roles], device) for roles in tiles]


def _useful_share(layout: BackwardLayout) -> float:
    batch, heads, key_heads, queries, keys = layout.problem.sizes
    is_dq, tile_m = layout.roles == DQ, layout.config.tile_m
    stacks, own, streamed = (heads, queries, keys) if is_dq else (key_heads, keys, queries)
    blocks = batch * stacks * math.ceil(own / tile_m), layout.device.multiprocessors
    return filled_share((own, tile_m), (streamed, layout.tile_n), blocks)
