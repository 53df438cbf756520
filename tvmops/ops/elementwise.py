"""add, mul and copy. The first two broadcast as NumPy does."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from tvmops.errors import InputError
from tvmops.ops.operator import MOST_AXES, Definition, Example, Expected, Operand, Operator
from tvmops.ops.options import read_switch
from tvmops.workload import EPSILON, Options, Shape, Workload, spell_shape

#: On NumPy's arrays or TVM's expressions alike.
_ARITHMETIC: dict[str, Callable[..., Any]] = {"add": lambda a, b: a + b, "mul": lambda a, b: a * b}


@dataclass(frozen=True)
class Pointwise(Definition):
    operator: str
    dtype: str
    #: For each operand and axis, whether one element serves the whole axis.
    broadcasts: tuple[tuple[bool, ...], ...]

    @property
    def is_flat(self) -> bool:
        return all(axes == (False,) for axes in self.broadcasts)

    @property
    def works_in_place(self) -> bool:
        return True

    def operands(self, size: Any) -> list[Operand]:
        """The inputs and the output, if they are flat."""
        names = [*"ab"[: len(self.broadcasts)], "y"]
        return [Operand(name, (size,), self.dtype) for name in names]

    def apply(self, *elements: Any) -> Any:
        """One float32 operation rounds to the same half as the exact result would."""
        if self.operator == "copy":
            return elements[0]
        wide = (each.astype(str(each.ty.dtype).replace(self.dtype, "float32")) for each in elements)
        return _ARITHMETIC[self.operator](*wide).astype(elements[0].ty.dtype)

    def prim_func(self) -> Any:
        from tvm import te

        sizes = [te.var(f"n{axis}", "int64") for axis in range(len(self.broadcasts[0]))]

        def narrowed(values: Any, broadcasts: tuple[bool, ...], single: int) -> tuple[Any, ...]:
            return tuple(
                single if one else each for each, one in zip(values, broadcasts, strict=True)
            )

        operands = [
            te.placeholder(narrowed(sizes, axes, 1), self.dtype) for axes in self.broadcasts
        ]

        def element(*at: Any) -> Any:
            pairs = zip(operands, self.broadcasts, strict=True)
            return self.apply(*(operand(*narrowed(at, axes, 0)) for operand, axes in pairs))

        return te.create_prim_func([*operands, te.compute(sizes, element, "y")])


class Elementwise(Operator):
    readers = {"channels_last": read_switch}
    is_elementwise = True

    def __init__(self, name: str, *required: str) -> None:
        self.name, self.required = name, required

    def workload(self, shapes: tuple[Shape, ...], dtype: str, options: Options) -> Workload:
        """Neighbouring axes that broadcast alike are one axis in memory."""
        result = self.result_shape(shapes, options)
        axes = [sizes for sizes in _aligned(shapes) if set(sizes) != {1}] or [(1,) * len(shapes)]
        runs = itertools.groupby(axes, lambda sizes: [size == 1 for size in sizes])
        merged = [map(math.prod, zip(*run, strict=True)) for _, run in runs]
        flat = ((0,),) * len(shapes) if 0 in result else tuple(zip(*merged, strict=True))
        return Workload(self.name, flat, dtype)

    def result_shape(self, shapes: tuple[Shape, ...], options: Options) -> Shape:
        sizes = [set(sizes) - {1} or {1} for sizes in _aligned(shapes)]
        if any(len(each) > 1 for each in sizes):
            a, b = map(spell_shape, shapes)
            raise InputError(f"{self.name} cannot broadcast its operands: a is {a} and b is {b}")
        return tuple(size for (size,) in sizes)

    def outputs(self, workload: Workload) -> tuple[Operand, ...]:
        return (Operand("y", self.result_shape(workload.shapes, {}), workload.dtype),)

    def flops(self, workload: Workload) -> int:
        return self.outputs(workload)[0].size * (len(self.required) - 1)

    def example(self, workload: Workload) -> Example:
        from tvmops.ops import sampling

        inputs = {each.name: sampling.normal(each) for each in self.inputs(workload)}
        exact = [each.astype("float64") for each in inputs.values()]
        if self.name == "copy":
            return Example(inputs, {"y": Expected(exact[0], exact[0] * 0)})
        reference = _ARITHMETIC[self.name](*exact)
        tolerance = sampling.rounding(reference, workload.dtype) * (0.5 + EPSILON["bfloat16"])
        return Example(inputs, {"y": Expected(reference, tolerance)})

    def definition(self, workload: Workload) -> Pointwise | None:
        result = self.result_shape(workload.shapes, {})
        if len(result) > MOST_AXES:
            return None
        broadcasts = tuple(
            tuple(own != size for own, size in zip(shape, result, strict=True))
            for shape in workload.shapes
        )
        return Pointwise(self.name, workload.dtype, broadcasts)

    def keeps_channels_last(self, shapes: tuple[Shape, ...], options: Options) -> bool:
        return len(set(shapes)) == 1


def _aligned(shapes: tuple[Shape, ...]) -> list[Shape]:
    """Each axis's sizes in all operands, whose last axes correspond."""
    return list(itertools.zip_longest(*map(reversed, shapes), fillvalue=1))[::-1]


ADD, MUL, COPY = (
    Elementwise("add", "a", "b"),
    Elementwise("mul", "a", "b"),
    Elementwise("copy", "x"),
)
