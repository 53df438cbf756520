"""A workload: everything about a call that decides which kernel is fastest."""

from dataclasses import dataclass

Shape = tuple[int, ...]

#: The dtypes that have kernels, with their sizes in bytes and their machine epsilons.
ITEM_BYTES = {"float32": 4, "float16": 2, "bfloat16": 2}
EPSILON = {"float32": 2.0**-23, "float16": 2.0**-10, "bfloat16": 2.0**-7}


@dataclass(frozen=True)
class Workload:
    operator: str
    shapes: tuple[Shape, ...]
    dtype: str
    flags: tuple[str, ...] = ()

    def __str__(self) -> str:
        return " ".join([self.operator, *map(spell_shape, self.shapes), self.dtype, *self.flags])


def spell_shape(shape: Shape) -> str:
    return "x".join(map(str, shape)) or "scalar"
