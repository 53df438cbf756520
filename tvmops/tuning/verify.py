"""Whether a result is right, and how far it is from the float64 one."""

import os
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tvmops.errors import TvmopsError
from tvmops.ops.operator import Example

_CHUNK = 1 << 18  # elements; the temporaries stay in cache


def check(result: NDArray[Any], example: Example) -> float:
    """The result's error. Raises unless every element is within its tolerance."""
    error, wrong = measure(result, example)
    if wrong:
        raise TvmopsError(f"wrong result: {wrong} of {result.size} elements are out of tolerance")
    return error


def measure(result: NDArray[Any], example: Example) -> tuple[float, int]:
    """The largest difference over the largest exact value, and the count of wrong elements."""
    arrays = [array.reshape(-1) for array in (result, example.reference, example.tolerance)]

    def measure_chunk(start: int) -> tuple[float, float, int]:
        got, exact, tolerance = (array[start : start + _CHUNK] for array in arrays)
        difference = np.abs(got.astype(np.float64) - exact)
        wrong = got.size - np.count_nonzero(difference <= tolerance)  # NaN counts as wrong
        return difference.max(), np.abs(exact).max(), int(wrong)

    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        chunks = np.array(list(pool.map(measure_chunk, range(0, result.size, _CHUNK))))
    difference, largest, _ = chunks.max(axis=0)
    return float(f"{difference / (largest or 1):.3g}"), int(chunks[:, 2].sum())
