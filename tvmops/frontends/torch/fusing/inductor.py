"""Inductor as the opponent of a fusion."""

import functools
import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch._inductor import config
from torch.fx.experimental.proxy_tensor import make_fx

from tvmops import device as devices
from tvmops import frontends
from tvmops.errors import TvmopsError
from tvmops.frontends.call import Arrays, Call, Runner
from tvmops.frontends.torch.fusing.custom_op import CALLEES, FUSED, Callee
from tvmops.fusion.choosing import Target

_serials = itertools.count()


def target(device: torch.device) -> Target:
    adapter, where = frontends.load("torch"), devices.find(device.type, device.index or 0)
    return Target(
        where,
        lambda workload: adapter.caller(Call.of(workload, device.type)),
        adapter.benchmarking.compiler,
    )


def compile_both(ours: Runner, native: Runner, arrays: Arrays) -> tuple[Runner, Runner]:
    """Ours is called as a graph calls it, unless only the GPU's time will count."""
    if arrays[0].is_cuda:
        return ours, _compile(native, arrays)
    key = f"timed {next(_serials)}"
    CALLEES[key] = Callee(lambda tensors, _: ours(*tensors), lambda tensors, _: native(*tensors))

    def through_operator(*tensors: torch.Tensor) -> Any:
        results = FUSED(list(tensors), [], key, False)
        return tuple(results) if results[1:] else results[0]

    # The key means something else in the next process.
    with (
        config.patch(fx_graph_cache=False),
        torch._functorch.config.patch(enable_autograd_cache=False),
    ):
        tuned = _compile(through_operator, arrays)
    return tuned, _compile(native, arrays)


def _compile(function: Runner, arrays: Sequence[torch.Tensor]) -> Runner:
    try:
        with torch.no_grad():
            graph = make_fx(functools.partial(_positional, function), tracing_mode="fake")(*arrays)
            # The arrays are in the format that a whole graph would keep them in.
            options = {"layout_optimization": False, "compile_threads": 1}
            compiled: Runner = torch._inductor.compile(graph, list(arrays), options)
    except Exception as error:
        raise TvmopsError(f"Inductor cannot compile it: {error}") from error
    return compiled


def _positional(function: Runner, *arrays: torch.Tensor) -> Any:
    return function(*arrays)
