"""A matrix product's compute definition, tiled and threaded with TVM's schedule primitives."""

from dataclasses import dataclass
from typing import Any

from tvmops.device import Device
from tvmops.ops.products import Product
from tvmops.schedules.family import Family
from tvmops.schedules.products import MATRIX_PRODUCTS, product_of, strides_of
from tvmops.workload import Workload


@dataclass(frozen=True)
class Config:
    rows: int
    columns: int


class GenericCpuDot(Family[Product[Any], Config]):
    name = "cpu.generic_dot"
    revision = 2
    operators = MATRIX_PRODUCTS
    kind = "cpu"
    config_type = Config
    choices = {"rows": (1, 4), "columns": (1, 16, 64)}

    def variant(self, workload: Workload, device: Device) -> Product[Any] | None:
        return None if strides_of(workload) else product_of(workload)

    def default(self, workload: Workload, device: Device) -> Config:
        return Config(rows=4, columns=64)

    def prim_func(self, config: Config, variant: Product[Any], device: Device) -> Any:
        from tvm.s_tir import Schedule

        schedule = Schedule(variant.prim_func())
        total = schedule.get_sblock("total")
        batch, i, j, k = schedule.get_loops(total)
        i_tile, i = schedule.split(i, [None, config.rows])
        j_tile, j = schedule.split(j, [None, config.columns])
        schedule.reorder(i_tile, j_tile, k, i, j)
        schedule.reverse_compute_at(schedule.get_sblock("y"), j_tile)
        schedule.parallel(schedule.fuse(batch, i_tile))
        schedule.decompose_reduction(total, k)
        return schedule.mod["main"]
