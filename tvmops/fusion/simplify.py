"""One spelling for equal expressions, so that they share their kernels and records."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tvmops.ir.expression import Apply, Expression, apply, evaluate, fold, names_in, parts_of
from tvmops.ir.numpy_math import NumpyMath

Bindings = dict[str, Expression]


class Rewrite(NamedTuple):
    """The names in the pattern stand for any expression."""

    pattern: Expression
    replacement: Expression
    applies: Callable[[Bindings], bool] = lambda named: True


_SCALED = apply("*", "a", "slope")
#: `where` and `greater` come from the frameworks. No kernel has them, so they must go.
REWRITES = [
    Rewrite(apply("*", "a", 1.0), "a"),
    Rewrite(apply("+", "a", 0.0), "a"),
    Rewrite(apply("-", "a", 0.0), "a"),
    Rewrite(apply("/", 1.0, apply("sqrt", "a")), apply("rsqrt", "a")),
    Rewrite(apply("/", "b", apply("sqrt", "a")), apply("*", "b", apply("rsqrt", "a"))),
    Rewrite(apply("max", "a", 0.0), apply("relu", "a")),
    Rewrite(
        apply("where", apply("greater", "a", 0.0), "a", _SCALED),
        apply("max", "a", _SCALED),
        lambda named: isinstance(named["slope"], float) and 0 < named["slope"] <= 1,
    ),
]
#: They are recognised by their values, since programs spell them in many ways.
ACTIVATIONS = "silu", "gelu", "gelu_tanh", "sigmoid"

_COMMUTING = "+", "*", "max", "min"
#: Formulas of these that agree at the probes agree between them.
_SMOOTH = {"+", "-", "*", "/", "exp", "erf", "tanh", *ACTIVATIONS}
_PROBES = np.outer([-1, 1], np.geomspace(1e-3, 60, 40)).ravel()
_TOLERANCE = 1e-7  # of the argument. It allows for a constant such as 0.79788456.


def simplified(expression: Expression, main: str) -> Expression:
    """An operand that depends on the name `main` comes first, and a constant last."""

    def rank(operand: Expression) -> tuple[bool, bool]:
        return isinstance(operand, float), main not in names_in(operand)

    def rebuild(function: str, *arguments: Expression) -> Expression:
        ordered = sorted(arguments, key=rank) if function in _COMMUTING else arguments
        if function == "/" and isinstance(ordered[1], float) and ordered[1]:  # which is slow
            function, ordered = "*", [ordered[0], 1 / ordered[1]]
        return _as_activation(_rewritten(apply(function, *ordered)))

    result: Expression = fold(expression, {name: name for name in names_in(expression)}, rebuild)
    return result


def _rewritten(expression: Expression) -> Expression:
    for pattern, replacement, applies in REWRITES:
        named: Bindings = {}
        if _matches(pattern, expression, named) and applies(named):
            result: Expression = fold(replacement, named, apply)
            return result
    return expression


def _matches(pattern: Expression, expression: Expression, named: Bindings) -> bool:
    if isinstance(pattern, str):
        return named.setdefault(pattern, expression) == expression
    if not (isinstance(pattern, Apply) and isinstance(expression, Apply)):
        return pattern == expression
    pairs = zip(pattern.arguments, expression.arguments, strict=False)
    return pattern.function == expression.function and all(_matches(*each, named) for each in pairs)


def _as_activation(expression: Expression) -> Expression:
    _, *parts = parts_of(expression)
    for argument in dict.fromkeys(each for each in parts if not isinstance(each, float)):
        formula = _in_terms_of(expression, argument)
        if formula is None:
            continue
        values = _at_probes(formula)
        for name in ACTIVATIONS:
            if (abs(values - _at_probes(apply(name, "z"))) <= _TOLERANCE * abs(_PROBES)).all():
                return apply(name, argument)
    return expression


def _in_terms_of(expression: Expression, argument: Expression) -> Expression | None:
    """As a smooth function of z, which stands for the argument. None if it is no such function."""
    if expression == argument:
        return "z"
    if not isinstance(expression, Apply):
        return expression if isinstance(expression, float) else None
    inner = [_in_terms_of(each, argument) for each in expression.arguments]
    known = [each for each in inner if each is not None]
    is_smooth = expression.function in _SMOOTH and known == inner
    return apply(expression.function, *known) if is_smooth else None


@functools.lru_cache(1024)  # a model repeats its activation in every layer
def _at_probes(formula: Expression) -> NDArray[np.float64]:
    with np.errstate(all="ignore"):
        return np.asarray(evaluate(formula, NumpyMath(), {"z": _PROBES}))
