"""What examples are made with. They can have hundreds of millions of elements."""

import itertools
import math
import os
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from tvmops.ir.expression import Apply, names_in, parts_of
from tvmops.ir.problem import Input, Problem
from tvmops.ir.reference.values import Bounded
from tvmops.ir.tensor import EPSILON, Shape, TensorSpec

Arrays = dict[str, NDArray[Any]]
Chunk = tuple[slice, ...]  # of an array's first axes
Piece = TypeVar("Piece")
Result = TypeVar("Result")

CHUNK = 1 << 18  # elements whose temporaries stay in cache


class Expected(NamedTuple):
    """A float64 result, and how far from it each element may be. Infinitely far is unchecked."""

    reference: NDArray[Any]
    tolerance: NDArray[Any]

    @staticmethod
    def empty(shape: Shape) -> "Expected":
        return Expected(np.zeros(shape), np.zeros(shape, np.float32))

    def fill(self, chunk: Any, exact: Bounded, dtype: str, roundings: float = 1) -> None:
        """An element is left unchecked if it is out of the dtype's range, or has no bound."""
        tolerance = exact.error + roundings * rounding(exact.value, dtype)
        is_checked = np.abs(exact.value) + tolerance < float(ml_dtypes.finfo(np.dtype(dtype)).max)
        self.reference[chunk] = np.where(is_checked, exact.value, 0)
        self.tolerance[chunk] = np.where(is_checked, tolerance, np.inf)


@dataclass(frozen=True)
class Example:
    """Random inputs and their results, by the tensors' names."""

    inputs: Arrays
    outputs: dict[str, Expected]


class Pool(NamedTuple):
    """The slices along an axis repeat a few distinct ones, and only those need solving."""

    axis: int
    picks: NDArray[Any]  # each slice's place in the pool

    def shape(self, whole: Shape) -> Shape:
        return *whole[: self.axis], len(np.unique(self.picks)), *whole[self.axis + 1 :]

    def expand(self, members: NDArray[Any]) -> NDArray[Any]:
        """An array that broadcasts along the axis stays as it is."""
        return members if members.shape[self.axis] == 1 else members.take(self.picks, self.axis)


def in_threads(work: Callable[[Piece], Result], pieces: Iterable[Piece]) -> list[Result]:
    def quietly(piece: Piece) -> Result:
        with np.errstate(all="ignore"):  # an expression may overflow, or leave its domain
            return work(piece)

    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        return list(pool.map(quietly, pieces))


def chunks(shape: Shape, axes: int = 2) -> list[Chunk]:
    """That cover the shape, cut along that many of its first axes."""
    steps = [max(1, CHUNK // max(1, math.prod(shape[axis + 1 :]))) for axis in range(axes)]
    cuts = (
        [slice(start, start + step) for start in range(0, size, step)]
        for size, step in zip(shape, steps, strict=False)
    )
    return list(itertools.product(*cuts))


def normal(spec: TensorSpec) -> NDArray[Any]:
    values = np.empty(spec.size, spec.dtype)

    def fill(start: int) -> None:
        chunk = values[start : start + CHUNK]
        chunk[:] = np.random.default_rng().standard_normal(chunk.size, np.float32)

    in_threads(fill, range(0, values.size, CHUNK))
    return values.reshape(spec.shape)


def rounding(values: NDArray[Any], dtype: str) -> NDArray[Any]:
    """At least the distance between neighbouring numbers of the dtype, near each value."""
    smallest = float(ml_dtypes.finfo(np.dtype(dtype)).tiny)
    distance: NDArray[Any] = EPSILON[dtype] * np.maximum(np.abs(values), smallest)
    return distance


def draw_fused_inputs(problem: Problem, domain: Shape) -> Arrays:
    """Normal numbers, but positive ones for a divisor, a root or a logarithm."""
    fusion = problem.fusion
    parts = (*parts_of(fusion.prologue), *parts_of(fusion.epilogue))
    calls = [each for each in parts if isinstance(each, Apply)]
    positive = names_in(
        *(each.arguments[-1] for each in calls if each.function in ("/", "log", "sqrt", "rsqrt"))
    )
    drawn = {each.name: normal(each.spec(domain)) for each in fusion.inputs}
    for values in (drawn[name] for name in positive if name in drawn):
        values[...] = np.abs(values.astype(np.float32)) + 0.5
    return drawn


def broadcast(inputs: Iterable[Input], arrays: Mapping[str, NDArray[Any]], domain: Shape) -> Arrays:
    """Views with the domain's shape."""
    return {
        each.name: np.broadcast_to(arrays[each.name].reshape(each.broadcast_shape(domain)), domain)
        for each in inputs
    }


def exact_in(chunk: Chunk, arrays: Arrays) -> dict[str, Bounded]:
    return {name: Bounded(values[chunk].astype(np.float64)) for name, values in arrays.items()}
