"""Attention with one thread for each row of a result, for any width and any alignment."""

from dataclasses import dataclass
from typing import Any

from tvmops.device import Device
from tvmops.ir.attention import Attention
from tvmops.schedules.family import Family


@dataclass(frozen=True)
class Config:
    rows: int  # of one GPU block


class _GenericAttention(Family[Attention, Attention, Config]):
    revision = 1
    problem_types = (Attention,)
    config_type = Config
    choices = {"rows": (64,)}

    def variant(self, problem: Attention, device: Device) -> Attention:
        return problem.unsized

    def default(self, problem: Attention, device: Device) -> Config:
        return Config(rows=64)

    def prim_func(self, config: Config, variant: Attention, device: Device) -> Any:
        from tvmops.schedules.generic_attention_kernel import attention

        return attention(config.rows, variant, device)


class GenericCpuAttention(_GenericAttention):
    name = "cpu.generic_attention"
    kind = "cpu"


class GenericCudaAttention(_GenericAttention):
    name = "cuda.generic_attention"
    kind = "cuda"
    pipeline = "tirx"
