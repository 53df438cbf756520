"""The operators of an FX graph that have kernels, through the hook's own lowerings."""

import contextlib
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import fx

from tvmops.errors import InputError, TvmopsError
from tvmops.frontends.hook import Declined
from tvmops.frontends.torch.lowering import (
    attention,
    contractions,
    convolutions,
    cuda_attention,
    reductions,
)
from tvmops.frontends.torch.tensors import Tensor, layout_of
from tvmops.ir.tensor import Shape, contiguous_strides
from tvmops.runtime.routing import KernelCall, Lowered

_aten: Any = torch.ops.aten


class Lowering(NamedTuple):
    lower: Callable[..., Lowered]
    #: If not, the graph is made to hand it contiguous or channels-last arrays.
    reads_strides: bool = False
    takes_images: bool = False


def _convolution(*arguments: Any) -> Lowered:
    settings: Any = 0, 0, torch.backends.cudnn.enabled, 1  # as `convolution` hands them on
    return convolutions.forward(*arguments, *settings)


#: Inductor would decompose these, before fusion could see them.
NORMALISATIONS = {
    _aten.native_layer_norm.default: Lowering(reductions.layer_norm),
    _aten.native_group_norm.default: Lowering(reductions.group_norm, takes_images=True),
}
LOWERINGS = NORMALISATIONS | {
    _aten.mm.default: Lowering(contractions.mm, reads_strides=True),
    _aten.bmm.default: Lowering(contractions.bmm, reads_strides=True),
    _aten.addmm.default: Lowering(contractions.addmm, reads_strides=True),
    _aten.convolution.default: Lowering(_convolution, takes_images=True),
}
CONVOLUTION_BACKWARD = _aten.convolution_backward.default
#: Those of `scaled_dot_product_attention`.
ATTENTIONS = {
    getattr(_aten, name).default: lower
    for name, lower in (attention.OPERATORS | cuda_attention.OPERATORS).items()
}


def hint(value: Any) -> Any:
    """A symbol's value in the call that is being compiled, or None. Reading it adds no guard."""
    return value.node.hint if isinstance(value, torch.SymInt) else value


def hints(sizes: Sequence[Any]) -> Shape:
    return tuple(map(hint, sizes))


def tensors_of(node: fx.Node) -> list[fx.Node]:
    """In the order of its arguments, with any repeats."""
    given = (each for each in _arguments(node) if isinstance(each, fx.Node))
    return [each for each in given if isinstance(each.meta.get("val"), torch.Tensor)]


def calls(node: fx.Node, device: torch.device, has_last_image: bool) -> dict[bool, KernelCall]:
    """As `Core` holds them. Empty if no kernel takes the node."""
    lowering, found = LOWERINGS[node.target], {}
    formats = [False]
    if lowering.takes_images and tensors_of(node)[0].meta["val"].ndim == 4:
        formats = [True] if has_last_image else [False, True]
    for is_last in formats:
        with contextlib.suppress(Declined, InputError, TvmopsError):
            arguments = _described(node, device, None if lowering.reads_strides else is_last)
            lowered = lowering.lower(*arguments)
            ((call,),) = lowered.groups
            if not (lowered.copies or call.workload.why_untunable):
                # A normalisation's variant is for the statistics, which nothing here reads.
                found[is_last] = call if lowering.reads_strides else call._replace(variant=None)
    return found


def gradient_call(
    node: fx.Node, result: int, device: torch.device, is_last: bool
) -> KernelCall | None:
    """For that result of a convolution's backward pass."""
    arguments = _described(node, device, is_last)
    arguments[-1] = tuple(position == result for position in range(3))
    with contextlib.suppress(Declined, InputError, TvmopsError):
        ((call,),) = convolutions.backward(*arguments).groups
        return None if call.workload.why_untunable else call
    return None


def attention_call(node: fx.Node, device: torch.device) -> KernelCall | None:
    with contextlib.suppress(Declined, InputError, TvmopsError):
        ((call,),) = ATTENTIONS[node.target](*_described(node, device, None)).groups
        return None if call.workload.why_untunable else call
    return None


def _arguments(node: fx.Node) -> list[Any]:
    others = node.target._schema.arguments[len(node.args) :]  # type: ignore[union-attr]
    return [*node.args, *(node.kwargs.get(each.name, each.default_value) for each in others)]


def _described(node: fx.Node, device: torch.device, is_last: bool | None) -> list[Any]:
    """With its tensors in that format, or with None in the strides that they have."""
    positions, gpu = itertools.count(), device.index if device.type == "cuda" else -1

    def described(argument: Any) -> Any:
        value = argument.meta["val"] if isinstance(argument, fx.Node) else argument
        if isinstance(value, list | tuple):
            return tuple(map(described, value))
        if not isinstance(value, torch.Tensor):
            if not isinstance(hint(value), int | float | None):
                raise Declined("an argument is no number")
            return hint(value)
        shape, dtype = hints(value.shape), str(value.dtype).removeprefix("torch.")
        is_image = bool(is_last) and len(shape) == 4
        strides = layout_of(shape, dtype, is_image).strides or contiguous_strides(shape)
        strides = hints(value.stride()) if is_last is None else strides
        return Tensor(next(positions), dtype, gpu, is_image, shape, strides, shape)

    return list(map(described, _arguments(node)))
