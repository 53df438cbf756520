"""Attention: softmax(scale * Q Kᵀ + mask) V for each head, with the scores never stored."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple, Self

from tvmops.ir.functions import Math, Value
from tvmops.ir.problem import Problem, Variable
from tvmops.ir.tensor import Shape, TensorSpec, contiguous_strides

MaskKind = Literal["boolean", "additive", "lengths"]


class AttentionSizes(NamedTuple):
    """They may be symbolic. Neighbouring heads share a key head."""

    batch: Any
    heads: Any
    key_heads: Any
    queries: Any
    keys: Any


class View(NamedTuple):
    """Where an operand's contiguous rows lie in an array, which others may share. In elements."""

    array: str
    span: Any  # of the whole array
    offset: Any
    batch: Any
    head: Any
    row: Any

    @staticmethod
    def of(array: str, shape: Shape, strides: Shape | None = None) -> "View":
        """Of a whole array of four axes. An axis of one element broadcasts."""
        strides = (0,) * (4 - len(strides)) + strides if strides else contiguous_strides(shape)
        span = TensorSpec(array, shape, "", strides).size if all(shape) else 0
        own = (stride * (size > 1) for size, stride in zip(shape[:3], strides, strict=False))
        return View(array, span, 0, *own)

    @property
    def strides(self) -> tuple[Any, Any, Any]:
        return self.batch, self.head, self.row

    def start(self, batch: Any, head: Any, row: Any = 0) -> Any:
        return self.offset + batch * self.batch + head * self.head + row * self.row


class Mask(NamedTuple):
    """A row of it belongs to a query."""

    kind: MaskKind
    dtype: str
    follows_queries: bool
    follows_keys: bool  # if not, a row has one element, as it has for lengths

    def bias(self, m: Math, element: Value, key: Value) -> Value:
        """What is added to the scaled score, from an element and its key's number as floats."""
        if self.kind == "additive":
            return element
        return m.if_positive(element - key if self.kind == "lengths" else element, 0.0, -math.inf)


@dataclass(frozen=True)
class Attention(Problem):
    """Its one scalar is the scale. A backward pass computes the weights again.

    For that the forward pass saves the `statistics` of each query: its largest score, and the
    logarithm of the sum of its exponentials relative to that. A query that sees no key saves zeros.
    """

    sizes: AttentionSizes
    width: int  # of a query and of a key
    value_width: int
    views: tuple[View, ...] = ()  # of the `operands`
    mask: Mask | None = None
    causal: bool = False  # whether a query sees only the keys up to its own number
    backward: bool = False
    #: Their sum, as PyTorch does. That rounds the second away beside a huge mask.
    saves_logsumexp: bool = False
    #: Whether a query that sees no key gets zeros. If not, it gets NaN, as from a plain softmax.
    zeroes_masked_rows: bool = True

    is_memory_bound = False

    @property
    def operands(self) -> tuple[str, ...]:
        """Those that are read, then those that are written."""
        forward = "q", "k", "v", *["mask"] * bool(self.mask), "y", "statistics"
        return (*forward, "dy", "dq", "dk", "dv") if self.backward else forward

    def view(self, operand: str) -> View:
        return self.views[self.operands.index(operand)]

    def shape(self, operand: str) -> tuple[Any, ...]:
        """A mask's is that to which it broadcasts."""
        batch, heads, key_heads, queries, keys = self.sizes
        if operand.removeprefix("d") in ("k", "v"):
            return batch, key_heads, keys, self.width if "k" in operand else self.value_width
        widths = {
            "q": self.width,
            "y": self.value_width,
            "mask": keys if self.mask and self.mask.follows_keys else 1,
            "statistics": 1 if self.saves_logsumexp else 2,
        }
        return batch, heads, queries, widths[operand.removeprefix("d")]

    def with_views(self, **views: View) -> Self:
        """The other operands keep theirs, or are contiguous if they have none."""
        own = dict(zip(self.operands, self.views, strict=False)) | views
        found = (own.get(name) or View.of(name, self.shape(name)) for name in self.operands)
        return replace(self, views=tuple(found))

    @property
    def inputs(self) -> tuple[TensorSpec, ...]:
        return self._arrays(self.operands[: -self._written])

    @property
    def outputs(self) -> tuple[TensorSpec, ...]:
        return self._arrays(self.operands[-self._written :])

    @property
    def integers(self) -> tuple[Any, ...]:
        return *self.sizes, *(each for view in self.views for each in (view.offset, *view.strides))

    @property
    def domain(self) -> tuple[Any, ...]:
        return self.shape("y")

    @property
    def flops(self) -> int:
        batch, heads, _, queries, keys = self.sizes
        square = min(queries, keys)
        scores = queries * keys
        if self.causal:
            scores = square * (square + 1) // 2 + (queries - square) * keys
        passes = (3, 2) if self.backward else (1, 1)
        depth = passes[0] * self.width + passes[1] * self.value_width
        return int(2 * batch * heads * scores * depth)

    @property
    def extents(self) -> Shape:
        batch, heads, key_heads, queries, keys = self.sizes
        return batch * key_heads, heads // key_heads, queries, keys

    @property
    def is_derived(self) -> bool:
        is_lengths = bool(self.mask and self.mask.kind == "lengths")
        return is_lengths or self.saves_logsumexp or not self.zeroes_masked_rows

    def symbolic(self, variable: Variable) -> Self:
        once = functools.cache(variable)

        def symbolic_view(name: str, view: View) -> View:
            numbers = (once(f"{name}_{field}") for field in View._fields[2:])
            return View(view.array, once(f"{view.array}_span"), *numbers)

        sizes = AttentionSizes(*map(once, AttentionSizes._fields))
        return replace(
            self, sizes=sizes, views=tuple(map(symbolic_view, self.operands, self.views))
        )

    @property
    def _written(self) -> int:
        return 3 if self.backward else 2

    def _arrays(self, operands: Sequence[str]) -> tuple[TensorSpec, ...]:
        own = {"statistics": "float32", "mask": self.mask.dtype if self.mask else ""}
        specs = {}
        for name in operands:
            view = self.view(name)
            specs[view.array] = TensorSpec(view.array, (view.span,), own.get(name, self.dtype))
        return tuple(specs.values())
