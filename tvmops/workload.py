"""A workload: everything about a call that decides which kernel is fastest."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

Shape = tuple[int, ...]
Options = Mapping[str, Any]

#: The dtypes that have kernels, with their sizes in bytes and their machine epsilons.
ITEM_BYTES = {"float32": 4, "float16": 2, "bfloat16": 2}
EPSILON = {"float32": 2.0**-23, "float16": 2.0**-10, "bfloat16": 2.0**-7}


@dataclass(frozen=True)
class Workload:
    operator: str
    shapes: tuple[Shape, ...]
    dtype: str
    #: Those that differ from their defaults. An optional operand that is absent is False.
    options: tuple[tuple[str, Any], ...] = ()

    def __str__(self) -> str:
        words = [_spell_option(*option) for option in self.options]
        return " ".join([self.operator, *map(spell_shape, self.shapes), self.dtype, *words])

    def get(self, option: str, default: Any = None) -> Any:
        return dict(self.options).get(option, default) if self.options else default

    @property
    def is_backward(self) -> bool:
        return bool(self.get("backward"))

    def without(self, option: str) -> "Workload":
        others = tuple([each for each in self.options if each[0] != option])
        return self if others == self.options else replace(self, options=others)

    def backward(self) -> "Workload":
        return replace(self, options=(*self.without("backward").options, ("backward", True)))

    def passes(self) -> tuple["Workload", ...]:
        """The workloads whose kernels a call of this one runs, in order."""
        return (self.without("backward"), self) if self.is_backward else (self,)


def spell_shape(shape: Shape) -> str:
    return "x".join(map(str, shape)) or "scalar"


def _spell_option(name: str, value: object) -> str:
    if isinstance(value, bool):
        return name if value else f"{name}=none"
    return f"{name}={','.join(map(str, value)) if isinstance(value, tuple) else value}"
