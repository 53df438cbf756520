"""Attention's forward pass on Hopper: TMA loads feeding wgmma, as in FlashAttention-3."""

import dataclasses
import math
from dataclasses import dataclass
from typing import Any

from tvmops.device import Device
from tvmops.ir.attention import Attention
from tvmops.schedules.cuda import limits
from tvmops.schedules.cuda.attention.families import counts_in_32_bits, filled_share, has_vectors
from tvmops.schedules.cuda.attention.layout import VECTOR_BYTES, Variant
from tvmops.schedules.cuda.gemm.hopper import STORE_SUBTILES, SUBTILE
from tvmops.schedules.cuda.gemm.variant import LINE
from tvmops.schedules.family import Family

CONSUMER_ROWS = 64  # those of one wgmma
BARRIER_PAIR = 8  # elements, that a pipeline needs for each stage

_WIDEST = 256  # that one wgmma accumulates
_WORKING_REGISTERS = 32  # of a thread, besides the scores, the weights and the result
_GOOD_SHARE = 0.85  # of the best `useful_share`, with which an earlier default is preferred
#: Of a producer's thread and a consumer's, by the number of consumers. They must add up to no more
#: than the block was launched with, or the consumers wait for ever.
_REGISTERS = {1: (32, 224), 2: (40, 232), 3: (32, 160)}


@dataclass(frozen=True)
class Config:
    consumers: int  # warpgroups, each with its own queries
    tile_n: int  # keys
    stages: int = 2
    pingpong: int = 0  # whether the consumers take turns on the tensor cores
    persistent: int = 0  # whether a block takes several tiles, and loads one as it ends another

    @property
    def tile_m(self) -> int:
        return CONSUMER_ROWS * self.consumers

    @property
    def resident(self) -> int:
        """Blocks on a multiprocessor. A lone consumer would leave the tensor cores idle."""
        return 2 if self.consumers == 1 else 1

    @property
    def registers(self) -> tuple[int, int]:
        return _REGISTERS[self.consumers]


@dataclass(frozen=True)
class SharedLayout:
    """The stages of q, k and v, the result's subtiles, then the barriers. In elements."""

    problem: Attention
    config: Config

    def rows(self, operand: str) -> int:
        return self.config.tile_m if operand == "q" else self.config.tile_n

    def columns(self, operand: str) -> int:
        """TMA pads a row to whole lines with zeros."""
        width = self.problem.value_width if operand == "v" else self.problem.width
        return math.ceil(width / LINE) * LINE

    def stages(self, operand: str) -> int:
        return 1 if operand == "q" else self.config.stages

    def offset(self, part: str) -> int:
        sizes = self._sizes
        return sum(list(sizes.values())[: list(sizes).index(part)])

    @property
    def nbytes(self) -> int:
        return 2 * sum(self._sizes.values())

    @property
    def _sizes(self) -> dict[str, int]:
        tiles = {name: self.stages(name) * self.rows(name) * self.columns(name) for name in "qkv"}
        barriers = {f"{name}_barriers": self.stages(name) * BARRIER_PAIR for name in "qkv"}
        return tiles | {"y": 4 * self.config.consumers * STORE_SUBTILES * SUBTILE} | barriers


_DEFAULTS = [
    Config(3, 128, pingpong=1),
    Config(2, 128, pingpong=1),
    Config(2, 96, pingpong=1),
    Config(2, 64, pingpong=1),
    Config(1, 128),
    Config(1, 64),
]


class HopperAttention(Family[Attention, Variant, Config]):
    """It leaves masks, float32, wider heads and few queries to `MmaAttention`."""

    name = "cuda.hopper_attention"
    revision = 1
    problem_types = (Attention,)
    kind = "cuda"
    pipeline = "tirx"
    config_type = Config
    choices = {
        "consumers": tuple(_REGISTERS),
        "tile_n": (64, 96, 112, 128, 160, 192, 208),
        "stages": (2, 3),
        "pingpong": (0, 1),
        "persistent": (0, 1),
    }

    def variant(self, problem: Attention, device: Device) -> Variant | None:
        return None if problem.backward else hopper_variant(problem, device, _WIDEST)

    def fits(self, config: Config, variant: Variant, device: Device) -> bool:
        shared = SharedLayout(variant.problem, config).nbytes
        return (
            config.resident <= limits.resident_blocks(shared, device)
            and _spare_registers(config, variant.problem) >= 0
            and not (config.pingpong and config.consumers == 1)
        )

    def alignment(self, problem: Attention, variant: Variant) -> int:
        return VECTOR_BYTES

    def features(
        self, config: Config, variant: Variant, problem: Attention, device: Device
    ) -> dict[str, float]:
        return {
            "useful_share": _useful_share(config, problem, device),
            "spare_registers": _spare_registers(config, problem),
        }

    def default(self, problem: Attention, device: Device) -> Config:
        """The first that fills its tiles and the GPU about as well as any."""
        fitting = (each for each in _DEFAULTS if self.candidate(each, problem, device))
        shares = {each: _useful_share(each, problem, device) for each in fitting}
        config = next(each for each in shares if shares[each] >= _GOOD_SHARE * max(shares.values()))
        # Causal tiles are unequal, and the GPU's own scheduler shares them out as blocks end.
        return dataclasses.replace(config, persistent=int(not problem.causal))

    def prim_func(self, config: Config, variant: Variant, device: Device) -> Any:
        from tvmops.schedules.cuda.attention.hopper_kernel import attention

        return attention(config, variant, device)


def hopper_variant(problem: Attention, device: Device, widest: int) -> Variant | None:
    """Of either pass, if it suits TMA and wgmma."""
    is_own = (
        device.arch == "sm_90a"
        and problem.dtype in ("float16", "bfloat16")
        and not problem.mask
        and problem.has_work
        and problem.sizes.queries >= CONSUMER_ROWS
        and max(problem.width, problem.value_width) <= widest
        and has_vectors(problem)
        and counts_in_32_bits(problem)
        and not _is_broadcast(problem)
    )
    is_grouped = problem.sizes.heads > problem.sizes.key_heads
    return Variant(problem.unsized, is_grouped) if is_own else None


def _is_broadcast(problem: Attention) -> bool:
    """The driver's manual does not promise that a tensor map may step by zero."""
    return any(
        size > 1 and stride == 0
        for name in ("q", "k", "v", *["dy"] * problem.backward)
        for size, stride in zip(problem.shape(name), problem.view(name).strides, strict=False)
    )


def _spare_registers(config: Config, problem: Attention) -> int:
    """A consumer holds one tile's scores beside the weights of the tile before."""
    result = SharedLayout(problem, config).columns("v") // 2
    return config.registers[1] - result - config.tile_n * 3 // 4 - _WORKING_REGISTERS


def _useful_share(config: Config, problem: Attention, device: Device) -> float:
    batch, heads, _, queries, keys = problem.sizes
    blocks = batch * heads * math.ceil(queries / config.tile_m)
    slots = config.resident * device.multiprocessors
    return filled_share((queries, config.tile_m), (keys, config.tile_n), (blocks, slots))
