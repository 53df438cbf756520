"""GEMMs, and what they share with convolutions."""

import math
from abc import abstractmethod
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, NamedTuple, Self

from tvmops.ir.problem import UNFUSED, Fusion, Problem, Variable
from tvmops.ir.tensor import Shape, TensorSpec


class GemmSizes(NamedTuple):
    """Of Y[batch, m, n] = A[batch, m, k] B[batch, k, n]. They may be symbolic."""

    batch: Any
    m: Any
    n: Any
    k: Any


class Strides(NamedTuple):
    """Of a stack of matrices whose columns are contiguous. They may be symbolic."""

    batch: Any
    row: Any  # the leading dimension

    @staticmethod
    def compact(shape: Shape) -> "Strides":
        rows, columns = shape[-2:]
        return Strides(rows * columns, columns)

    def normalised(self, shape: Shape) -> "Strides":
        """An axis of one element has no stride of its own, so it gets the compact one."""
        batch, rows, columns = shape
        row = self.row if rows > 1 else columns
        own = Strides(self.batch if batch > 1 else rows * row, row)
        if own.row < columns or own.batch < 0:
            raise ValueError(f"no kernel takes an operand of {shape} with strides {tuple(self)}")
        return own


@dataclass(frozen=True)
class Contraction(Problem):
    """Two operands, multiplied into float32 accumulators, and an epilogue. It has no prologue."""

    #: Whether float32 operands may be rounded to TF32, which has 10 bits of mantissa.
    tf32: bool = field(default=False, kw_only=True)

    is_memory_bound = False
    result: ClassVar[str] = "y"

    @property
    @abstractmethod
    def operands(self) -> tuple[TensorSpec, TensorSpec]: ...

    @property
    @abstractmethod
    def gemm_sizes(self) -> GemmSizes: ...

    @property
    def is_depthwise(self) -> bool:
        """One filter for each channel, which leaves nothing to multiply as matrices."""
        return False

    @property
    def inputs(self) -> tuple[TensorSpec, ...]:
        return *self.operands, *self._fused_inputs()

    @property
    def outputs(self) -> tuple[TensorSpec, ...]:
        return self._results(self.result)

    @property
    def flops(self) -> int:
        return int(2 * math.prod(self.gemm_sizes))

    @property
    def extents(self) -> Shape:
        return self.gemm_sizes

    @property
    def has_work(self) -> bool:
        return all(self.domain) and bool(self.gemm_sizes.k or self.fusion != UNFUSED)


@dataclass(frozen=True)
class Gemm(Contraction):
    sizes: GemmSizes
    transpose_a: bool = False
    transpose_b: bool = False
    strides: tuple[Strides, Strides] | None = None  # of A and B; None if both are contiguous

    def a(self, m: Any, k: Any) -> tuple[Any, Any]:
        """A's sizes or indices in the order in which it is stored."""
        return (k, m) if self.transpose_a else (m, k)

    def b(self, k: Any, n: Any) -> tuple[Any, Any]:
        """B's sizes or indices in the order in which it is stored."""
        return (n, k) if self.transpose_b else (k, n)

    @property
    def operands(self) -> tuple[TensorSpec, TensorSpec]:
        batch, m, n, k = self.sizes
        a_strides, b_strides = [(*each, 1) for each in self.strides or ()] or (None, None)
        return (
            TensorSpec("a", (batch, *self.a(m, k)), self.dtype, a_strides),
            TensorSpec("b", (batch, *self.b(k, n)), self.dtype, b_strides),
        )

    @property
    def domain(self) -> tuple[Any, ...]:
        return self.sizes[:3]

    @property
    def gemm_sizes(self) -> GemmSizes:
        return self.sizes

    @property
    def integers(self) -> tuple[Any, ...]:
        return (self.sizes.k, *self.strides[0], *self.strides[1]) if self.strides else ()

    @property
    def runs(self) -> Shape:
        _, m, n, k = self.sizes
        return self.a(m, k)[-1], self.b(k, n)[-1], n

    @property
    def is_derived(self) -> bool:
        return self.strides is not None

    def symbolic(self, variable: Variable) -> Self:
        sizes = GemmSizes(*map(variable, GemmSizes._fields))
        if self.strides is None:
            return replace(self, sizes=sizes)
        a, b = (Strides(variable(f"{name}_batch_stride"), variable(f"ld{name}")) for name in "ab")
        return replace(self, sizes=sizes, strides=(a, b))

    def fused(self, outer: Fusion) -> Self:
        if self.sizes.batch == 1:  # the inputs of a lone matrix have two axes, as a bias has
            inputs = tuple(each._replace(follows=each.follows[-2:]) for each in outer.inputs)
            outer = outer._replace(inputs=inputs)
        return super().fused(outer)

    def strided(self, a: tuple[int, int], b: tuple[int, int]) -> Self:
        """The same problem on views, each with a batch stride and a row stride."""
        a_shape, b_shape = (each.shape for each in self.operands)
        if 0 in self.sizes:  # nothing is read
            return self
        strides = Strides(*a).normalised(a_shape), Strides(*b).normalised(b_shape)
        is_compact = strides == (Strides.compact(a_shape), Strides.compact(b_shape))
        return replace(self, strides=None if is_compact else strides)
