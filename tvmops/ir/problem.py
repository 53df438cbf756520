"""A problem is all that a kernel computes: a core, and element-wise expressions round it."""

import functools
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, NamedTuple, Self, TypeVar

from tvmops.ir.expression import Expression, evaluate, substitute
from tvmops.ir.functions import Math, Value
from tvmops.ir.tensor import Shape, TensorSpec

Item = TypeVar("Item")
#: Makes a symbolic size from its name.
Variable = Callable[[str], Any]

#: Elements. No cache holds more, so larger arrays all run at the memory's speed.
SATURATING = 1 << 25


class Input(NamedTuple):
    """A tensor that an expression reads. It is contiguous, and broadcasts along some axes."""

    name: str
    dtype: str
    #: For each of the last axes of the problem's `domain`, whether its values vary along it.
    follows: tuple[bool, ...]

    @property
    def is_full(self) -> bool:
        return all(self.follows)

    def followed(self, by_axis: Sequence[Item]) -> tuple[Item, ...]:
        last = by_axis[len(by_axis) - len(self.follows) :]
        return tuple(each for each, follows in zip(last, self.follows, strict=True) if follows)

    def spec(self, domain: Sequence[Any]) -> TensorSpec:
        return TensorSpec(self.name, self.followed(domain) or (1,), self.dtype)

    def offset(self, domain: Sequence[Any], index: Sequence[Any]) -> Any:
        """Of the element that belongs to an index into the domain."""
        axes = zip(self.followed(domain), self.followed(index), strict=True)
        return functools.reduce(lambda total, axis: total * axis[0] + axis[1], axes, 0)

    def broadcast_shape(self, domain: Shape) -> Shape:
        """With every axis of the domain."""
        follows = (False,) * (len(domain) - len(self.follows)) + self.follows
        return tuple(size if own else 1 for size, own in zip(domain, follows, strict=True))


class Fusion(NamedTuple):
    """The expressions round a core. Nothing is rounded to half precision between the three."""

    prologue: Expression = "x"  # of the first operand `x`, which the core then takes in its place
    epilogue: Expression = "y"  # of the core's result `y`
    inputs: tuple[Input, ...] = ()  # their other names
    returns_prologue: bool = False  # as the result `prologue`, after the first

    def before(self, m: Math, x: Value, inputs: Mapping[str, Value]) -> Value:
        return evaluate(self.prologue, m, {**inputs, "x": x})

    def after(self, m: Math, y: Value, inputs: Mapping[str, Value]) -> Value:
        return evaluate(self.epilogue, m, {**inputs, "y": y})


UNFUSED = Fusion()


@dataclass(frozen=True, kw_only=True)
class Problem(ABC):
    """A kernel takes its inputs, its outputs, its family's workspaces, its scalars and integers."""

    dtype: str  # of the core's operands and of the results
    fusion: Fusion = UNFUSED
    scalars: tuple[float, ...] = ()

    is_memory_bound: ClassVar[bool] = True

    @property
    @abstractmethod
    def inputs(self) -> tuple[TensorSpec, ...]:
        """The core's, then the fusion's."""

    @property
    @abstractmethod
    def outputs(self) -> tuple[TensorSpec, ...]:
        """The results, then what a backward kernel reads."""

    @property
    @abstractmethod
    def domain(self) -> tuple[Any, ...]:
        """The shape over which the expressions run, in the order of memory."""

    @property
    @abstractmethod
    def flops(self) -> int:
        """Of the core."""

    @property
    @abstractmethod
    def extents(self) -> Shape:
        """The sizes that set a kernel's speed. Problems that are close in all are neighbours."""

    @abstractmethod
    def symbolic(self, variable: Variable) -> Self:
        """The same problem at any sizes."""

    @functools.cached_property
    def unsized(self) -> Self:
        """Equal for problems that differ only in their sizes and scalars."""
        return replace(self.symbolic(str), scalars=())

    @property
    def integers(self) -> tuple[Any, ...]:
        """The sizes and strides that a kernel cannot learn from the shapes of its arrays."""
        return ()

    @property
    def runs(self) -> Shape:
        """The lengths of what is contiguous in the arrays, whose alignment changes speeds."""
        return ()

    @property
    def is_derived(self) -> bool:
        """Whether it has operands in a framework's own form, which no workload can name."""
        return False

    @property
    def has_work(self) -> bool:
        """If not, every output is empty or all zeros, and no kernel may run."""
        return all(each.size for each in self.inputs)

    @property
    def works_in_place(self) -> bool:
        """Whether, stage by stage, the first output may replace an input of its size."""
        return False

    @property
    def intermediates(self) -> tuple[TensorSpec, ...]:
        """The arrays that the compute definition's stages pass to each other."""
        return ()

    @property
    def arguments(self) -> tuple[TensorSpec, ...]:
        """The arrays that every family's kernel takes."""
        return *self.inputs, *self.outputs

    @property
    def bytes_moved(self) -> int:
        """Each input read once and each output written once."""
        return sum(each.nbytes for each in self.arguments)

    def fused(self, outer: Fusion) -> Self:
        """With more expressions round those that it has."""
        own = self.fusion
        prologue = substitute(own.prologue, {"x": outer.prologue})
        epilogue = substitute(outer.epilogue, {"y": own.epilogue})
        fusion = Fusion(prologue, epilogue, own.inputs + outer.inputs, outer.returns_prologue)
        return replace(self, fusion=fusion)

    def _fused_inputs(self) -> tuple[TensorSpec, ...]:
        return tuple(each.spec(self.domain) for each in self.fusion.inputs)

    def _results(self, name: str = "y") -> tuple[TensorSpec, ...]:
        names = (name, "prologue") if self.fusion.returns_prologue else (name,)
        return tuple(TensorSpec(each, self.domain, self.dtype) for each in names)


class Opaque(Problem):
    """A user's compute definition, of which nothing is known without running it."""

    @property
    @abstractmethod
    def stages(self) -> tuple[TensorSpec, ...]:
        """The arrays that it allocates itself, which a schedule may do away with."""

    @property
    @abstractmethod
    def lowered(self) -> Problem | None:
        """The same work on the same memory, if it is element-wise or a reduction of rows."""

    @abstractmethod
    def prim_func(self) -> Any: ...

    @abstractmethod
    def example(self) -> Any:
        """As `reference.example`."""

    @abstractmethod
    def training_example(self, differentiate: Callable[..., Sequence[Any]]) -> Any:
        """With `dy`, and the gradients that `differentiate(dy, *inputs)` gives in float64."""
