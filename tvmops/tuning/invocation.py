"""A workload as a user would call it through a framework."""

import functools
import inspect
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tvmops import api, frontends
from tvmops.device import Device
from tvmops.frontends.framework import Array, Arrays, Framework, Peer, Runner
from tvmops.ops import OPERATORS
from tvmops.ops.operator import Example
from tvmops.workload import Workload

_NOT_ARGUMENTS = ("backward", "channels_last")


class Invocation:
    """For a backward workload, the call is a training step: forward, then backward."""

    def __init__(
        self, framework: Framework, workload: Workload, device: Device, example: Example
    ) -> None:
        self._framework, self._workload, self._device = framework, workload, device
        self._example, self.operator = example, OPERATORS[workload.operator]
        self._names = self.operator.given(dict(workload.options))
        self._keywords = {
            name: value
            for name, value in workload.options
            if name not in (*_NOT_ARGUMENTS, *self.operator.optional)
        }
        self._shapes = dict(zip(self.operator.required, workload.shapes, strict=True))
        self._has_format = False
        if workload.get("channels_last"):
            self._shapes = {name: (s[0], *s[2:], s[1]) for name, s in self._shapes.items()}
            single = framework.from_numpy(np.ones([1] * len(self._shapes["x"]), "float32"), device)
            self._has_format = framework.channels_last(single) is not None
            self._keywords |= {} if self._has_format else {"layout": "NHWC"}

        self.arguments = self.new_arguments()
        self._function = functools.partial(api.function_of(self.operator), **self._keywords)
        named = dict(zip(self._names, self.arguments[-len(self._names) :], strict=True))
        _, self.arrays, self.options, _ = api.bind(self._function.func, (), named | self._keywords)
        _, self.call = frontends.describe_call(self.operator, self.arrays, self.options, None)

    def new_arguments(self) -> Arrays:
        arrays = tuple(map(self._upload, self._names))
        if not self._workload.is_backward:
            return arrays
        for array in arrays:
            self._framework.require_gradient(array)
        return self._upload("dy"), *arrays

    def ours(self) -> Runner:
        function, names = self._function, self._names

        def by_name(*arrays: Array) -> Array:
            return function(**dict(zip(names, arrays, strict=False)))

        if names != tuple(inspect.signature(function.func).parameters)[: len(names)]:
            return self._step(by_name)
        return self._step(function if self._keywords else function.func)

    def native(self) -> Runner:
        return self._step(self._framework.native(self.call))

    def peers(self) -> dict[str, Peer]:
        own = self._framework.peers(self.call)
        return {name: Peer(self._step(run), setting) for name, (run, setting) in own.items()}

    def download(self, returned: Array) -> list[NDArray[Any]]:
        """The example's first outputs, in a kernel's order of elements."""
        outputs = returned if self._workload.is_backward else [returned]
        first, *others = map(self._framework.to_numpy, outputs)
        return [np.moveaxis(first, 1, -1) if self._has_format else first, *others]

    def _step(self, function: Runner) -> Runner:
        return self._framework.training_step(function) if self._workload.is_backward else function

    def _upload(self, name: str) -> Array:
        values = self._example.inputs[name]
        shape = self._shapes.get("x" if name == "dy" else name, (values.size,))
        array = self._framework.from_numpy(values.reshape(shape), self._device)
        is_image = self._has_format and len(shape) > 1
        return self._framework.channels_last(array) if is_image else array
