"""Binding a hybridized block anew when the mode, the patch or the logs have changed.

A block infers its shapes once, and the hook decides then. A static one also keeps the compute
functions that it was bound with, or replays a CUDA graph of them. So a block gets an executor of
the same graph for each mode that it is called in.
"""

import functools
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import mxnet as mx

from tvmops.runtime import modes, table

#: A mode's number and the table's generation, or None for unpatched.
State = tuple[int, int] | None


@dataclass
class _Executors:
    state: State = None  # of the block's present one
    by_state: dict[State, Any] = field(default_factory=dict)


_by_block: dict[int, _Executors] = {}  # 1.9's blocks need not be hashable


def follow_modes() -> None:
    """`use_np` gives each class that it decorates a copy of the method, so all are wrapped."""
    for each in _with_subclasses(mx.gluon.HybridBlock):
        if own := vars(each).get("_call_cached_op"):
            each._call_cached_op = _following_modes(own)


def _with_subclasses(base: type) -> set[Any]:
    return {base}.union(*map(_with_subclasses, base.__subclasses__()))


def _following_modes(own: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(own)
    def call(block: Any, *arrays: Any) -> Any:
        if not (table.is_patched or id(block) in _by_block):
            return own(block, *arrays)
        executors = _by_block.get(id(block)) or _watch(block)
        state = (modes.current().number, table.generation()) if table.is_patched else None
        if state != executors.state:
            _switch(block, executors, state)
        try:
            return own(block, *arrays)
        finally:
            if executors.by_state.get(state) is not block._cached_op:  # it has built a graph
                executors.by_state = {state: block._cached_op}

    return call


def _watch(block: Any) -> _Executors:
    weakref.finalize(block, _by_block.pop, id(block), None)
    return _by_block.setdefault(id(block), _Executors(by_state={None: block._cached_op}))


def _switch(block: Any, executors: _Executors, state: State) -> None:
    present, previous = block._cached_op, executors.by_state.get(executors.state)
    executors.state = state
    # That backend's executor runs a partition of the graph, which the block does not keep.
    if present is None or block._backend == "static_shape":
        return
    usable = executors.by_state if present is previous else {}
    generation = table.generation()
    executors.by_state = {
        key: each for key, each in usable.items() if not key or key[1] == generation
    }
    if state not in executors.by_state:
        executors.by_state[state] = _new_executor(block)
    block._cached_op = executors.by_state[state]


def _new_executor(block: Any) -> Any:
    indices: dict[str, list[int]] = {"data_indices": [], "param_indices": []}
    for position, (is_data, *_) in enumerate(block._cached_op_args):
        indices["data_indices" if is_data else "param_indices"].append(position)
    return mx.nd.CachedOp(block._cached_graph[1], list((dict(block._flags) | indices).items()))
