"""NumPy's arrays."""

from __future__ import annotations

from operator import attrgetter
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tvmops.device import Device
from tvmops.frontends.arrays import ArrayAdapter, Description
from tvmops.frontends.call import Array, Arrays, Call
from tvmops.ir.graph import Order


class NumPyArrays(ArrayAdapter):
    signature = attrgetter("__class__", "shape", "dtype")
    strides = attrgetter("strides")

    def can_write(self, call: Call, out: Array, arrays: Arrays) -> bool:
        # A read-only `out` gets NumPy's own error from `assign`.
        if not (out.flags.carray and out.dtype.isnative):
            return False
        return not any(np.may_share_memory(out, array) for array in arrays)

    def needs_gradient(self, arrays: Arrays) -> bool:
        return False

    def are_plain(self, call: Call, arrays: Arrays, alignment: int) -> bool:
        for array in arrays:
            flags = array.flags
            if not (flags.c_contiguous and flags.aligned and array.dtype.isnative):
                return False
        return True

    def flavour(self, value: object) -> str:
        return "numpy.ndarray" if isinstance(value, np.ndarray | np.generic) else ""

    def describe(self, array: Array) -> Description:
        return Description(array.shape, array.dtype.name, "cpu", 0)

    def order(self, array: Array) -> Order:
        return "contiguous" if array.flags.c_contiguous else "other"

    def compact(self, call: Call, array: Array) -> Array:
        return np.array(array, array.dtype.newbyteorder("="), order="C")

    def assign(self, out: Array, result: Array) -> Array:
        out[...] = result
        return out

    def from_numpy(self, array: NDArray[Any], device: Device) -> Array:
        return array.copy()

    def to_numpy(self, array: Array) -> NDArray[Any]:
        return np.asarray(array)

    def cast(self, array: Array, dtype: str) -> Array:
        return array.astype(dtype, copy=False)
