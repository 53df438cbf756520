"""An executor of a block's graph, fused for one call's shapes."""

from collections.abc import Callable, Sequence
from typing import Any

import mxnet as mx

from tvmops import device, frontends
from tvmops.errors import TvmopsError
from tvmops.frontends.call import Array, Call, Runner
from tvmops.frontends.mxnet.fusing import importing, rewriting
from tvmops.frontends.mxnet.fusing.symbols import Symbol
from tvmops.frontends.mxnet.hook import MXNetHook
from tvmops.fusion.choosing import Target
from tvmops.fusion.compilation import Compilation
from tvmops.fusion.planning import Decision
from tvmops.ops.broadcasting import in_memory_order
from tvmops.ops.elementwise import ElementwiseOptions
from tvmops.runtime import modes, table

#: From a symbol of MXNet's, and the positions of its inputs among the block's, to its executor.
Binder = Callable[[Any, Sequence[int]], Runner]


def create(
    original: Any,
    arrays: Sequence[Array],
    compilation: Compilation,
    is_training: bool,
    bind: Binder,
) -> Runner | None:
    """None if the block's own would do the same."""
    symbol, target, mode = Symbol.of(original), _target(arrays[0]), modes.current()
    try:
        own = (_for_training if is_training else _fused)(symbol, arrays, compilation, target, mode)
    except mx.MXNetError:  # the block's own executor will say what is wrong with the arrays
        return None
    except TvmopsError:  # a kernel did not load, which has been warned of
        if mode.name == "tuned":
            raise
        return None
    if own is None:
        return None
    positions = {each.others["name"]: position for position, each in enumerate(symbol.variables)}
    return bind(own, [positions[name] for name in own.list_inputs()])


def _target(array: Array) -> Target:
    adapter = frontends.load("mxnet")
    description = adapter.arrays.describe(array)
    assert description
    where = device.find(description.kind, description.device_index)
    return Target(where, lambda workload: adapter.caller(Call.of(workload, where.kind)))


def _for_training(
    symbol: Symbol,
    arrays: Sequence[Array],
    compilation: Compilation,
    target: Target,
    mode: modes.Mode,
) -> Any:
    calls = importing.calls_in_training(symbol, arrays, target.device.kind == "cuda")
    has_kernels = compilation.prepare(calls, target, mode)
    return rewriting.pinned(symbol, mode).loaded() if has_kernels and not table.is_patched else None


def _fused(
    symbol: Symbol,
    arrays: Sequence[Array],
    compilation: Compilation,
    target: Target,
    mode: modes.Mode,
) -> Any:
    hook, routes = frontends.load("mxnet").hook, list[table.Route]()
    assert isinstance(hook, MXNetHook)

    def number_of(decision: Decision) -> int:
        group, call, choice = decision
        routes.append(route := table.Route())  # until the loaded nodes hold it
        route.add_step(*target.router(call.workload, mode).step(call, choice))
        for each in group.outputs:
            shape = in_memory_order(each.shape, ElementwiseOptions(group.channels_last))
            route.add_result(hook.layout(shape, each.dtype))
        return hook.number_route(route)

    graph = importing.import_graph(symbol, arrays, target.device.kind == "cuda")
    plan = compilation.plan(graph, target, mode)
    return rewriting.fused(symbol, graph, plan, number_of).loaded() if plan.taken else None
