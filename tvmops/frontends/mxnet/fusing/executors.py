"""An executor of a block's graph, fused for one call's shapes."""

from collections.abc import Callable, Sequence
from typing import Any

import mxnet as mx

from tvmops import device, frontends
from tvmops.errors import TvmopsError
from tvmops.frontends.call import Array, Call, Runner
from tvmops.frontends.mxnet.fusing import onednn, rewriting
from tvmops.frontends.mxnet.fusing.importing import Importer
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
    original: Any, arrays: Sequence[Array], compilation: Compilation, bind: Binder
) -> Runner | None:
    """None if the block's own would do the same."""
    symbol, mode = Symbol.of(original), modes.current()
    if symbol.makes_sparse_arrays:
        return None
    try:
        own, weights = _fused(symbol, arrays, compilation, mode)
    except mx.MXNetError:  # the block's own executor will say what is wrong with the arrays
        return None
    except TvmopsError:  # a kernel did not load, which has been warned of
        if mode.name == "tuned":
            raise
        return None
    if own is None:
        return None
    positions = {each.others["name"]: position for position, each in enumerate(symbol.variables)}
    run = bind(own, [positions[name] for name in own.list_inputs()])
    return onednn.with_plain_inputs(run, [positions[name] for name in weights])


def _fused(
    symbol: Symbol, arrays: Sequence[Array], compilation: Compilation, mode: modes.Mode
) -> tuple[Any, list[str]]:
    """With the names of the weights that oneDNN may have rearranged."""
    target = _target(arrays[0])
    importer = Importer(
        target.device.kind == "cuda", mx.autograd.is_training(), mx.autograd.is_recording()
    )
    graph = importer.graph(symbol, arrays)
    plan, pinned = compilation.plan(graph, target, mode), None
    if graph.needs_gradients:  # so the operators that are not fused stay MXNet's, for the hook
        replaced = {node for group in plan.groups for node in group.nodes}
        calls = importer.calls_of_the_hook(each for each in graph.nodes if each not in replaced)
        pinned = mode if compilation.prepare(calls, target, mode) and not table.is_patched else None
    if not (plan.taken or pinned):
        return None, []
    routes = _Routes(target, mode)
    weights = [] if importer.on_gpu else onednn.weights_of(plan.groups)
    return rewriting.fused(symbol, graph, plan, routes.number_of, pinned).loaded(), weights


def _target(array: Array) -> Target:
    adapter = frontends.load("mxnet")
    description = adapter.arrays.describe(array)
    assert description
    where = device.find(description.kind, description.device_index)
    return Target(where, lambda workload: adapter.caller(Call.of(workload, where.kind)))


class _Routes:
    """It keeps them until the loaded nodes do."""

    def __init__(self, target: Target, mode: modes.Mode) -> None:
        hook = frontends.load("mxnet").hook
        assert isinstance(hook, MXNetHook)
        self._hook, self._target, self._mode = hook, target, mode
        self._routes: list[table.Route] = []

    def number_of(self, decision: Decision) -> int:
        group, route = decision.group, self._with_kernel(decision)
        for each in group.outputs:
            shape = in_memory_order(each.shape, ElementwiseOptions(group.channels_last))
            route.add_result(self._hook.layout(shape, each.dtype))
        if decision.backward:
            for name, shape, dtype, _ in decision.call.problem.outputs[1:]:
                if decision.call.arrays[name] >= len(group.inputs):  # it updates no input
                    route.add_result(self._hook.layout(shape, dtype))
            route.set_backward(self._backward(decision.backward))
            if decision.call.workload.fusion.inputs:
                route.set_residual()
        return self._hook.number_route(route)

    def _backward(self, decision: Decision) -> table.Route:
        route = self._with_kernel(decision)
        core = decision.group.core
        assert core
        for each in core.inputs[: len(core.inputs) - core.constants]:  # and not for a residual
            route.add_result(self._hook.layout(each.shape, each.dtype))
        router = self._target.router(decision.call.workload, self._mode)
        route.set_adds(router.load_adds(decision.call.problem.outputs))
        return route

    def _with_kernel(self, decision: Decision) -> table.Route:
        router = self._target.router(decision.call.workload, self._mode)
        self._routes.append(route := table.Route())
        route.add_step(*router.step(decision.call, decision.choice))
        return route
