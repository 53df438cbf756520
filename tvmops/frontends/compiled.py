"""Compiled models, whichever framework they belong to. Each has a package `fusing`."""

from __future__ import annotations

import importlib
import sys
from typing import TYPE_CHECKING, Any

from tvmops import frontends
from tvmops.runtime import loading

if TYPE_CHECKING:
    from tvmops.fusion.compilation import Compilation

_GLUON, _BLOCKS = "tvmops.frontends.mxnet.gluon", "tvmops.frontends.mxnet.fusing.blocks"
_TORCH = "tvmops.frontends.torch.fusing.backend"
#: Of a model from `tvmops.compile`.
ATTRIBUTE = "_tvmops_compilation"


def create(model: Any, compilation: Compilation) -> Any:
    if "mxnet" in sys.modules and isinstance(model, sys.modules["mxnet"].gluon.Block):
        frontends.load("mxnet")
        return importlib.import_module(_BLOCKS).compile_block(model, compilation)
    if not (callable(model) and "torch" in sys.modules):
        wanted = "a Gluon block, or a PyTorch module or function"
        raise TypeError(f"compile takes {wanted}, not {type(model).__name__}")
    compiled = importlib.import_module(_TORCH).compile_model(model, compilation)
    vars(compiled)[ATTRIBUTE] = compilation  # a module would hand an attribute on to the original
    return compiled


def compilation_of(model: object) -> Compilation | None:
    own: Compilation | None = getattr(model, "__dict__", {}).get(ATTRIBUTE)
    if own or _TORCH not in sys.modules:
        return own
    shared: Compilation | None = sys.modules[_TORCH].shared_compilation(model)
    return shared


def fuse_everywhere() -> None:
    """From now on, in whatever the program hybridizes or compiles, from the logs alone."""
    import wrapt

    def in_mxnet(_: object) -> None:
        frontends.load("mxnet")
        importlib.import_module(_GLUON).fuse_every_block()

    def in_torch(torch: Any) -> None:
        if inductor := getattr(torch, "_TorchCompileInductorWrapper", None):
            wrapt.wrap_function_wrapper(inductor, "__call__", around_inductor)

    def around_inductor(own: Any, wrapper: Any, arguments: Any, keywords: Any) -> Any:
        try:
            backend = importlib.import_module(_TORCH)
        except (AttributeError, ImportError) as error:
            loading.warn_once(f"tvmops cannot fuse with this version of torch: {error}")
            return own(*arguments, **keywords)
        return backend.in_place_of_inductor(own, wrapper, arguments, keywords)

    wrapt.register_post_import_hook(in_mxnet, "mxnet")
    wrapt.register_post_import_hook(in_torch, "torch")
