"""NumPy. Kernels get as many threads as NumPy's BLAS has."""

from __future__ import annotations

import functools
from collections.abc import Callable
from operator import attrgetter
from typing import TYPE_CHECKING, Any

import numpy as np
import threadpoolctl
from numpy.typing import NDArray

from tvmops.device import Device
from tvmops.frameworks.framework import (
    Array,
    Arrays,
    Call,
    Conditions,
    Description,
    Framework,
    Runner,
)
from tvmops.frameworks.matrices import dot_of_matrices

if TYPE_CHECKING:
    from tvmops.runtime.launch import Launch

_NATIVE = {"dot": lambda call: dot_of_matrices(call, np.dot)}


class NumPy(Framework):
    name = "numpy"
    version = np.__version__
    uses_openmp = False
    signature = attrgetter("__class__", "shape", "dtype")

    def conditions(self, call: Call) -> Conditions:
        return _blas_threads()(), "", False

    def can_write(self, out: Array, arrays: Arrays) -> bool:
        # A read-only `out` gets NumPy's own error from `assign`.
        if not (out.flags.carray and out.dtype.isnative):
            return False
        return not any(np.may_share_memory(out, array) for array in arrays)

    def obstacle(self, call: Call, arrays: Arrays, out: Array) -> str:
        for array in arrays:
            if type(array) not in (np.ndarray, np.memmap):
                return f"{type(array).__name__} gives operators its own meaning"
        return ""

    def are_plain(self, arrays: Arrays, alignment: int) -> bool:
        for array in arrays:
            flags = array.flags
            if not (flags.c_contiguous and flags.aligned and array.dtype.isnative):
                return False
        return True

    def flavour(self, value: object) -> str:
        return "numpy.ndarray" if isinstance(value, np.ndarray) else ""

    def describe(self, array: Array) -> Description:
        return Description(array.shape, array.dtype.name, "cpu", 0)

    def native(self, call: Call) -> Runner:
        return _unboxing_scalars(call, _NATIVE[call.operator](call))

    def tuned(self, call: Call, launch: Launch) -> Runner:
        def run(*arrays: Array, out: Array = None) -> Array:
            if out is None:
                out = np.empty(call.result_shape, arrays[0].dtype)
            operands = [*arrays, out]
            if launch.workspace is not None:
                operands.append(np.empty(launch.workspace, np.float32))
            launch([operand.ctypes.data for operand in operands])
            return out

        return _unboxing_scalars(call, run)

    def compact(self, array: Array) -> Array:
        return np.array(array, array.dtype.newbyteorder("="), order="C")

    def assign(self, out: Array, result: Array) -> Array:
        out[...] = result
        return out

    def reaches(self, device: Device) -> bool:
        return device.kind == "cpu"

    def from_numpy(self, array: NDArray[Any], device: Device) -> Array:
        return array.copy()

    def to_numpy(self, array: Array) -> NDArray[Any]:
        return np.asarray(array)


def _unboxing_scalars(call: Call, run: Runner) -> Runner:
    if call.result_shape or call.has_out:
        return run
    return lambda *arrays: run(*arrays)[()]


@functools.cache
def _blas_threads() -> Callable[[], int]:
    """SciPy and MXNet bring their own BLAS, so prefer the one that came with NumPy."""
    libraries = threadpoolctl.ThreadpoolController().select(user_api="blas").lib_controllers
    libraries.sort(key=lambda library: "numpy.libs" not in library.filepath)
    return libraries[0].get_num_threads if libraries else lambda: 1


ADAPTER = NumPy()
