"""Reading a user's stages as expressions. This imports TVM, so only workers do it."""

import functools
import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from tvm import te
from tvm_ffi import structural_equal

from tvmops.custom.lowering import Axis, Index, Trace, Unsupported, array_name, require
from tvmops.ir.expression import Expression, apply, evaluate, parts_of
from tvmops.ir.numpy_math import NumpyMath

#: What each of a stage's variables stands for.
Scope = Mapping[Any, Axis | None]

_MOST_PARTS = 2000  # of an expression, written out
_BINARY = {"Add": "+", "Sub": "-", "Mul": "*", "Div": "/", "Max": "max", "Min": "min"}
_UNARY = {
    **{name: name for name in ("exp", "log", "sqrt", "rsqrt", "erf", "tanh", "sigmoid")},
    "fabs": "abs",
}
_MOST_FACTORS = 4  # of a power


def trace(arrays: Sequence[Any], result: Any) -> Trace:
    """Raises Unsupported unless each array is read in place, and only whole rows are reduced."""
    tracer, index = _Tracer(arrays), tuple(map(_new_axis, result.shape))
    value = tracer.element(result, index)
    return Trace(value, index, tracer.reads, tracer.row, tracer.row_indices)


class _Tracer:
    def __init__(self, arrays: Sequence[Any]) -> None:
        self._names = {each.op: array_name(position) for position, each in enumerate(arrays)}
        self._seen: dict[tuple[Any, Index], Expression] = {}
        self.reads: list[tuple[str, Index]] = []
        self.row: tuple[Axis, ...] = ()
        self.row_indices: set[Axis | None] = set()

    def element(self, tensor: Any, index: Index) -> Expression:
        sizes = [axis.size if axis else 1 for axis in index]
        require(sizes == list(map(int, tensor.shape)))
        if (tensor.op, index) not in self._seen:
            found = self._seen[tensor.op, index] = self._stage(tensor.op, index)
            require(next(itertools.islice(parts_of(found), _MOST_PARTS, None), None) is None)
        return self._seen[tensor.op, index]

    def _stage(self, stage: Any, index: Index) -> Expression:
        if name := self._names.get(stage):
            self.reads.append((name, index))
            return name
        require(isinstance(stage, te.ComputeOp) and len(stage.body) == 1)
        scope = {axis.var: own for axis, own in zip(stage.axis, index, strict=True)}
        read = self._reduction if isinstance(stage.body[0], te.Reduce) else self._value
        return read(stage.body[0], scope)

    def _reduction(self, node: Any, scope: Scope) -> Expression:
        require(not node.init and _is_constant(node.condition, 1))
        require(all(_is_constant(axis.dom.min, 0) for axis in node.axis))
        own = {axis.var: _new_axis(axis.dom.extent) for axis in node.axis}
        row = {var: axis for var, axis in own.items() if axis}
        self.row = self.row or tuple(row.values())
        require([axis.size for axis in row.values()] == [axis.size for axis in self.row])
        require(set(scope.values()).isdisjoint(self.row))
        self.row_indices.update(scope.values())
        term = self._value(
            node.source[0], {**scope, **own, **dict(zip(row, self.row, strict=True))}
        )
        kind = _kind_of_reducer(node)
        return apply(kind, term) if row else term

    def _value(self, node: Any, scope: Scope) -> Expression:
        kind = type(node).__name__
        if kind in ("FloatImm", "IntImm"):
            return float(node.value)
        require("float" in str(node.ty.dtype))
        if kind == "Cast":
            return self._value(node.value, scope)
        if kind == "Select":
            return self._select(scope, node.condition, node.true_value, node.false_value)
        if kind in _BINARY:
            return _applied(
                _BINARY[kind], node, *(self._value(each, scope) for each in (node.a, node.b))
            )
        require(kind == "Call")
        function = node.op.name.rpartition(".")[2]
        if function == "tensor_load":
            tensor, *indices = node.args
            require(all(each in scope or _is_constant(each, 0) for each in indices))
            return self.element(tensor, tuple(map(scope.get, indices)))
        if function == "if_then_else":
            return self._select(scope, *node.args)
        arguments = [self._value(each, scope) for each in node.args]
        if function == "pow":
            return _power(node, *arguments)
        require(function in _UNARY)
        return _applied(_UNARY[function], node, *arguments)

    def _select(self, scope: Scope, condition: Any, *choices: Any) -> Expression:
        return self._choose(scope, condition, *(self._value(each, scope) for each in choices))

    def _choose(self, scope: Scope, test: Any, yes: Expression, no: Expression) -> Expression:
        choose, kind = functools.partial(self._choose, scope), type(test).__name__
        match kind:
            case "Not":
                return choose(test.a, no, yes)
            case "And":
                return choose(test.a, choose(test.b, yes, no), no)
            case "Or":
                return choose(test.a, yes, choose(test.b, yes, no))
        require(kind in ("GT", "LT", "GE", "LE", "EQ", "NE") and not _is_double(test.a))
        a, b = (self._value(each, scope) for each in (test.a, test.b))
        a, b = (b, a) if kind in ("LT", "LE") else (a, b)
        if kind in ("GT", "LT"):
            return _folded("if_greater", a, b, yes, no)
        yes, no = (no, yes) if kind == "NE" else (yes, no)
        if kind in ("EQ", "NE"):
            yes = _folded("if_greater", a, b, no, yes)
        for side in (each for each in (a, b) if not isinstance(each, float)):
            yes = apply("if_nan", side, no, yes)
        return _folded("if_greater", b, a, no, yes)


def _new_axis(size: Any) -> Axis | None:
    return Axis(int(size)) if int(size) != 1 else None


def _is_constant(node: Any, value: float) -> bool:
    return type(node).__name__ in ("IntImm", "FloatImm") and node.value == value


def _is_double(node: Any) -> bool:
    return str(node.ty.dtype) == "float64"


def _kind_of_reducer(node: Any) -> str:
    """A user's own reducer may look like one of TVM's only in its last step."""
    term, reducer = node.source[0], node.combiner
    for kind, reduce in {"row_sum": te.sum, "row_max": te.max, "row_min": te.min}.items():
        if structural_equal(reducer, reduce(term, list(node.axis)).combiner):
            return kind
    raise Unsupported


def _applied(function: str, node: Any, *arguments: Expression) -> Expression:
    """Kernels compute in float32, so float64 is dropped only where nothing cancels or overflows."""
    only_scales = function in ("*", "/", "sqrt", "rsqrt")
    adds_eps = function == "+" and any(isinstance(each, float) and each > 0 for each in arguments)
    require(only_scales or adds_eps or not _is_double(node))
    return _folded(function, *arguments)


def _folded(function: str, *arguments: Expression) -> Expression:
    named = {str(i): np.float64(x) for i, x in enumerate(arguments) if isinstance(x, float)}
    if len(named) < len(arguments):
        return apply(function, *arguments)
    with np.errstate(all="ignore"):
        return float(evaluate(apply(function, *named), NumpyMath(), named))


def _power(node: Any, base: Expression, exponent: Expression) -> Expression:
    if exponent in (0.5, -0.5):
        return _applied("sqrt" if exponent == 0.5 else "rsqrt", node, base)
    if not (isinstance(exponent, float) and abs(exponent) in range(1, _MOST_FACTORS + 1)):
        raise Unsupported
    product = functools.reduce(functools.partial(_folded, "*"), [base] * int(abs(exponent)))
    return product if exponent > 0 else _folded("/", 1.0, product)
