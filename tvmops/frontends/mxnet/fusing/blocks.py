"""A compiled block: a copy that shares the original's parameters."""

import copy
import weakref
from collections.abc import Hashable
from typing import Any

import mxnet as mx

from tvmops import frontends
from tvmops.frontends.call import Array
from tvmops.frontends.compiled import ATTRIBUTE
from tvmops.frontends.mxnet import gluon
from tvmops.frontends.mxnet.fusing.symbols import Symbol
from tvmops.fusion.compilation import Compilation
from tvmops.runtime import loading

_STATIC = {"static_alloc": True, "static_shape": True}
_CALL = "_call_cached_op"


def compile_block(block: Any, compilation: Compilation) -> Any:
    """Each outermost hybrid block in it is one graph."""
    hook = frontends.load("mxnet").hook
    assert hook
    hook.install()
    if not isinstance(block, mx.gluon.HybridBlock):
        return _with_compiled_children(block, compilation)
    if isinstance(traces := vars(block).get(_CALL), _Traces):
        block = traces.original
    own = _hybridized(block, compilation)
    if not block._active:
        vars(own)[_CALL] = _Traces(block, own, compilation)
    return own


class _Traces:
    """A block that was not written to be hybridized may read shapes, so it is traced for each."""

    def __init__(self, original: Any, first: Any, compilation: Compilation) -> None:
        self.original, self._first, self._compilation = original, first, compilation
        self._blocks: dict[Hashable, Any] = {}

    def __call__(self, *arguments: Any) -> Any:
        arrays, structure = mx.gluon.block._flatten(arguments, "input")
        signatures = map(frontends.load("mxnet").arrays.signature, arrays)
        key = str(structure), mx.autograd.is_training(), mx.autograd.is_recording(), *signatures
        if key not in self._blocks and len(self._blocks) < gluon.MOST_SHAPES:
            self._blocks[key] = self._trace(arguments)
        block = self._blocks.get(key)
        if block is None:
            return self.original.forward(*arguments)
        return getattr(type(block), _CALL)(block, *arguments)

    def _trace(self, arguments: tuple[Array, ...]) -> Any:
        """The first graph is the one that `export` writes."""
        block = _hybridized(self.original, self._compilation) if self._blocks else self._first
        try:
            block._build_cache(*arguments)
        except Exception as error:  # of the user's code, which meets symbols in place of arrays
            loading.warn_once(f"tvmops cannot hybridize {type(block).__name__}: {error}")
            return None
        if Symbol.of(block._cached_graph[1]).has_control_flow:
            block._flags = []  # MXNet 2's static executor does not record a loop
            block._clear_cached_op()
        return block


def _hybridized(block: Any, compilation: Compilation) -> Any:
    """`hybridize` would reach the children too, which are the original's."""
    own = copy.copy(block)
    vars(own)[ATTRIBUTE] = compilation
    own._flags = list(block._flags if block._active else _STATIC.items())
    own._active, own._partition_if_dynamic = True, getattr(block, "_partition_if_dynamic", True)
    if block._backend:  # its graph has been partitioned, and may have new parameters
        own._cached_op = gluon.own_executor(block)
    else:
        own._clear_cached_op()
    return own


def _with_compiled_children(block: Any, compilation: Compilation) -> Any:
    """Wherever it holds them: as attributes, or in lists and dictionaries."""
    held = block._children.values()
    children = {id(each() if isinstance(each, weakref.ref) else each) for each in held}
    copies: dict[int, Any] = {}

    def replaced(value: Any) -> Any:
        target = value() if isinstance(value, weakref.ref) else value
        if isinstance(target, mx.gluon.Block) and id(target) in children:
            if id(target) not in copies:
                copies[id(target)] = compile_block(target, compilation)
            return copies[id(target)] if target is value else weakref.ref(copies[id(target)])
        if type(value) in (list, tuple):
            return type(value)(map(replaced, value))
        if isinstance(value, dict) and any(replaced(each) is not each for each in value.values()):
            return type(value)((name, replaced(each)) for name, each in value.items())
        return value

    own = copy.copy(block)
    vars(own).update(replaced(vars(block)), _tvmops_children=copies)  # MXNet 2's are weak
    vars(own)[ATTRIBUTE] = compilation
    return own
