"""From the products of queries and keys to their scores: the scale, the mask and the edges."""

import math
from collections.abc import Sequence
from typing import Any

from tvm.tirx.script import builder as T

from tvmops.ir.compute.values import constant
from tvmops.schedules.attention_operands import weight
from tvmops.schedules.cuda.attention.kernel import AttentionKernel, Place
from tvmops.schedules.cuda.primitives.lanes import ScalarMath
from tvmops.schedules.script import assign, variable, when, widen

Matrix = Sequence[Sequence[Any]]  # a thread's registers, by query and then by key

_LOG2_E = math.log2(math.e)


class Scores:
    """They hold a factor of log2(e), unless that could overflow an additive mask."""

    def __init__(self, kernel: AttentionKernel) -> None:
        self._kernel, self._mask, self._m = kernel, kernel.problem.mask, ScalarMath(is_exact=False)
        self._is_base_2 = not (self._mask and self._mask.kind == "additive")
        self._scale = variable(kernel.scale * _LOG2_E) if self._is_base_2 else kernel.scale

    def exp(self, score: Any) -> Any:
        return self._m.exp2(score) if self._is_base_2 else self._m.exp(score)

    def conclude(self, top: Any, total: Any) -> tuple[Any, Any, Any]:
        """A query's factor for its accumulators, then its statistics."""
        divisor = self._kernel.divisor(total)
        top = top * (1 / _LOG2_E) if self._is_base_2 else top
        return variable(self._m.reciprocal(divisor)), top, self._m.log(divisor)

    def statistics(self, query: Place) -> list[Any]:
        """As `to_weights` takes them. Only a huge mask needs the two kept apart."""
        top, log_total = self._kernel.statistics(query)
        own = [(top + log_total) * _LOG2_E] if self._is_base_2 else [top, log_total]
        return [variable(each) for each in own]

    def to_scores(
        self,
        products: Matrix,
        queries: list[Place],
        keys: list[Any],
        is_edge: Any,
        shifts: Sequence[Any] | None = None,
    ) -> None:
        """In place, less each query's shift. Only at an edge may a pair be hidden, or not exist."""
        shifts, last = shifts or [0.0] * len(queries), self._kernel.sizes
        if not self._mask:
            self._scale_and_mask(products, queries, keys, shifts)
            with when(is_edge):
                self._hide(products, queries, keys)
            return
        with T.If(is_edge):
            with T.Then():
                near_queries = [(*head, T.min(row, last.queries - 1)) for *head, row in queries]
                near_keys = [variable(T.min(key, last.keys - 1)) for key in keys]
                self._scale_and_mask(products, near_queries, near_keys, shifts)
                self._hide(products, queries, keys)
            with T.Else():
                self._scale_and_mask(products, queries, keys, shifts)

    def to_weights(
        self, products: Matrix, queries: list[Place], keys: list[Any], is_edge: Any, saved: Matrix
    ) -> None:
        """In place, from each query's `statistics`."""
        shifts = [each[0] for each in saved] if self._is_base_2 else None
        self.to_scores(products, queries, keys, is_edge, shifts)
        for row, own in zip(products, saved, strict=True):
            for each in row:
                assign(each, self.exp(each) if shifts else weight(self._m, each, (own[0], own[1])))

    def _scale_and_mask(
        self, products: Matrix, queries: list[Any], keys: list[Any], shifts: Sequence[Any]
    ) -> None:
        """An explicit FMA rounds a score once and for all, so the largest less itself is zero."""
        for row, query, shift in zip(products, queries, shifts, strict=True):
            for each, bias in zip(row, self._biases(query, keys), strict=True):
                assign(each, fma(each, self._scale, bias - shift))

    def _biases(self, query: Place, keys: list[Any]) -> list[Any]:
        kernel, mask = self._kernel, self._mask
        if not mask:
            return [0.0] * len(keys)
        start = kernel.start("mask", *query[:2], query[2] if mask.follows_queries else 0)
        elements = (kernel.array("mask")[start + (key if mask.follows_keys else 0)] for key in keys)
        pairs = zip(elements, keys, strict=True)
        return [mask.bias(self._m, variable(widen(each)), widen(key)) for each, key in pairs]

    def _hide(self, scores: Matrix, queries: list[Place], keys: list[Any]) -> None:
        sizes = self._kernel.sizes
        for row, (*_, query) in zip(scores, queries, strict=True):
            seen = T.min(sizes.keys, query + 1) if self._kernel.problem.causal else sizes.keys
            if (
                not self._is_base_2
            ):  # a query past the end is all zeros, but its bias could overflow
                seen = T.Select(query < sizes.queries, seen, 0)
            seen = variable(seen)
            for each, key in zip(row, keys, strict=True):
                assign(each, T.Select(key < seen, each, -math.inf))


def fma(a: Any, b: Any, c: Any) -> Any:
    """Which no compiler simplifies, or merges with other arithmetic."""
    return T.call_pure_extern("float32", "fmaf", *map(constant, (a, b, c)))
