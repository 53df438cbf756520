"""Both passes of an activated normalisation, as calls of the custom operator."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tvmops.errors import InputError
from tvmops.frontends.torch import operators, tensors
from tvmops.frontends.torch.fusing import inductor
from tvmops.frontends.torch.fusing.custom_op import FUSED, Callee, Format, Function, register
from tvmops.frontends.torch.fusing.routed import Routed
from tvmops.fusion.choosing import Target
from tvmops.fusion.planning import Decision
from tvmops.ir.graph import Value, depends_on_format
from tvmops.ir.reduction import Reduction
from tvmops.ir.tensor import Shape
from tvmops.ops import batchnorm
from tvmops.ops.batchnorm import BATCHNORM, RUNNING, BatchNormOptions, Convention
from tvmops.ops.groupnorm import GROUPNORM, GroupNormOptions
from tvmops.runtime import modes, table
from tvmops.runtime.routing import KernelCall

#: PyTorch's names for the forward pass's arrays, and the kernels'.
ARRAYS = {"input": "x", "weight": "gamma", "bias": "beta"} | {name: name for name in RUNNING}

_aten: Any = torch.ops.aten


class Normalisation(NamedTuple):
    groups: int  # or 0 for a batch norm
    eps: float
    momentum: float
    activation: str
    strides: Shape  # of its result, as the rest of the graph was traced

    def calls(self, inputs: Sequence[Value]) -> tuple[KernelCall, KernelCall]:
        """The forward one is still without the activation."""
        x, gamma, _, *running = inputs
        is_mixed = gamma.dtype != x.dtype and (bool(self.groups) or gamma.dtype != "float32")
        if is_mixed or not depends_on_format(x.shape):
            raise InputError("its arguments are unusual")
        arrays = dict(zip(ARRAYS.values(), range(len(inputs)), strict=False))
        if self.groups:
            options: Any = GroupNormOptions(self.groups, eps=self.eps, channels_last=True)
            forward = GROUPNORM.workload((x.shape,), x.dtype, options)
            backward = forward.backward().with_options(activation=self.activation)
            problems: Any = forward.problem, backward.problem
            variants: list[Reduction] = [each.saving("rstd", "float32") for each in problems]
        else:
            options = BatchNormOptions(eps=self.eps, momentum=self.momentum, channels_last=True)
            forward = BATCHNORM.workload((x.shape,), x.dtype, options)
            backward, convention = forward.backward(), Convention(gamma.dtype)
            updating = convention._replace(update="unbiased" if running else None)
            plain = batchnorm.by_convention(backward, convention)
            variants = [
                batchnorm.by_convention(forward, updating),
                batchnorm.through_activation(plain, self.activation),
            ]
        return (
            KernelCall(forward, arrays, options, variants[0]),
            KernelCall(backward, {}, options, variants[1]),
        )

    def forward(self, x: Tensor, *vectors: Tensor) -> tuple[Tensor, ...]:
        """In PyTorch's operators: y, the mean, rstd, and any new running statistics."""
        wide, (gamma, beta, *running) = x.float().contiguous(), (each.float() for each in vectors)
        if self.groups:
            sizes = *x.shape[:2], x.shape[2] * x.shape[3], self.groups
            y, *others = _aten.native_group_norm(wide, gamma, beta, *sizes, self.eps)
        else:
            norm = (
                _aten._native_batch_norm_legit_functional
                if running
                else _aten._native_batch_norm_legit
            )
            y, *others = norm(wide, gamma, beta, *running, True, self.momentum, self.eps)
        y = operators.FUNCTIONS[self.activation](y).to(x.dtype)
        return y, *others[:2], *(each.to(vectors[-1].dtype) for each in others[2:])

    def backward(self, dy: Tensor, x: Tensor, gamma: Tensor, beta: Tensor, *_: Tensor) -> Any:
        return torch.func.vjp(lambda *arrays: self.forward(*arrays)[0], x, gamma, beta)[1](dy)

    def outline_forward(self, arrays: Sequence[Tensor], _: Any) -> tuple[Tensor, ...]:
        x, _, _, *running = arrays
        shape = (len(x), self.groups) if self.groups else x.shape[1:2]
        saved = (x.new_empty(shape, dtype=torch.float32) for _ in range(2))
        return x.new_empty_strided(x.shape, self.strides), *saved, *map(torch.empty_like, running)


def differentiable(
    normalisation: Normalisation, decision: Decision, device: torch.device, mode: modes.Mode
) -> Callable[..., Tensor]:
    """A function of the group's inputs."""
    assert decision.backward
    forward, backward = decision.call, decision.backward.call
    inputs = list(ARRAYS.values())[: len(decision.group.inputs)]
    saved = [each.name for each in forward.problem.outputs[1:3]]

    def key_of(call: KernelCall, names: Sequence[str], original: Any, outline: Function) -> str:
        formats: list[Format] = [
            "channels_last" if name in ("x", "dy") else "contiguous" for name in names
        ]
        names = [*names, *(each.name for each in call.problem.outputs)]
        call = call._replace(arrays={name: place for place, name in enumerate(names)})
        run = _Pass(call, inductor.target(device), mode, original, outline).run
        callee = Callee(run, outline, formats, torch.channels_last)
        return register((normalisation, call.problem, device), mode, lambda: callee)

    keys = (
        key_of(forward, inputs, normalisation.forward, normalisation.outline_forward),
        key_of(backward, ["dy", *inputs[:3], *saved], normalisation.backward, _outline_backward),
    )

    def normalise(x: Tensor, gamma: Tensor, beta: Tensor, *running: Tensor) -> Tensor:
        step: Any = _Step
        y, *updated = step.apply(*keys, x, gamma, beta, *running)
        for old, new in zip(running, updated, strict=True):
            old.copy_(new)
        result: Tensor = y
        return result

    return normalise


def _outline_backward(arrays: Sequence[Tensor], _: Any) -> tuple[Tensor, ...]:
    return tuple(map(torch.empty_like, arrays[1:4]))


class _Step(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, key: str, backward_key: str, *arrays: Tensor) -> tuple[Tensor, ...]:
        y, mean, rstd, *updated = FUSED(list(arrays), [], key, False)
        context.key = backward_key
        context.save_for_backward(*arrays[:3], mean, rstd)
        context.mark_non_differentiable(*updated)
        return y, *updated

    @staticmethod
    def backward(context: Any, *dy: Tensor) -> tuple[Tensor | None, ...]:
        gradients = FUSED([dy[0], *context.saved_tensors], [], context.key, False)
        return None, None, *gradients, *[None] * len(dy[1:])


class _Pass(Routed):
    def __init__(
        self, call: KernelCall, target: Target, mode: modes.Mode, original: Any, outline: Function
    ) -> None:
        super().__init__(mode)
        self._call, self._target, self._original, self._outline = call, target, original, outline

    def _route(self, arrays: Sequence[Tensor], sizes: Sequence[int]) -> table.Route:
        route = table.Route()
        route.set_function(self._run_unfused, table.BYPASS)
        self._add_call(route, self._target, *self._target.decide(self._call, self.mode))
        stand_ins = [torch.empty_like(each, device="meta") for each in arrays]
        for each in self._outline(stand_ins, sizes):
            dtype = str(each.dtype).removeprefix("torch.")
            route.add_result(tensors.layout_of(tuple(each.shape), dtype, is_channels_last=True))
        return route

    def _run_unfused(self, *arrays: Tensor) -> tuple[Tensor, ...]:
        image, *vectors = self._original(*arrays)
        return image.contiguous(memory_format=torch.channels_last), *vectors
