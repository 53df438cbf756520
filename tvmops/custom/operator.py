"""A user's operator. Its kernels have static sizes, and its options are fixed in them."""

import functools
import inspect
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec

from tvmops.custom.functions import UserFunction
from tvmops.errors import InputError
from tvmops.frontends import dispatch
from tvmops.ops import OPERATORS
from tvmops.ops import options as read
from tvmops.ops.operator import MOST_AXES, Definition, Example, Operand, Operator
from tvmops.runtime import cache
from tvmops.workload import Options, Shape, Workload

#: By the type of an option's default.
READERS: dict[type, Callable[[str], Any]] = {
    bool: read.read_switch,
    int: read.read_integer,
    float: read.read_number,
    str: str,
}


class Outline(msgspec.Struct):
    """What only running the definition can tell."""

    result: Shape
    intermediates: tuple[Operand, ...]
    flops: int


@dataclass(frozen=True)
class CustomDefinition(Definition):
    workload: Workload
    fingerprint: str

    def prim_func(self) -> Any:
        from tvmops.custom.compute import prim_func

        return prim_func(operator_of(self.workload), self.workload)


class CustomOperator(Operator):
    is_custom = True
    follows_strides = 0
    function: Callable[..., Any]

    def __init__(
        self,
        name: str,
        required: tuple[str, ...],
        defaults: Mapping[str, Any],
        compute: UserFunction,
        fallback: UserFunction,
    ) -> None:
        self.name, self.required, self.options = name, required, tuple(defaults)
        self.defaults, self.compute, self._fallback = defaults, compute, fallback
        self.readers = {option: READERS[type(value)] for option, value in defaults.items()}
        self.function = self._new_function()

    def __reduce__(self) -> tuple[type, tuple[Any, ...]]:
        return type(self), (self.name, self.required, self.defaults, self.compute, self._fallback)

    @property
    def fingerprint(self) -> str:
        return self.compute.fingerprint

    def own_fallback(self, options: Options) -> Callable[..., Any]:
        return functools.partial(self._fallback.function, **options)

    def workload(self, shapes: tuple[Shape, ...], dtype: str, options: Options) -> Workload:
        values = (
            (name, self._checked(name, options[name])) for name in self.options if name in options
        )
        words = tuple((name, value) for name, value in values if value != self.defaults[name])
        return Workload(self.name, shapes, dtype, words)

    def result_shape(self, shapes: tuple[Shape, ...], options: Options) -> Shape:
        """A call that falls back must not wait for a worker. A kernel's call learns it later."""
        return ()

    def outputs(self, workload: Workload) -> tuple[Operand, ...]:
        return (Operand("y", _outline(self._definition(workload)).result, workload.dtype),)

    def stages(self, workload: Workload) -> tuple[Operand, ...]:
        return _outline(self._definition(workload)).intermediates

    def flops(self, workload: Workload) -> int:
        return _outline(self._definition(workload)).flops

    def extents(self, workload: Workload) -> Shape:
        return tuple(map(math.prod, workload.shapes))

    def example(self, workload: Workload) -> Example:
        from tvmops.custom.example import example

        return example(self, workload)

    def definition(self, workload: Workload) -> CustomDefinition | None:
        has_axes = all(1 <= len(shape) <= MOST_AXES for shape in workload.shapes)
        return self._definition(workload) if has_axes else None

    def static_prim_func(self, workload: Workload) -> Any:
        return self._definition(workload).prim_func()

    def cached_files(self, workload: Workload) -> list[Path]:
        _outline(definition := self._definition(workload))
        return [_outline_path(definition)]

    def _definition(self, workload: Workload) -> CustomDefinition:
        return CustomDefinition(workload, self.fingerprint)

    def _checked(self, name: str, value: Any) -> Any:
        kind = type(self.defaults[name])
        if kind is float:
            return read.finite_number(name, value)
        if kind is int:
            return read.whole_number(name, value)
        if not isinstance(value, kind):
            raise TypeError(f"{name} must be a {kind.__name__}, not {value!r}")
        if kind is str and not (value.isidentifier() and value.islower()):
            raise InputError(f"{name} must be one word in small letters, not {value!r}")
        return value

    def _new_function(self) -> Callable[..., Any]:
        required, defaults = self.required, self.defaults
        kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
        signature = inspect.Signature(
            [inspect.Parameter(name, kind) for name in required]
            + [inspect.Parameter(name, kind, default=value) for name, value in defaults.items()]
        )

        def function(*arrays: Any, **options: Any) -> Any:
            if len(arrays) != len(required) or any(name not in defaults for name in options):
                options = signature.bind(*arrays, **options).arguments
                arrays = tuple(options[name] for name in required)
            values = tuple([options.get(name, value) for name, value in defaults.items()])
            return dispatch.run(self, arrays, values)

        function.__signature__ = signature  # type: ignore[attr-defined]
        return function


def operator_of(workload: Workload) -> CustomOperator:
    operator = OPERATORS[workload.operator]
    assert isinstance(operator, CustomOperator)
    return operator


def _outline_path(definition: CustomDefinition) -> Path:
    return cache.path_for(f"{definition.workload.operator}-outline", definition).with_suffix(".bin")


@functools.lru_cache(1024)
def _outline(definition: CustomDefinition) -> Outline:
    from tvmops.runtime import binaries

    path = _outline_path(definition)
    if not cache.find(path):
        text = binaries.in_builder(_describe_in_worker, definition.workload)
        cache.publish(path, definition.fingerprint, lambda draft: draft.write_bytes(text))
    return msgspec.json.decode(cache.content_of(path), type=Outline)


def _describe_in_worker(workload: Workload) -> bytes:
    from tvmops.runtime import compiler

    compiler.start()
    from tvmops.custom.compute import outline

    return msgspec.json.encode(outline(operator_of(workload), workload))
