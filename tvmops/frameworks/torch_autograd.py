"""A forward kernel and its backward pass as one node of PyTorch's autograd."""

from __future__ import annotations

import functools
import itertools
from typing import TYPE_CHECKING, Any

import torch

from tvmops import frameworks
from tvmops.frameworks.framework import Array, Call, Runner

if TYPE_CHECKING:
    from tvmops.runtime.training import Training


def differentiable(call: Call, training: Training) -> Runner:
    return functools.partial(_Kernels.apply, call, training)


class _Kernels(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: Call, training: Training, *arrays: Array) -> Array:
        result, saved = training.forward(arrays)
        needed = list(itertools.compress(call.names, ctx.needs_input_grad[2:]))
        saved = {
            name: each for name, each in saved.items() if not call.operator.spares(name, needed)
        }
        ctx.call, ctx.training = call, training
        ctx.save_for_backward(*saved.values())
        ctx.names = tuple(saved)
        return result

    @staticmethod
    def backward(ctx: Any, dy: Array) -> tuple[Array, ...]:
        if torch.is_autocast_enabled(ctx.call.kind):  # the forward pass was not cast
            with torch.autocast(ctx.call.kind, enabled=False):
                return _Kernels.backward(ctx, dy)
        saved = dict(zip(ctx.names, ctx.saved_tensors, strict=True))
        # A second derivative, a batch of gradients and a tracer must all see through this step.
        is_traced = torch._C._len_torch_dispatch_stack()
        if torch.is_grad_enabled() or not torch._C._has_storage(dy) or is_traced:
            return None, None, *by_pytorch(ctx.call, saved, dy)
        return None, None, *ctx.training.backward(saved, dy, ctx.needs_input_grad[2:])


def by_pytorch(call: Call, saved: dict[str, Array], dy: Array) -> list[Array]:
    """The gradients of the call's arrays, in operators that autograd and tracers see through."""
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
        result = frameworks.load("torch").native(call)(*arrays)
    return list(torch.autograd.grad(result, arrays, dy, create_graph=is_recording))
