"""A loaded kernel, bound to one workload and ready to run on raw addresses."""

import ctypes
import functools
import math
import os
import struct

from tvmops.errors import TvmopsError
from tvmops.ops import OPERATORS
from tvmops.runtime import binaries, glue
from tvmops.schedules.family import Candidate
from tvmops.workload import Workload

_DLPACK_DEVICES = {"cpu": 1, "cuda": 2}
_DLPACK_DTYPES = {"float32": (2, 32, 1), "float16": (2, 16, 1), "bfloat16": (4, 16, 1)}


# These two mirror native/launch.h.
class _Operand(ctypes.Structure):
    _fields_ = (
        ("shape", ctypes.c_int64 * 5),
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
        ("operands", _Operand * 8),
    )


class Launch:
    def __init__(self, candidate: Candidate, workload: Workload, threads: int) -> None:
        self.device = candidate.device
        self.alignment = candidate.family.alignment(workload, candidate.variant)
        self.workspace = candidate.family.workspace(workload)
        shapes = OPERATORS[workload.operator].kernel_shapes(workload)
        self.has_work = math.prod(shapes[-1]) > 0

        operands = [(shape, workload.dtype) for shape in shapes]
        if self.workspace is not None:
            operands.append((self.workspace, "float32"))
        self._native = _Launch(
            _load(candidate),
            _DLPACK_DEVICES[self.device.kind],
            self.device.index,
            threads,
            self.alignment,
            len(workload.shapes),
            len(operands),
            tuple((shape, len(shape), *_DLPACK_DTYPES[dtype]) for shape, dtype in operands),
        )
        self.pointer = ctypes.c_void_p(ctypes.addressof(self._native))
        self.pack = struct.Struct(f"{len(operands)}P").pack
        self.glue = glue.library()

    def __call__(self, addresses: list[int], stream: int = 0) -> None:
        """Run on the inputs, the output and, if the kernel has one, the workspace."""
        if not self.has_work:
            return
        if error := self.glue.tvmops_launch(self.pointer, self.pack(*addresses), stream):
            raise TvmopsError(error.decode(errors="replace"))


@functools.cache
def _load(candidate: Candidate) -> ctypes.c_void_p:
    if candidate.device.kind == "cuda":
        glue.load_cuda_runtime()
    path = binaries.obtain(candidate).path
    kernel = ctypes.c_void_p()
    if error := glue.library().tvmops_load(os.fsencode(path), ctypes.byref(kernel)):
        raise TvmopsError(f"cannot load {path}: {error.decode(errors='replace')}")
    return kernel
