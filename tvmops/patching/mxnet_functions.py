"""Standing in for MXNet's functions, which its Gluon layers and its arrays' methods call."""

import contextlib
import functools
import inspect
from contextlib import ExitStack
from typing import Any

import mxnet as mx

from tvmops.frameworks import mxnet_operators
from tvmops.patching import gluon, mxnet_requests, requests, stand_in
from tvmops.patching.mxnet_requests import OPERATORS, Translator

#: MXNet has each function in several modules. No version has all of these.
_LEGACY = ("mxnet.ndarray", "mxnet.ndarray.op")
_EXTENSIONS = ("mxnet.numpy_extension", "mxnet.ndarray.numpy_extension")
_NUMPY = ("mxnet.numpy", "mxnet.numpy.multiarray", "mxnet.numpy._op", "mxnet.ndarray.numpy")
_SYNONYMS = {"a": "lhs", "b": "rhs", "x": "data"}


class _Function(stand_in.StandIn):
    def __init__(self, place: str, translator: Translator, kind: type) -> None:
        super().__init__(place)
        self._translator, self._kind = translator, kind
        named = [
            parameter
            for parameter in inspect.signature(self.own).parameters.values()
            if parameter.kind is parameter.POSITIONAL_OR_KEYWORD
        ]
        self._names = [_SYNONYMS.get(each.name, each.name) for each in named]
        unset = None, mx.base._Null, inspect.Parameter.empty
        # These differ between the twins of an operator, and between versions.
        self._defaults = {each.name: each.default for each in named if each.default not in unset}

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if mxnet_operators.thread.is_unpatched or not self.is_active:
            return self.own(*args, **kwargs)
        if not mxnet_operators.is_tracing():
            _, result = requests.serve(self.place, self._request(args, kwargs))
            if result is not None:
                return result
        return mxnet_operators.unpatched(self.own, *args, **kwargs)

    def _request(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> requests.Request | str:
        given = dict(zip(self._names, args, strict=False))
        for name, value in kwargs.items():
            given[_SYNONYMS.get(name, name)] = value
        if len(given) < len(args) + len(kwargs):
            return "its arguments are unusual"
        return mxnet_requests.translate(self._translator, self._defaults | given, self._kind)


def install(undoing: ExitStack) -> None:
    functions = undoing.enter_context(ExitStack())
    _install_functions(functions)
    gluon.install(undoing)
    load = mx.library.load

    @functools.wraps(load)
    def load_and_patch_again(*args: Any, **kwargs: Any) -> Any:
        """Loading an extension writes every function of mx.nd anew."""
        functions.close()
        try:
            return load(*args, **kwargs)
        finally:
            _install_functions(functions)

    stand_in.replace("mxnet.library.load", load_and_patch_again, undoing)


def _install_functions(undoing: ExitStack) -> None:
    for operator, (translator, twin) in OPERATORS.items():
        if operator.startswith("_"):
            places = [(f"{module}.{twin}", mx.np.ndarray) for module in _NUMPY]
        else:
            places = [(f"{module}.{operator}", mx.nd.NDArray) for module in _LEGACY]
            places += [(f"{module}.{twin}", mx.np.ndarray) for module in _EXTENSIONS]
        for place, kind in places:
            with contextlib.suppress(AttributeError):
                _Function(place, translator, kind).install(undoing)
