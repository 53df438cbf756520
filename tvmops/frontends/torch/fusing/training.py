"""A normalisation and its activation, in TorchDynamo's graph of a network that is being trained.

Both passes are chosen together, and before autograd has decided what to save. The backward kernel
computes the activation's argument again, so it reads neither the result nor a mask.
"""

import contextlib
import inspect
from collections.abc import Iterator
from typing import Any

import torch
from torch import fx
from torch._subclasses import FakeTensor
from torch.nn import functional

from tvmops.errors import InputError
from tvmops.frontends.torch.fusing import inductor
from tvmops.frontends.torch.fusing.dynamo_nodes import example_of, name_of
from tvmops.frontends.torch.fusing.normalising import ARRAYS, Normalisation, differentiable
from tvmops.fusion.compilation import Compilation
from tvmops.fusion.groups import Core
from tvmops.ir.expression import apply
from tvmops.ir.functions import ACTIVATION_SLOPES
from tvmops.ir.graph import Graph, Pointwise, Value
from tvmops.ir.tensor import ITEM_BYTES
from tvmops.runtime import modes

_DEVICE = "cuda"  # on a CPU, the host's time in a compiled step would blur the comparison
#: With anything element-wise after the activation, Inductor's pass would remain.
_READERS = "conv2d", "conv_transpose2d", "max_pool2d"


def rewrite(module: fx.GraphModule, compilation: Compilation, mode: modes.Mode) -> None:
    graphs: dict[torch.device, Graph] = {}
    for node in module.graph.nodes:
        with contextlib.suppress(InputError):
            if node.target in (functional.batch_norm, functional.group_norm):
                core, activation = _imported(node)
                graph = graphs.setdefault(example_of(node).device, Graph(needs_gradients=True))
                graph.add(core)
                graph.add(activation)
    for device, graph in graphs.items():
        for decision in compilation.plan(graph, inductor.target(device), mode).taken:
            (node, normalisation), activation = (each.source for each in decision.group.nodes)
            arrays = tuple(each.source for each in decision.group.inputs)
            function = differentiable(normalisation, decision, device, mode)
            with module.graph.inserting_before(node):
                call = module.graph.call_function(function, arrays)
            activation.replace_all_uses_with(call, propagate_meta=True)
            module.graph.erase_node(activation)
            module.graph.erase_node(node)
    compilation.take_missed()  # only `tvmops.compile` times a backward pass against Inductor's
    module.recompile()


def _imported(node: fx.Node) -> tuple[Core, Pointwise]:
    given, (following, *others) = _arguments(node), node.users or [node]
    function = _activation(following)
    if others or not all(name_of(each) in _READERS for each in _readers(following)):
        raise InputError("Inductor fuses it with more than a kernel can")
    arrays = [given[name] for name in ARRAYS if given.get(name) is not None]
    inputs, y, activated = list(map(_value, arrays)), _value(node), _value(following)
    x, result = example_of(arrays[0]), example_of(node)
    numbers = given.get("num_groups", 0), given["eps"], given.get("momentum", 0)
    is_usual = (
        x.requires_grad
        and result.requires_grad
        and x.device.type == _DEVICE
        and x.dtype == result.dtype
        and y.is_image
        and all(isinstance(each, int | float) for each in numbers)
        and given["eps"] > 0
        and given.get("training", True) is True
        and None not in (given["weight"], given["bias"])
        and len({each.dtype for each in inputs[1:]}) == 1
    )
    if not is_usual:
        raise InputError("its arguments are unusual")

    normalisation = Normalisation(*numbers, function, tuple(result.stride()))
    forward, backward = normalisation.calls(inputs)
    core = Core(
        name=name_of(node),
        source=(node, normalisation),
        inputs=inputs,
        outputs=[y],
        calls={True: forward},
        gradients={apply(function, "y"): backward},
    )
    plain: dict[str, Any] = {"name": function, "source": following, "outputs": [activated]}
    return core, Pointwise(**plain, inputs=[y], expression=apply(function, "0"), shapes=[y.shape])


def _arguments(node: fx.Node) -> dict[str, Any]:
    target: Any = node.target
    bound = inspect.signature(target).bind(*node.args, **node.kwargs)
    bound.apply_defaults()
    return bound.arguments


def _activation(node: fx.Node) -> str:
    name = name_of(node).removesuffix("_")
    if name == "gelu" and node.kwargs.get("approximate") == "tanh":
        return "gelu_tanh"
    if name not in ACTIVATION_SLOPES:
        raise InputError("no activation follows it")
    return name


def _readers(node: fx.Node) -> Iterator[fx.Node]:
    """Past any dropout that does nothing."""
    for user in node.users:
        given = _arguments(user) if user.target is functional.dropout else {}
        yield from _readers(user) if given and not (given["p"] and given["training"]) else [user]


def _value(node: fx.Node) -> Value:
    tensor = example_of(node)
    is_static = type(tensor) is FakeTensor and all(type(each) is int for each in tensor.shape)
    if not is_static or (dtype := str(tensor.dtype).removeprefix("torch.")) not in ITEM_BYTES:
        raise InputError("no kernel takes such an array")
    return Value(node, tuple(tensor.shape), dtype)
