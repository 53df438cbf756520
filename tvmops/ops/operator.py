"""An operator turns a call's shapes and options into a workload, and that into a problem."""

import functools
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from msgspec.structs import replace as replace_options

from tvmops.errors import InputError, TvmopsError
from tvmops.ir.gemm import Contraction
from tvmops.ir.problem import UNFUSED, Fusion, Problem
from tvmops.ir.tensor import Shape, spell_shape
from tvmops.ops import broadcasting, expression_text
from tvmops.ops.options import READ_FROM_ARRAYS, Options, words_of

Shapes = tuple[Shape, ...]


class Operator(ABC):
    """Where a method takes `options`, they are of its `options_type`."""

    name: str
    #: The function's arrays. A workload names the shapes of the required ones.
    required: tuple[str, ...]
    optional: tuple[str, ...] = ()
    constants: tuple[str, ...] = ()  # its last arrays, if they have no gradient
    options_type: type[Options]
    problem_type: type[Problem]
    #: How many of the first operands have strides that can change the result's, or the kernel's.
    follows_strides = 1
    takes_views = False  # if so, it has `viewed` and `on_views`
    is_custom = False  # whether a user defined it
    module = ""  # if so, what `--import` takes to make it known
    has_function = True  # if not, only a framework's backward pass asks for it

    @property
    def fingerprint(self) -> str:
        """Of a user's definition, whose records go stale when it changes. Ours have none."""
        return ""

    @abstractmethod
    def canonical(self, shapes: Shapes, options: Any) -> tuple[Shapes, Options]:
        """The simplest call of the same kernel. Raises InputError if the operands do not fit."""

    @abstractmethod
    def result_shape(self, shapes: Shapes, options: Any) -> Shape: ...

    @abstractmethod
    def lower(self, shapes: Shapes, dtype: str, options: Any) -> Problem | None:
        """Of a canonical call. None if no kernel can compute it."""

    def scalars(self, options: Any) -> tuple[float, ...]:
        """The options that a kernel takes at run time, and that `canonical` therefore drops.

        Empty leaves a problem with its own.
        """
        return ()

    def with_dtypes(self, options: Any, dtypes: Mapping[str, str]) -> Options:
        """The options with what the dtypes of a call's arrays say."""
        unchanged: Options = options
        return unchanged

    def own_dtypes(self, options: Any) -> dict[str, str]:
        """Of the arrays that need not have the first one's."""
        return {}

    def viewed(self, shapes: Shapes, strides: Sequence[Shape], dtype: str) -> Shapes | None:
        """The shapes of a call's workload, if kernels take its arrays in these strides."""
        raise NotImplementedError

    def on_views(self, workload: "Workload", strides: Sequence[Shape]) -> Problem:
        """The workload's problem for such a call."""
        raise NotImplementedError

    def keeps_channels_last(self, shapes: Shapes, options: Any) -> bool:
        """Whether an operand in that format gives a result in it."""
        return False

    def why_no_tf32(self, shapes: Shapes, options: Any) -> str:
        """Of a canonical call. Empty if tensor cores can multiply its operands."""
        return f"tf32 is for GEMMs and convolutions, not for {self.name}"

    def in_training(self, workload: "Workload") -> "Workload | None":
        """The workload whose record decides a call that needs a gradient, if a kernel may run."""
        return workload.backward() if "backward" in self.options_type.__struct_fields__ else None

    def domain(self, shapes: Shapes, options: Any) -> Shape:
        """The shape that the inputs of a fusion broadcast to."""
        return self.result_shape(shapes, options)

    def own_fallback(self, options: Any) -> Callable[..., Any] | None:
        """A user's, in place of the frontends'."""
        return None

    def own_gradient(self, options: Any) -> Callable[..., tuple[Any, ...]] | None:
        """A user's, in place of a backward kernel. It takes dy, then the call's arrays."""
        return None

    def workload(self, shapes: Shapes, dtype: str, options: Any = None) -> "Workload":
        shapes, options = self.canonical(shapes, options or self.options_type())
        return Workload(self, shapes, dtype, options)

    def given(self, options: Options) -> tuple[str, ...]:
        """The names of a call's arrays, in the order of the problem's inputs."""
        return *self.required, *(name for name in self.optional if getattr(options, name))

    def named_shapes(self, shapes: Shapes, options: Any) -> dict[str, Shape]:
        """Of a workload's operands."""
        return dict(zip(self.required, shapes, strict=True))

    @functools.cached_property
    def arguments(self) -> tuple[str, ...]:
        """The options that the operator's function hands to the dispatcher, in order."""
        fields = self.options_type.__struct_fields__
        return tuple(name for name in fields if name not in READ_FROM_ARRAYS)

    def __reduce__(self) -> str | tuple[Any, ...]:
        """Its file's one instance, so that it is the same after its trip to a worker."""
        return self.name.upper()


