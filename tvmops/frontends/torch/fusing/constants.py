"""The values that a graph computes from no input, such as the masks of transformers' models."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch._subclasses.fake_tensor import unset_fake_temporarily
from torch.utils._python_dispatch import TorchDispatchMode

from tvmops.frontends.torch.fusing.dynamo_nodes import may_write, name_of, storages_of


class _NotConstantError(Exception):
    pass


class _Repeatable(TorchDispatchMode):
    """Stops an operator that draws random numbers, or leaves its result uninitialised."""

    def __torch_dispatch__(
        self,
        func: Any,
        types: Sequence[type],
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        is_random = torch.Tag.nondeterministic_seeded in func.tags
        if is_random or "empty" in func.name() or func.namespace != "aten":
            raise _NotConstantError
        return func(*args, **(kwargs or {}))


def evaluator(module: fx.GraphModule) -> Callable[[fx.Node], Tensor | None]:
    """It gives a node's value, or None unless that is the same in every run."""
    writers = [each for each in module.graph.nodes if may_write(each)]
    written = storages_of(each for writer in writers for each in writer.all_input_nodes)

    @functools.cache
    def value_of(node: fx.Node) -> Tensor | None:
        ancestors = _ancestors(node)
        is_pure = all(name_of(each) and not may_write(each) for each in ancestors)
        if not is_pure or written & storages_of(ancestors):
            return None
        interpreter = fx.Interpreter(module)
        try:
            with unset_fake_temporarily(), _Repeatable():  # type: ignore[no-untyped-call]
                for each in sorted(ancestors):
                    interpreter.env[each] = interpreter.run_node(each)
        except (_NotConstantError, RuntimeError):  # such as for a tensor of `vmap`
            return None
        value: Tensor = interpreter.env[node]
        return value

    return value_of


def _ancestors(node: fx.Node) -> set[fx.Node]:
    found, waiting = {node}, [node]
    while waiting:
        new = set(waiting.pop().all_input_nodes) - found
        found |= new
        waiting += new
    return found
