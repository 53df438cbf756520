"""Running the kernel that was chosen for a tvmops function, with its gradient if it needs one."""

from __future__ import annotations

import functools
from dataclasses import replace
from typing import TYPE_CHECKING, NamedTuple

from tvmops.device import Device
from tvmops.frontends.call import Array, Call, Runner
from tvmops.frontends.framework import Framework
from tvmops.frontends.hook import Hook
from tvmops.ir.gemm import Contraction
from tvmops.ops.dense import synonym
from tvmops.ops.operator import Workload
from tvmops.runtime import counters, modes, policy, table
from tvmops.runtime.policy import Caller, Choice
from tvmops.runtime.routing import Router
from tvmops.schedules.family import Candidate

if TYPE_CHECKING:
    from tvmops.runtime.launch import Launch


class Loaded(NamedTuple):
    run: Runner
    native: table.Route | None  # if `run` is only that, which counts by itself
    alignment: int


def for_inference(
    framework: Framework,
    call: Call,
    router: Router,
    kernel: Candidate,
    counter: counters.Counter,
    first: Array,
) -> Loaded:
    assert call.workload
    launch = router.load(kernel, call.problem(call.workload))
    if call.workload.fusion.returns_prologue:
        return _with_prologue(framework, call, launch)
    call = _with_result_shape(call)
    hook = framework.hook
    if hook and launch.has_work and not call.has_out and hook.load():
        return _natively(hook, _forward(hook, call, launch, counter, first, 1), launch.alignment)
    launcher = framework.launcher(call, launch)
    return Loaded(lambda *arrays, out=None: launcher(arrays, out)[0], None, launch.alignment)


def _with_result_shape(call: Call) -> Call:
    """That of a user's operator is known only once its definition has run."""
    assert call.workload
    is_known = not call.operator.is_custom
    return call if is_known else replace(call, result_shape=call.workload.problem.domain)


def _with_prologue(framework: Framework, call: Call, launch: Launch) -> Loaded:
    launcher = framework.launcher(call, launch, results=2)
    return Loaded(lambda *arrays: tuple(launcher(arrays, None)), None, launch.alignment)


def for_training(
    framework: Framework,
    call: Call,
    router: Router,
    kernel: Candidate,
    counter: counters.Counter,
    first: Array,
) -> Loaded | None:
    """`kernel` is that of the workload in training. None if the call had better fall back."""
    assert call.workload
    assert framework.hook
    hook, workload, call = framework.hook, call.workload, _with_result_shape(call)
    if workload.problem.has_work and hook.load():
        if gradient := call.operator.own_gradient(call.options):
            return _with_own_gradient(hook, call, router, kernel, counter, first, gradient)
        if not isinstance(workload.problem, Contraction):
            return _with_backward_kernel(hook, call, router, kernel, counter, first)
        if loaded := _through_the_framework(hook, call, router, kernel):
            return loaded
    if router.may_fall_back:
        return None

    # The framework's own operator records the call, and the kernel then writes over its result.
    forward = policy.partner(workload, router.device, router.caller, router.mode)
    launch = router.load(forward, call.problem(workload))
    launcher, own = framework.launcher(call, launch), table.unpatched(framework.native(call))

    def run(*arrays: Array) -> Array:
        result = own(*arrays)
        with framework.arrays.unrecorded(result) as memory:
            launcher(arrays, memory)
        return result

    return Loaded(run, None, launch.alignment)


def _forward(
    hook: Hook, call: Call, launch: Launch, counter: counters.Counter, first: Array, results: int
) -> table.Route:
    """The outputs after the first `results` go to scratch memory."""
    route, count = table.Route(), len(call.names) + results
    route.add_step(
        launch, [*range(count), *[table.SCRATCH] * len(launch.outputs[results:])], counter
    )
    route.add_result(hook.result_layout(call, first))
    for each in launch.outputs[1:results]:
        route.add_result(hook.layout(each.shape, each.dtype))
    route.set_function(None, helper=hook.helper(call, [each.name for each in launch.outputs]))
    return route


