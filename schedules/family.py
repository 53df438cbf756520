"""A family is a way of writing a kernel; a candidate is one member of it.

The calling process reads these declarations, so a family imports TVM only inside `prim_func`.
"""

from __future__ import annotations

import dataclasses
import functools
import itertools
import zlib
from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from tvmops.device import Device, Kind
from tvmops.ops.operator import Operand
from tvmops.workload import ITEM_BYTES, Workload

Variant = TypeVar("Variant")
Config = TypeVar("Config")


class Family(ABC, Generic[Variant, Config]):
    name: str
    revision: int  # raise it when the generated code changes or a choice goes: records become stale
    operators: Collection[str]
    kind: Kind
    config_type: type[Config]
    choices: Mapping[str, Sequence[int]]  # the values of each of the config's fields
    pipeline = "s_tir"  # TVM's lowering pipeline
    is_listed = True  # whether `choices` spans its configs; if not, a search makes them up

    @abstractmethod
    def variant(self, workload: Workload, device: Device) -> Variant | None:
        """What the binary fixes of this workload, or None if the family does not take it."""

    @abstractmethod
    def default(self, workload: Workload, device: Device) -> Config: ...

    @abstractmethod
    def prim_func(self, config: Config, variant: Variant, device: Device) -> Any:
        """The kernel. It takes the inputs, the outputs, the workspaces, then the scalars."""

    def fits(self, config: Config, variant: Variant, device: Device) -> bool:
        """Whether the config can be built for the variant."""
        return True

    def suits(self, config: Config, variant: Variant, workload: Workload) -> bool:
        """Whether a config that fits the variant may also serve these sizes."""
        return True

    def covers(self, built: Variant, wanted: Variant) -> bool:
        """Whether a binary that was built for one variant is right for the other's workloads."""
        return built == wanted

    def works_in_place(self, config: Config, variant: Variant) -> bool:
        """Whether the first output may have the address of an element-wise input of its size.

        Kernels are compiled as if arrays never overlapped. That is harmless if each element is
        stored once its own loads are done, by a value that depends on them, and is not read again.
        """
        return False

    def alignment(self, workload: Workload, variant: Variant) -> int:
        """The operands' addresses must be multiples of this many bytes."""
        return ITEM_BYTES[workload.dtype]

    def workspaces(
        self, config: Config, variant: Variant, workload: Workload
    ) -> tuple[Operand, ...]:
        """The scratch arrays that the kernel needs, in any state."""
        return ()

    def features(
        self, config: Config, variant: Variant, workload: Workload, device: Device
    ) -> dict[str, float]:
        """What the cost model should know besides the config and the shapes.

        `useful_share` is the part of the kernel's work that is not padding or idling.
        """
        return {}

    @functools.cached_property
    def configs(self) -> list[Config]:
        return [
            self.config_type(**dict(zip(self.choices, values, strict=True)))
            for values in itertools.product(*self.choices.values())
        ]

    def read_config(self, fields: Mapping[str, Any]) -> Config | None:
        """The config that a log spells so, or None if the family has none such.

        An earlier revision's record lacks the fields that came later, which have defaults.
        """
        required = {name for name in self.choices if not hasattr(self.config_type, name)}
        known = required <= fields.keys() and all(
            value in self.choices.get(name, ()) for name, value in fields.items()
        )
        return self.config_type(**fields) if known else None

    def candidate(self, config: Config, workload: Workload, device: Device) -> Candidate | None:
        variant = self.variant(workload, device) if workload.operator in self.operators else None
        if variant is None or not self.fits(config, variant, device):
            return None
        if not self.suits(config, variant, workload):
            return None
        return Candidate(self, config, variant, device)

    def __eq__(self, other: object) -> bool:
        return type(other) is type(self)  # a family is the same after its trip to a worker

    def __hash__(self) -> int:
        return hash(self.name)

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return type(self), ()


@dataclass(frozen=True)
class Candidate:
    """One binary. It serves every workload of its variant."""

    family: Family[Any, Any]
    config: Any
    variant: Any
    device: Device

    @property
    def fields(self) -> dict[str, Any]:
        return dataclasses.asdict(self.config)

    def prim_func(self) -> Any:
        return self.family.prim_func(self.config, self.variant, self.device)

    def serves(self, workload: Workload) -> bool:
        """Whether this very binary can run another workload of its operator."""
        family, wanted = self.family, self.family.variant(workload, self.device)
        if wanted is None or not family.covers(self.variant, wanted):
            return False
        return family.suits(self.config, self.variant, workload)

    def features(self, workload: Workload) -> dict[str, float]:
        return self.family.features(self.config, self.variant, workload, self.device)

    def __str__(self) -> str:
        return spell_config(self.family.name, self.fields)


def spell_config(family: str, fields: Mapping[str, Any]) -> str:
    """Text, such as a trace, is too long, so it stands as a checksum."""
    words = (
        f"{name}={zlib.crc32(value.encode()):08x}" if isinstance(value, str) else f"{name}={value}"
        for name, value in fields.items()
        if value != ""
    )
    return " ".join([family, *words])
