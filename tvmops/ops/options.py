"""Operators' options: their types, their words in a workload's text, and checks of their values."""

import functools
import math
import numbers
import operator
import re
from collections.abc import Callable, Iterator
from typing import Any, Literal

import msgspec

from tvmops.errors import InputError
from tvmops.ir.functions import ACTIVATION_SLOPES
from tvmops.ir.tensor import Shape, spell_shape

Axes = int | tuple[int, ...] | None
Sizes = tuple[int, ...] | None
Pair = int | tuple[int, int]  # down an image, then across it
ImageLayout = Literal["NCHW", "NHWC"]

#: The options that no caller passes.
READ_FROM_ARRAYS = (
    *("channels_last", "float32_parameters", "label_dtype"),
    *("mask_shape", "mask_dtype", "backward"),
)

_INTEGER = "[-+]?[0-9]{1,18}"


class Options(msgspec.Struct, frozen=True):
    """An operator's subclass has a field with a default for each, in the order of their words.

    An optional array has one too, for whether it is given. All but `READ_FROM_ARRAYS` are a call's
    arguments. `__post_init__` raises for a value that no operands could make right.
    """


def words_of(options: Options) -> Iterator[str]:
    """Of those that differ from their defaults."""
    for name, value in changed(options).items():
        if isinstance(value, bool):
            yield name if value else f"{name}=none"
        else:
            yield f"{name}={','.join(map(str, value)) if isinstance(value, tuple) else value}"


def changed(options: Options) -> dict[str, Any]:
    values = msgspec.structs.astuple(options)
    fields = zip(options.__struct_fields__, values, options.__struct_defaults__, strict=True)
    return {name: value for name, value, default in fields if value != default}


@functools.cache
def readers_of(options_type: type[Options]) -> dict[str, Callable[[str], Any]]:
    """Each raises a ValueError that says what the text must be."""
    return {each.name: READERS[each.type] for each in msgspec.structs.fields(options_type)}


def _read_switch(text: str) -> bool:
    if text not in ("", "true", "false", "1", "0", "none"):
        raise ValueError("true or false")
    return text in ("", "true", "1")


def _read_integer(text: str) -> int:
    if not re.fullmatch(_INTEGER, text):
        raise ValueError("a whole number")
    return int(text)


def _read_axes(text: str) -> tuple[int, ...] | None:
    if text == "none":
        return None
    axes = text.strip("()[]").removesuffix(",").split(",")
    if not all(re.fullmatch(_INTEGER, axis) for axis in axes):
        raise ValueError("an axis, or axes such as 0,1")
    return tuple(map(int, axes))


def _read_sizes(text: str) -> tuple[int, ...]:
    sizes = re.split("[,x]", text.strip("()[]"))
    if not all(re.fullmatch("[0-9]{1,18}", size) for size in sizes):
        raise ValueError("a shape such as 8x1x1x512")
    return tuple(map(int, sizes))


def _read_pair(text: str) -> int | tuple[int, ...]:
    values = re.split("[,x]", text.strip("()[]"))
    if len(values) > 2 or not all(re.fullmatch(_INTEGER, value) for value in values):
        raise ValueError("a whole number, or two such as 2,1")
    return tuple(map(int, values)) if len(values) == 2 else int(values[0])


def _read_number(text: str) -> float:
    try:
        return float(text)
    except ValueError:
        raise ValueError("a number") from None


def _read_word(text: str) -> str | None:
    return None if text == "none" else text


READERS: dict[object, Callable[[str], Any]] = {
    **dict.fromkeys([bool, bool | None], _read_switch),
    **dict.fromkeys([int, int | None], _read_integer),
    **dict.fromkeys([float, float | None], _read_number),
    str: str,
    str | None: _read_word,
    Axes: _read_axes,
    Sizes: _read_sizes,
    Pair: _read_pair,
    ImageLayout: str.upper,
}


def whole_number(name: str, value: object) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"{name} must be a whole number, not {value!r}")
    return operator.index(value)


def finite_number(name: str, value: object) -> float:
    if type(value).__name__ == "ndarray" and not getattr(value, "ndim", 1):
        value = value[()]  # type: ignore[index]  # what torch.compile makes of NumPy's numbers
    if not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be a number, not {type(value).__name__}")
    if not math.isfinite(value):
        raise InputError(f"{name} must be finite, not {value}")
    return float(value)


def check_layout(layout: object) -> None:
    if layout not in ("NCHW", "NHWC"):
        raise InputError(f"layout must be NCHW or NHWC, not {layout!r}")


def check_activation(name: object) -> None:
    if name is not None and name not in list(ACTIVATION_SLOPES):
        known = ", ".join(ACTIVATION_SLOPES)
        raise InputError(f"unknown activation {name!r}; the activations are {known}")


def axis_of(shape: Shape, axis: object) -> int:
    """Counted from the first."""
    number = whole_number("axis", axis)
    if not -len(shape) <= number < len(shape):
        raise InputError(f"x is {spell_shape(shape)}, so it has no axis {number}")
    return number % len(shape)
