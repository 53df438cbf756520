"""A family is a way of writing a kernel; a candidate is one member of it.

The calling process reads these declarations, so a family imports TVM only inside `prim_func`.
"""

from __future__ import annotations

import dataclasses
import functools
import itertools
import zlib
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from tvmops.device import Device, Kind
from tvmops.ir.convolution import ConvolutionPass
from tvmops.ir.problem import Opaque, Problem
from tvmops.ir.tensor import ITEM_BYTES, TensorSpec

Taken = TypeVar("Taken", bound=Problem)
Variant = TypeVar("Variant")
Config = TypeVar("Config")


class Family(ABC, Generic[Taken, Variant, Config]):
    name: str
    revision: int  # raise it when the generated code changes or a choice goes: records become stale
    problem_types: tuple[type[Problem], ...]  # its methods get no others
    kind: Kind
    config_type: type[Config]
    choices: Mapping[str, Sequence[int]]  # the values of each of the config's fields
    pipeline = "s_tir"  # TVM's lowering pipeline
    is_listed = True  # whether `choices` spans its configs; if not, a search makes them up
    #: Whether a binary fixes a layer's channels, so that a neighbour's config is built anew.
    fixes_channels = False
    takes_in_nchw: tuple[str, ...] = ()  # of a channels-last convolution's operands

    @abstractmethod
    def variant(self, problem: Taken, device: Device) -> Variant | None:
        """What the binary fixes of this problem, or None if the family does not take it."""

    @abstractmethod
    def default(self, problem: Taken, device: Device) -> Config: ...

    @abstractmethod
    def prim_func(self, config: Config, variant: Variant, device: Device) -> Any:
        """The kernel. It takes the inputs, the outputs, the workspaces, then the scalars."""

    def fits(self, config: Config, variant: Variant, device: Device) -> bool:
        """Whether the config can be built for the variant."""
        return True

    def suits(self, config: Config, variant: Variant, problem: Taken) -> bool:
        """Whether a config that fits the variant may also serve these sizes."""
        return True

    def covers(self, built: Variant, wanted: Variant) -> bool:
        """Whether a binary that was built for one variant is right for the other's problems."""
        return built == wanted

    def works_in_place(self, config: Config, variant: Variant) -> bool:
        """Whether the first output may have the address of an element-wise input of its size.

        Kernels are compiled as if arrays never overlapped. That is harmless if each element is
        stored once its own loads are done, by a value that depends on them, and is not read again.
        """
        return False

    def alignment(self, problem: Taken, variant: Variant) -> int:
        """The operands' addresses must be multiples of this many bytes."""
        return ITEM_BYTES[problem.dtype]

    def workspaces(
        self, config: Config, variant: Variant, problem: Taken
    ) -> tuple[TensorSpec, ...]:
        """The scratch arrays that the kernel needs, in any state."""
        return ()

    def features(
        self, config: Config, variant: Variant, problem: Taken, device: Device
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

    def taken(self, problem: Problem) -> Any:
        """What its other methods get: the problem, or what a user's lowers to, or else None."""
        if isinstance(problem, Opaque) and not isinstance(problem, self.problem_types):
            return problem.lowered and self.taken(problem.lowered)
        if isinstance(problem, ConvolutionPass) and {*problem.in_nchw} - {*self.takes_in_nchw}:
            return None
        return problem if isinstance(problem, self.problem_types) else None

    def variant_for(self, problem: Problem, device: Device) -> Variant | None:
        """`variant`, for a problem of any type."""
        taken = self.taken(problem)
        return self.variant(taken, device) if taken else None

    def candidate(self, config: Config, problem: Problem, device: Device) -> Candidate | None:
        variant = self.variant_for(problem, device)
        if variant is None or not self.fits(config, variant, device):
            return None
        if not self.suits(config, variant, self.taken(problem)):
            return None
        return Candidate(self, config, variant, device)

    def default_candidate(self, problem: Problem, device: Device) -> Candidate | None:
        if self.variant_for(problem, device) is None:
            return None
        return self.candidate(self.default(self.taken(problem), device), problem, device)

    def space(self, problem: Problem, device: Device) -> list[Candidate]:
        """Every kernel of the family that can run the problem."""
        if (variant := self.variant_for(problem, device)) is None:
            return []
        taken = self.taken(problem)
        return [
            Candidate(self, each, variant, device)
            for each in self.configs
            if self.fits(each, variant, device) and self.suits(each, variant, taken)
        ]

    def __eq__(self, other: object) -> bool:
        return type(other) is type(self)  # a family is the same after its trip to a worker

    def __hash__(self) -> int:
        return hash(self.name)

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return type(self), ()


AnyFamily = Family[Any, Any, Any]


@dataclass(frozen=True)
class Candidate:
    """One binary. It serves every problem of its variant."""

    family: AnyFamily
    config: Any
    variant: Any
    device: Device

    @property
    def fields(self) -> dict[str, Any]:
        return dataclasses.asdict(self.config)

    def prim_func(self) -> Any:
        return self.family.prim_func(self.config, self.variant, self.device)

    def adapted(self, problem: Problem) -> Candidate | None:
        """The kernel with this config for another problem, such as a fused one."""
        return self.family.candidate(self.config, problem, self.device)

    def serves(self, problem: Problem) -> bool:
        """Whether this very binary can run another problem."""
        family = self.family
        wanted = family.variant_for(problem, self.device)
        if wanted is None or not family.covers(self.variant, wanted):
            return False
        return family.suits(self.config, self.variant, family.taken(problem))

    def features(self, problem: Problem) -> dict[str, float]:
        return self.family.features(
            self.config, self.variant, self.family.taken(problem), self.device
        )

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
