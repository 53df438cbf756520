"""An epilogue's arithmetic on arrays that broadcast, done once and not for every element.

A batch norm's `(y - mean) * rsqrt(variance + eps) * gamma + beta` becomes `y * scale + shift`. That
errs by no more than y's own rounding does.
"""

from collections.abc import Mapping
from typing import NamedTuple

from tvmops.ir.expression import Apply, Expression, apply, fold, names_in, parts_of
from tvmops.ir.problem import Fusion, Input

_AFFINE = "+", "-", "*"


class Hoisted(NamedTuple):
    fusion: Fusion  # some of whose inputs are no arrays, but are derived
    #: By their names, from arrays that follow the same axes.
    derived: Mapping[str, Expression]


class _Affine(NamedTuple):
    base: Expression
    follows: tuple[bool, ...]
    scale: Expression | None = None
    shift: Expression | None = None


def hoist(fusion: Fusion) -> Hoisted:
    """It changes nothing unless that saves an input or a function's call."""
    follows = {each.name: each.follows for each in fusion.inputs if not each.is_full}
    derived: dict[Expression, Input] = {}

    def axes_of(value: Expression | _Affine) -> tuple[bool, ...] | None:
        """If it is made only of arrays that broadcast alike."""
        found = set() if isinstance(value, _Affine) else {follows.get(n) for n in names_in(value)}
        return found.pop() if len(found) == 1 else None

    def finished(value: Expression | _Affine) -> Expression:
        if isinstance(value, _Affine):
            base, _, scale, shift = value
            scaled = apply("*", base, finished(scale)) if scale else base
            return apply("+", scaled, finished(shift)) if shift else scaled
        if isinstance(value, Apply) and (own := axes_of(value)):
            return derived.setdefault(value, Input(f"hoisted{len(derived)}", "float32", own)).name
        return value

    def visit(function: str, *values: Expression | _Affine) -> Expression | _Affine:
        plain = [each for each in values if not isinstance(each, _Affine)]
        if len(plain) == len(values) and axes_of(whole := apply(function, *plain)):
            return whole
        first, *others = values
        if function in _AFFINE and (own := axes_of(others[0])):
            if not (isinstance(first, _Affine) and first.follows == own):
                first = _Affine(finished(first), own)
            return _extended(first, function, plain[-1])
        return apply(function, *map(finished, values))

    named = {name: name for name in names_in(fusion.epilogue)}
    epilogue = finished(fold(fusion.epilogue, named, visit))
    inputs = [each for each in fusion.inputs if each.name in names_in(epilogue)]
    inputs += derived.values()
    parts = (part for each in derived for part in parts_of(each) if isinstance(part, Apply))
    if len(inputs) >= len(fusion.inputs) and all(each.function in _AFFINE for each in parts):
        return Hoisted(fusion, {})
    by_name = {each.name: expression for expression, each in derived.items()}
    return Hoisted(fusion._replace(epilogue=epilogue, inputs=tuple(inputs)), by_name)


def _extended(affine: _Affine, sign: str, operand: Expression) -> _Affine:
    _, _, scale, shift = affine
    if sign == "*":
        scale = apply("*", scale, operand) if scale else operand
        return affine._replace(scale=scale, shift=shift and apply("*", shift, operand))
    if shift:
        return affine._replace(shift=apply(sign, shift, operand))
    return affine._replace(shift=operand if sign == "+" else apply("*", operand, -1.0))
