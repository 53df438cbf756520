"""Reading options from a workload's text, and checking those of a call."""

import math
import numbers
import operator
import re

from tvmops.errors import InputError
from tvmops.workload import Options, Shape, spell_shape

_INTEGER = "[-+]?[0-9]{1,18}"


def read_switch(text: str) -> bool:
    if text not in ("", "true", "false", "1", "0", "none"):
        raise ValueError("true or false")
    return text in ("", "true", "1")


def read_integer(text: str) -> int:
    if not re.fullmatch(_INTEGER, text):
        raise ValueError("a whole number")
    return int(text)


def read_axes(text: str) -> tuple[int, ...] | None:
    if text == "none":
        return None
    axes = text.strip("()[]").removesuffix(",").split(",")
    if not all(re.fullmatch(_INTEGER, axis) for axis in axes):
        raise ValueError("an axis, or axes such as 0,1")
    return tuple(map(int, axes))


def read_pair(text: str) -> int | tuple[int, ...]:
    values = re.split("[,x]", text.strip("()[]"))
    if len(values) > 2 or not all(re.fullmatch(_INTEGER, value) for value in values):
        raise ValueError("a whole number, or two such as 2,1")
    return tuple(map(int, values)) if len(values) == 2 else int(values[0])


def read_number(text: str) -> float:
    try:
        return float(text)
    except ValueError:
        raise ValueError("a number") from None


def read_word(text: str) -> str | None:
    return None if text == "none" else text


def switches(options: Options, *names: str) -> tuple[tuple[str, bool], ...]:
    """Those of these options that are on, as a workload holds them."""
    return tuple((name, True) for name in names if options.get(name))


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


def check_layout(options: Options) -> None:
    if options.get("layout", "NCHW") not in ("NCHW", "NHWC"):
        raise InputError(f"layout must be NCHW or NHWC, not {options['layout']!r}")


def axis_of(shape: Shape, axis: object) -> int:
    """Counted from the first."""
    number = whole_number("axis", axis)
    if not -len(shape) <= number < len(shape):
        raise InputError(f"x is {spell_shape(shape)}, so it has no axis {number}")
    return number % len(shape)
