"""Hybridized blocks. For each signature of its inputs, a block's graph runs in parts round the
nodes that kernels serve. The block keeps its own graph, so that is what `export` writes.

An extension operator could stay inside the graph, but it costs three times as much to call and
cannot fall back, and loading it wipes AMP's wrappers.
"""

import weakref
from collections.abc import Callable, Hashable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import mxnet as mx

from tvmops import frameworks
from tvmops.frameworks import mxnet_operators
from tvmops.frameworks.framework import Array
from tvmops.patching import mxnet_requests, requests, stand_in
from tvmops.patching.graphs import Entry, Graph, Part
from tvmops.patching.mxnet_requests import OPERATORS
from tvmops.runtime import dispatch, modes, tallies

_CUT_US = 100  # what one more part costs the host, which a kernel must save
_CAPTURING_DEVICE = "gpu"  # where MXNet may capture a static block in a CUDA graph
_MOST_SIGNATURES = 1000
_ARRAY_NAMES = {
    "FullyConnected": ("data", "weight", "bias"),
    "Convolution": ("data", "weight", "bias"),
    "softmax": ("data", "length"),
    "LayerNorm": ("data", "gamma", "beta"),
    "GroupNorm": ("data", "gamma", "beta"),
}

#: By the ids of the blocks, which may be copied or pickled, and may not be hashable.
_runners: dict[int, "_Runner"] = {}


def install(undoing: ExitStack) -> None:
    stand_in.replace("mxnet.gluon.HybridBlock._cached_op", _Interceptor(), undoing)


class _Interceptor:
    """Of a block's cached operator. A method would not do: `use_np` copies them into subclasses."""

    def __get__(self, block: Any, owner: type) -> Any:
        whole = vars(block).get("_cached_op") if block is not None else None
        if whole is None or block._callback or block._backend:  # which rewrites the graph itself
            return whole
        return _Intercepted(block, whole)

    def __set__(self, block: Any, whole: object) -> None:
        vars(block)["_cached_op"] = whole


class _Intercepted:
    """MXNet 2's datasets use more of a cached operator than its call."""

    def __init__(self, block: Any, whole: Any) -> None:
        self._block, self._whole = block, whole

    def __getattr__(self, name: str) -> Any:
        return getattr(self._whole, name)

    def __call__(self, *arrays: Array) -> Any:
        if mxnet_operators.is_tracing():
            return self._whole(*arrays)
        key = id(self._block)
        if not (runner := _runners.get(key)):
            weakref.finalize(self._block, _runners.pop, key, None)
        if runner is None or runner.whole is not self._whole:
            runner = _runners[key] = _Runner(self._block, self._whole)
        return runner(*arrays)


@dataclass
class _Step:
    run: Callable[..., Any]
    part: Part
    finished: list[Entry]  # what no later step reads


@dataclass
class _Schedule:
    steps: list[_Step]  # none if the graph runs whole
    uncut: list[tallies.Tally]


