"""The adapters, each imported when its first array arrives."""

import functools
import importlib
import importlib.util
from collections.abc import Iterable
from typing import Any

from tvmops.errors import InputError
from tvmops.frontends.framework import Array, Arrays, Call, Framework
from tvmops.ops.operator import Operator
from tvmops.workload import spell_shape

NAMES = ("mxnet", "torch", "numpy")

by_type: dict[type, Framework] = {}


def installed() -> list[str]:
    return [name for name in NAMES if importlib.util.find_spec(name)]


@functools.cache
def load(name: str) -> Framework:
    adapter: Framework = importlib.import_module(f"{__name__}.{name}.adapter").ADAPTER
    return adapter


def meet(array: Array) -> Framework:
    """The adapter of a type that `by_type` lacks."""
    return by_type.setdefault(type(array), _owner("the first operand", array))


def describe_call(
    operator: Operator, arrays: Arrays, values: tuple[Any, ...], out: Array
) -> tuple[Framework, Call]:
    """Check that the arrays belong together, and say what is asked of them."""
    options = dict(zip(operator.options, values, strict=True))
    named = dict(zip(operator.given(options), arrays, strict=True))
    named |= {} if out is None else {"out": out}
    owners = {name: _owner(name, array) for name, array in named.items()}
    flavours = [owners[name].flavour(array) for name, array in named.items()]
    _require_equal("kind of array", TypeError, named, flavours)
    framework = owners[operator.required[0]]
    known = operator, options, type(arrays[0]), out is not None
    operator.check(options)

    described = [found for array in named.values() if (found := framework.describe(array))]
    if not described:
        return framework, Call(*known)
    _, dtype, kind, index = described[0]
    dtypes = [each.dtype for each in described]
    if len(set(dtypes)) > 1 and not operator.is_elementwise and framework.casts_operands(kind):
        dtype = "+".join(dtypes)  # which has no kernels
    else:
        _require_equal("dtype", TypeError, named, dtypes)
    devices = [f"{each.kind}:{each.device_index}" for each in described]
    _require_equal("device", InputError, named, devices)
    shapes = tuple(each.shape for each in described[: len(arrays)])
    orders = [framework.order(array) for array in arrays[: operator.follows_strides or 1]]
    order = "channels_last" if "channels_last" in orders else orders[0]
    if order == "channels_last" and not operator.keeps_channels_last(shapes, options):
        order = "other"
    workload = operator.workload(
        shapes, dtype, options | {"channels_last": order == "channels_last"}
    )
    result = framework.result_shape(arrays[0], operator.result_shape(shapes, options))
    if out is not None and described[-1].shape != result:
        given = spell_shape(described[-1].shape)
        raise InputError(f"out is {given}, but the result is {spell_shape(result)}")
    return framework, Call(*known, workload, shapes, result, dtype, kind, index, order)


def _owner(name: str, value: object) -> Framework:
    packages = {base.__module__.partition(".")[0] for base in type(value).__mro__}
    for package in NAMES:
        if package in packages and load(package).flavour(value):
            return load(package)
    raise TypeError(f"{name} must be an MXNet, PyTorch or NumPy array, not {type(value).__name__}")


def _require_equal(
    what: str, error: type[Exception], names: Iterable[str], values: list[str]
) -> None:
    if len(set(values)) > 1:
        each = ", ".join(f"{name} is {value}" for name, value in zip(names, values, strict=True))
        raise error(f"the arrays must share one {what}, but {each}")
