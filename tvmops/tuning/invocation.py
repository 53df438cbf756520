"""A workload as a user would call it through a framework."""

import functools
import inspect
from typing import Any

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from tvmops.device import Device
from tvmops.frontends import dispatch, functions
from tvmops.frontends.benchmarking import Peer
from tvmops.frontends.call import Array, Arrays, Call, Runner
from tvmops.frontends.describing import describe_call
from tvmops.frontends.framework import Framework
from tvmops.ir import reference
from tvmops.ir.convolution import Convolution
from tvmops.ir.graph import depends_on_format
from tvmops.ir.problem import Opaque
from tvmops.ir.reference.sampling import Example
from tvmops.ops.broadcasting import in_memory_order
from tvmops.ops.fused import fused
from tvmops.ops.operator import Workload
from tvmops.ops.options import changed


def example_for(framework: Framework, workload: Workload, device: Device) -> Example:
    """The right gradients of a user's operator are those of its fallback, in float64."""
    problem, fallback = workload.problem, workload.operator.own_fallback(workload.options)
    if not (workload.is_backward and isinstance(problem, Opaque) and fallback):
        return reference.example(problem)

    def differentiate(*values: NDArray[Any]) -> list[NDArray[Any]]:
        dy, *arrays = (framework.arrays.from_numpy(each, device) for each in values)
        for array in arrays:
            framework.benchmarking.require_gradient(array)
        gradients = framework.benchmarking.training_step(fallback)(dy, *arrays)
        return list(map(framework.arrays.to_numpy, gradients))

    example: Example = problem.training_example(differentiate)
    return example


class Invocation:
    """For a backward workload, the call is a training step: forward, then backward.

    Of an operator that has no function, it gives only the arguments: the kernel's inputs.
    """

    def __init__(
        self, framework: Framework, workload: Workload, device: Device, example: Example
    ) -> None:
        self._framework, self._workload, self._device = framework, workload, device
        self._example, core, options = example, workload.operator, workload.options
        self.operator = fused(core, workload.fusion) if workload.is_fused else core
        inputs = tuple(each.name for each in workload.forward().problem.inputs)
        self._names = self.operator.given(options) if core.has_function else inputs
        self._in_problem = dict(zip(self._names, inputs, strict=True))
        domain = core.domain(workload.shapes, options)
        shapes = core.named_shapes(workload.shapes, options)
        shapes |= {each.name: each.broadcast_shape(domain) for each in workload.fusion.inputs}
        self._shapes, self._has_format = shapes, False
        if not core.is_custom and getattr(options, "channels_last", False):
            self._shapes = {name: in_memory_order(each, options) for name, each in shapes.items()}
            single = framework.arrays.from_numpy(np.ones([1] * len(shapes["x"]), "float32"), device)
            has_strides = framework.arrays.channels_last(single) is not None
            self._has_format = has_strides and _strides_show_the_format(workload)
            options = options if self._has_format else replace(options, layout="NHWC")
        if workload.is_backward:
            result = in_memory_order(core.result_shape(workload.shapes, options), workload.options)
            self._shapes["dy"] = workload.problem.domain if core.is_custom else result
        self._variables = sum(name not in core.constants for name in self._names)

        self.arguments = self.new_arguments()
        self.arrays = self.arguments[-len(self._names) :]
        self.options = tuple(getattr(options, name) for name in core.arguments)

    @functools.cached_property
    def call(self) -> Call:
        return describe_call(self.operator, self.arrays, self.options, None)[1]

    def new_arguments(self) -> Arrays:
        arrays = tuple(map(self._upload, self._names))
        if not self._workload.is_backward:
            return arrays
        for array in arrays[: self._variables]:
            self._framework.benchmarking.require_gradient(array)
        return self._upload("dy"), *arrays

    def ours(self) -> Runner:
        operator, options, names = self.operator, self.options, self._names
        if operator not in functions.BY_OPERATOR:  # a fused one, or one that only hooks ask for
            return self._step(lambda *arrays: dispatch.run(operator, arrays, options))
        function, given = functions.BY_OPERATOR[operator], changed(self.call.options)
        keywords = {name: value for name, value in given.items() if name not in operator.optional}

        def by_name(*arrays: Array) -> Array:
            return function(**dict(zip(names, arrays, strict=False)), **keywords)

        parameters = inspect.signature(function).parameters.values()
        positional = tuple(each.name for each in parameters if each.kind != each.KEYWORD_ONLY)
        if names != positional[: len(names)]:
            return self._step(by_name)
        return self._step(functools.partial(function, **keywords) if keywords else function)

    def native(self) -> Runner:
        return self._step(self._framework.native(self.call))

    def compiled(self) -> Runner:
        """As the framework's compiler generates it, which also chooses what a step saves."""
        return self._step(self._framework.benchmarking.compiled(self._framework.native(self.call)))

    def peers(self) -> dict[str, Peer]:
        own = self._framework.benchmarking.peers(self.call, self._framework.native(self.call))
        return {name: Peer(self._step(run), setting) for name, (run, setting) in own.items()}

    def download(self, returned: Array) -> list[NDArray[Any]]:
        """The example's first outputs, in a kernel's order of elements."""
        are_several = self._workload.is_backward or self._workload.fusion.returns_prologue
        outputs = map(self._framework.arrays.to_numpy, returned if are_several else [returned])
        return [
            np.moveaxis(each, 1, -1) if self._has_format and each.ndim > 1 else each
            for each in outputs
        ]

    def _step(self, function: Runner) -> Runner:
        if not self._workload.is_backward:
            return function
        step, count = self._framework.benchmarking.training_step, self._variables
        if count == len(self._names):
            return step(function)

        def with_constants(dy: Array, *arrays: Array) -> Array:
            return step(lambda *own: function(*own, *arrays[count:]))(dy, *arrays[:count])

        return with_constants

    def _upload(self, name: str) -> Array:
        values = self._example.inputs[self._in_problem.get(name, name)]
        shape = self._shapes.get(name, (values.size,))
        array = self._framework.arrays.from_numpy(values.reshape(shape), self._device)
        is_image = self._has_format and len(shape) > 1
        return self._framework.arrays.channels_last(array) if is_image else array


def _strides_show_the_format(workload: Workload) -> bool:
    """If they cannot, as with images of one pixel, a call would ask for the NCHW workload."""
    is_convolution = isinstance(workload.problem, Convolution)
    return not is_convolution or any(map(depends_on_format, workload.shapes))
