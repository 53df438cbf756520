"""What users type: workloads, workload files and durations."""

import math
import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from tvmops.errors import InputError
from tvmops.ops import OPERATORS
from tvmops.workload import ITEM_BYTES, Workload

MAX_FILE_LINES = 100_000
MAX_FILE_BYTES = 16 << 20
_MAX_WORKLOAD_CHARACTERS = 1000
_MAX_ELEMENTS = 10**50  # of an operand, so that counts of bytes and FLOPs fit a float

_DTYPE_ALIASES = {
    **dict.fromkeys(["fp32", "f32", "float"], "float32"),
    **dict.fromkeys(["fp16", "f16", "half"], "float16"),
    "bf16": "bfloat16",
}
_SHAPE = re.compile(r"[0-9]+(x[0-9]+)*")
_CALLS = re.compile(r"\scalls\b\s*=?\s*(\S*)", re.IGNORECASE)
_DURATION = re.compile(r"([0-9]+(?:\.[0-9]*)?|\.[0-9]+) *(s|sec|m|min|h)?")
_SECONDS_IN = {"s": 1, "m": 60, "h": 3600}


def parse_workload(text: str) -> Workload:
    _require_short(text)
    spaced_shapes = r"(?<=[0-9])\s*[x×*]\s*(?=[0-9])"
    closed_up = re.sub(r"\s*([=,])\s*", r"\1", re.sub(spaced_shapes, "x", text.lower()))
    name, *words = closed_up.split() or [""]
    if name not in OPERATORS:
        known = f"{', '.join(OPERATORS)}, and those of a module that --import names"
        raise InputError(f"unknown operator {name!r}; the operators are {known}")
    operator = OPERATORS[name]
    count = len(operator.required)
    if len(words) <= count:
        needed = f"{count} shapes" if count > 1 else "a shape"
        example = f"{name} {'512x512 ' * count}float16"
        raise InputError(f"{name} needs {needed} and a dtype, as in '{example}'")
    for word in words[:count]:
        if not _SHAPE.fullmatch(word):
            raise InputError(f"{word!r} is not a shape such as 1024x512")
    shapes = tuple(tuple(map(int, word.split("x"))) for word in words[:count])
    if any(math.prod(filter(None, shape)) > _MAX_ELEMENTS for shape in shapes):
        raise InputError(f"too large: a shape has at most {_MAX_ELEMENTS:.0e} elements")
    dtype = _DTYPE_ALIASES.get(words[count], words[count])
    if dtype not in ITEM_BYTES:
        raise InputError(f"unknown dtype {dtype!r}; the dtypes are {', '.join(ITEM_BYTES)}")

    options = {}
    for word in words[count + 1 :]:
        option, _, value = word.partition("=")
        if option not in operator.readers:
            raise InputError(f"{name} has no option {option!r}, only {', '.join(operator.readers)}")
        if option in options:
            raise InputError(f"{option} is given twice")
        try:
            options[option] = operator.readers[option](value.strip("'\""))
        except ValueError as expected:
            raise InputError(f"{option} must be {expected}, not {value!r}") from None
    operator.check(options)
    workload = operator.workload(shapes, dtype, options)
    _require_short(str(workload))  # or its records could not be read back
    return workload


def parse_arguments(arguments: Sequence[str]) -> Counter[Workload]:
    """Workloads on a command line, quoted or not: each begins at an operator's name."""
    groups: list[list[str]] = []
    for argument in arguments:
        if not groups or " " in argument or argument.lower() in OPERATORS:
            groups.append([])
        groups[-1].append(argument)
    return sum((_parse_counted(" ".join(group)) for group in groups), Counter())


def read_workloads(path: Path) -> Counter[Workload]:
    """Each with its number of calls."""
    try:
        with path.open("rb") as file:
            content = file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from error
    if len(content) > MAX_FILE_BYTES or len(lines := content.splitlines()) > MAX_FILE_LINES:
        limit = f"{MAX_FILE_LINES:,} lines and {MAX_FILE_BYTES >> 20} MiB"
        raise InputError(f"{path} is too large: a workload file has at most {limit}")
    workloads: Counter[Workload] = Counter()
    for number, line in enumerate(lines, start=1):
        try:
            if text := line.decode("utf-8-sig").partition("#")[0].strip():
                workloads.update(_parse_counted(text))
        except UnicodeDecodeError:
            advice = "not UTF-8 text; save the file as UTF-8"
            raise InputError(f"{path}, line {number}: {advice}") from None
        except InputError as error:
            raise InputError(f"{path}, line {number}: {error}") from None
    if not workloads:
        raise InputError(f"{path} holds no workload")
    return workloads


def _require_short(text: str) -> None:
    if len(text) > _MAX_WORKLOAD_CHARACTERS:
        raise InputError(f"a workload has at most {_MAX_WORKLOAD_CHARACTERS:,} characters")


def _parse_counted(text: str) -> Counter[Workload]:
    calls = found[1] if (found := _CALLS.search(text)) else "1"
    _require_short(calls)
    if not re.fullmatch("[0-9]{1,18}", calls) or not int(calls):
        raise InputError(f"calls must be a whole number above 0, not {calls!r}")
    return Counter({parse_workload(_CALLS.sub("", text, count=1)): int(calls)})


def parse_duration(text: str) -> float:
    found = _DURATION.fullmatch(text.strip().lower())
    seconds = float(found[1]) * _SECONDS_IN[(found[2] or "s")[0]] if found else 0
    if not 0 < seconds < 1e6:
        raise InputError(f"{text!r} is not a duration such as 90s, 5m or 1h")
    return seconds
