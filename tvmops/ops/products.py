"""What the matrix products and conv2d share: sums of products, then a bias and an activation."""

from __future__ import annotations

import math
from abc import abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Generic, NamedTuple, TypeVar

from tvmops.errors import InputError
from tvmops.ops.activations import ACTIVATIONS, check_activation
from tvmops.ops.formula import Math, Value
from tvmops.ops.operator import Definition, Expected, Operand, Operator
from tvmops.workload import EPSILON, Options, Shape, Workload, spell_shape

if TYPE_CHECKING:
    from numpy.typing import NDArray

Sizes = TypeVar("Sizes")


class Gemm(NamedTuple):
    """The sizes of C[batch, m, n] = A[batch, m, k] B[batch, k, n]. They may be symbolic."""

    batch: Any
    m: Any
    n: Any
    k: Any


@dataclass(frozen=True)
class Product(Definition, Generic[Sizes]):
    """What a product's binary fixes. The sizes stay symbolic."""

    dtype: str
    has_bias: bool
    activation: str | None

    @abstractmethod
    def symbols(self, variable: Callable[[str], Any]) -> Sizes:
        """Sizes that are all variables, each made from its name."""

    @abstractmethod
    def operands(self, sizes: Sizes) -> tuple[Operand, ...]:
        """The two factors, the bias if there is one, and the result `y`."""

    @abstractmethod
    def gemm(self, sizes: Sizes) -> Gemm: ...

    @abstractmethod
    def stages(self, sizes: Sizes, *inputs: Any) -> Any:
        """From placeholders to `y`, by way of the float32 stage `total`."""

    def prim_func(self, index: str = "int64") -> Any:
        from tvm import te

        return self.at_sizes(self.symbols(lambda name: te.var(name, index)))

    def at_sizes(self, sizes: Sizes) -> Any:
        from tvm import te

        *inputs, _ = (
            te.placeholder(shape, kind, name) for name, shape, kind in self.operands(sizes)
        )
        return te.create_prim_func([*inputs, self.stages(sizes, *inputs)])

    def finish(self, m: Math, total: Value, bias: Callable[[], Value]) -> Value:
        return self.activate(m, total + bias() if self.has_bias else total)

    def activate(self, m: Math, z: Value) -> Value:
        return ACTIVATIONS[self.activation].value(m, z)

    def expect(self, totals: NDArray[Any], norms: NDArray[Any], bias: Any, k: int) -> Expected:
        """From float64 sums of `k` products, and the product of each sum's two norms."""
        import numpy as np

        from tvmops.ops.lines_reference import NumpyMath
        from tvmops.ops.sampling import rounding

        reference = self.finish(NumpyMath(), totals, lambda: bias)
        # One rounding of the result, after float32 sums that may truncate, as tensor cores' do.
        # TF32 operands and half-precision sums both fall outside this.
        summing = ((4 + math.sqrt(k) / 4) * norms + 4 * np.abs(bias)) * EPSILON["float32"]
        return Expected(reference, (summing + rounding(reference, self.dtype)).astype(np.float32))

    def _operands(self, shapes: Mapping[str, tuple[Any, ...]]) -> tuple[Operand, ...]:
        given = (name for name in shapes if name != "bias" or self.has_bias)
        return tuple(Operand(name, shapes[name], self.dtype) for name in given)


class ProductOperator(Operator):
    follows_strides = 0
    is_memory_bound = False
    optional_is_given = False

    @abstractmethod
    def definition(self, workload: Workload) -> Product[Any]: ...

    @abstractmethod
    def sizes(self, workload: Workload) -> Any:
        """Those that the definition takes."""

    def static_prim_func(self, workload: Workload) -> Any:
        return self.definition(workload).at_sizes(self.sizes(workload))

    def check(self, options: Options) -> None:
        check_activation(options.get("activation"))

    def inputs(self, workload: Workload) -> tuple[Operand, ...]:
        factors = self.definition(workload).operands(self.sizes(workload))[:-1]
        names = self.given(dict(workload.options))
        return tuple(each._replace(name=name) for each, name in zip(factors, names, strict=True))

    def outputs(self, workload: Workload) -> tuple[Operand, ...]:
        return self.definition(workload).operands(self.sizes(workload))[-1:]

    def flops(self, workload: Workload) -> int:
        return 2 * math.prod(self.extents(workload))

    def extents(self, workload: Workload) -> Shape:
        return self.definition(workload).gemm(self.sizes(workload))

    def has_work(self, workload: Workload) -> bool:
        is_only_bias = workload.get("bias", False) and self.outputs(workload)[0].size > 0
        return is_only_bias or super().has_work(workload)

    def in_training(self, workload: Workload) -> Workload:
        """The activation is left to the framework, whose gradient needs what came before it."""
        return workload.without("activation")


def epilogue_words(
    shapes: tuple[Shape, ...], options: Options, outputs: int
) -> tuple[tuple[str, Any], ...]:
    """The bias and the activation, as a workload holds them."""
    if shapes[2:] not in ((), ((outputs,),)):
        operands = f"weight is {spell_shape(shapes[1])} and bias is {spell_shape(shapes[2])}"
        raise InputError(f"bias must be a vector of {outputs}, but {operands}")
    words = ("bias", bool(options.get("bias"))), ("activation", options.get("activation"))
    return tuple((name, value) for name, value in words if value)
