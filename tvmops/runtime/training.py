"""A forward kernel and its backward one, for a framework's autograd to call."""

from collections.abc import Sequence

from tvmops.frameworks.framework import Array, Call, Framework
from tvmops.runtime.launch import Launch


class Training:
    def __init__(
        self,
        framework: Framework,
        call: Call,
        forward: Launch,
        backward: Launch,
        counter: dict[str, int],
    ) -> None:
        self._framework, self._call, self._counter = framework, call, counter
        self._forward = framework.launcher(call, forward)
        self._backward = framework.launcher(call, backward)
        self._known = [each.name for each in (*forward.inputs, *forward.outputs)]
        self._needed = [each.name for each in backward.inputs]
        self.alignment = max(forward.alignment, backward.alignment)

    def forward(self, arrays: Sequence[Array]) -> tuple[Array, dict[str, Array]]:
        """The result, and the arrays to keep for `backward`."""
        outputs = self._forward(arrays, None)
        named = zip(self._known, (*arrays, *outputs), strict=False)  # workspaces have no name
        return outputs[0], {name: array for name, array in named if name in self._needed}

    def backward(self, saved: dict[str, Array], dy: Array) -> list[Array]:
        """The gradient of each of the call's arrays."""
        named = saved | {"dy": dy}
        self._counter["tuned"] += 1
        inputs = [self._plain(named[name]) for name in self._needed]
        return self._backward(inputs, None)[: len(self._call.names)]

    def _plain(self, array: Array) -> Array:
        """`dy` comes in any layout, and so may what an autograd hook has stored and restored."""
        is_plain = self._framework.are_plain(self._call, (array,), self.alignment)
        return array if is_plain else self._framework.compact(self._call, array)
