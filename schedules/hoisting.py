"""An epilogue's arithmetic on arrays that broadcast, done once and not for every element.

A batch norm's `(y - mean) * rsqrt(variance + eps) * gamma + beta` becomes
`(y - mean) * scale + beta`. Folding the mean into beta too would round a small result once more.
"""

from collections.abc import Mapping
from typing import NamedTuple

from tvmops.ir.expression import Apply, Expression, apply, fold, names_in, parts_of
from tvmops.ir.problem import Fusion, Input

_CHEAP = "+", "-", "*"


class Hoisted(NamedTuple):
    fusion: Fusion  # some of whose inputs are no arrays, but are derived
    #: By their names, from arrays that follow the same axes.
    derived: Mapping[str, Expression]


def hoist(fusion: Fusion) -> Hoisted:
    """It changes nothing unless that saves an input or a function's call."""
    follows = {each.name: each.follows for each in fusion.inputs if not each.is_full}
    derived: dict[Expression, Input] = {}

    def axes_of(value: Expression) -> tuple[bool, ...] | None:
        """If it is made only of arrays that broadcast alike."""
        found = {follows.get(name) for name in names_in(value)}
        return found.pop() if len(found) == 1 else None

    def with_scales_joined(function: str, *values: Expression) -> Expression:
        first, last = values[0], values[-1]
        if function == "*" and isinstance(first, Apply) and first.function == "*":
            base, scale = first.arguments
            if axes_of(last) and axes_of(last) == axes_of(scale):
                return apply("*", base, apply("*", scale, last))
        return apply(function, *values)

    def with_derived(value: Expression) -> Expression:
        if not isinstance(value, Apply):
            return value
        if own := axes_of(value):
            return derived.setdefault(value, Input(f"hoisted{len(derived)}", "float32", own)).name
        return apply(value.function, *map(with_derived, value.arguments))

    named = {name: name for name in names_in(fusion.epilogue)}
    epilogue = with_derived(fold(fusion.epilogue, named, with_scales_joined))
    inputs = [each for each in fusion.inputs if each.name in names_in(epilogue)]
    inputs += derived.values()
    parts = (part for each in derived for part in parts_of(each) if isinstance(part, Apply))
    if len(inputs) >= len(fusion.inputs) and all(each.function in _CHEAP for each in parts):
        return Hoisted(fusion, {})
    by_name = {each.name: expression for expression, each in derived.items()}
    return Hoisted(fusion._replace(epilogue=epilogue, inputs=tuple(inputs)), by_name)
