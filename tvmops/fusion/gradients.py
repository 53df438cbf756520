"""A group's backward kernel, for a framework that derives its backward graph after the fusion."""

from tvmops.errors import InputError
from tvmops.ir.expression import apply
from tvmops.ir.problem import UNFUSED, Fusion, Input
from tvmops.runtime.routing import KernelCall

_RELU, _RELU_OF_SUM = apply("relu", "y"), apply("relu", apply("+", "y", "t0"))
#: In a prologue, x is the gradient of the result.
_THROUGH_RELU = apply("*", "x", apply("if_greater", "result", 0.0, 1.0, 0.0))


def with_gradient(
    forward: KernelCall, core: KernelCall, inputs: int
) -> tuple[KernelCall, KernelCall]:
    """Both passes, from the fused forward call and the core's backward one.

    Their arrays are the inputs, the forward results with what they save, dy, then the gradients.
    """
    arrays = dict(forward.arrays)
    saved = [each.name for each in forward.problem.outputs if each.name not in arrays]
    arrays |= {name: position for position, name in enumerate(saved, inputs + 1)}
    dy = inputs + 1 + len(saved)
    gradients = {f"d{name}": dy + 1 + own for name, own in arrays.items() if own < inputs}
    backward = core._replace(arrays=arrays | gradients | {"dy": dy})
    if forward.workload.is_fused:
        gate = _gate(forward.workload.fusion, forward.workload.dtype, len(core.problem.domain))
        aliases = {"result": arrays["y"], "prologue": gradients.get("dt0", dy)}
        backward = core._replace(
            arrays={**backward.arrays, **aliases}, variant=core.problem.fused(gate)
        )
    return forward._replace(arrays=arrays), backward


def _gate(fusion: Fusion, dtype: str, axes: int) -> Fusion:
    """A relu's slope shows in its result. What passes it is also the gradient of a residual."""
    is_like_result = all(each.is_full and each.dtype == dtype for each in fusion.inputs)
    is_relu = fusion.prologue == UNFUSED.prologue and fusion.epilogue in (_RELU, _RELU_OF_SUM)
    if not (is_relu and is_like_result):
        raise InputError("no kernel has its gradient")
    result = Input("result", dtype, (True,) * axes)
    return Fusion(_THROUGH_RELU, inputs=(result,), returns_prologue=bool(fusion.inputs))
