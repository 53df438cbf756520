"""Attention in blocks of scores that stay in the cache, multiplied in register tiles."""

import math
from dataclasses import dataclass
from typing import Any

from tvmops.device import VECTOR_UNITS, Device
from tvmops.ir.attention import Attention
from tvmops.ir.tensor import TensorSpec
from tvmops.schedules.family import Family

_FEW_QUERIES = 8  # of one head
_MOST_DECODED = 64  # queries of the heads that share a key head


@dataclass(frozen=True)
class TiledConfig:
    rows: int  # of the register tile
    vectors: int  # across it, which is the block of queries
    keys: int  # of one block of scores
    tasks: int = 1  # that a backward pass wants. With fewer key heads, it splits their queries.


@dataclass(frozen=True)
class DecodeConfig:
    rows: int  # queries that are multiplied at once
    keys: int  # of one block of scores
    tasks: int  # that it wants. With fewer key heads, it splits their keys.


def count_splits(tasks: int, problem: Attention, blocks: int) -> int:
    """Of each key head's blocks. It ignores the threads, so that results do not depend on them."""
    batch, _, key_heads, _, _ = problem.sizes
    return max(1, min(blocks, tasks // max(1, batch * key_heads)))


class TiledAttention(Family[Attention, Attention, TiledConfig]):
    """Each lane is a query, so the softmax never reduces across a vector."""

    name = "cpu.tiled_attention"
    revision = 1
    problem_types = (Attention,)
    kind = "cpu"
    config_type = TiledConfig
    choices = {
        "rows": (4, 6, 8, 12),
        "vectors": (2, 3, 4),
        "keys": (48, 96, 192, 384),
        "tasks": (1, 8, 64),
    }

    def variant(self, problem: Attention, device: Device) -> Attention:
        return problem.unsized

    def fits(self, config: TiledConfig, variant: Attention, device: Device) -> bool:
        is_filled = VECTOR_UNITS[device.arch].is_filled_by(config.rows, config.vectors)
        return is_filled and (variant.backward or config.tasks == 1)

    def default(self, problem: Attention, device: Device) -> TiledConfig:
        tasks = 8 if problem.backward else 1
        configs = [each for each in self.configs if (each.keys, each.tasks) == (96, tasks)]
        fitting = [each for each in configs if self.fits(each, problem, device)]
        return max(
            fitting, key=lambda each: _useful_share(each, problem, device) + 0.04 * each.vectors
        )

    def workspaces(
        self, config: TiledConfig, variant: Attention, problem: Attention
    ) -> tuple[TensorSpec, ...]:
        if not problem.backward:
            return ()
        _, heads, key_heads, queries, _ = problem.sizes
        blocks = heads // max(1, key_heads) * queries // 64
        splits = count_splits(config.tasks, problem, blocks)
        return (partial_gradients(problem, splits if splits > 1 else 0),)

    def features(
        self, config: TiledConfig, variant: Attention, problem: Attention, device: Device
    ) -> dict[str, float]:
        return {"useful_share": _useful_share(config, problem, device)}

    def prim_func(self, config: TiledConfig, variant: Attention, device: Device) -> Any:
        from tvmops.schedules.cpu.attention import backward_kernel, forward_kernel

        kernel = backward_kernel if variant.backward else forward_kernel
        return kernel.attention(config, variant, VECTOR_UNITS[device.arch].lanes)


def _useful_share(config: TiledConfig, problem: Attention, device: Device) -> float:
    block, queries = config.vectors * VECTOR_UNITS[device.arch].lanes, max(1, problem.sizes.queries)
    return float(queries / (math.ceil(queries / block) * block))


def partial_gradients(problem: Attention, splits: Any) -> TensorSpec:
    """dk and dv side by side, from each split. An unsplit head needs none."""
    batch, _, key_heads, _, keys = problem.sizes
    shape = splits, batch, key_heads, keys, problem.width + problem.value_width
    return TensorSpec("partials", shape, "float32")


class DecodeAttention(Family[Attention, Attention, DecodeConfig]):
    """For few queries. Each lane is a key, and the heads of a group read their keys once."""

    name = "cpu.decode_attention"
    revision = 1
    problem_types = (Attention,)
    kind = "cpu"
    config_type = DecodeConfig
    choices = {"rows": (1, 2, 3, 4), "keys": (32, 64, 128), "tasks": (1, 8, 64)}

    def variant(self, problem: Attention, device: Device) -> Attention | None:
        _, group, queries, _ = problem.extents
        is_few = queries <= _FEW_QUERIES and group * queries <= _MOST_DECODED
        return problem.unsized if is_few and not problem.backward else None

    def default(self, problem: Attention, device: Device) -> DecodeConfig:
        _, group, queries, _ = problem.extents
        return DecodeConfig(rows=max(1, min(4, group * queries)), keys=64, tasks=8)

    def workspaces(
        self, config: DecodeConfig, variant: Attention, problem: Attention
    ) -> tuple[TensorSpec, ...]:
        splits = count_splits(config.tasks, problem, problem.sizes.keys // 256)
        return (partial_results(problem, splits),)

    def features(
        self, config: DecodeConfig, variant: Attention, problem: Attention, device: Device
    ) -> dict[str, float]:
        rows = math.prod(problem.extents[1:3])
        return {"useful_share": rows / (math.ceil(rows / config.rows) * config.rows)}

    def prim_func(self, config: DecodeConfig, variant: Attention, device: Device) -> Any:
        from tvmops.schedules.cpu.attention.decode_kernel import attention

        return attention(config, variant, VECTOR_UNITS[device.arch].lanes)


def partial_results(problem: Attention, splits: Any) -> TensorSpec:
    """Of each query: its accumulators, its largest score and its total."""
    return TensorSpec(
        "partials",
        (splits, *problem.sizes[:2], problem.sizes.queries, problem.value_width + 2),
        "float32",
    )