def _with_backward_kernel(
    hook: Hook,
    call: Call,
    router: Router,
    kernel: Candidate,
    counter: counters.Counter,
    first: Array,
) -> Loaded:
    assert call.workload
    workload = call.workload
    partner = policy.partner(workload, router.device, router.caller, router.mode)
    forward = router.load(partner, call.problem(workload))
    launch = router.load(kernel, call.problem(workload.backward()))
    route = _forward(hook, call, forward, counter, first, len(forward.outputs))

    names = [*call.names, *(each.name for each in forward.outputs), "dy"]
    names += [f"d{name}" for name in call.names]
    arrays = [names.index(each.name) for each in (*launch.inputs, *launch.outputs)]
    choice = Choice(kernel, "its forward pass ran tuned")
    backward = table.Route()
    backward.add_step(launch, arrays, router.counter(str(workload.backward()), choice, None))
    layouts = _layouts(hook, call, forward, first)
    for name, layout in zip(call.names, layouts, strict=True):
        if f"d{name}" in (each.name for each in launch.outputs):
            backward.add_result(layout.dense() if call.strides else layout)
    # dy comes in any layout, and so may what a hook on saved tensors has stored and restored.
    result = hook.result_layout(call, first)
    saved = (hook.layout(each.shape, each.dtype) for each in forward.outputs[1:])
    for position, layout in enumerate([*layouts, result, *saved, result]):
        backward.add_copy(position, layout)
    if hook.may_accumulate:
        backward.set_adds(router.load_adds(launch.outputs))
    route.set_backward(backward)
    return _natively(hook, route, max(forward.alignment, launch.alignment))


def _layouts(hook: Hook, call: Call, forward: Launch, first: Array) -> list[table.Layout]:
    """Of the call's arrays."""
    dtypes = (each.dtype for each in forward.inputs)
    layouts = list(map(hook.layout, call.shapes, dtypes))
    if call.strides:
        return [each._replace(strides=own) for each, own in zip(layouts, call.strides, strict=True)]
    return [hook.result_layout(replace(call, result_shape=call.shapes[0]), first), *layouts[1:]]


def _with_own_gradient(
    hook: Hook,
    call: Call,
    router: Router,
    kernel: Candidate,
    counter: counters.Counter,
    first: Array,
    gradient: Runner,
) -> Loaded:
    assert call.workload
    launch = router.load(kernel, call.workload.problem)
    mode = router.mode if router.mode is modes.TUNED else _in_gradients(router.caller)

    def in_mode(*arrays: Array) -> Array:
        with modes.using(mode):
            return gradient(*arrays)

    route, backward = _forward(hook, call, launch, counter, first, 1), table.Route()
    for shape in call.shapes:
        backward.add_result(hook.layout(shape, call.dtype))
    backward.set_function(hook.as_backward(call, in_mode))
    route.set_backward(backward)
    return _natively(hook, route, launch.alignment)


@functools.cache
def _in_gradients(caller: Caller) -> modes.Mode:
    """A step was timed with kernels for the users' operators that its gradient calls."""

    def pick(workload: Workload, device: Device) -> Candidate | None:
        if not workload.operator.is_custom:
            return None
        kernel = policy.partner(workload, device, caller, modes.AUTO)
        return kernel if kernel.family.is_listed else None

    return modes.Mode("auto", pick)


def _through_the_framework(
    hook: Hook, call: Call, router: Router, kernel: Candidate
) -> Loaded | None:
    """A GEMM's gradients are GEMMs, which the framework's autograd asks of the hook."""
    assert call.workload
    bare = call.operator.in_training(call.workload)
    assert bare
    launch = router.load(kernel, bare.problem)
    subjects = dict.fromkeys(filter(None, [bare, synonym(bare)]), call.name)
    name = "auto" if router.may_fall_back else "tuned"
    mode = modes.Mode(name, router.mode.pick, subjects, router.mode.tf32_in_functions)
    recorded = hook.install() and hook.recorded_contraction(call, mode)
    if not recorded:
        return None
    route = table.Route()
    route.set_function(*recorded, helper=mode)  # which lasts as long
    return _natively(hook, route, launch.alignment)


def _natively(hook: Hook, route: table.Route, alignment: int) -> Loaded:
    assert hook.functions
    run = hook.functions.run
    return Loaded(lambda *arrays: run(route.handle, arrays), route, alignment)
