"""dot's compute definition, tiled and threaded with TVM's schedule primitives."""

from dataclasses import dataclass
from typing import Any

from tvmops.device import Device
from tvmops.ops.dot import GemmLayout
from tvmops.schedules.family import Family
from tvmops.workload import Workload


@dataclass(frozen=True)
class Config:
    rows: int
    columns: int


class GenericCpuDot(Family[GemmLayout, Config]):
    name = "cpu.generic_dot"
    revision = 1
    operators = ("dot",)
    kind = "cpu"
    config_type = Config
    choices = {"rows": (1, 4), "columns": (1, 16, 64)}

    def variant(self, workload: Workload, device: Device) -> GemmLayout:
        return GemmLayout.of(workload)

    def fits(self, config: Config, variant: GemmLayout, device: Device) -> bool:
        return True

    def default(self, workload: Workload, device: Device) -> Config:
        return Config(rows=4, columns=64)

    def prim_func(self, config: Config, variant: GemmLayout, device: Device) -> Any:
        from tvm.s_tir import Schedule

        schedule = Schedule(variant.prim_func())
        total = schedule.get_sblock("total")
        i, j, k = schedule.get_loops(total)
        i_tile, i = schedule.split(i, [None, config.rows])
        j_tile, j = schedule.split(j, [None, config.columns])
        schedule.reorder(i_tile, j_tile, k, i, j)
        schedule.reverse_compute_at(schedule.get_sblock("c"), j_tile)
        schedule.parallel(i_tile)
        schedule.decompose_reduction(total, k)
        return schedule.mod["main"]
