"""What `tvmops doctor` runs through the user's own framework, in a worker."""

import numpy as np

from tvmops import api, frontends, schedules
from tvmops.device import Device
from tvmops.errors import TvmopsError
from tvmops.frontends.call import Array
from tvmops.frontends.framework import Framework
from tvmops.ir import reference
from tvmops.logs.parsing import parse_workload
from tvmops.schedules.family import Candidate
from tvmops.tuning import framework_benchmark, verify
from tvmops.tuning.invocation import Invocation

_SIDE = 256
_WORKLOADS = [
    "dot 200x136 136x264 {}",
    "conv2d 2x24x9x9 16x24x3x3 {} padding=1 bias activation=relu",
    "softmax 33x1001 {}",
    "groupnorm 2x24x9x9 {} num_groups=4 channels_last activation=silu",
    "layernorm 70x264 {} backward",
]


def kernels(device: Device) -> list[Candidate]:
    """Most of those that `run` needs, so that they can be built side by side."""
    workloads = map(parse_workload, _workloads(_dtype_on(device)))
    problems = (own.problem for each in workloads for own in each.passes())
    return [kernel for each in problems for kernel in schedules.defaults(each, device)[:1]]


def run(framework_name: str, device: Device) -> list[str]:
    """The names of the checks, all of which passed. Kernels run, never the fallback."""
    framework, dtype = frontends.load(framework_name), _dtype_on(device)
    checks = {"operators": _operators, "ordering": _ordering, "slices": _slices, "out=": _in_place}
    if framework.hook:
        checks["the patch"] = _patched
    with api.mode("tuned"):
        for name, check in checks.items():
            try:
                check(framework, device, dtype)
            except TvmopsError as error:
                raise TvmopsError(f"{name}: {error}") from error
    return list(checks)


def _dtype_on(device: Device) -> str:
    return "float16" if device.kind == "cuda" else "float32"


def _workloads(dtype: str) -> set[str]:
    return {"dot 200x136 136x264 float32", *(each.format(dtype) for each in _WORKLOADS)}


def _operators(framework: Framework, device: Device, dtype: str) -> None:
    for text in sorted(_workloads(dtype)):
        workload = parse_workload(text)
        if framework_benchmark.can_call(framework.name, workload, device):
            example = reference.example(workload.problem)
            call = Invocation(framework, workload, device, example)
            verify.check(call.download(call.ours()(*call.arguments)), example)


def _patched(framework: Framework, device: Device, dtype: str) -> None:
    """The framework's own operators, forward and backward."""
    if not (framework.hook and framework.hook.install()):
        raise TvmopsError(framework.hook.failure if framework.hook else "")
    for text in ["dense 200x136 264x136 {} bias", "softmax 33x1001 {} backward"]:
        workload = parse_workload(text.format(dtype))
        example = reference.example(workload.problem)
        call, before = (
            Invocation(framework, workload, device, example),
            framework_benchmark.count_kernel_calls(),
        )
        with api.patch():
            verify.check(call.download(call.native()(*call.arguments)), example)
        if framework_benchmark.count_kernel_calls() == before:
            raise TvmopsError(f"no kernel ran for '{workload}'")


def _ordering(framework: Framework, device: Device, dtype: str) -> None:
    """With no waits, the kernel must follow the writes before it and precede the one after."""
    identity = framework.arrays.from_numpy(np.eye(_SIDE, dtype=dtype), device)
    x = framework.arrays.from_numpy(np.zeros((_SIDE, _SIDE), dtype), device)
    for _ in range(5):
        for _ in range(100):
            x += 1
        result = api.dot(x, identity)
        x[:] = 0
        _expect(framework, result + 1, 101)


def _slices(framework: Framework, device: Device, dtype: str) -> None:
    ones = framework.arrays.from_numpy(np.ones(_SIDE * _SIDE + 1, dtype), device)
    off_alignment = ones[1:].reshape((_SIDE, _SIDE))
    _expect(framework, api.dot(off_alignment, off_alignment), _SIDE)


def _in_place(framework: Framework, device: Device, dtype: str) -> None:
    x, y = (framework.arrays.from_numpy(np.ones((_SIDE, _SIDE), dtype), device) for _ in range(2))
    api.dot(x, x, out=y)
    api.dot(x, x, out=x)
    _expect(framework, api.add(x, y, out=x), 2 * _SIDE)


def _expect(framework: Framework, array: Array, value: int) -> None:
    found = np.unique(framework.arrays.to_numpy(array))
    if found.tolist() != [value]:
        raise TvmopsError(f"expected every element to be {value}, found {found[:4]}")
