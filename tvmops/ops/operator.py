"""What the rest of tvmops knows about an operator."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from tvmops.workload import ITEM_BYTES, Options, Shape, Workload

if TYPE_CHECKING:
    from numpy.typing import NDArray

#: Elements. No cache holds more, so larger arrays all run at the memory's speed.
SATURATING = 1 << 25
MOST_AXES = 5  # that a kernel's operand can have


class Operand(NamedTuple):
    """An array as a kernel sees it."""

    name: str
    shape: Shape
    dtype: str

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * (8 if self.dtype == "float64" else ITEM_BYTES[self.dtype])


class Expected(NamedTuple):
    """A float64 result, and how far from it each element may be."""

    reference: NDArray[Any]
    tolerance: NDArray[Any]


@dataclass(frozen=True)
class Example:
    """Random inputs and their results, by the operands' names, under the default scalars."""

    inputs: dict[str, NDArray[Any]]
    outputs: dict[str, Expected]


class Operator(ABC):
    name: str
    #: The function's arrays. A workload names the shapes of the required ones.
    required: tuple[str, ...]
    optional: tuple[str, ...] = ()
    optional_is_given = True  # unless a workload says otherwise
    #: The function's other arguments. An optional array stands here for whether it is given.
    options: tuple[str, ...] = ()
    #: The options that a workload's text may name, each with the function that reads its value.
    readers: Mapping[str, Callable[[str], Any]] = {}
    #: Options that only derived workloads have. Users cannot type them, and logs never hold them.
    private_options: tuple[str, ...] = ()
    #: Whether each element of the result depends on the same element of the operands alone. The
    #: result then has the operands' strides, and may replace one of them.
    is_elementwise = False
    #: How many of the first two operands have strides that can change those of the result.
    follows_strides = 1
    is_memory_bound = True
    #: Whether `workload.backward()` has kernels. They take `dy`, and return a gradient `d<name>`
    #: for each array of the call.
    has_backward = False
    is_custom = False  # whether a user defined it
    #: What a user calls, unless that is the function of its name in `api`.
    function: Callable[..., Any] | None = None

    @property
    def fingerprint(self) -> str:
        """Of a user's definition, whose records go stale when it changes."""
        return ""

    def own_fallback(self, options: Options) -> Callable[..., Any] | None:
        """The user's, in place of the adapters'."""
        return None

    def cached_files(self, workload: Workload) -> list[Path]:
        """What a call needs in the cache, besides binaries."""
        return []

    @abstractmethod
    def workload(self, shapes: tuple[Shape, ...], dtype: str, options: Options) -> Workload:
        """The workload that serves these operands. Raises InputError if they do not fit."""

    @abstractmethod
    def result_shape(self, shapes: tuple[Shape, ...], options: Options) -> Shape: ...

    def inputs(self, workload: Workload) -> tuple[Operand, ...]:
        named = zip(self.required, workload.shapes, strict=True)
        return tuple(Operand(name, shape, workload.dtype) for name, shape in named)

    @abstractmethod
    def outputs(self, workload: Workload) -> tuple[Operand, ...]:
        """The first is the call's result. Others hold what a backward kernel reads or returns."""

    @abstractmethod
    def flops(self, workload: Workload) -> int: ...

    @abstractmethod
    def example(self, workload: Workload) -> Example: ...

    @abstractmethod
    def definition(self, workload: Workload) -> Definition | None:
        """None if no kernel can compute the workload."""

    def intermediates(self, workload: Workload) -> tuple[Operand, ...]:
        """The arrays that the definition's stages pass to each other."""
        return ()

    def stages(self, workload: Workload) -> tuple[Operand, ...]:
        """Those that the definition allocates itself, which a schedule may do away with."""
        return ()

    def static_prim_func(self, workload: Workload) -> Any:
        """The definition at the workload's sizes."""
        from tvm import tirx

        definition = self.definition(workload)
        assert definition
        function = definition.prim_func()
        arrays = (*self.operands(workload), *self.intermediates(workload))
        sized = {
            parameter: tirx.decl_buffer([tirx.const(size, "int64") for size in shape], dtype)
            for parameter, (_, shape, dtype) in zip(function.params, arrays, strict=False)
        }
        return function.specialize(sized)

    def scalars(self, options: Options) -> tuple[float, ...]:
        """What a kernel takes at run time, after its arrays."""
        return ()

    def check(self, options: Options) -> None:
        """Raise for an option that no operands could make right."""
        self.scalars(options)

    def keeps_channels_last(self, shapes: tuple[Shape, ...], options: Options) -> bool:
        """Whether an operand in that format gives a result in it."""
        return False

    def given(self, options: Options) -> tuple[str, ...]:
        """The names of a call's arrays."""
        optional = [name for name in self.optional if options.get(name, self.optional_is_given)]
        return (*self.required, *optional)

    def synonym(self, workload: Workload) -> Workload | None:
        """Another operator's workload that is the same problem, on the same operands."""
        return None

    def is_derived(self, workload: Workload) -> bool:
        """Whether it is a plain workload with its operands in another form."""
        return any(name in self.private_options for name, _ in workload.options)

    def in_training(self, workload: Workload) -> Workload | None:
        """The workload whose record decides a call that needs a gradient, if a kernel may run."""
        return workload.backward() if self.has_backward else None

    def extents(self, workload: Workload) -> Shape:
        """The sizes that set a kernel's speed. Workloads that are close in all are neighbours."""
        return (min(self.outputs(workload)[0].size, SATURATING),)

    def runs(self, workload: Workload) -> Shape:
        """The lengths of what is contiguous in the arrays, whose alignment changes speeds."""
        return ()

    def why_untunable(self, workload: Workload) -> str:
        if self.definition(workload) is None:
            return "no kernel takes it"
        is_empty = not all(map(all, workload.shapes))
        return "it is empty, so there is nothing to time" if is_empty else ""

    def has_work(self, workload: Workload) -> bool:
        """If not, every output is empty or all zeros, and no kernel may run."""
        return all(each.size for each in self.inputs(workload))

    def operands(self, workload: Workload) -> tuple[Operand, ...]:
        return *self.inputs(workload), *self.outputs(workload)

    def bytes_moved(self, workload: Workload) -> int:
        """Each input read once and each output written once."""
        return sum(each.nbytes for each in self.operands(workload))


class Definition(ABC):
    """A TVM compute definition with symbolic sizes, and the hashable facts that it depends on."""

    @property
    def works_in_place(self) -> bool:
        """Whether, stage by stage, the first output may replace an element-wise input."""
        return False

    @abstractmethod
    def prim_func(self) -> Any:
        """Unscheduled. It takes the inputs, the outputs, the intermediates, then the scalars."""
