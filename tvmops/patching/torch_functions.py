"""Standing in for PyTorch's functions and methods."""

import functools
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
import wrapt
from torch.jit import _builtins

from tvmops.frameworks import torch_operators, torch_recall
from tvmops.patching import requests, torch_requests
from tvmops.patching.stand_in import StandIn

_C: Any = torch._C
_is_dynamo_compiling = torch.compiler.is_dynamo_compiling
_BOTH = ("torch", "torch.Tensor")
#: The functions of `torch.nn.functional` that are written in Python call these.
_PLACES: dict[str, tuple[Callable[..., requests.Request | str], tuple[str, ...]]] = {
    "matmul": (torch_requests.matmul, _BOTH),
    "__matmul__": (torch_requests.matmul, ("torch.Tensor",)),
    "mm": (torch_requests.mm, _BOTH),
    "addmm": (torch_requests.addmm, _BOTH),
    "bmm": (torch_requests.bmm, _BOTH),
    "linear": (torch_requests.linear, ("torch.nn.functional",)),
    "conv2d": (torch_requests.conv2d, ("torch", "torch.nn.functional")),
    "softmax": (torch_requests.softmax, _BOTH),
    "layer_norm": (torch_requests.layer_norm, ("torch",)),
    "group_norm": (torch_requests.group_norm, ("torch",)),
}


class _Function(StandIn):
    def __init__(self, place: str, translate: Callable[..., requests.Request | str]) -> None:
        super().__init__(place)
        self._translate, self._is_method = translate, place.startswith("torch.Tensor.")
        self._name = place.rpartition(".")[2]
        self._recall: Callable[..., Any] | None = None

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if _is_dynamo_compiling() and self._is_method:  # it knows methods only by their names
            return getattr(args[0], self._name)(*args[1:], **kwargs)
        if _is_dynamo_compiling() or not self.is_active:
            return self.own(*args, **kwargs)
        result = self._recall and self._recall(self, args, kwargs)
        return self._serve(args, kwargs) if result is None else result

    def _serve(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        given = (*args, *kwargs.values())
        if torch.compiler.is_compiling():
            return self.own(*args, **kwargs)
        if _C._has_torch_function(given):
            # A handler compares its function with the attribute. A method looks that up itself.
            if self._is_method:
                return self.own(*args, **kwargs)
            return torch.overrides.handle_torch_function(self, given, *args, **kwargs)
        request = self._request(given, args, kwargs)
        route, result = requests.serve(self.place, request)
        if result is None:
            result = self.own(*args, **kwargs)
        if native := torch_recall.module():
            self._recall = native.recall
            arrays = () if isinstance(request, str) else request.arrays
            if lesson := torch_recall.lesson_of(route, self.own, arrays, result):
                native.learn(self, args, kwargs, lesson)
        return result

    def _request(self, given: Any, args: Any, kwargs: Any) -> requests.Request | str:
        if (
            _C._is_tracing()
            or _C._len_torch_dispatch_stack()
            or _C._are_functorch_transforms_active()
        ):
            return "the call is being traced or transformed"
        for each in given:
            if type(each) not in torch_operators.PLAIN_TYPES and isinstance(each, torch.Tensor):
                return "a tensor is of a subclass with its own operators"
        try:
            request = self._translate(*args, **kwargs)
            if _C._is_any_autocast_enabled() and not isinstance(request, str):
                torch_requests.follow_autocast(request)
        except (AttributeError, RuntimeError, TypeError):  # no tensor, a sparse one, or `out`
            return "its arguments are unusual"
        return request


def install(undoing: ExitStack) -> None:
    for function in _stand_ins():
        function.install(undoing)


@functools.cache
def _stand_ins() -> list[_Function]:
    """They last, because TorchScript knows functions by their addresses."""
    functions = [
        _Function(f"{holder}.{name}", translate)
        for name, (translate, holders) in _PLACES.items()
        for holder in holders
    ]
    for function in functions:
        if operator := _builtins._find_builtin(function.own):
            _builtins._register_builtin(function, operator)
    wrapt.register_post_import_hook(lambda _: _introduce_to_dynamo(functions), "torch._dynamo")
    return functions


def _introduce_to_dynamo(functions: list[_Function]) -> None:
    """Have it take each for PyTorch's own, or a `__torch_function__` would not recognise one."""
    from torch._dynamo.guards import GuardBuilder
    from torch._dynamo.source import AttrSource
    from torch._dynamo.variables.builder import VariableBuilder

    def as_own(builder: Any, function: _Function) -> Any:
        builder.install_guards(GuardBuilder.ID_MATCH)
        return VariableBuilder(builder.tx, AttrSource(builder.source, "own"))(function.own)

    VariableBuilder._id_dispatch().update({id(f): as_own for f in functions if not f._is_method})
