"""dot: the sum over a's last axis and b's first, which is one matrix product at any rank."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from tvmops.errors import InputError
from tvmops.ops.operator import Definition, Example, Expected, Operand, Operator
from tvmops.ops.options import read_switch, switches
from tvmops.workload import EPSILON, Options, Shape, Workload, spell_shape

if TYPE_CHECKING:
    from numpy.typing import NDArray

#: Examples draw their rows from a pool of this many, so that the float64 product stays cheap.
_DISTINCT_ROWS = 1021


@dataclass(frozen=True)
class Gemm:
    """The sizes of C[m, n] = A[m, k] B[k, n], whichever way A and B are stored."""

    m: int
    n: int
    k: int

    @staticmethod
    def of(workload: Workload) -> Gemm:
        (m,), k, _, (n,) = _split_axes(workload.shapes, dict(workload.options))
        return Gemm(m, n, k)


@dataclass(frozen=True)
class GemmLayout(Definition):
    """What a matrix product's binary fixes. The sizes stay symbolic."""

    dtype: str
    transpose_a: bool
    transpose_b: bool
    index: str = "int64"  # the integer type of offsets
    vector: int = 1  # the length of every stored row is a multiple of this

    @staticmethod
    def of(workload: Workload, index: str = "int64", vector: int = 1) -> GemmLayout:
        transposes = (workload.get(flag, False) for flag in Dot.options)
        return GemmLayout(workload.dtype, next(transposes), next(transposes), index, vector)

    def a(self, m: Any, k: Any) -> tuple[Any, Any]:
        """A's sizes or indices in the order in which it is stored."""
        return (k, m) if self.transpose_a else (m, k)

    def b(self, k: Any, n: Any) -> tuple[Any, Any]:
        """B's sizes or indices in the order in which it is stored."""
        return (n, k) if self.transpose_b else (k, n)

    def prim_func(self) -> Any:
        from tvm import te

        m, n, k = (te.var(name, self.index) for name in "mnk")
        a = te.placeholder(self.a(m, k), self.dtype, "a")
        b = te.placeholder(self.b(k, n), self.dtype, "b")
        r = te.reduce_axis((0, k), "r")

        def product(i: Any, j: Any) -> Any:
            return te.sum(a[self.a(i, r)].astype("float32") * b[self.b(r, j)].astype("float32"), r)

        total = te.compute((m, n), product, "total")
        c = te.compute((m, n), lambda i, j: total[i, j].astype(self.dtype), "c")
        return te.create_prim_func([a, b, c])


class Dot(Operator):
    name = "dot"
    required = ("a", "b")
    options = ("transpose_a", "transpose_b")
    readers = dict.fromkeys(options, read_switch)
    follows_strides = is_memory_bound = False

    def workload(self, shapes: tuple[Shape, ...], dtype: str, options: Options) -> Workload:
        operands = f"a is {spell_shape(shapes[0])} and b is {spell_shape(shapes[1])}"
        if not all(shapes):
            raise InputError(f"dot needs an axis in each operand, but {operands}")
        rows, k, b_k, columns = _split_axes(shapes, options)
        flags = switches(options, *self.options)
        if k != b_k:
            chosen = f" with {' and '.join(dict(flags))}" if flags else ""
            raise InputError(f"dot cannot sum {k} against {b_k} elements: {operands}{chosen}")
        # A contiguous operand of any rank is a matrix in memory, so all ranks share records.
        layout = GemmLayout.of(Workload(self.name, shapes, dtype, flags))
        matrices = layout.a(math.prod(rows), k), layout.b(k, math.prod(columns))
        return Workload(self.name, matrices, dtype, flags)

    def result_shape(self, shapes: tuple[Shape, ...], options: Options) -> Shape:
        rows, _, _, columns = _split_axes(shapes, options)
        return rows + columns

    def outputs(self, workload: Workload) -> tuple[Operand, ...]:
        gemm = Gemm.of(workload)
        return (Operand("y", (gemm.m, gemm.n), workload.dtype),)

    def flops(self, workload: Workload) -> int:
        gemm = Gemm.of(workload)
        return 2 * gemm.m * gemm.n * gemm.k

    def example(self, workload: Workload) -> Example:
        import ml_dtypes  # noqa: F401  (gives NumPy its bfloat16)
        import numpy as np

        gemm, layout, rng = Gemm.of(workload), GemmLayout.of(workload), np.random.default_rng()

        def draw(rows: int) -> tuple[NDArray[Any], NDArray[Any]]:
            pool = rng.standard_normal((min(rows, _DISTINCT_ROWS), gemm.k), np.float32)
            return pool.astype(workload.dtype), rng.permutation(rows) % _DISTINCT_ROWS

        (a_pool, rows), (b_pool, columns) = draw(gemm.m), draw(gemm.n)
        a_exact, b_exact = a_pool.astype(np.float64), b_pool.astype(np.float64)
        reference = a_exact @ b_exact.T
        # One rounding of the result, after float32 sums that may truncate, as tensor cores' do.
        # TF32 operands and half-precision sums both fall outside this.
        magnitude = np.outer(np.linalg.norm(a_exact, axis=1), np.linalg.norm(b_exact, axis=1))
        summing = (4 + math.sqrt(gemm.k) / 4) * EPSILON["float32"] * magnitude
        rounding = EPSILON[workload.dtype] * (np.abs(reference) + 2.0**-14)
        tolerance = (summing + rounding).astype(np.float32)

        def expand(pool: NDArray[Any], picks: NDArray[Any], transposed: bool) -> NDArray[Any]:
            return np.ascontiguousarray(pool.T).take(picks, 1) if transposed else pool[picks]

        a = expand(a_pool, rows, layout.transpose_a)
        b = expand(b_pool, columns, not layout.transpose_b)
        expected = Expected(reference.take(columns, 1)[rows], tolerance.take(columns, 1)[rows])
        return Example({"a": a, "b": b}, {"y": expected})

    def definition(self, workload: Workload) -> GemmLayout:
        return GemmLayout.of(workload)


def _split_axes(shapes: tuple[Shape, ...], options: Options) -> tuple[Shape, int, int, Shape]:
    """a's kept axes, a's summed axis, b's summed axis and b's kept axes."""
    a, b = shapes
    rows, a_k = (a[1:], a[0]) if options.get("transpose_a") else (a[:-1], a[-1])
    columns, b_k = (b[:-1], b[-1]) if options.get("transpose_b") else (b[1:], b[0])
    return rows, a_k, b_k, columns


DOT = Dot()
