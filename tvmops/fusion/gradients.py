"""A group's backward kernel, for a framework that derives its backward graph after the fusion."""

from collections.abc import Mapping

from tvmops.errors import InputError
from tvmops.ir.expression import Expression, apply
from tvmops.ir.problem import UNFUSED
from tvmops.runtime.routing import KernelCall

#: The framework's own relu takes dy back through this, from the result. What comes out is the
#: residual's gradient, and the core's dy. One kernel for it all would hold a third array.
_WITH_RESIDUAL = apply("relu", apply("+", "y", "t0"))


def with_gradient(
    forward: KernelCall, gradients: Mapping[Expression, KernelCall], inputs: int
) -> tuple[KernelCall, KernelCall]:
    """Both passes, from the fused forward call and the core's `gradients`.

    Their arrays are the inputs, the forward results with what they save, dy, then the gradients.
    """
    fusion, dtype = forward.workload.fusion, forward.workload.dtype
    is_residual = [(each.is_full, each.dtype) for each in fusion.inputs] == [(True, dtype)]
    has_residual = is_residual and fusion.epilogue == _WITH_RESIDUAL
    backward = gradients.get(UNFUSED.epilogue if has_residual else fusion.epilogue)
    if not backward or fusion.prologue != UNFUSED.prologue:
        raise InputError("no kernel has its gradient")
    arrays = dict(forward.arrays)
    saved = [each.name for each in forward.problem.outputs if each.name not in arrays]
    arrays |= {name: position for position, name in enumerate(saved, inputs + 1)}
    dy = inputs + 1 + len(saved)
    results = {f"d{name}": dy + 1 + own for name, own in arrays.items() if own < inputs}
    return forward._replace(arrays=arrays), backward._replace(arrays=arrays | results | {"dy": dy})
