"""A loaded kernel, bound to one workload and ready to run on raw addresses."""

import ctypes
import functools
import os
import struct

from tvmops.errors import TvmopsError
from tvmops.ops import OPERATORS
from tvmops.runtime import binaries, glue
from tvmops.schedules.family import Candidate
from tvmops.workload import Options, Workload

_DLPACK_DEVICES = {"cpu": 1, "cuda": 2}
_DLPACK_DTYPES = {"float64": (2, 64), "float32": (2, 32), "float16": (2, 16), "bfloat16": (4, 16)}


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
        ("scalar_count", ctypes.c_int32),
        ("scalars", ctypes.c_double * 2),
        ("operands", _Operand * 12),
    )


class Launch:
    def __init__(
        self, candidate: Candidate, workload: Workload, threads: int, options: Options | None = None
    ) -> None:
        """`options` are a call's, for the kernel's scalars."""
        operator, family = OPERATORS[workload.operator], candidate.family
        self.device = candidate.device
        self.alignment = family.alignment(workload, candidate.variant)
        self.inputs, self.outputs = operator.inputs(workload), operator.outputs(workload)
        self.workspaces = family.workspaces(candidate.config, candidate.variant, workload)
        #: What the caller allocates besides the result.
        self.extras = (*self.outputs[1:], *self.workspaces)
        self.has_work = operator.has_work(workload)
        self.works_in_place = family.works_in_place(candidate.config, candidate.variant)

        operands = (*self.inputs, *self.outputs, *self.workspaces)
        scalars = operator.scalars(options or {})
        self._native = _Launch(
            _load(candidate),
            _DLPACK_DEVICES[self.device.kind],
            self.device.index,
            threads,
            self.alignment,
            len(self.inputs),
            len(operands),
            len(scalars),
            scalars,
            tuple((shape, len(shape), *_DLPACK_DTYPES[dtype], 1) for _, shape, dtype in operands),
        )
        self.pointer = ctypes.c_void_p(ctypes.addressof(self._native))
        self.pack = struct.Struct(f"{len(operands)}P").pack
        self.glue = glue.library()

    def __call__(self, addresses: list[int], stream: int = 0) -> None:
        """Run on the inputs, the outputs and the workspaces."""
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
