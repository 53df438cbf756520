"""What dot, batch_dot and dense share: each is a batch of matrix products."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from tvmops.errors import InputError
from tvmops.ops.operator import Example, Expected, Operand
from tvmops.ops.options import read_switch, switches
from tvmops.ops.products import Gemm, Product, ProductOperator
from tvmops.ops.strides import Strides, draw_view
from tvmops.ops.sum import SUM
from tvmops.workload import Options, Shape, Workload, spell_shape

if TYPE_CHECKING:
    from numpy.typing import NDArray

TRANSPOSES = ("transpose_a", "transpose_b")

#: Examples draw their rows from a pool of this many, so that the float64 product stays cheap.
_DISTINCT_ROWS = 1021


@dataclass(frozen=True)
class GemmLayout(Product[Gemm]):
    transpose_a: bool
    transpose_b: bool

    def a(self, m: Any, k: Any) -> tuple[Any, Any]:
        """A's sizes or indices in the order in which it is stored."""
        return (k, m) if self.transpose_a else (m, k)

    def b(self, k: Any, n: Any) -> tuple[Any, Any]:
        """B's sizes or indices in the order in which it is stored."""
        return (n, k) if self.transpose_b else (k, n)

    def symbols(self, variable: Callable[[str], Any]) -> Gemm:
        return Gemm(*map(variable, Gemm._fields))

    def operands(self, sizes: Gemm) -> tuple[Operand, ...]:
        batch, m, n, k = sizes
        a, b = (batch, *self.a(m, k)), (batch, *self.b(k, n))
        return self._operands({"a": a, "b": b, "bias": (n,), "y": (batch, m, n)})

    def gemm(self, sizes: Gemm) -> Gemm:
        return sizes

    def stages(self, sizes: Gemm, *inputs: Any) -> Any:
        from tvm import te

        from tvmops.ops.lines_compute import ExactMath

        (a, b, *bias), r = inputs, te.reduce_axis((0, sizes.k), "r")

        def product(h: Any, i: Any, j: Any) -> Any:
            left, right = a[h, *self.a(i, r)], b[h, *self.b(r, j)]
            return te.sum(left.astype("float32") * right.astype("float32"), r)

        def result(h: Any, i: Any, j: Any) -> Any:
            m = ExactMath()
            value = self.finish(m, total[h, i, j], lambda: bias[0][j].astype("float32"))
            return value.astype(self.dtype)

        total = te.compute(sizes[:3], product, "total")
        return te.compute(sizes[:3], result, "y")


@functools.lru_cache(1024)  # a shape's first call asks several times
def _plain_layout(dtype: str, options: tuple[tuple[str, Any], ...]) -> GemmLayout:
    return GemmLayout(dtype, False, None, *((flag, True) in options for flag in TRANSPOSES))