@dataclass(frozen=True)
class Workload:
    """Everything about a call that decides which kernel is fastest. Logs hold its text."""

    operator: Operator
    shapes: Shapes
    dtype: str
    options: Any
    fusion: Fusion = UNFUSED  # whose inputs follow the axes of the operator's `domain`
    tf32: bool = False  # whether a kernel may round float32 operands so

    def __str__(self) -> str:
        return self._text

    @functools.cached_property
    def problem(self) -> Problem:
        """With the default scalars."""
        problem = self.operator.lower(self.shapes, self.dtype, self.options)
        if problem is None or (self.is_fused and self.is_empty):
            raise TvmopsError(f"no kernel takes '{self}'")
        if self.tf32:
            assert isinstance(problem, Contraction)
            problem = replace(problem, tf32=True)
        return self.around(problem) if self.is_fused else problem

    def around(self, problem: Problem) -> Problem:
        """Its fusion round the core's problem, or round another form of that."""
        domain = self.operator.domain(self.shapes, self.options)
        inputs = tuple(
            broadcasting.reshaped(each, domain, self.options, problem.domain)
            for each in self.fusion.inputs
        )
        return problem.fused(self.fusion._replace(inputs=inputs))

    def called_with(self, options: Options | None, variant: Problem | None = None) -> Problem:
        """Its problem, or another form of that, with a call's scalars."""
        problem = variant or self.problem
        scalars = (options and self.operator.scalars(options)) or problem.scalars
        return problem if scalars == problem.scalars else replace(problem, scalars=scalars)

    @property
    def why_untunable(self) -> str:
        try:
            _ = self.problem
        except TvmopsError:
            return "no kernel takes it"
        return "it is empty, so there is nothing to time" if self.is_empty else ""

    @property
    def why_no_tf32(self) -> str:
        if self.dtype != "float32":
            return f"tf32 needs the dtype float32, not {self.dtype}"
        return self.operator.why_no_tf32(self.shapes, self.options)

    @property
    def is_empty(self) -> bool:
        return not all(map(all, self.shapes))

    @property
    def is_fused(self) -> bool:
        return self.fusion != UNFUSED

    @property
    def is_backward(self) -> bool:
        """If so, its kernel takes `dy`, and returns `d<name>` for each array of the call."""
        return bool(getattr(self.options, "backward", False))

    def core(self) -> "Workload":
        core = self.operator.workload(self.shapes, self.dtype, self.options)
        return replace(core, tf32=self.tf32)

    def in_tf32(self) -> "Workload":
        if reason := self.why_no_tf32:
            raise InputError(reason)
        return replace(self, tf32=True)

    def with_options(self, **changes: object) -> "Workload":
        return replace(self, options=replace_options(self.options, **changes))

    def forward(self) -> "Workload":
        return self.with_options(backward=False) if self.is_backward else self

    def backward(self) -> "Workload":
        return self.with_options(backward=True)

    def passes(self) -> tuple["Workload", ...]:
        """The workloads whose kernels a call of this one runs, in order."""
        return (self.forward(), self) if self.is_backward else (self,)

    @functools.cached_property
    def _text(self) -> str:
        words = [self.operator.name, *map(spell_shape, self.shapes), self.dtype]
        words += ["tf32"] * self.tf32
        words += words_of(self.options)
        if self.is_fused:
            domain = self.operator.domain(self.shapes, self.options)
            words += expression_text.words_of(self.fusion, domain, self.dtype)
        return " ".join(words)
