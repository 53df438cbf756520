"""The native dispatch table, in native/table.h, and the routes that it holds."""

from __future__ import annotations

import atexit
import contextlib
import ctypes
import functools
import struct
from collections.abc import Callable, Iterator, Sequence
from ctypes import c_bool, c_char_p, c_int, c_int64, c_size_t, c_void_p, py_object
from typing import TYPE_CHECKING, Any, NamedTuple

from tvmops.ir.tensor import Shape, contiguous_strides, dense_strides_like
from tvmops.runtime import counters, modes, native_runtime
from tvmops.runtime.counters import Counter

if TYPE_CHECKING:
    from tvmops.runtime.launch import Launch

#: A program with endless shapes must not fill memory.
MOST_ENTRIES = 200_000
#: In the place of an array's position, for an operand that the call does not have.
SCRATCH = -1
#: In the place of a mode's number: the framework's own operators, unpatched and uncounted.
BYPASS = -1

_LAYOUT = c_int, c_int, c_void_p, c_void_p
_SIGNATURES: dict[str, tuple[Any, ...]] = {  # each begins with the result's type
    "start": (None, c_void_p, c_void_p),
    "set_timing": (None, c_bool),
    "clear": (None, c_size_t),
    "generation": (c_int64,),
    "set_patched": (None, c_bool),
    "forget_mode": (None,),
    "override_mode": (c_int64, c_int64),
    "answer_route": (None, c_void_p, c_void_p),
    "answer_mode": (None, c_void_p, c_int64),
    "answer_error": (None, c_void_p, c_char_p),
    "new_route": (c_void_p,),
    "free_route": (None, c_void_p),
    "add_step": (None, c_void_p, c_void_p, c_void_p, c_bool, c_bool, c_void_p, c_void_p),
    "add_fallback": (None, c_void_p, c_int, c_void_p),
    "set_add": (None, c_void_p, c_void_p),
    "add_copy": (None, c_void_p, c_int, *_LAYOUT),
    "add_result": (None, c_void_p, *_LAYOUT),
    "skip_result": (None, c_void_p),
    "add_gpu": (None, c_void_p, c_int, c_void_p),
    "set_backward": (None, c_void_p, c_void_p),
    "set_residual": (None, c_void_p),
    "set_function": (None, c_void_p, py_object, c_int64, py_object),
}

#: By a hook's number: from an operator's number, a mode and the rest of a key, to the route.
deciders: list[Callable[[int, modes.Mode, list[int]], Route]] = []
is_patched = False
_native: Any = None


class Layout(NamedTuple):
    dtype: int  # the framework's number for it
    shape: Shape
    strides: Shape | None = None  # None is contiguous

    def dense(self) -> Layout:
        return self._replace(strides=self.strides and dense_strides_like(self.shape, self.strides))

    def spelled_out(self) -> tuple[Any, ...]:
        strides = contiguous_strides(self.shape) if self.strides is None else self.strides
        return self.dtype, len(self.shape), _words(self.shape), _words(strides)


class Route:
    """See native/route.h. The table keeps its own hold on it."""

    def __init__(self) -> None:
        self._free, self.handle = _native.tvmops_free_route, _native.tvmops_new_route()

    def __del__(self) -> None:
        self._free(self.handle)

    def add_step(
        self,
        launch: Launch,
        arrays: Sequence[int],
        calls: Counter,
        detours: Counter | None = None,
        may_copy: bool = True,
    ) -> None:
        """`detours` counts the calls that fall back after all, for the state of their arrays."""
        positions = _words([*arrays, *[SCRATCH] * len(launch.workspaces)])
        counts = calls.address, detours and detours.address
        _native.tvmops_add_step(
            self.handle, launch.pointer, positions, launch.works_in_place, may_copy, *counts
        )

    def add_fallback(self, calls: Counter, output: int = SCRATCH) -> None:
        _native.tvmops_add_fallback(self.handle, output, calls.address)

    def set_adds(self, launches: Sequence[Launch]) -> None:
        for launch in launches:
            _native.tvmops_set_add(self.handle, launch.pointer)

    def add_copy(self, array: int, layout: Layout) -> None:
        _native.tvmops_add_copy(self.handle, array, *layout.spelled_out())

    def add_result(self, layout: Layout | None) -> None:
        if layout:
            _native.tvmops_add_result(self.handle, *layout.spelled_out())
        else:
            _native.tvmops_skip_result(self.handle)

    def add_gpu(self, index: int, own: Route) -> None:
        _native.tvmops_add_gpu(self.handle, index, own.handle)

    def set_backward(self, backward: Route) -> None:
        _native.tvmops_set_backward(self.handle, backward.handle)

    def set_residual(self) -> None:
        _native.tvmops_set_residual(self.handle)

    def set_function(self, function: object, mode: int = 0, helper: object = None) -> None:
        _native.tvmops_set_function(self.handle, function, mode, helper)