class MatrixOperator(ProductOperator):
    """Its workloads hold two matrices, or two stacks of them."""

    required = ("a", "b")
    options: tuple[str, ...] = TRANSPOSES
    readers: Mapping[str, Callable[[str], Any]] = dict.fromkeys(TRANSPOSES, read_switch)
    private_options = ("strides",)

    def definition(self, workload: Workload) -> GemmLayout:
        """On compact operands, whatever the workload's strides."""
        return _plain_layout(workload.dtype, workload.options)

    def sizes(self, workload: Workload) -> Gemm:
        (a, b), layout = workload.shapes, self.definition(workload)
        (m, k), (_, n) = layout.a(*a[-2:]), layout.b(*b[-2:])
        return Gemm(math.prod(a[:-2]), m, n, k)

    def strided(self, workload: Workload, a: tuple[int, int], b: tuple[int, int]) -> Workload:
        """The same problem on views, each with a batch stride and a row stride in elements."""
        plain = workload.without("strides") if self.is_derived(workload) else workload
        shapes = [each.shape for each in self._compact(plain)[:2]]
        if not all(map(math.prod, shapes)):  # nothing is read
            return plain
        strides = tuple(map(Strides.normalised, (Strides(*a), Strides(*b)), shapes))
        if strides == tuple(map(Strides.compact, shapes)):
            return plain
        return replace(plain, options=(*plain.options, ("strides", strides)))

    def inputs(self, workload: Workload) -> tuple[Operand, ...]:
        """A strided operand is the vector from its first element to its last."""
        compact = super().inputs(workload)
        views = zip(compact, workload.get("strides", ()), strict=False)
        spans = [each._replace(shape=(strides.span(each.shape),)) for each, strides in views]
        return *spans, *compact[len(spans) :]

    def example(self, workload: Workload) -> Example:
        if self.is_derived(workload):
            return self._strided_example(workload)

        import ml_dtypes  # noqa: F401  (gives NumPy its bfloat16)
        import numpy as np

        (batch, m, n, k), layout = self.sizes(workload), self.definition(workload)
        rng = np.random.default_rng()

        def draw(rows: int, scale: float) -> tuple[NDArray[Any], NDArray[Any]]:
            pool = rng.standard_normal((min(batch * rows, _DISTINCT_ROWS), k), np.float32)
            picks = rng.permutation(batch * rows).reshape(batch, rows) % _DISTINCT_ROWS
            return (pool * scale).astype(workload.dtype), picks

        # An activation is checked best on sums near one.
        (a_pool, rows), (b_pool, columns) = draw(m, 1), draw(n, k**-0.5 if layout.activation else 1)
        bias_pool = (rng.standard_normal(len(b_pool)) * layout.has_bias).astype(workload.dtype)
        a_exact, b_exact = a_pool.astype(np.float64), b_pool.astype(np.float64)
        norms = np.outer(np.linalg.norm(a_exact, axis=1), np.linalg.norm(b_exact, axis=1))
        pooled = layout.expect(a_exact @ b_exact.T, norms, bias_pool.astype(np.float64), k)

        def expand(pool: NDArray[Any], picks: NDArray[Any], transposed: bool) -> NDArray[Any]:
            if not transposed:
                return np.ascontiguousarray(pool[picks])
            return np.ascontiguousarray(np.ascontiguousarray(pool.T).take(picks, 1).swapaxes(0, 1))

        a = expand(a_pool, rows, layout.transpose_a)
        b = expand(b_pool, columns, not layout.transpose_b)
        names = self.given(dict(workload.options))
        expected = Expected(*(each[rows[:, :, None], columns[:, None]] for each in pooled))
        return Example(
            dict(zip(names, (a, b, bias_pool[columns[0]]), strict=False)), {"y": expected}
        )

    def _strided_example(self, workload: Workload) -> Example:
        """Matrices may overlap, so they cannot be drawn from a pool."""
        import numpy as np

        from tvmops.ops import sampling

        layout, k = self.definition(workload), self.sizes(workload).k
        scales = 1, k**-0.5 if layout.activation else 1
        views = map(draw_view, self._compact(workload), workload.get("strides"), scales)
        (a_memory, a), (b_memory, b) = views
        a = a.swapaxes(1, 2) if layout.transpose_a else a
        b = b.swapaxes(1, 2) if layout.transpose_b else b
        norms = np.linalg.norm(a, axis=2, keepdims=True) * np.linalg.norm(b, axis=1, keepdims=True)
        bias = [sampling.normal(each) for each in self.inputs(workload)[2:]]
        expected = layout.expect(a @ b, norms, bias[0].astype(np.float64) if bias else 0.0, k)
        names = self.given(dict(workload.options))
        return Example(dict(zip(names, (a_memory, b_memory, *bias), strict=True)), {"y": expected})

    def _compact(self, workload: Workload) -> tuple[Operand, ...]:
        return self.definition(workload).operands(self.sizes(workload))

    def runs(self, workload: Workload) -> Shape:
        (_, m, n, k), layout = self.sizes(workload), self.definition(workload)
        return layout.a(m, k)[-1], layout.b(k, n)[-1], n

    def gradient_workload(self, name: str, workload: Workload) -> Workload:
        stack, (_, m, n, _) = workload.shapes[0][:-2], self.sizes(workload)
        if name == "bias":
            return SUM.workload(((m, n),), workload.dtype, {"axis": 0})
        shapes = dict(zip(self.required, workload.shapes, strict=True), dy=(*stack, m, n))
        factors, flags = zip(*self.gradient_operands(name, workload), strict=True)
        words = switches(dict(zip(TRANSPOSES, flags, strict=True)), *TRANSPOSES)
        operator = "batch_dot" if stack else "dot"
        return Workload(operator, tuple(shapes[each] for each in factors), workload.dtype, words)

    def gradient_operands(self, name: str, workload: Workload) -> list[tuple[str, bool]]:
        """The two arrays whose product is the gradient, each with whether it is transposed."""
        layout, (a, b) = self.definition(workload), self.required
        flip_a, flip_b = layout.transpose_a, layout.transpose_b
        if name == a:
            return [(b, flip_b), ("dy", True)] if flip_a else [("dy", False), (b, not flip_b)]
        return [("dy", True), (a, flip_a)] if flip_b else [(a, not flip_a), ("dy", False)]

    def require_equal_depth(
        self, a_k: int, b_k: int, shapes: tuple[Shape, ...], options: Options
    ) -> None:
        if a_k != b_k:
            flags = dict(switches(options, *TRANSPOSES))
            chosen = f" with {' and '.join(flags)}" if flags else ""
            raise self.misfit(f"cannot sum {a_k} against {b_k} elements:", shapes, chosen)

    def misfit(self, cause: str, shapes: tuple[Shape, ...], ending: str = "") -> InputError:
        named = zip(self.required, shapes, strict=False)
        operands = " and ".join(f"{name} is {spell_shape(shape)}" for name, shape in named)
        return InputError(f"{self.name} {cause} {operands}{ending}")
