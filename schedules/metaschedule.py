"""Any compute definition at static sizes, scheduled by a trace that TVM's MetaSchedule found."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from tvmops.device import Device
from tvmops.errors import TvmopsError
from tvmops.ops import OPERATORS
from tvmops.ops.operator import Operand
from tvmops.schedules.family import Family
from tvmops.workload import ITEM_BYTES, Workload, spell_shape

_WORKSPACE = r"([0-9]{1,12}(?:x[0-9]{1,12}){0,4}):(b?float16|float32|float64)"
#: A trace is data. These annotations would have it bring code; escapes could spell them.
_FORBIDDEN = ("pragma_import", "\\u")


@dataclass(frozen=True)
class Config:
    trace: str = ""  # in JSON; empty for the generic family's schedule
    workspaces: str = ""  # the stages' arrays that it leaves in a GPU's memory


@dataclass(frozen=True)
class Variant:
    workload: Workload
    fingerprint: str


class MetaSchedule(Family[Variant, Config]):
    revision = 1
    operators = OPERATORS  # with those that users add
    config_type = Config
    choices: Mapping[str, Any] = {}
    is_listed = False

    def variant(self, workload: Workload, device: Device) -> Variant | None:
        operator = OPERATORS[workload.operator]
        # A trace names the stages and arrays of the plain workload's definition.
        if operator.is_derived(workload) or not operator.definition(workload):
            return None
        return Variant(workload, operator.fingerprint)

    def read_config(self, fields: Mapping[str, Any]) -> Config | None:
        if fields.keys() != {"trace", "workspaces"} or set(map(type, fields.values())) != {str}:
            return None
        is_data = not any(word in fields["trace"] for word in _FORBIDDEN)
        are_arrays = all(re.fullmatch(_WORKSPACE, each) for each in fields["workspaces"].split())
        return Config(**fields) if is_data and are_arrays else None

    def default(self, workload: Workload, device: Device) -> Config:
        return Config()

    def alignment(self, workload: Workload, variant: Variant) -> int:
        return 16 if self.kind == "cuda" else ITEM_BYTES.get(workload.dtype, 8)

    def workspaces(
        self, config: Config, variant: Variant, workload: Workload
    ) -> tuple[Operand, ...]:
        if self.kind == "cuda" and not config.trace:
            return OPERATORS[workload.operator].stages(workload)
        return tuple(
            Operand("stage", tuple(map(int, shape.split("x"))), dtype)
            for shape, dtype in re.findall(_WORKSPACE, config.workspaces)
        )

    def prim_func(self, config: Config, variant: Variant, device: Device) -> Any:
        from tvmops.schedules.metaschedule_kernel import scheduled, workspaces_of

        workload = variant.workload
        function = scheduled(workload, config.trace, self.kind, self.alignment(workload, variant))
        listed = self.workspaces(config, variant, workload)
        if spell_workspaces(listed) != spell_workspaces(workspaces_of(function, workload)):
            raise TvmopsError("the record's workspaces are not those of its trace")
        return function


class CpuMetaSchedule(MetaSchedule):
    name = "cpu.metaschedule"
    kind = "cpu"


class CudaMetaSchedule(MetaSchedule):
    name = "cuda.metaschedule"
    kind = "cuda"


def spell_workspaces(arrays: tuple[Operand, ...]) -> str:
    return " ".join(f"{spell_shape(each.shape)}:{each.dtype}" for each in arrays)
