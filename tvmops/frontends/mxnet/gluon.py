"""The executors of a hybridized block: one for each mode, and if it is fused for each shape.

A block infers its shapes once, and the hook decides then. A static one also keeps the compute
functions that it was bound with, or replays a CUDA graph of them. So it is bound anew when the
mode, the patch or the logs have changed. The block's own graph stays as it is, for `export`.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import TYPE_CHECKING, Any

import mxnet as mx
import wrapt

from tvmops import frontends
from tvmops.frontends.call import Array, Runner
from tvmops.frontends.compiled import ATTRIBUTE
from tvmops.frontends.mxnet.builds import IS_VERSION_1
from tvmops.runtime import counters, modes, table

if TYPE_CHECKING:
    from tvmops.fusion.compilation import Compilation

#: Each takes a pass to fuse, and a static one has its own memory. Later shapes run unfused.
MOST_SHAPES = 16
_DENSE_TYPES = mx.nd.NDArray, mx.np.ndarray

#: For blocks that have none of their own.
_shared_compilation: Compilation | None = None


class _UntracedParameter(wrapt.ObjectProxy):  # type: ignore[type-arg]
    """MXNet 2's `data` also names the array for tracing, which doubles a call's host time."""

    def data(self) -> Array:
        parameter = self.__wrapped__
        return parameter._check_and_get(parameter._data, None)


def _untraced(argument: Any) -> Any:
    is_plain = type(argument) is mx.gluon.Parameter and argument._stype == "default"
    return _UntracedParameter(argument) if is_plain else argument


class _Executors:
    """Takes the place of a block's `CachedOp`."""

    def __init__(self, block: Any) -> None:
        self.own, self._symbol = block._cached_op, block._cached_graph[1]
        self._flags, self._is_data = dict(block._flags), [each[0] for each in block._cached_op_args]
        self._data = [position for position, is_data in enumerate(self._is_data) if is_data]
        self._compilation = vars(block).get(ATTRIBUTE) or _shared_compilation
        if self._compilation and not IS_VERSION_1:
            block._cached_op_args = [
                (*rest, _untraced(own)) for *rest, own in block._cached_op_args
            ]
        self._signature = frontends.load("mxnet").arrays.signature
        self._monitor: tuple[Any, ...] = ()
        self._generation = table.generation()
        self._unfused: dict[int, Any] = {}  # by a mode's number, under a patch
        self._fused: dict[Hashable, tuple[Runner | None, list[counters.Counter]]] = {}

    def __call__(self, *arrays: Array, **options: Any) -> Any:
        if not (table.is_patched or self._compilation):
            return self._monitored(self.own)(*arrays, **options)
        if self._generation != table.generation():
            self._generation, self._unfused, self._fused = table.generation(), {}, {}
        mode = modes.current()
        may_fuse = self._compilation and mode is not modes.FALLBACK and not self._monitor
        executor = (may_fuse and self._fused_for(arrays, mode)) or self._unfused_for(mode)
        return executor(*arrays, **options)

    def _register_op_hook(self, *monitor: Any) -> None:
        self._monitor = monitor

    def get_optimized_symbol(self) -> Any:
        return self.own.get_optimized_symbol()

    def _unfused_for(self, mode: modes.Mode) -> Any:
        if table.is_patched and mode.number not in self._unfused:
            self._unfused[mode.number] = self._new_executor(self._symbol, range(len(self._is_data)))
        return self._monitored(self._unfused[mode.number] if table.is_patched else self.own)

    def _fused_for(self, arrays: Sequence[Array], mode: modes.Mode) -> Runner | None:
        signatures = [self._signature(arrays[position]) for position in self._data]
        autograd = mx.autograd.is_recording(), mx.autograd.is_training()
        key = mode.number, table.is_patched, *autograd, *signatures
        if key not in self._fused:
            is_dense = all(type(each) in _DENSE_TYPES for each in arrays)
            if len(self._fused) >= MOST_SHAPES or not is_dense:
                return None
            from tvmops.frontends.mxnet.fusing import executors

            assert self._compilation
            fused = executors.create(self._symbol, arrays, self._compilation, self._bind)
            self._fused[key] = fused, self._compilation.take_missed()
            self._generation = table.generation()  # which its own tuning has changed
        fused, missed = self._fused[key]
        for each in missed:
            each.calls += 1
        return fused

    def _bind(self, symbol: Any, positions: Sequence[int]) -> Runner:
        executor = self._new_executor(symbol, positions)
        return lambda *arrays, **options: executor(*[arrays[each] for each in positions], **options)

    def _new_executor(self, symbol: Any, positions: Sequence[int]) -> Any:
        indices: dict[str, list[int]] = {"data_indices": [], "param_indices": []}
        for index, position in enumerate(positions):
            indices["data_indices" if self._is_data[position] else "param_indices"].append(index)
        return mx.nd.CachedOp(symbol, list((self._flags | indices).items()))

    def _monitored(self, executor: Any) -> Any:
        if self._monitor:
            executor._register_op_hook(*self._monitor)
        return executor


def follow_modes() -> None:
    """`use_np` gives each class that it decorates a copy of the method, so all are wrapped."""
    for each in _with_subclasses(mx.gluon.HybridBlock):
        if own := vars(each).get("_call_cached_op"):
            each._call_cached_op = _with_executors(own)


def fuse_every_block() -> None:
    from tvmops.fusion.compilation import Compilation

    global _shared_compilation
    _shared_compilation = Compilation()


def own_executor(block: Any) -> Any:
    executor = block._cached_op
    return executor.own if isinstance(executor, _Executors) else executor


def _with_subclasses(base: type) -> set[Any]:
    return {base}.union(*map(_with_subclasses, base.__subclasses__()))


def _with_executors(own: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(own)
    def call(block: Any, *arrays: Any) -> Any:
        if table.is_patched or ATTRIBUTE in vars(block):
            if block._cached_op is None:
                block._build_cache(*arrays)
            if not (isinstance(block._cached_op, _Executors) or _is_partitioned(block)):
                block._cached_op = _Executors(block)
        return own(block, *arrays)

    return call


def _is_partitioned(block: Any) -> bool:
    """That backend's executor runs a partition of the graph, which the block does not keep."""
    return bool(block._backend == "static_shape")
