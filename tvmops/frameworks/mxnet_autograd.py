"""A forward kernel and its backward pass as one node of MXNet's autograd.

`mx.autograd.Function` ignores `grad_req="add"`, and stops at the first input that needs no
gradient, so this records the node through the C interface.
"""

from __future__ import annotations

import atexit
import ctypes
import functools
import itertools
import logging
from collections.abc import Callable, Mapping, Sequence
from ctypes import CFUNCTYPE, POINTER, c_int, c_void_p
from typing import TYPE_CHECKING, Any

import mxnet as mx

from tvmops.frameworks.framework import Array, Call, Gradients, Runner
from tvmops.frameworks.mxnet_operators import cast

if TYPE_CHECKING:
    from tvmops.runtime.training import Training

_SKIP, _ADD = 0, 3  # of OpReqType; the others overwrite
_ANY_CALLBACK = CFUNCTYPE(c_int)

Backward = Callable[[Array, Sequence[bool]], Sequence[Array]]
#: What each node needs, until MXNet frees it.
_nodes: dict[int, tuple[Call, Backward, object]] = {}
_keys = itertools.count(1)


def differentiable(call: Call, training: Training) -> Runner:
    def run(*arrays: Array) -> Array:
        with mx.autograd.pause(train_mode=mx.autograd.is_training()):
            result, saved = training.forward(arrays)
            # The engine does not know that the node reads these, and calls it after `backward()`
            # has returned. By then the caller may have queued writes to them.
            snapshots = {name: array.as_nd_ndarray().copy() for name, array in saved.items()}
        _record(call, arrays, result, functools.partial(training.backward, snapshots))
        return result

    return run


def by_running_again(call: Call, native: Runner) -> Gradients:
    """MXNet's backward operators can be reached only through a recorded forward one."""

    def gradients(arrays: Mapping[str, Array], needed: Sequence[bool]) -> list[Array]:
        if not arrays["dy"].size:  # which MXNet's operators refuse
            return [arrays[name] * 0 for name in call.names]
        inputs = [arrays[name].detach() for name in call.names]
        for array, is_needed in zip(inputs, needed, strict=True):
            array.attach_grad("write" if is_needed else "null")
        with mx.autograd.record():
            result = native(*inputs)
        result.backward(arrays["dy"])
        return [array.grad for array in inputs]

    return gradients


def _record(call: Call, arrays: Sequence[Array], result: Array, backward: Backward) -> None:
    key = next(_keys)
    contexts = (c_void_p * 2)(key, key)
    callbacks = mx.base.MXCallbackList(2, _CALLBACKS, contexts)
    _nodes[key] = call, backward, callbacks
    handles = mx.base.c_handle_array
    mx.base.check_call(
        mx.base._LIB.MXCustomFunctionRecord(
            len(arrays), handles(arrays), 1, handles([result]), ctypes.byref(callbacks)
        )
    )


def _run_backward(_: int, count: int, handles: Any, requests: Any, __: int, key: int) -> bool:
    try:
        call, backward, _callbacks = _nodes[key]
        dy, *targets = (mx.nd.NDArray(c_void_p(handle)) for handle in handles[: 1 + count])
        # This is another thread, where a size of 0 would otherwise mean an unknown one.
        with mx.util.np_shape(issubclass(call.array_type, mx.np.ndarray)):
            needed = [request != _SKIP for request in requests[:count]]
            for position, gradient in enumerate(backward(dy, needed)):
                if needed[position] and targets[position].size:
                    _deliver(
                        gradient.as_nd_ndarray(), targets[position], requests[position], call.dtype
                    )
    except Exception:  # it cannot cross into C; MXNet raises its own where the result is awaited
        logging.getLogger("tvmops").exception("tvmops: a backward kernel failed")
        return False
    return True


def _deliver(gradient: Array, target: Array, request: int, dtype: str) -> None:
    if request == _ADD and dtype == "bfloat16":  # which MXNet cannot add
        cast(cast(target, "float32") + cast(gradient, "float32"), dtype).copyto(target)
    elif request == _ADD:
        target += gradient
    else:
        gradient.copyto(target)


def _free(key: int) -> bool:
    del _nodes[key]
    return True


@atexit.register
def _finish_backward_passes() -> None:
    """MXNet's own exit handler, which runs later, stops the threads that call the nodes and then
    waits for them."""
    if _nodes:
        mx.nd.waitall()


_BACKWARD = CFUNCTYPE(c_int, c_int, c_int, POINTER(c_void_p), POINTER(c_int), c_int, c_void_p)
_FUNCTIONS = _BACKWARD(_run_backward), CFUNCTYPE(c_int, c_void_p)(_free)
_CALLBACKS = (_ANY_CALLBACK * 2)(*(ctypes.cast(each, _ANY_CALLBACK) for each in _FUNCTIONS))
