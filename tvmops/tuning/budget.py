"""A tuning budget as users type it."""

import math
import numbers
import re

from tvmops.errors import InputError

_DURATION = re.compile(r"([0-9]+(?:\.[0-9]*)?|\.[0-9]+) *(s|sec|m|min|h)?")
_SECONDS_IN = {"s": 1, "m": 60, "h": 3600}


def seconds_in(budget: object, may_be_zero: bool = False) -> float:
    """A number of seconds, or a duration as on the command line."""
    if isinstance(budget, str):
        return parse_duration(budget)
    if isinstance(budget, numbers.Real) and (
        0 < float(budget) < math.inf or (may_be_zero and budget == 0)
    ):
        return float(budget)
    wanted = "a positive number of seconds" + ", 0," * may_be_zero
    raise InputError(f"budget must be {wanted} or a duration such as '5m', not {budget!r}")


def parse_duration(text: str) -> float:
    found = _DURATION.fullmatch(text.strip().lower())
    seconds = float(found[1]) * _SECONDS_IN[(found[2] or "s")[0]] if found else 0
    if not 0 < seconds < 1e6:
        raise InputError(f"the budget {text!r} is not a duration such as 90s, 5m or 1h")
    return seconds
