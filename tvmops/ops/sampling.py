"""What examples are made with. They can have hundreds of millions of elements."""

import os
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from tvmops.ops.operator import Operand
from tvmops.workload import EPSILON

Piece = TypeVar("Piece")
Result = TypeVar("Result")

CHUNK = 1 << 18  # elements whose temporaries stay in cache


def in_threads(work: Callable[[Piece], Result], pieces: Iterable[Piece]) -> list[Result]:
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        return list(pool.map(work, pieces))


def normal(operand: Operand) -> NDArray[Any]:
    values = np.empty(operand.size, operand.dtype)

    def fill(start: int) -> None:
        chunk = values[start : start + CHUNK]
        chunk[:] = np.random.default_rng().standard_normal(chunk.size, np.float32)

    in_threads(fill, range(0, values.size, CHUNK))
    return values.reshape(operand.shape)


def rounding(values: NDArray[Any], dtype: str) -> NDArray[Any]:
    """At least the distance between neighbouring numbers of the dtype, near each value."""
    smallest = float(ml_dtypes.finfo(np.dtype(dtype)).tiny)
    distance: NDArray[Any] = EPSILON[dtype] * np.maximum(np.abs(values), smallest)
    return distance
