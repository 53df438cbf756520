"""The operators of a graph that have kernels, through the hook's own lowerings."""

import contextlib
from collections.abc import Callable, Sequence

from tvmops.errors import InputError, TvmopsError
from tvmops.frontends.hook import Declined
from tvmops.frontends.mxnet import builds, lowering
from tvmops.frontends.mxnet.fusing.symbols import Operation, Type
from tvmops.frontends.mxnet.lowering.contractions import IN_ONEDNN
from tvmops.frontends.mxnet.lowering.replacement import Signature
from tvmops.fusion.groups import Core
from tvmops.ir.expression import Expression, apply
from tvmops.ir.functions import ACTIVATION_SLOPES
from tvmops.ir.graph import Node, Value
from tvmops.ops import batchnorm
from tvmops.ops.conv2d import CONV2D
from tvmops.ops.groupnorm import GROUPNORM
from tvmops.runtime.routing import KernelCall
from tvmops.runtime.table import as_word

REPLACEMENTS = {each.forward: each for each in lowering.OPERATORS}


def _convolution(operation: Operation) -> list[int]:
    layout = {"NCHW": 0, "NHWC": 1}.get(operation.get("layout", "NCHW"), -1)
    defaults = {"stride": (1, 1), "pad": (0, 0), "dilate": (1, 1)}
    pairs = [size for name, default in defaults.items() for size in operation.get(name, default)]
    is_2d = len(operation.get("kernel")) == 2
    return [
        operation.get("no_bias", 0),
        operation.get("num_group", 1),
        layout if is_2d else -1,
        *pairs,
    ]


def _softmax(operation: Operation) -> list[int]:
    flags = (bool(operation.get(name)) for name in ("use_length", "dtype"))
    return [operation.get("axis", -1), *flags, as_word(operation.get("temperature", 1))]


def _batch_norm(operation: Operation) -> list[int]:
    defaults = {"axis": 1, "fix_gamma": True, "use_global_stats": False, "cudnn_off": False}
    numbers = operation.get("eps", 1e-3), operation.get("momentum", 0.9)
    return [*(operation.get(*each) for each in defaults.items()), *map(as_word, numbers)]


#: Each reads from a node's attributes what its namesake in native/operators.h puts in a key.
_PARAMETERS: dict[str, Callable[[Operation], list[int]]] = {
    "": lambda operation: [],
    "dot": lambda operation: [operation.get(f"transpose_{each}", 0) for each in "ab"],
    "fully_connected": lambda operation: [operation.get("no_bias", 0)],
    "convolution": _convolution,
    "softmax": _softmax,
    "layer_norm": lambda each: [each.get("axis", -1), as_word(each.get("eps", 1e-5))],
    "group_norm": lambda each: [each.get("num_groups", 1), as_word(each.get("eps", 1e-5))],
    "batch_norm": _batch_norm,
}


def kernel_calls(
    operation: Operation, inputs: Sequence[Type], on_gpu: bool, is_training: bool, is_backward: bool
) -> list[KernelCall]:
    """Those that the hook would make of it."""
    replacement = REPLACEMENTS.get(operation.op)
    if not replacement or replacement.parameters not in _PARAMETERS:
        return []
    is_mixed = len({each.dtype for each in inputs}) > 1 and not replacement.has_mixed_dtypes
    if is_mixed or (is_backward and not replacement.backward):
        return []
    shapes = tuple(each.shape for each in inputs[: replacement.shapes])
    with contextlib.suppress(Declined, InputError, TvmopsError):
        parameters = _PARAMETERS[replacement.parameters](operation)
        parameters += [is_training] * replacement.follows_training
        lowered = replacement.lower(
            Signature(is_backward, on_gpu, inputs[0].dtype, shapes), *parameters
        )
        return [each for own in lowered.groups for each in own if not each.workload.why_untunable]
    return []


def in_both_formats(call: KernelCall, x: Value) -> dict[bool, KernelCall]:
    """As `Core` holds them, for inference."""
    workload, operator = call.workload, call.workload.operator
    if operator is GROUPNORM and builds.GAMMA_IS_PER_GROUP:
        return {}
    call = call._replace(variant=None)  # which is for the statistics that training saves
    if operator not in (CONV2D, GROUPNORM) or not x.is_image or workload.options.channels_last:
        return {False: call}
    return {False: call, True: call._replace(workload=workload.with_options(channels_last=True))}


def batch_norm(plain: Node, passes: Sequence[KernelCall], in_onednn: bool) -> Core | None:
    """In training. With `fix_gamma` a kernel may write to gamma, which a graph must only read."""
    if len(passes) != 2 or any(each.dtype != "float32" for each in plain.inputs[1:]):
        return None
    forward, backward = passes
    if forward.workload.options.inference or not forward.workload.options.gamma:
        return None
    forward = forward._replace(obstacle=IN_ONEDNN * in_onednn)
    gradients: dict[Expression, KernelCall] = {"y": backward}
    for name in ACTIVATION_SLOPES:
        variant = batchnorm.through_activation(backward.problem, name)
        gradients[apply(name, "y")] = backward._replace(variant=variant)
    return Core(**vars(plain), calls={False: forward}, gradients=gradients)
