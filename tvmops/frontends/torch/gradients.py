"""A kernel's gradients in PyTorch's own operators, which autograd and tracers see through."""

from collections.abc import Sequence

import torch

from tvmops.frontends.framework import Array, Call
from tvmops.frontends.torch import operators


def of_saved(call: Call, names: Sequence[str], dy: Array, *saved: Array) -> tuple[Array, ...]:
    """For a second derivative, a batch of gradients or a tracer. What was not saved is None."""
    named = {name: each for name, each in zip(names, saved, strict=True) if each is not None}
    with torch.autocast(call.kind, enabled=False):  # the forward pass was not cast
        return tuple(by_pytorch(call, named, dy))


def by_pytorch(call: Call, saved: dict[str, Array], dy: Array) -> list[Array]:
    if "y" in saved:  # softmax's kernel saves its result, not its input
        y, (scale,) = saved["y"], call.operator.scalars(call.options)
        return [y * (dy - (y * dy).sum(call.options["axis"], keepdim=True)) * scale]
    is_recording = torch.is_grad_enabled()
    with torch.enable_grad():
        # A view each, because one tensor may be both gamma and beta.
        arrays = [
            saved[name].view_as(saved[name]) if name in saved else dy.new_zeros(shape)
            for name, shape in zip(call.names, call.shapes, strict=True)
        ]
        arrays = [each if each.requires_grad else each.detach().requires_grad_() for each in arrays]
        result = (call.operator.own_fallback(call.options) or operators.native(call))(*arrays)
    return list(torch.autograd.grad(result, arrays, dy, create_graph=is_recording))
