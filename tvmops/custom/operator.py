"""A user's operator. Its options are fixed in its kernels."""

import functools
import inspect
import uuid
from collections.abc import Callable
from typing import Any

import msgspec
from msgspec.structs import asdict, replace

from tvmops.custom import gradients
from tvmops.custom.functions import UserFunction
from tvmops.custom.problem import UserProblem
from tvmops.errors import InputError
from tvmops.frontends import dispatch, functions
from tvmops.ir.tensor import MOST_AXES, Shape
from tvmops.ops.operator import Operator, Shapes
from tvmops.ops.options import Options, finite_number, whole_number

#: Each option's name, type and default.
Fields = tuple[tuple[str, type, Any], ...]

_BACKWARD = "backward", bool, False


class CustomOperator(Operator):
    is_custom = True
    problem_type = UserProblem
    follows_strides = 0

    def __init__(
        self,
        name: str,
        module: str,
        required: tuple[str, ...],
        fields: Fields,
        compute: UserFunction,
        fallback: UserFunction,
        gradient: UserFunction | None = None,
    ) -> None:
        self.name, self.module, self.required, self._fields = name, module, required, fields
        self.options_type = _options_type((*fields, _BACKWARD) if gradient else fields)
        self._compute, self._fallback, self._gradient = compute, fallback, gradient
        self._defaults = {option: default for option, _, default in fields}
        self.arguments = tuple(self._defaults)
        self.function = functions.of(self)(self._new_function())

    @property
    def fingerprint(self) -> str:
        """Not before it is needed: the definition may use names that come later in its module."""
        return self._compute.fingerprint

    def __reduce__(self) -> tuple[Any, ...]:
        """By value the first time, and as that same operator from then on."""
        functions = self._compute, self._fallback, self._gradient
        signature = self.name, self.module, self.required, self._fields
        return _arrived, (self._identity, *signature, *functions)

    def own_fallback(self, options: Options) -> Callable[..., Any]:
        return functools.partial(self._fallback.function, **self._own(options))

    def own_gradient(self, options: Options) -> Callable[..., tuple[Any, ...]] | None:
        if not self._gradient:
            return None
        function = functools.partial(self._gradient.function, **self._own(options))
        return functools.partial(gradients.checked, self.name, self.required, function)

    def canonical(self, shapes: Shapes, options: Options) -> tuple[Shapes, Options]:
        values = {name: self._checked(name, value) for name, value in self._own(options).items()}
        return shapes, replace(options, **values)

    def result_shape(self, shapes: Shapes, options: Options) -> Shape:
        """A call that falls back must not wait for a worker. A kernel's call learns it later."""
        return ()

    def lower(self, shapes: Shapes, dtype: str, options: Options) -> UserProblem | None:
        if not all(1 <= len(shape) <= MOST_AXES for shape in shapes):
            return None
        arrays = tuple(zip(self.required, shapes, strict=True))
        return UserProblem(
            self.name, self._compute, arrays, tuple(self._own(options).items()), dtype=dtype
        )

    @functools.cached_property
    def _identity(self) -> uuid.UUID:
        identity = uuid.uuid4()
        _by_identity[identity] = self
        return identity

    def _own(self, options: Options) -> dict[str, Any]:
        return {name: getattr(options, name) for name in self._defaults}

    def _checked(self, name: str, value: Any) -> Any:
        kind = type(self._defaults[name])
        if kind is float:
            return finite_number(name, value)
        if kind is int:
            return whole_number(name, value)
        if not isinstance(value, kind):
            raise TypeError(f"{name} must be a {kind.__name__}, not {value!r}")
        if kind is str and not (value.isidentifier() and value.islower()):
            raise InputError(f"{name} must be one word in small letters, not {value!r}")
        return value

    def _new_function(self) -> Callable[..., Any]:
        required, defaults = self.required, self._defaults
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


_by_identity: dict[uuid.UUID, CustomOperator] = {}


def _arrived(identity: uuid.UUID, *definition: Any) -> CustomOperator:
    if identity not in _by_identity:
        _by_identity[identity] = CustomOperator(*definition)
        _by_identity[identity]._identity = identity
    return _by_identity[identity]


@functools.cache
def _options_type(fields: Fields) -> type[Options]:
    def reduce(options: Options) -> tuple[Any, ...]:
        return _options, (fields, asdict(options))

    methods = {"__reduce__": reduce}  # pickle cannot find the class by its name
    return msgspec.defstruct(
        "UserOptions", fields, bases=(Options,), namespace=methods, frozen=True
    )  # type: ignore[return-value]


def _options(fields: Fields, values: dict[str, Any]) -> Options:
    return _options_type(fields)(**values)