def as_float(word: int) -> float:
    """Of a key."""
    return float(struct.unpack("d", struct.pack("q", word))[0])


def as_word(number: float) -> int:
    return int(struct.unpack("q", struct.pack("d", number))[0])


@functools.cache
def start() -> None:
    global _native
    library = ctypes.PyDLL(native_runtime.library()._name)  # whose calls keep the GIL
    for name, (result, *arguments) in _SIGNATURES.items():
        function = getattr(library, f"tvmops_{name}")
        function.restype, function.argtypes = result, arguments
    library.tvmops_start(*_CALLBACKS)
    library.tvmops_set_timing(counters.is_timing)
    library.tvmops_clear(MOST_ENTRIES)
    library.tvmops_set_patched(is_patched)
    modes.observers.append(lambda mode: library.tvmops_forget_mode())
    atexit.register(set_patched, False)  # a call in Python's last moments must not ask it
    _native = library


def clear() -> None:
    if _native:
        _native.tvmops_clear(MOST_ENTRIES)


def generation() -> int:
    """It changes when the table is emptied."""
    return int(_native.tvmops_generation())


def set_patched(value: bool) -> None:
    global is_patched
    is_patched = value
    if _native:
        _native.tvmops_set_patched(value)


@contextlib.contextmanager
def served_in(mode: int) -> Iterator[None]:
    """The hooks serve this thread's calls in the mode of that number, patched or not."""
    previous = _native.tvmops_override_mode(mode)
    try:
        yield
    finally:
        _native.tvmops_override_mode(previous)


def bypassed() -> contextlib.AbstractContextManager[None]:
    """This thread's calls go to the frameworks' own operators."""
    return served_in(BYPASS)


def unpatched(function: Callable[..., Any]) -> Callable[..., Any]:
    def run(*arrays: Any, **options: Any) -> Any:
        with bypassed() if is_patched and _native else contextlib.nullcontext():
            return function(*arrays, **options)

    return run


def _words(numbers: Sequence[int]) -> ctypes.Array[c_int64]:
    return (c_int64 * len(numbers))(*numbers)


def _answering(function: Callable[..., None]) -> Callable[..., None]:
    """An exception cannot leave a callback, so its native caller raises it."""

    def callback(answer: int, *arguments: Any) -> None:
        try:
            function(answer, *arguments)
        except Exception as error:
            _native.tvmops_answer_error(answer, str(error).encode(errors="replace"))
        except KeyboardInterrupt:
            pass  # which is what no answer means

    return callback


def _decide(answer: int, key: Any, size: int) -> None:
    hook, operator, mode, *rest = key[:size]
    route = deciders[hook](operator, modes.numbered(mode), rest)
    _native.tvmops_answer_route(answer, route.handle)


def _ask_mode(answer: int) -> None:
    _native.tvmops_answer_mode(answer, modes.current().number)


_CALLBACKS = (
    ctypes.CFUNCTYPE(None, c_void_p, ctypes.POINTER(c_int64), c_size_t)(_answering(_decide)),
    ctypes.CFUNCTYPE(None, c_void_p)(_answering(_ask_mode)),
)
