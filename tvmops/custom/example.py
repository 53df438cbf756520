"""Random inputs for a user's operator, and its definition's own result on them in float64."""

import os
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tvmops import device, schedules
from tvmops.custom.operator import CustomOperator
from tvmops.errors import TvmopsError
from tvmops.ops import sampling
from tvmops.ops.operator import Example, Expected
from tvmops.runtime.launch import Launch
from tvmops.workload import EPSILON, Workload

Inputs = dict[str, NDArray[Any]]

#: How far an element may be off, in roundings of the result's typical size. Nothing is known of
#: the sums behind it, and long ones in float32 are common.
_ROUNDINGS = {"float32": 1000, "float16": 4, "bfloat16": 4}


def example(operator: CustomOperator, workload: Workload) -> Example:
    exact = replace(workload, dtype="float64")
    (kernel,) = schedules.defaults(exact, device.cpu())
    launch = Launch(kernel, exact, threads=len(os.sched_getaffinity(0)))
    for inputs in _draws(operator, workload):
        reference = np.empty(launch.outputs[0].shape)
        arrays = [*(each.astype(np.float64) for each in inputs.values()), reference]
        launch([each.ctypes.data for each in arrays])
        with np.errstate(over="ignore"):
            if np.isfinite(reference.astype(workload.dtype)).all():
                size = np.abs(reference) + np.abs(reference).mean()
                tolerance = _ROUNDINGS[workload.dtype] * EPSILON[workload.dtype] * size
                return Example(inputs, {"y": Expected(reference, tolerance.astype(np.float32))})
    raise TvmopsError(
        f"{operator.name} has no finite result on random inputs, so none can be checked"
    )


def _draws(operator: CustomOperator, workload: Workload) -> Iterator[Inputs]:
    """Normal numbers; then, for a logarithm or a root, numbers from 0.1 to 0.9."""
    normal = {each.name: sampling.normal(each) for each in operator.inputs(workload)}
    yield normal
    yield {
        name: (0.5 + 0.4 * np.tanh(values.astype(np.float32))).astype(values.dtype)
        for name, values in normal.items()
    }
