"""A loaded kernel, bound to one problem and ready to run on raw addresses."""

import ctypes
import functools
import os
import struct
from pathlib import Path

from tvmops.compiler import binaries, cache, toolchain
from tvmops.errors import TvmopsError
from tvmops.ir.problem import Problem
from tvmops.ir.tensor import INTEGER_BYTES, MOST_AXES, MOST_INTEGERS, MOST_TENSORS, TensorSpec
from tvmops.runtime import native_runtime
from tvmops.schedules.family import Candidate

_DLPACK_DEVICES = {"cpu": 1, "cuda": 2}
_DLPACK_DTYPES = {"float64": (2, 64), "float32": (2, 32), "float16": (2, 16), "bfloat16": (4, 16)}
_DLPACK_DTYPES |= {name: (int("u" in name), 8 * size) for name, size in INTEGER_BYTES.items()}
_DLPACK_DTYPES["bool"] = _DLPACK_DTYPES["uint8"]  # as kernels declare it


# These two mirror native/launch.h.
class _Operand(ctypes.Structure):
    _fields_ = (
        ("shape", ctypes.c_int64 * MOST_AXES),
        ("rank", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
    )


class _Launch(ctypes.Structure):
    _fields_ = (
        ("kernel", ctypes.c_void_p),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("threads", ctypes.c_int32),
        ("alignment", ctypes.c_int32),
        ("inputs", ctypes.c_int32),
        ("count", ctypes.c_int32),
        ("scalar_count", ctypes.c_int32),
        ("integer_count", ctypes.c_int32),
        ("scalars", ctypes.c_double * 2),
        ("integers", ctypes.c_int64 * MOST_INTEGERS),
        ("operands", _Operand * MOST_TENSORS),
    )


class Launch:
    def __init__(self, candidate: Candidate, problem: Problem, threads: int) -> None:
        family, self.device = candidate.family, candidate.device
        problem = family.taken(problem)
        self.alignment = family.alignment(problem, candidate.variant)
        self.inputs, self.outputs = problem.inputs, problem.outputs
        self.workspaces = family.workspaces(candidate.config, candidate.variant, problem)
        #: What the caller allocates besides the result.
        self.extras = (*self.outputs[1:], *self.workspaces)
        self.has_work = problem.has_work
        self.works_in_place = family.works_in_place(candidate.config, candidate.variant)

        operands, scalars = (*self.inputs, *self.outputs, *self.workspaces), problem.scalars
        self._native = _Launch(
            _load(candidate),
            _DLPACK_DEVICES[self.device.kind],
            self.device.index,
            threads,
            self.alignment,
            len(self.inputs),
            len(operands),
            len(scalars),
            len(problem.integers),
            scalars,
            problem.integers,
            tuple(map(_described, operands)),
        )
        self.pointer = ctypes.c_void_p(ctypes.addressof(self._native))
        self.pack = struct.Struct(f"{len(operands)}P").pack
        self._library = native_runtime.library()

    def __call__(self, addresses: list[int], stream: int = 0) -> None:
        """Run on the inputs, the outputs and the workspaces."""
        if error := self._library.tvmops_launch(self.pointer, self.pack(*addresses), stream):
            raise TvmopsError(error.decode(errors="replace"))


def _described(tensor: TensorSpec) -> _Operand:
    return _Operand(tensor.stored_shape, len(tensor.stored_shape), *_DLPACK_DTYPES[tensor.dtype], 1)


@functools.cache
def _load(candidate: Candidate) -> ctypes.c_void_p:
    if candidate.device.kind == "cuda":
        toolchain.load_cuda_runtime()
    path = binaries.obtain(candidate).path
    return cache.loaded(_open, path, lambda: binaries.obtain(candidate, anew=True).path)


def _open(path: Path) -> ctypes.c_void_p:
    kernel = ctypes.c_void_p()
    if error := native_runtime.library().tvmops_load(os.fsencode(path), ctypes.byref(kernel)):
        raise TvmopsError(f"cannot load {path}: {error.decode(errors='replace')}")
    return kernel
