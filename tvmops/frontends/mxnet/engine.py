"""MXNet's C interface, for 1.9 and 2.0. Its Python properties cost microseconds each."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import os
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from ctypes import byref, c_int, c_int64, c_void_p
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tvmops.compiler import toolchain
from tvmops.device import Device
from tvmops.errors import TvmopsError
from tvmops.frontends.mxnet.builds import LIBRARY
from tvmops.ir.tensor import Shape
from tvmops.runtime import native_runtime

if TYPE_CHECKING:
    from tvmops.runtime.launch import Launch

DTYPES = {0: "float32", 1: "float64", 2: "float16", 3: "uint8", 4: "int32", 5: "int8", 6: "int64"}
DTYPES |= {7: "bool", 8: "int16", 9: "uint16", 10: "uint32", 11: "uint64", 12: "bfloat16"}
DEVICE_KINDS = {1: "cpu", 2: "cuda", 3: "cpu", 5: "cpu"}  # 3 is pinned memory and 5 shared
NUMBERS = {name: number for number, name in DTYPES.items()}
#: Each function's names in the different versions.
CREATE = "MXNDArrayCreateEx64", "MXNDArrayCreate64"
IS_BLOCKED = "_ZNK5mxnet7NDArray5Chunk8IsMKLDNNEv", "_ZNK5mxnet7NDArray5Chunk6IsDNNLEv"
IN_PLAIN_LAYOUT = ("_ZNK5mxnet7NDArray15Reorder2DefaultEv",)
QUEUE_PLAIN_LAYOUT = ("_ZNK5mxnet7NDArray20Reorder2DefaultAsyncEv",)  # in place
FORGET_LAYOUT = (
    "_ZN5mxnet7NDArray20InvalidateMKLDNNDataEv",
    "_ZN5mxnet7NDArray18InvalidateDNNLDataEv",
)


def find(*names: str) -> Any:
    """The first of these functions that this version has, or None."""
    return next((LIBRARY[name] for name in names if hasattr(LIBRARY, name)), None)


def has_operator(name: str) -> bool:
    return not LIBRARY.NNGetOpHandle(name.encode(), byref(c_void_p()))


def addresses(functions: Sequence[Any]) -> ctypes.Array[c_void_p]:
    return (c_void_p * len(functions))(*(ctypes.cast(each, c_void_p) for each in functions))


def check(status: int) -> None:
    if status:
        raise TvmopsError(LIBRARY.MXGetLastError().decode(errors="replace"))


def allocator(shape: Shape, dtype: str, kind: str, index: int) -> Callable[[], c_void_p]:
    """A function that makes a new array. Its memory is taken when the engine first needs it."""
    create, extents, device_type = (
        find(*CREATE),
        (c_int64 * len(shape))(*shape),
        2 if kind == "cuda" else 1,
    )

    def allocate() -> c_void_p:
        handle = c_void_p()
        check(create(extents, len(shape), device_type, index, 1, NUMBERS[dtype], byref(handle)))
        return handle

    return allocate


def build_bridge() -> Path:
    source, options = (
        Path(__file__).parent / "native" / "bridge.cc",
        [f"-I{toolchain.include_dir()}"],
    )
    return native_runtime.Library("mxnet-bridge", [source], options).build().path


def pusher(launch: Launch) -> Callable[[Sequence[int]], None]:
    """A function that queues the launch on the arrays with these handles."""
    bridge, entry_points = _bridge_library().tvmops_mxnet_push, _entry_points()

    def push(handles: Sequence[int]) -> None:
        if error := bridge(entry_points, launch.pointer, launch.pack(*handles)):
            raise TvmopsError(error.decode(errors="replace"))

    return push


@contextlib.contextmanager
def paused(device: Device) -> Iterator[None]:
    """What is queued for the device meanwhile waits until the end, or at most for a second."""
    library, on_gpu = _bridge_library(), device.kind == "cuda"
    variable = "MXNET_GPU_WORKER_NTHREADS" if on_gpu else "MXNET_CPU_WORKER_NTHREADS"
    context, workers = (c_int * 2)(1 + on_gpu, device.index), int(os.environ.get(variable, 2))
    try:
        check(library.tvmops_mxnet_pause(_entry_points(), context, workers))
        yield
    finally:
        library.tvmops_mxnet_resume()


def threads() -> int:
    """The size of the engine's OpenMP team."""
    return _count_threads(os.getpid())


@functools.cache
def _bridge_library() -> ctypes.CDLL:
    native_runtime.library()  # which has its missing symbols
    library = ctypes.CDLL(str(build_bridge()))
    library.tvmops_mxnet_push.restype = ctypes.c_char_p
    return library


@functools.cache
def _entry_points() -> ctypes.Array[c_void_p]:
    """In the order of `Engine` in native/bridge.cc."""
    required = ["MXEnginePushSyncND", "MXShallowCopyNDArray", "MXNDArrayCreateNone"]
    required += ["MXNDArrayFree", "MXNDArrayToDLPack", "MXGetLastError"]
    if missing := [name for name in required if not find(name)]:
        raise TvmopsError(f"this MXNet lacks {', '.join(missing)}")
    return addresses([*map(find, required), find(*IN_PLAIN_LAYOUT), find(*FORGET_LAYOUT)])


class Inspector(threading.local):
    """`inspect(handle)` gives an array's dtype flag, device type, device id and extents.

    Making ctypes objects takes longer than the calls, so each thread makes its own once.
    """

    def __init__(self) -> None:
        get_shape = find("MXNDArrayGetShapeEx64", "MXNDArrayGetShape64")
        get_dtype, get_context = map(find, ["MXNDArrayGetDType", "MXNDArrayGetContext"])
        rank, dtype, kind, index = numbers = [c_int() for _ in range(4)]
        extents = ctypes.POINTER(c_int64)()
        to_extents, to_rank, to_dtype, to_kind, to_index = map(byref, [extents, *numbers])

        def inspect(handle: c_void_p) -> tuple[int, ...]:
            if status := get_shape(handle, to_rank, to_extents):
                check(status)
            get_dtype(handle, to_dtype)
            get_context(handle, to_kind, to_index)
            return dtype.value, kind.value, index.value, *extents[: rank.value]

        self.inspect = inspect


def storage_of(handle: c_void_p) -> int:
    """Equal for views of one array, which the engine orders as one variable.

    The C interface cannot tell. An NDArray's first member is the pointer to its storage.
    """
    return c_void_p.from_address(handle.value or 0).value or 0


@functools.cache
def _count_threads(process: int) -> int:
    instance = LIBRARY["_ZN5mxnet6engine6OpenMP3GetEv"]
    instance.restype = c_void_p
    count = LIBRARY["_ZNK5mxnet6engine6OpenMP28GetRecommendedOMPThreadCountEb"]
    # Ask from a new thread, as the engine's are: this one's count may have been set by PyTorch.
    with ThreadPoolExecutor(1) as new_thread:
        return int(new_thread.submit(count, c_void_p(instance()), 1).result())
