"""A forward kernel and its backward pass, for a framework's autograd to call."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Protocol

import tvmops
from tvmops.frameworks.framework import Array, Call, Framework, Gradients, Launcher, Runner
from tvmops.runtime import modes
from tvmops.runtime.launch import Launch
from tvmops.runtime.tallies import Tally


class Training(Protocol):
    def forward(self, arrays: Sequence[Array]) -> tuple[Array, dict[str, Array]]:
        """The result, and the arrays to keep for `backward`."""

    def backward(
        self, saved: dict[str, Array], dy: Array, needed: Sequence[bool]
    ) -> Sequence[Array]:
        """The gradient of each of the call's arrays. One that is not needed may be None."""


class BackwardKernel:
    def __init__(
        self,
        framework: Framework,
        call: Call,
        forward: Launch,
        backward: Launch,
        tally: Tally,
    ) -> None:
        self._framework, self._call, self._tally = framework, call, tally
        self._forward = framework.launcher(call, forward)
        self._backward = framework.launcher(call, backward)
        self._known = [each.name for each in (*forward.inputs, *forward.outputs)]
        self._needed = [each.name for each in backward.inputs]
        self.alignment = max(forward.alignment, backward.alignment)

    def forward(self, arrays: Sequence[Array]) -> tuple[Array, dict[str, Array]]:
        outputs = self._forward(arrays, None)
        named = zip(self._known, (*arrays, *outputs), strict=False)  # workspaces have no name
        return outputs[0], {name: array for name, array in named if name in self._needed}

    def backward(self, saved: dict[str, Array], dy: Array, needed: Sequence[bool]) -> list[Array]:
        named = saved | {"dy": dy}
        self._tally.calls += 1
        inputs = [self._plain(named[name]) for name in self._needed]
        return self._backward(inputs, None)[: len(self._call.names)]

    def _plain(self, array: Array) -> Array:
        """`dy` comes in any layout, and so may what an autograd hook has stored and restored."""
        is_plain = self._framework.are_plain(self._call, (array,), self.alignment)
        return array if is_plain else self._framework.compact(self._call, array)


def with_separate_gradients(
    framework: Framework, call: Call, forward: Launch, mode: modes.Mode
) -> Runner:
    """For an operator without backward kernels. `forward` leaves out the activation."""
    assert call.workload
    workload = call.workload.without("activation")
    bare = replace(call, workload=workload, options={**call.options, "activation": None})

    def by_tvmops(arrays: Mapping[str, Array], needed: Sequence[bool]) -> list[Array]:
        with modes.using(mode):
            return [
                call.operator.gradient(name, workload, arrays, tvmops).reshape(shape)
                if is_needed
                else None
                for name, shape, is_needed in zip(call.names, call.shapes, needed, strict=True)
            ]

    gradients = framework.gradients(bare) or by_tvmops
    training = _SeparateGradients(call.names, framework.launcher(bare, forward), gradients)
    run = framework.differentiable(bare, training)
    if workload == call.workload:
        return run
    activate = framework.activation(call)
    return lambda *arrays: activate(run(*arrays))


@dataclass(frozen=True)
class _SeparateGradients:
    names: tuple[str, ...]
    launcher: Launcher
    gradients: Gradients

    def forward(self, arrays: Sequence[Array]) -> tuple[Array, dict[str, Array]]:
        return self.launcher(arrays, None)[0], dict(zip(self.names, arrays, strict=True))

    def backward(
        self, saved: dict[str, Array], dy: Array, needed: Sequence[bool]
    ) -> Sequence[Array]:
        return self.gradients(saved | {"dy": dy}, needed)
