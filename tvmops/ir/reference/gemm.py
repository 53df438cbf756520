"""GEMMs in float64, and the epilogue that they share with convolutions."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tvmops.ir.gemm import Contraction, Gemm
from tvmops.ir.problem import UNFUSED
from tvmops.ir.reference import sampling
from tvmops.ir.reference.sampling import Arrays, Chunk, Example, Expected, Pool
from tvmops.ir.reference.values import Bounded, BoundedMath
from tvmops.ir.tensor import EPSILON, TensorSpec

#: Of a chunk of the result.
Accumulators = Callable[[Chunk], Bounded]

#: Examples draw their rows from a pool of this many, so that the float64 GEMM stays cheap.
_DISTINCT_ROWS = 1021
#: The most that a product loses when both operands are truncated to TF32.
_TF32_ERROR = 2 * 2.0**-10


def example(gemm: Gemm) -> Example:
    # An epilogue is checked best on accumulators near one.
    scale = 1 if gemm.fusion == UNFUSED else max(1, gemm.sizes.k) ** -0.5
    if gemm.strides:
        return with_epilogue(gemm, *_of_views(gemm, scale))
    return with_epilogue(gemm, *_from_pools(gemm, scale))


def error_bound(
    problem: Contraction, totals: Any, norms: Any, squares: Callable[[], Any]
) -> NDArray[Any]:
    """Of each sum, from the product of its operands' norms, and the sum of its terms' squares."""
    # float32 accumulators may truncate, as tensor cores' do. TF32 operands and half-precision
    # accumulators both fall outside this.
    error: NDArray[Any] = (4 + math.sqrt(problem.gemm_sizes.k) / 4) * EPSILON["float32"] * norms
    if problem.tf32:
        # Truncation shrinks the sum, and scatters it by a fifth of the terms' root sum of squares.
        # bfloat16 operands fall outside this.
        error = error + _TF32_ERROR * (np.abs(totals) + 2 * np.sqrt(squares()))
    return error


def with_epilogue(
    problem: Contraction, operands: Arrays, accumulators: Accumulators, pool: Pool | None = None
) -> Example:
    """With a pool, the accumulators are its members', and the fused inputs repeat alike."""
    domain = pool.shape(problem.domain) if pool else problem.domain
    inputs, y = sampling.draw_fused_inputs(problem, domain), Expected.empty(domain)
    views = sampling.broadcast(problem.fusion.inputs, inputs, domain)

    def solve(chunk: Chunk) -> None:
        others = sampling.exact_in(chunk, views)
        exact = problem.fusion.after(BoundedMath(), accumulators(chunk), others)
        y.fill(chunk, exact, problem.dtype)

    sampling.in_threads(solve, sampling.chunks(domain))
    if pool:
        y = Expected(*map(pool.expand, y))
        for each in problem.fusion.inputs:
            expanded = pool.expand(inputs[each.name].reshape(each.broadcast_shape(domain)))
            inputs[each.name] = expanded.reshape(each.spec(problem.domain).shape)
    return Example(operands | inputs, {problem.result: y})


def _from_pools(gemm: Gemm, scale: float) -> tuple[Arrays, Accumulators, Pool | None]:
    (batch, m, n, k), rng = gemm.sizes, np.random.default_rng()

    def draw(rows: int, scale: float) -> tuple[NDArray[Any], NDArray[Any]]:
        pool = rng.standard_normal((min(batch * rows, _DISTINCT_ROWS), k), np.float32)
        picks = rng.permutation(batch * rows).reshape(batch, rows) % _DISTINCT_ROWS
        return (pool * scale).astype(gemm.dtype), picks

    def expand(pool: NDArray[Any], picks: NDArray[Any], transposed: bool) -> NDArray[Any]:
        if not transposed:
            return np.ascontiguousarray(pool[picks])
        return np.ascontiguousarray(np.ascontiguousarray(pool.T).take(picks, 1).swapaxes(0, 1))

    (a_pool, rows), (b_pool, columns) = draw(m, 1), draw(n, scale)
    a, b = a_pool.astype(np.float64), b_pool.astype(np.float64)
    totals, errors = _multiply(gemm, a, b.T)

    # In a batch, equal rows of a meet different matrices of b.
    pool, solved = (Pool(1, rows[0]), np.arange(len(a))[None]) if batch == 1 else (None, rows)

    def accumulators(chunk: Chunk) -> Bounded:
        i, j = solved[chunk][:, :, None], columns[chunk[0], None]
        return Bounded(totals[i, j], errors[i, j])

    operands = {
        "a": expand(a_pool, rows, gemm.transpose_a),
        "b": expand(b_pool, columns, not gemm.transpose_b),
    }
    return operands, accumulators, pool


def _of_views(gemm: Gemm, scale: float) -> tuple[Arrays, Accumulators]:
    """Matrices may overlap, so they cannot be drawn from a pool."""
    (a_memory, a), (b_memory, b) = map(_draw_view, gemm.operands, (1, scale))
    a = a.swapaxes(1, 2) if gemm.transpose_a else a
    b = b.swapaxes(1, 2) if gemm.transpose_b else b
    totals, errors = _multiply(gemm, np.ascontiguousarray(a), np.ascontiguousarray(b))
    return {"a": a_memory, "b": b_memory}, lambda chunk: Bounded(totals[chunk], errors[chunk])


def _multiply(gemm: Gemm, a: NDArray[Any], b: NDArray[Any]) -> tuple[NDArray[Any], NDArray[Any]]:
    """The sums, and their error bounds."""
    totals = a @ b
    norms = np.linalg.norm(a, axis=-1, keepdims=True) * np.linalg.norm(b, axis=-2, keepdims=True)
    return totals, error_bound(gemm, totals, norms, lambda: (a * a) @ (b * b))


def _draw_view(spec: TensorSpec, scale: float) -> tuple[NDArray[Any], NDArray[Any]]:
    """A random view's memory, with NaN in its padding, and its values in float64."""

    def view(memory: NDArray[Any]) -> NDArray[Any]:
        byte_strides = [each * memory.itemsize for each in spec.strides or ()]
        return np.lib.stride_tricks.as_strided(memory, spec.shape, byte_strides)

    exact = np.full(spec.size, np.nan)
    view(exact)[...] = np.random.default_rng().standard_normal(spec.shape) * scale
    memory = exact.astype(spec.dtype)
    return memory, view(memory.astype(np.float64))
