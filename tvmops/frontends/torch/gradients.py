"""A kernel's gradients in PyTorch's own operators, which autograd and tracers see through."""

from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

import torch

from tvmops.frontends.call import Array, Call
from tvmops.frontends.torch import operators
from tvmops.ir.reduction import Reduction


def of_saved(call: Call, names: Sequence[str], dy: Array, *saved: Array) -> tuple[Array, ...]:
    """For a second derivative, a batch of gradients or a tracer. What was not saved is None."""
    named = {name: each for name, each in zip(names, saved, strict=True) if each is not None}
    with torch.autocast(call.kind, enabled=False):  # the forward pass was not cast
        found = zip(call.names, by_pytorch(call, named, dy), strict=True)
        return tuple(
            torch.zeros_like(named[name]) if each is None else each for name, each in found
        )


def by_pytorch(call: Call, saved: dict[str, Array], dy: Array) -> list[Array]:
    """An array that is one of the operator's constants gets None."""
    if call.names[0] not in saved:  # the kernel saves only its result
        return [_by_formula(call, {"y": saved["y"], "dy": dy})]
    own = call.operator.own_dtypes(call.workload.options) if call.workload else {}
    dtypes = dict.fromkeys(call.names, call.dtype) | own
    is_recording = torch.is_grad_enabled()
    with torch.enable_grad():
        # A view each, because one tensor may be both gamma and beta.
        arrays = [
            saved[name].view_as(saved[name])
            if name in saved
            else dy.new_zeros(shape, dtype=getattr(torch, dtypes[name]))
            for name, shape in zip(call.names, call.shapes, strict=True)
        ]
        count = sum(name not in call.operator.constants for name in call.names)
        wanted, constants = arrays[:count], arrays[count:]
        wanted = [each if each.requires_grad else each.detach().requires_grad_() for each in wanted]
        run = call.operator.own_fallback(call.options) or operators.native(call)
        result = run(*wanted, *constants)
    found = torch.autograd.grad(result, wanted, dy, create_graph=is_recording)
    return [*found, *[None] * len(constants)]


def _by_formula(call: Call, at: dict[str, Array]) -> Array:
    assert call.workload
    problem = call.workload.backward().called_with(call.options)
    assert isinstance(problem, Reduction)
    m: Any = SimpleNamespace(exp=torch.exp, scalar=problem.scalars[0])
    state = tuple(each.sum(call.options.axis, keepdim=True) for each in problem.formula.term(m, at))
    return problem.formula.result(m, at, problem.formula.summary(m, state))
