"""NumPy. Kernels get as many threads as NumPy's BLAS has."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from operator import attrgetter
from typing import TYPE_CHECKING, Any

import numpy as np
import threadpoolctl
from numpy.typing import NDArray

from tvmops.device import Device
from tvmops.frontends.framework import (
    Array,
    Arrays,
    Call,
    Conditions,
    Description,
    Framework,
    Launcher,
    Order,
    Runner,
)
from tvmops.frontends.numpy import operators

if TYPE_CHECKING:
    from tvmops.runtime.launch import Launch


class NumPy(Framework):
    name = "numpy"
    version = np.__version__
    uses_openmp = False
    signature = attrgetter("__class__", "shape", "dtype")
    strides = attrgetter("strides")
    has_autograd = False

    def conditions(self, call: Call) -> Conditions:
        return _blas_threads()(), "", False

    def can_write(self, call: Call, out: Array, arrays: Arrays) -> bool:
        # A read-only `out` gets NumPy's own error from `assign`.
        if not (out.flags.carray and out.dtype.isnative):
            return False
        return not any(np.may_share_memory(out, array) for array in arrays)

    def needs_gradient(self, arrays: Arrays) -> bool:
        return False

    def obstacle(self, call: Call, arrays: Arrays, out: Array) -> str:
        for array in arrays:
            if type(array) not in (np.ndarray, np.memmap):
                return f"{type(array).__name__} gives operators its own meaning"
        return ""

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

    def has_operator(self, call: Call) -> bool:
        return call.operator.name in operators.OWN or call.operator.is_custom

    def _native(self, call: Call) -> Runner:
        run = operators.native(call)
        return (lambda *arrays: np.asanyarray(run(*arrays))[()]) if _is_scalar(call) else run

    def launcher(self, call: Call, launch: Launch) -> Launcher:
        is_scalar = _is_scalar(call)

        def run(arrays: Sequence[Array], out: Array) -> Array:
            outputs = [np.empty(call.result_shape, arrays[0].dtype) if out is None else out]
            outputs += [np.empty(each.shape, each.dtype) for each in launch.extras]
            if launch.has_work:
                launch([operand.ctypes.data for operand in (*arrays, *outputs)])
            else:
                outputs[0][...] = 0
            return outputs[0][()] if is_scalar else outputs[0]

        return run

    def compact(self, call: Call, array: Array) -> Array:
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


def _is_scalar(call: Call) -> bool:
    return not (call.result_shape or call.has_out)


@functools.cache
def _blas_threads() -> Callable[[], int]:
    """SciPy and MXNet bring their own BLAS, so prefer the one that came with NumPy."""
    libraries = threadpoolctl.ThreadpoolController().select(user_api="blas").lib_controllers
    libraries.sort(key=lambda library: "numpy.libs" not in library.filepath)
    return libraries[0].get_num_threads if libraries else lambda: 1


ADAPTER = NumPy()
