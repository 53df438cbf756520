"""Operators that users define, with `@tvmops.operator`."""

import functools
import inspect
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from tvmops import worker
from tvmops.custom.functions import UserFunction
from tvmops.custom.operator import CustomOperator
from tvmops.errors import InputError
from tvmops.frontends import dispatch
from tvmops.ops import OPERATORS

#: Words that workloads, or the functions that take an operator's arguments, already use.
_RESERVED = ("backward", "budget", "calls", "channels_last", "function", "out")
_MOST_ARRAYS = 8
#: Our operators from before users could define theirs. A later one gives way to a user's.
_TAKEN = (
    "dot",
    "batch_dot",
    "dense",
    "addmm",
    "conv2d",
    "softmax",
    "layernorm",
    "groupnorm",
    "add",
    "mul",
    "copy",
    "sum",
)


def define(
    compute: Callable[..., Any], fallback: Callable[..., Any], gradient: Callable[..., Any] | None
) -> Callable[..., Any]:
    """Make the operator known, in place of an earlier one of its name, and return its function."""
    name, parameters = compute.__name__, inspect.signature(compute).parameters.values()
    _require_word(name, "an operator's name")
    if name in _TAKEN:
        raise InputError(f"{name} is one of tvmops's own operators; choose another name")
    arrays, fields = [], []
    for each in parameters:
        if each.name in _RESERVED or (gradient and each.name == "dy"):
            raise InputError(f"{name} cannot have a parameter named {each.name}")
        if each.kind is each.POSITIONAL_OR_KEYWORD and each.default is each.empty:
            arrays.append(each.name)
        elif type(each.default) in (bool, int, float, str):
            option = _require_word(each.name, "an option's name")
            fields.append((option, type(each.default), each.default))
        else:
            kinds = "an array, or an option whose default is a bool, int, float or str"
            raise InputError(f"{name}'s parameter {each.name} must be {kinds}")
    if not 1 <= len(arrays) <= _MOST_ARRAYS:
        raise InputError(f"{name} must take from 1 to {_MOST_ARRAYS} arrays, not {len(arrays)}")
    functions = map(UserFunction, filter(None, (compute, fallback, gradient)))
    operator = CustomOperator(name, _module_of(compute), tuple(arrays), tuple(fields), *functions)
    register(operator)
    return functools.wraps(compute)(operator.function)


def register(operator: CustomOperator) -> None:
    OPERATORS[operator.name] = operator
    worker.initialisers[operator.name] = functools.partial(register, operator)
    dispatch.forget()  # its records were passed over until now


def _module_of(compute: Callable[..., Any]) -> str:
    """A file's path holds in any folder, but a package's module may have relative imports."""
    scope = getattr(inspect.unwrap(compute), "__globals__", {})
    name, file = scope.get("__name__", "__main__"), scope.get("__file__")
    if name in ("__main__", "__mp_main__") or not file:
        return "__main__"
    return str(name if scope.get("__package__") else Path(file).absolute())


def _require_word(name: str, what: str) -> str:
    if not re.fullmatch("[a-z_][a-z0-9_]*", name):
        raise InputError(f"{what} must be of small letters, digits and _, unlike {name!r}")
    return name
