"""Workloads and workload files as users type them."""

import math
import re
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from tvmops.errors import InputError
from tvmops.ir.expression import names_in
from tvmops.ir.problem import UNFUSED, Fusion, Input
from tvmops.ir.tensor import ITEM_BYTES, Shape
from tvmops.ops import OPERATORS, expression_text
from tvmops.ops.fused import fused
from tvmops.ops.operator import Operator, Shapes, Workload
from tvmops.ops.options import READERS, Options, readers_of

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
_SPACED_SHAPE = re.compile(r"(?<=[0-9])\s*[x×*]\s*(?=[0-9])")
_EXPRESSION = re.compile(r"\s(prologue|epilogue)=(\S*)")
_CALLS = re.compile(r"\scalls\b\s*=?\s*(\S*)", re.IGNORECASE)


def parse_workload(text: str, operators: Mapping[str, Operator] = OPERATORS) -> Workload:
    _require_short(text)
    closed_up = re.sub(r"\s*([=,])\s*", r"\1", text.lower())
    name, *_ = closed_up.split() or [""]
    if name not in operators:
        known = f"{', '.join(operators)}, and those of a module that --import names"
        raise InputError(f"unknown operator {name!r}; the operators are {known}")
    operator = operators[name]
    count, words = len(operator.required), _split(closed_up)[1:]
    if len(words) <= count:
        needed = f"{count} shapes" if count > 1 else "a shape"
        example = f"{name} {'512x512 ' * count}float16"
        raise InputError(f"{name} needs {needed} and a dtype, as in '{example}'")
    if _SHAPE.fullmatch(words[count]):
        advice = f"if you have an operator of your own named {name}, name its module with --import"
        raise InputError(f"{name} takes {count} shape(s) and then a dtype; {advice}")
    shapes, dtype = tuple(map(_read_shape, words[:count])), _read_dtype(words[count])

    values: dict[str, str] = {}
    for option, _, value in (word.partition("=") for word in words[count + 1 :]):
        if option in values:
            raise InputError(f"{option} is given twice")
        values[option] = value.strip("'\"")
    is_ours = not operator.is_custom  # a user's options may have any names
    if is_ours and operator.has_function:
        operator, input_shapes = _take_fusion(operator, values, dtype)
        shapes += input_shapes
    for option in (each for each in values if is_ours and each.endswith("_dtype")):
        values[option] = _DTYPE_ALIASES.get(values[option], values[option])
    tf32 = is_ours and _read("tf32", values.pop("tf32", "none"), READERS[bool])
    workload = operator.workload(shapes, dtype, _read_options(operator, values))
    workload = workload.in_tf32() if tf32 else workload
    _require_short(str(workload))  # or its records could not be read back
    return workload


def _split(text: str) -> list[str]:
    """Into words. An expression may have spaces, and in one `2*3` is no shape."""
    if _EXPRESSION.search(text):
        text = re.sub(r"\s*([-+*/(])\s*|\s+(?=\))", r"\1", text)
    expressions = [f"{name}={value}" for name, value in _EXPRESSION.findall(text)]
    return [*_SPACED_SHAPE.sub("x", _EXPRESSION.sub("", text)).split(), *expressions]


def _read_shape(word: str) -> Shape:
    if not _SHAPE.fullmatch(word):
        raise InputError(f"{word!r} is not a shape such as 1024x512")
    shape = tuple(map(int, word.split("x")))
    if math.prod(filter(None, shape)) > _MAX_ELEMENTS:
        raise InputError(f"too large: a shape has at most {_MAX_ELEMENTS:.0e} elements")
    return shape


def _read_dtype(word: str) -> str:
    dtype = _DTYPE_ALIASES.get(word, word)
    if dtype == "tf32":
        raise InputError("tf32 is a word after the dtype, as in 'float32 tf32'")
    if dtype not in ITEM_BYTES:
        raise InputError(f"unknown dtype {dtype!r}; the dtypes are {', '.join(ITEM_BYTES)}")
    return dtype


def _read_options(operator: Operator, values: Mapping[str, str]) -> Options:
    readers = readers_of(operator.options_type)
    if strangers := [option for option in values if option not in readers]:
        raise InputError(
            f"{operator.name} has no option {strangers[0]!r}, only {', '.join(readers)}"
        )
    read = {option: _read(option, value, readers[option]) for option, value in values.items()}
    return operator.options_type(**read)


def _read(option: str, value: str, reader: Callable[[str], Any]) -> Any:
    try:
        return reader(value)
    except ValueError as expected:
        raise InputError(f"{option} must be {expected}, not {value!r}") from None


def _take_fusion(operator: Operator, values: dict[str, str], dtype: str) -> tuple[Operator, Shapes]:
    """The operator with the fusion that the values name, which are removed, and its inputs."""
    if not values.keys() & Fusion._fields:
        return operator, ()
    prologue = expression_text.read(values.pop("prologue", "x"))
    epilogue = expression_text.read(values.pop("epilogue", "y"))
    returns = _read("returns_prologue", values.pop("returns_prologue", "none"), READERS[bool])
    inputs, shapes = [], []
    for name in (each for each in names_in(prologue, epilogue) if each not in ("x", "y")):
        if name in readers_of(operator.options_type):
            raise InputError(f"{name} is an option of {operator.name}; give the array another name")
        if not values.get(name):
            raise InputError(
                f"the array {name} needs a shape, as in {name}=1024 or {name}=1024:float32"
            )
        shape, _, own_dtype = values.pop(name).partition(":")
        shapes.append(_read_shape(shape))
        inputs.append(Input(name, _read_dtype(own_dtype or dtype), ()))
    fusion = Fusion(prologue, epilogue, tuple(inputs), returns)
    return (operator if fusion == UNFUSED else fused(operator, fusion)), tuple(shapes)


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
