"""The custom operator by which a graph calls a kernel, and how Inductor lowers it."""

import hashlib
from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple

import torch
import wrapt
from torch import Tensor, fx
from torch._inductor import graph, ir, lowering
from torch._inductor.virtualized import V
from torch.fx.experimental.symbolic_shapes import statically_known_true

from tvmops.runtime import modes

Format = Literal["contiguous", "channels_last", "as traced"]
Function = Callable[[Sequence[Tensor], Sequence[Any]], Any]


class Callee(NamedTuple):
    """Each function takes the tensors and the sizes, and returns a tensor or a tuple of them."""

    run: Function
    original: Function  # in PyTorch's operators, for fake tensors
    formats: Sequence[Format] = ()  # in which `run` needs each tensor
    result_format: torch.memory_format | None = None  # None is the original's


#: By the key that a graph holds. Inductor's cache may supply the code, but the pass always runs.
CALLEES: dict[str, Callee] = {}


def register(contents: object, mode: modes.Mode, callee: Callable[[], Callee]) -> str:
    """Returns its key. `contents` must spell all that Inductor's cached code depends on."""
    key = f"{hashlib.sha256(repr(contents).encode()).hexdigest()[:16]} in mode {mode.number}"
    if key not in CALLEES:
        CALLEES[key] = callee()
    return key


def channels_last_calls(graph: fx.Graph) -> list[fx.Node]:
    calls = graph.find_nodes(op="call_function", target=FUSED)
    return [each for each in calls if CALLEES[each.args[2]].result_format == torch.channels_last]


def _listed(results: Any) -> list[Tensor]:
    return list(results) if isinstance(results, tuple) else [results]


def _run(tensors: list[Tensor], sizes: list[int], key: str, is_lowered: bool) -> list[Tensor]:
    return _listed(CALLEES[key].run(tensors, sizes))


def _outline(tensors: list[Tensor], sizes: list[Any], key: str, is_lowered: bool) -> list[Tensor]:
    """The graph goes on seeing the original's strides, so Inductor restores any that matter."""
    _, original, _, result_format = CALLEES[key]
    results = _listed(original(tensors, sizes))
    if is_lowered and result_format is not None:
        are_images = [each.ndim == 4 for each in results]
        formats = (result_format if each else torch.contiguous_format for each in are_images)
        return [torch.empty_like(a, memory_format=b) for a, b in zip(results, formats, strict=True)]
    return results


def _constrain(node: fx.Node, *arguments: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
    tensors, sizes, key, _ = arguments
    callee, kernel = CALLEES[key], ir.ExternKernel

    def in_format(tensor: Any, traced: fx.Node, wanted: Format) -> Any:
        if wanted == "as traced":
            order = ir.get_stride_order(traced.meta["val"].stride(), V.graph.sizevars.shape_env)
            return kernel.require_stride_order(tensor, order)
        # An order alone would let gaps through.
        shape = tensor.get_size()
        order = ir.NHWC_STRIDE_ORDER if wanted == "channels_last" else range(len(shape))[::-1]
        strides = ir.FlexibleLayout.stride_ordered(shape, list(order))
        return kernel.require_exact_strides(tensor, strides)

    traced: Any = node.args[0]
    placed = list(map(in_format, tensors, traced, callee.formats)) or tensors
    return (placed, sizes, key, True), {}


def _as_convolutions(find: Callable[[], Any], owner: Any, *_: object) -> Any:
    """Inductor saves images for backward channels-last only round what it knows as convolutions."""
    ours = channels_last_calls(owner.module.graph)
    for node in ours:
        node.target = torch.ops.aten.convolution.default
    preferring = find()
    for node in ours:
        node.target = FUSED
        preferring.update(node.users)
    # A single head would get a stride of 1, for which attention's CUDA kernels refuse to launch.
    for node in owner.module.graph.nodes:
        if "scaled_dot_product" in str(node.target):
            preferring.difference_update(filter(_has_one_channel, node.all_input_nodes))
    return preferring


def _has_one_channel(node: fx.Node) -> bool:
    shape: Any = getattr(node.meta.get("val"), "shape", ())
    return len(shape) == 4 and statically_known_true(shape[1] == 1)


# `torch.library.custom_op` would add microseconds to each call.
_LIBRARY = torch.library.Library("tvmops", "FRAGMENT")
_LIBRARY.define("_fused(Tensor[] tensors, SymInt[] sizes, str key, bool is_lowered) -> Tensor[]")
for _backend in ("CPU", "CUDA"):
    _LIBRARY.impl("_fused", _run, _backend)
torch.library.register_fake("tvmops::_fused", _outline, lib=_LIBRARY)
FUSED = torch.ops.tvmops._fused.default
lowering.make_fallback(FUSED, _constrain, warn=False)
wrapt.wrap_function_wrapper(
    graph, "GraphLowering.find_nodes_prefer_channels_last", _as_convolutions
)
