"""Attention in float64."""

import functools
import math
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from tvmops.ir.attention import Attention
from tvmops.ir.numpy_math import NumpyMath
from tvmops.ir.reference import sampling
from tvmops.ir.reference.sampling import Arrays, Example, Expected
from tvmops.ir.reference.values import Bounded
from tvmops.ir.tensor import EPSILON

Matrix = NDArray[Any]

_ROUNDING = EPSILON["float32"]
#: A large example repeats a few heads, so that it takes about this much float64 arithmetic.
_FLOPS = 1 << 33
_FEWEST_DISTINCT = 2
_SCORES_AT_ONCE = 1 << 20


class _Head(NamedTuple):
    """The operands of one, in float64."""

    q: Matrix
    k: Matrix
    v: Matrix
    mask: Matrix | None = None
    dy: Matrix | None = None


def evaluate(
    problem: Attention, q: Matrix, k: Matrix, v: Matrix, mask: Matrix | None = None
) -> Matrix:
    """Of arrays of any strides."""
    y, group = np.zeros(problem.shape("y"), problem.dtype), q.shape[1] // max(1, k.shape[1])
    masks = mask if mask is None else np.broadcast_to(mask, (*q.shape[:3], k.shape[2]))
    with np.errstate(all="ignore"):
        for b, h in np.ndindex(*q.shape[:2]):
            own = q[b, h], k[b, h // group], v[b, h // group]
            q_, k_, v_ = (each.astype(np.float64) for each in own)
            head = _Head(q_, k_, v_, masks if masks is None else masks[b, h])
            for rows in _query_blocks(problem):
                y[b, h, rows] = _softmax(problem, head, rows)[0] @ v_
    return y


def example(problem: Attention) -> Example:
    batch, heads, key_heads, *_ = problem.sizes
    rng, group = np.random.default_rng(), heads // key_heads
    distinct = max(_FEWEST_DISTINCT, math.isqrt(_FLOPS * batch * heads // problem.flops))
    inputs = {each.name: _padding(each.size, each.dtype) for each in problem.inputs}
    outputs = {each.name: Expected.empty(each.shape) for each in problem.outputs}
    for each in outputs.values():
        each.tolerance[:] = np.inf

    def draw(name: str, like: str = "") -> NDArray[Any]:
        """Fills the operand from a pool of heads, and returns the number in it of each."""
        target, view = _viewed(problem, name, inputs), problem.view(name)
        own = target.shape[0] if view.batch else 1, target.shape[1] if view.head else 1
        drawn = picks[like] if like else rng.permutation(math.prod(own)).reshape(own) % distinct
        drawn = np.broadcast_to(drawn, target.shape[:2])
        for pick in np.unique(drawn):
            target[drawn == pick] = _random(problem, name, target.shape[2:], rng)
        return drawn

    picks: Arrays = {}
    for name, like in {"q": "", "k": "", "v": "k", "mask": "", "dy": "q"}.items():
        if name in problem.operands:
            picks[name] = draw(name, like)

    def operands_of(b: int, h: int) -> list[tuple[str, int, int]]:
        return [(name, b, h // group if name in "kv" else h) for name in picks]

    def kind_of(b: int, h: int) -> tuple[int, ...]:
        return tuple(picks[name][at_b, at_h] for name, at_b, at_h in operands_of(b, h))

    def solve(place: tuple[int, int]) -> dict[str, Bounded]:
        own = {
            name: _viewed(problem, name, inputs)[b, h].astype(np.float64)
            for name, b, h in operands_of(*place)
        }
        return _solve(problem, _Head(**own))

    places = {kind_of(b, h): (b, h) for b, h in np.ndindex(batch, heads)}
    solved = dict(zip(places, sampling.in_threads(solve, places.values()), strict=True))
    for b, h in np.ndindex(batch, heads):
        for name, exact in solved[kind_of(b, h)].items():
            array = problem.view(name).array
            if array in inputs:
                _viewed(problem, name, inputs)[b, h] = exact.value
            elif name not in ("dk", "dv"):
                _expect(problem, name, outputs[array], (b, h), exact)
    for name in ("dk", "dv") * problem.backward:
        for b, h in np.ndindex(batch, key_heads):
            terms = [solved[kind_of(b, h * group + own)][name] for own in range(group)]
            total = functools.reduce(Bounded.__add__, terms)
            _expect(problem, name, outputs[problem.view(name).array], (b, h), total)
    return Example(inputs, outputs)


def _padding(size: int, dtype: str) -> Matrix:
    return np.full(size, np.nan if dtype in EPSILON else 1, dtype)


def _viewed(problem: Attention, name: str, arrays: Arrays) -> Matrix:
    view = problem.view(name)
    memory = arrays[view.array][view.offset :]
    strides = [each * memory.itemsize for each in (*view.strides, 1)]
    return np.lib.stride_tricks.as_strided(memory, problem.shape(name), strides)


def _expect(problem: Attention, name: str, whole: Expected, head: Any, exact: Bounded) -> None:
    own = Expected(*(_viewed(problem, name, {problem.view(name).array: each}) for each in whole))
    own.fill(head, exact, "float32" if name == "statistics" else problem.dtype)


def _random(problem: Attention, name: str, shape: tuple[int, ...], rng: Any) -> Matrix:
    """A mask hides a quarter of the keys, and all from a few queries if that gives zeros."""
    mask = problem.mask
    if name != "mask" or not mask:
        return np.asarray(rng.standard_normal(shape, np.float32))
    shape = shape[0] if mask.follows_queries else 1, shape[1]
    if mask.kind == "lengths":
        return np.asarray(rng.integers(0, problem.sizes.keys + 1, shape))
    is_seen = rng.random(shape, np.float32) < 0.75
    is_seen[:, 0] = True
    if problem.zeroes_masked_rows:
        is_seen[1::29] = False
    if mask.kind == "boolean":
        return np.asarray(is_seen)
    return np.where(is_seen, rng.standard_normal(shape, np.float32), -np.inf)


def _query_blocks(problem: Attention) -> list[slice]:
    *_, queries, keys = problem.sizes
    step = max(1, _SCORES_AT_ONCE // max(1, keys))
    return [slice(start, min(start + step, queries)) for start in range(0, queries, step)]


def _softmax(problem: Attention, head: _Head, rows: slice) -> tuple[Matrix, Matrix, Matrix]:
    """The weights, and each row's largest score and the logarithm of its total."""
    scores, keys = problem.scalars[0] * head.q[rows] @ head.k.T, np.arange(len(head.k))
    if problem.mask and head.mask is not None:
        scores += problem.mask.bias(NumpyMath(), head.mask[rows].astype(np.float64), keys)
    if problem.causal:
        scores[keys > np.arange(rows.start, rows.stop)[:, None]] = -np.inf
    top = scores.max(1, keepdims=True, initial=-np.inf)
    top[top == -np.inf] = 0
    weights = np.exp(scores - top)
    total = weights.sum(1, keepdims=True)
    total[total == 0] = 1 if problem.zeroes_masked_rows else np.nan
    return weights / total, top, np.log(total)


def _solve(problem: Attention, head: _Head) -> dict[str, Bounded]:
    """Each result of the forward pass, and of the backward one if there is a dy."""
    (q, k, v, _, dy), scale = head, problem.scalars[0]
    multiply = functools.partial(_multiply, dtype=problem.dtype)
    by_block: dict[str, list[Bounded]] = {"y": [], "statistics": [], "dq": []}
    dk, dv = Bounded(np.zeros(k.shape)), Bounded(np.zeros(v.shape))
    for rows in _query_blocks(problem):
        p, top, log_total = _softmax(problem, head, rows)
        # Of a score, and so relatively of its weight. Exponents matter down to about -16.
        error = abs(scale) * _dot_error(q[rows], k) + _ROUNDING * (16 + abs(top))
        weights = Bounded(p, 2 * error * p)
        by_block["y"].append(y := multiply(weights, v))
        saved = top + log_total if problem.saves_logsumexp else np.hstack([top, log_total])
        by_block["statistics"].append(Bounded(saved, np.broadcast_to(3 * error, saved.shape)))
        if dy is None:
            continue
        # A kernel takes each query's sum of p * dp from y, which has been rounded.
        terms = dy[rows] * y.value
        scatter = 2 * EPSILON[problem.dtype] * np.linalg.norm(terms, axis=1, keepdims=True)
        excess = dy[rows] @ v.T - terms.sum(1, keepdims=True)
        ds = weights * Bounded(excess, 2 * _dot_error(dy[rows], v) + scatter)
        by_block["dq"].append(multiply(ds, scale * k))
        dk += multiply(Bounded(ds.value.T, ds.error.T), scale * q[rows])
        dv += multiply(Bounded(p.T, weights.error.T), dy[rows])
    found = {
        name: Bounded(np.vstack([b.value for b in blocks]), np.vstack([b.error for b in blocks]))
        for name, blocks in by_block.items()
        if blocks
    }
    return found if dy is None else found | {"dk": dk, "dv": dv}


def _dot_error(a: Matrix, b: Matrix) -> Matrix:
    """For each row of a, that of its float32 product with any row of b."""
    norms = np.linalg.norm(a, axis=1, keepdims=True) * np.linalg.norm(b, axis=1).max()
    return np.asarray((4 + math.sqrt(a.shape[1]) / 4) * _ROUNDING * norms)


def _multiply(a: Bounded, b: Matrix, dtype: str) -> Bounded:
    """Tensor cores need `a` rounded to the dtype. Those errors scatter, and so add as squares."""
    sizes = np.maximum(abs(a.value), float(ml_dtypes.finfo(np.dtype(dtype)).tiny) * (a.value != 0))
    scatter = 2 * EPSILON[dtype] * np.sqrt(sizes**2 @ b**2)
    summing = (4 + math.sqrt(len(b)) / 4) * _ROUNDING * sizes
    return Bounded(a.value @ b, (a.error + summing) @ abs(b) + scatter)