class _Runner:
    """Called as the block's cached operator is."""

    def __init__(self, block: Any, whole: Any) -> None:
        self.whole, self._graph = whole, Graph(block._cached_graph[1])
        self._is_static = bool(dict(block._flags).get("static_alloc"))
        self._data = [place for place, (is_data, *_) in enumerate(block._cached_op_args) if is_data]
        self._nodes = [i for i, node in enumerate(self._graph.nodes) if node["op"] in OPERATORS]
        operands = {entry for node in self._nodes for entry in self._graph.inputs_of(node)}
        self._operands = self._graph.up_to(sorted(operands)) if operands else None
        self._schedules: dict[Hashable, _Schedule] = {}
        self._steps: dict[tuple[int, ...], list[_Step]] = {}

    def __call__(self, *arrays: Array) -> Any:
        sign = frameworks.load("mxnet").signature
        signs = tuple(sign(arrays[place]) for place in self._data)
        era = dispatch.plans.setdefault("era", object())  # it ends when plans are forgotten
        key = era, modes.thread.mode, mx.autograd.is_recording(), signs
        if not (schedule := self._schedules.get(key)):
            if len(self._schedules) >= _MOST_SIGNATURES:
                self._schedules.clear()
            schedule = self._schedules[key] = self._schedule(arrays)
        for tally in schedule.uncut:
            tally.calls += 1
        return self._run(schedule.steps, arrays) if schedule.steps else self.whole(*arrays)

    def _run(self, steps: list[_Step], arrays: Sequence[Array]) -> list[Array]:
        values = dict(zip(self._graph.inputs, arrays, strict=True))
        for step in steps:
            results = step.run(*(values[entry] for entry in step.part.inputs))
            results = results if isinstance(results, list) else [results]
            values.update(zip(step.part.outputs, results, strict=True))
            for entry in step.finished:
                del values[entry]
        kind = mx.np.ndarray if self.whole.is_np_sym else mx.nd.NDArray
        return [_as(kind, values[entry]) for entry in self._graph.outputs]

    def _schedule(self, arrays: Sequence[Array]) -> _Schedule:
        outlines, context = self._outline(arrays), arrays[0].ctx
        is_forced = modes.current().name == "tuned"
        cuts, uncut = {}, []
        for node in self._nodes:
            route = self._route(node, outlines, context)
            if isinstance(route, str):
                uncut.append(requests.passed_through(self._graph.nodes[node]["op"], route))
            elif not route.choice.candidate:
                uncut.append(route.tally)
            elif is_forced or route.choice.saved_us >= _CUT_US:
                cuts[node] = route.tally
            else:
                reason = "cutting its hybridized block would cost the kernel's gain"
                uncut.append(tallies.overruled(route.tally, reason))

        if self._is_static and context.device_type == _CAPTURING_DEVICE and not is_forced:
            reason = "MXNet may capture its static block in a CUDA graph"
        elif steps := self._steps_round(tuple(cuts)):
            return _Schedule(steps, uncut)
        else:
            reason = "its hybridized block cannot be cut"
        return _Schedule([], uncut + [tallies.overruled(each, reason) for each in cuts.values()])

    def _outline(self, arrays: Sequence[Array]) -> dict[Entry, tuple[Any, Any]]:
        """The shape and dtype of each operand, where they can be known before the graph runs."""
        if not self._operands or any(array.stype != "default" for array in arrays):
            return {}
        symbol, by_entry = self._operands.symbol, dict(zip(self._graph.inputs, arrays, strict=True))
        named = zip(symbol.list_inputs(), self._operands.inputs, strict=True)
        given = {name: by_entry[entry] for name, entry in named}
        try:
            _, shapes, _ = symbol.infer_shape_partial(**{k: v.shape for k, v in given.items()})
            _, dtypes, _ = symbol.infer_type_partial(**{k: v.dtype for k, v in given.items()})
        except (mx.MXNetError, KeyError, TypeError):  # running it will say what is wrong
            return {}
        known = zip(self._operands.outputs, shapes or (), dtypes or (), strict=False)
        return {
            entry: (shape, dtype)
            for entry, shape, dtype in known
            if shape and min(shape) > 0 and dtype
        }

    def _route(self, node: int, outlines: dict[Entry, Any], context: Any) -> Any:
        entries = self._graph.inputs_of(node)
        if not all(entry in outlines for entry in entries):
            return "its shapes are not known before its hybridized block runs"
        blanks = [mx.nd.empty(outlines[e][0], context, outlines[e][1]) for e in entries]
        request = _translate(self._graph.nodes[node], blanks)
        return request if isinstance(request, str) else requests.route_of(request)

    def _steps_round(self, cuts: tuple[int, ...]) -> list[_Step]:
        """Parts run at any shape, so signatures with the same cuts share them."""
        if cuts and cuts not in self._steps:
            steps, read_later = [], set(self._graph.outputs)
            for part in reversed(self._graph.cut(self._graph.with_views(cuts))):
                if part.node is None:
                    run = mx.nd.CachedOp(part.symbol)
                else:
                    run = _imperative(self._graph.nodes[part.node])
                steps.append(_Step(run, part, list(set(part.inputs) - read_later)))
                read_later.update(part.inputs)
            self._steps[cuts] = steps[::-1]
        return self._steps.get(cuts, [])


def _translate(node: dict[str, Any], arrays: Sequence[Array]) -> requests.Request | str:
    kind = _kind_of(node)
    names = _ARRAY_NAMES.get(node["op"], ("lhs", "rhs"))
    named = {name: _as(kind, array) for name, array in zip(names, arrays, strict=False)}
    return mxnet_requests.translate(OPERATORS[node["op"]][0], _parameters(node) | named, kind)


def _imperative(node: dict[str, Any]) -> Callable[..., Array]:
    """The node as a call of its patched function, or as a view."""
    if node["op"] == "Reshape":
        shape = mxnet_requests.read(node["attrs"]["shape"])
        return lambda array: array.as_nd_ndarray().reshape(shape)
    kind, parameters = _kind_of(node), _parameters(node)
    front, name = (
        (mx.np, OPERATORS[node["op"]][1]) if kind is mx.np.ndarray else (mx.nd, node["op"])
    )
    return lambda *arrays: getattr(front, name)(*(_as(kind, each) for each in arrays), **parameters)


def _parameters(node: dict[str, Any]) -> dict[str, str]:
    return {name: text for name, text in node.get("attrs", {}).items() if not name.startswith("__")}


def _kind_of(node: dict[str, Any]) -> Any:
    return mx.np.ndarray if node["op"].startswith("_") else mx.nd.NDArray


def _as(kind: type, array: Array) -> Array:
    return array.as_np_ndarray() if kind is mx.np.ndarray else array.as_nd_ndarray()
