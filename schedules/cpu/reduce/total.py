"""The sum or the mean of a whole float32 array, accumulated in float64.

Its result may cancel to almost nothing, so no float32 sum is sure to be as near as a framework's.
"""

from dataclasses import dataclass
from typing import Any

from tvmops.device import VECTOR_UNITS, Device
from tvmops.ir.problem import UNFUSED, Problem
from tvmops.ir.reduction import Reduction
from tvmops.ir.tensor import TensorSpec
from tvmops.ops.sum import Total
from tvmops.schedules.family import Family

CHUNK = 1 << 14  # elements of one task


@dataclass(frozen=True)
class Config:
    vectors: int  # accumulators


def is_whole_total(problem: Problem) -> bool:
    if not (isinstance(problem, Reduction) and isinstance(problem.formula, Total)):
        return False
    return (problem.dtype, problem.fusion, problem.outputs[0].size) == ("float32", UNFUSED, 1)


class CpuTotal(Family[Reduction, Reduction, Config]):
    name = "cpu.total"
    revision = 1
    problem_types = (Reduction,)
    kind = "cpu"
    config_type = Config
    choices = {"vectors": (2, 4)}

    def variant(self, problem: Reduction, device: Device) -> Reduction | None:
        return problem.unsized if is_whole_total(problem) else None

    def default(self, problem: Reduction, device: Device) -> Config:
        return Config(vectors=4)

    def workspaces(
        self, config: Config, variant: Reduction, problem: Reduction
    ) -> tuple[TensorSpec, ...]:
        return (partial_totals(-(-problem.inputs[0].size // CHUNK)),)

    def prim_func(self, config: Config, variant: Reduction, device: Device) -> Any:
        from tvmops.schedules.cpu.reduce.total_kernel import total

        return total(config, variant, VECTOR_UNITS[device.arch].lanes)


def partial_totals(chunks: Any) -> TensorSpec:
    return TensorSpec("partials", (chunks,), "float64")
