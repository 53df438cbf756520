"""From the arguments of a tvmops function to a checked `Call`."""

from collections.abc import Iterable
from typing import Any

from msgspec.structs import replace

from tvmops.errors import InputError
from tvmops.frontends import owner
from tvmops.frontends.call import Array, Arrays, Call
from tvmops.frontends.framework import Framework
from tvmops.ir.elementwise import Elementwise
from tvmops.ir.tensor import spell_shape
from tvmops.ops.fused import FusedOperator
from tvmops.ops.operator import Operator
from tvmops.ops.options import Options


def describe_call(
    operator: Operator, arrays: Arrays, values: tuple[Any, ...], out: Array
) -> tuple[Framework, Call]:
    """Check that the arrays belong together, and say what is asked of them."""
    options = operator.options_type(**dict(zip(operator.arguments, values, strict=True)))
    named = dict(zip(operator.given(options), arrays, strict=True))
    named |= {} if out is None else {"out": out}
    owners = {name: owner(name, array) for name, array in named.items()}
    flavours = [owners[name].arrays.flavour(array) for name, array in named.items()]
    _require_equal("kind of array", TypeError, named, flavours)
    framework = owners[operator.required[0]]
    known = operator, options, type(arrays[0]), out is not None

    described = [found for array in named.values() if (found := framework.arrays.describe(array))]
    if not described:
        return framework, Call(*known)
    _, dtype, kind, index = described[0]
    stored, shared = _read_dtypes(
        operator, options, {name: each.dtype for name, each in zip(named, described, strict=True)}
    )
    dtypes = list(shared.values())
    if (
        len(set(dtypes)) > 1
        and operator.problem_type is not Elementwise
        and framework.casts_operands(kind)
    ):
        dtype = "+".join(dtypes)  # which has no kernels
    else:
        _require_equal("dtype", TypeError, shared, dtypes)
    devices = [f"{each.kind}:{each.device_index}" for each in described]
    _require_equal("device", InputError, named, devices)
    shapes = tuple(each.shape for each in described[: len(arrays)])
    orders = [framework.arrays.order(array) for array in arrays[: operator.follows_strides or 1]]
    order = "channels_last" if "channels_last" in orders else orders[0]
    if order == "channels_last" and not operator.keeps_channels_last(shapes, options):
        order = "other"
    stored = replace(stored, channels_last=True) if order == "channels_last" else stored
    workload = operator.workload(shapes, dtype, stored)
    strides = framework.arrays.element_strides(arrays) if operator.takes_views else ()
    if viewed := strides and operator.viewed(shapes, strides, dtype):
        workload = operator.workload(viewed, dtype, stored)
    result = framework.arrays.result_shape(arrays[0], operator.result_shape(shapes, options))
    if out is not None and described[-1].shape != result:
        given = spell_shape(described[-1].shape)
        raise InputError(f"out is {given}, but the result is {spell_shape(result)}")
    layout = order, strides if viewed else ()
    return framework, Call(*known, workload, shapes, result, dtype, kind, index, *layout)


def _read_dtypes(
    operator: Operator, options: Options, dtypes: dict[str, str]
) -> tuple[Options, dict[str, str]]:
    """The options with what the dtypes say, and the dtypes of the arrays that must share one."""
    own = {}
    if isinstance(operator, FusedOperator):
        own = {each.name: each.dtype for each in operator.fusion.inputs}
        operator = operator.core
    options = operator.with_dtypes(options, dtypes)
    own |= operator.own_dtypes(options)
    for name, dtype in own.items():
        if dtypes[name] != dtype:
            raise TypeError(f"{name} must be {dtype}, not {dtypes[name]}")
    return options, {name: dtype for name, dtype in dtypes.items() if name not in own}


def _require_equal(
    what: str, error: type[Exception], names: Iterable[str], values: list[str]
) -> None:
    if len(set(values)) > 1:
        each = ", ".join(f"{name} is {value}" for name, value in zip(names, values, strict=False))
        raise error(f"the arrays must share one {what}, but {each}")
