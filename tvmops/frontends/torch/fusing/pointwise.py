"""ATen's element-wise operators as expressions, as they are after Inductor's decompositions."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import fx

from tvmops.ir.expression import Expression, apply

_aten: Any = torch.ops.aten
_prims: Any = torch.ops.prims


def _scaled(sign: str) -> Callable[..., Expression]:
    return lambda a, b, alpha=1.0: apply(sign, a, b if alpha == 1 else apply("*", b, alpha))


def _power(x: Expression, exponent: Expression) -> Expression | None:
    square = apply("*", x, x)
    powers: dict[Expression, Expression] = {1.0: x, 2.0: square, 3.0: apply("*", square, x)}
    return powers.get(exponent)


_PLAIN = {
    "*": [_aten.mul.Tensor, _aten.mul.Scalar],
    "/": [_aten.div.Tensor, _aten.div.Scalar],
    "max": [_aten.maximum.default, _aten.clamp_min.default],
    "min": [_aten.minimum.default, _aten.clamp_max.default],
    "greater": [_aten.gt.Scalar],
    "where": [_aten.where.self],
    **{
        name: [getattr(_aten, name).default]
        for name in ("abs", "erf", "exp", "log", "relu", "rsqrt", "sigmoid", "sqrt", "tanh")
    },
}
#: Each takes its operator's arguments, with a name for a tensor and a float for a number.
#: It may return None.
EXPRESSIONS: dict[Any, Any] = {
    _aten.add.Tensor: _scaled("+"),
    _aten.add.Scalar: _scaled("+"),
    _aten.sub.Tensor: _scaled("-"),
    _aten.sub.Scalar: _scaled("-"),
    _aten.neg.default: lambda x: apply("*", x, -1.0),
    _aten.reciprocal.default: lambda x: apply("/", 1.0, x),
    _aten.pow.Tensor_Scalar: _power,
    _aten.clone.default: lambda x, memory_format=None: x,
    _prims.convert_element_type.default: lambda x, dtype: x,
}
EXPRESSIONS |= {
    each: functools.partial(apply, name) for name, own in _PLAIN.items() for each in own
}
RESHAPES = {
    _aten.view.default,
    _aten._unsafe_view.default,
    _aten.reshape.default,
    _aten.unsqueeze.default,
    _aten.squeeze.dim,
    _aten.squeeze.dims,
}


def is_row_mean(node: Any) -> bool:
    if node.target is not _aten.mean.dim or node.args[2:] != (True,) or node.kwargs:
        return False
    return node.args[1] in ([-1], [node.meta["val"].ndim - 1])


def applied(build: Callable[..., Expression | None], node: fx.Node) -> Expression | None:
    """To the node's arguments, with each input named by its position."""

    def operand(argument: Any) -> Any:
        if isinstance(argument, fx.Node):
            return str(node.all_input_nodes.index(argument))
        return float(argument) if isinstance(argument, int | float) else argument

    keywords = {name: operand(each) for name, each in node.kwargs.items()}
    return build(*map(operand, node.args), **keywords)
