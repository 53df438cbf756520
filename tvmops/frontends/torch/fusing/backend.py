"""The backend of torch.compile: Inductor, with the fusion pass before it."""

import contextlib
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import fx
from torch._functorch import config as aot_config
from torch._inductor import compile_fx, config, decomposition
from torch._subclasses.fake_tensor import unset_fake_temporarily

from tvmops import frontends
from tvmops.frontends.torch.fusing import (
    attention,
    cores,
    importing,
    inductor,
    max_pool,
    rewriting,
    strides,
    training,
)
from tvmops.frontends.torch.fusing.custom_op import channels_last_calls
from tvmops.frontends.torch.hook import stashed_mode
from tvmops.fusion.compilation import Compilation
from tvmops.fusion.groups import Group
from tvmops.ir.convolution import Convolution
from tvmops.runtime import counters, modes, table

_Inductor: Any = torch._TorchCompileInductorWrapper
_Graph = Callable[[list[Any]], Any]


class Backend:
    __name__ = "tvmops"

    def __init__(self, compilation: Compilation) -> None:
        self.compilation = compilation
        self._has_cuda_graphs = False

    def __call__(
        self,
        module: fx.GraphModule,
        inputs: Sequence[Any],
        mode: str | None = None,
        options: Mapping[str, Any] | None = None,
    ) -> Any:
        """`mode` and `options` are Inductor's."""
        return self.compile(module, inputs, _Inductor(mode, options, None).config)

    def compile(
        self, module: fx.GraphModule, inputs: Sequence[Any], patches: dict[str, Any]
    ) -> Any:
        hook, mode = frontends.load("torch").hook, modes.current()
        self._has_cuda_graphs |= patches.get("triton.cudagraphs", config.triton.cudagraphs)
        if mode is modes.FALLBACK or not (hook and hook.install()):
            return compile_fx.compile_fx(module, inputs, config_patches=patches)
        attention.rewrite(module)
        with unset_fake_temporarily():
            training.rewrite(module, self.compilation, mode)
        decompositions = dict(decomposition.select_decomp_table())
        trains = torch.is_grad_enabled() and any(
            getattr(each, "requires_grad", False) for each in [*inputs, *module.parameters()]
        )
        kept = {each: decompositions.pop(each) for each in ([] if trains else cores.NORMALISATIONS)}
        max_pool.keep_whole(decompositions)
        inner = functools.partial(self._compile_graph, mode, kept)
        # A hit in that cache would skip the pass, whose result depends on the logs.
        with aot_config.patch(enable_autograd_cache=False, enable_remote_autograd_cache=False):
            return compile_fx.compile_fx(module, inputs, inner, patches, decompositions)

    def reset(self) -> None:
        if self._has_cuda_graphs:
            _Inductor("reduce-overhead", None, None).reset()

    def _compile_graph(
        self,
        mode: modes.Mode,
        kept: Mapping[Any, Callable[..., Any]],
        module: fx.GraphModule,
        inputs: Sequence[Any],
        **options: Any,
    ) -> Any:
        """A forward or a backward graph, of ATen's operators."""
        if options.get("is_backward") and _calls_of(module, cores.CONVOLUTION_BACKWARD):
            strides.follow_saved_images(module, inputs)
        groups: list[Group] = []
        with unset_fake_temporarily():
            for device in _devices(module):
                graph = importing.import_graph(module.graph, device)
                groups += self.compilation.plan(graph, inductor.target(device), mode).groups
        has_images = _has_images(groups) or bool(channels_last_calls(module.graph))
        missed = self.compilation.take_missed()
        ours = [each for each in groups if not rewriting.is_left_to_the_hook(each)]
        rewriting.rewrite(module.graph, ours, mode)
        max_pool.rewrite(module.graph)
        rewriting.decompose(module, kept)
        options.pop("get_decomp_fn", None)  # its own table holds again, and only that can be cached
        # Inductor would pick the format by the convolutions that are left to it.
        with config.patch({"force_layout_optimization": True} if has_images else {}):
            compiled: Any = compile_fx.compile_fx_inner(module, inputs, **options)
        if len(ours) < len(groups):
            compiled.current_callable = _with_the_hook(compiled.current_callable, mode)
        if missed:
            compiled.current_callable = _counting(compiled.current_callable, missed)
        if options.get("is_backward"):
            compiled.current_callable = _in_the_callers_mode(compiled.current_callable)
        return compiled


def _devices(module: fx.GraphModule) -> list[torch.device]:
    """Those on which a kernel could serve something."""
    targets = [
        *cores.LOWERINGS,
        *cores.ATTENTIONS,
        cores.CONVOLUTION_BACKWARD,
        torch.ops.aten.mean.dim,
    ]
    calls = (node for each in targets for node in _calls_of(module, each))
    found = dict.fromkeys(cores.tensors_of(node)[0].meta["val"].device for node in calls)
    return [each for each in found if each.type in ("cpu", "cuda")]


def _calls_of(module: fx.GraphModule, target: Any) -> list[fx.Node]:
    return list(module.graph.find_nodes(op="call_function", target=target))


def _has_images(groups: Sequence[Group]) -> bool:
    problems = (each.call.workload.problem for each in groups if each.channels_last)
    return any(isinstance(each, Convolution) for each in problems)


def _counting(run: _Graph, missed: list[counters.Counter]) -> _Graph:
    def counted(inputs: list[Any]) -> Any:
        for each in missed:
            each.calls += 1
        return run(inputs)

    return counted


def _in_the_callers_mode(run: _Graph) -> _Graph:
    """A GPU's backward pass runs on a thread of autograd's."""

    def in_mode(inputs: list[Any]) -> Any:
        mode = stashed_mode()
        with modes.using(mode) if mode else contextlib.nullcontext():
            return run(inputs)

    return in_mode


def _with_the_hook(run: _Graph, mode: modes.Mode) -> _Graph:
    def served(inputs: list[Any]) -> Any:
        own = modes.FALLBACK if modes.thread.mode is modes.FALLBACK else mode
        with table.served_in(own.number):
            return run(inputs)

    return served


#: What `backend="tvmops"` names.
FROM_LOGS = Backend(Compilation())


def compile_model(model: Callable[..., Any], compilation: Compilation) -> Any:
    return torch.compile(model, backend=Backend(compilation))


def shared_compilation(model: object) -> Compilation | None:
    is_function = hasattr(model, "_torchdynamo_orig_callable")
    is_compiled = is_function or isinstance(model, torch._dynamo.OptimizedModule)
    return FROM_LOGS.compilation if is_compiled else None


def in_place_of_inductor(
    own: Callable[..., Any], wrapper: Any, arguments: Any, keywords: Any
) -> Any:
    """Not of its subclass that compiles ahead of time, whose code must run without tvmops."""
    if type(wrapper) is not _Inductor:
        return own(*arguments, **keywords)
    (module, inputs), patches = arguments, keywords.get("config_patches") or {}
    return FROM_LOGS.compile(module, inputs, wrapper.config | patches)
