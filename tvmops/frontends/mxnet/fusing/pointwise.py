"""MXNet's element-wise operators as expressions. Their inputs are named "0", "1" and so on."""

import math
from collections.abc import Callable

from tvmops.frontends.mxnet.fusing.symbols import Operation
from tvmops.ir.expression import Expression, apply

Builder = Callable[[Operation], Expression | None]

#: By their names in mx.nd, in mx.nd with a number, and in mx.np.
_BINARY = {
    "+": (["elemwise_add", "broadcast_add"], "plus", "add"),
    "-": (["elemwise_sub", "broadcast_sub"], "minus", "subtract"),
    "*": (["elemwise_mul", "broadcast_mul"], "mul", "multiply"),
    "/": (["elemwise_div", "broadcast_div"], "div", "true_divide"),
    "max": (["_maximum", "broadcast_maximum"], "maximum", "maximum"),
    "min": (["_minimum", "broadcast_minimum"], "minimum", "minimum"),
}
_SQUARE = apply("*", "0", "0")
_UNARY: dict[str, Expression] = {
    **{name: apply(name, "0") for name in ("erf", "exp", "log", "rsqrt", "sqrt", "tanh")},
    **{name: apply(name, "0") for name in ("abs", "relu", "sigmoid")},
    "absolute": apply("abs", "0"),
    "negative": apply("*", "0", -1.0),
    "reciprocal": apply("/", 1.0, "0"),
    "square": _SQUARE,
}
RESHAPES = {
    *("Reshape", "Flatten", "expand_dims", "squeeze"),
    *("_np_reshape", "_npi_reshape", "_npx_reshape", "_np_squeeze", "_npi_squeeze"),
}


def _fixed(expression: Expression) -> Builder:
    return lambda operation: expression


def _with_scalar(function: str, is_first: bool = False) -> Builder:
    def build(operation: Operation) -> Expression:
        operands = "0", float(operation.get("scalar"))
        return apply(function, *(operands[::-1] if is_first else operands))

    return build


def _clamped(x: Expression, least: float, most: float) -> Expression:
    above = x if math.isinf(least) else apply("max", x, least)
    return above if math.isinf(most) else apply("min", above, most)


def _clip(operation: Operation) -> Expression:
    return _clamped("0", float(operation.get("a_min")), float(operation.get("a_max")))


def _hard_sigmoid(operation: Operation) -> Expression:
    alpha, beta = float(operation.get("alpha", 0.2)), float(operation.get("beta", 0.5))
    return _clamped(apply("+", apply("*", "0", alpha), beta), 0.0, 1.0)


def _power(operation: Operation) -> Expression | None:
    return {2: _SQUARE, 3: apply("*", _SQUARE, "0")}.get(operation.get("scalar"))


def _activation(operation: Operation) -> Expression | None:
    name = operation.get("act_type")
    return apply(name, "0") if name in ("relu", "sigmoid", "tanh") else None


def _leaky_relu(operation: Operation) -> Expression | None:
    scaled = apply("*", "0", float(operation.get("slope", 0.25)))
    by_type = {
        "leaky": apply("where", apply("greater", "0", 0.0), "0", scaled),
        "gelu": apply("gelu", "0"),
        "gelu_erf": apply("gelu", "0"),
        "gelu_tanh": apply("gelu_tanh", "0"),
    }
    return by_type.get(operation.get("act_type", "leaky"))


def _batch_norm(operation: Operation) -> Expression | None:
    """Of x, gamma, beta, the mean and the variance."""
    spread = apply("rsqrt", apply("+", "4", float(operation.get("eps", 1e-3))))
    normalised = apply("*", apply("-", "0", "3"), spread)
    scaled = normalised if operation.get("fix_gamma", True) else apply("*", normalised, "1")
    return apply("+", scaled, "2")


#: As they are in inference.
EXPRESSIONS: dict[str, Builder] = {
    **{
        prefix + name: _fixed(expression)
        for name, expression in _UNARY.items()
        for prefix in ("", "_npi_", "_npx_")
    },
    **{
        name: _fixed(apply(function, "0", "1"))
        for function, (names, _, in_numpy) in _BINARY.items()
        for name in [*names, f"_npi_{in_numpy}"]
    },
    **{
        f"{prefix}{'r' * is_first}{name}_scalar": _with_scalar(function, is_first)
        for function, (_, in_nd, in_numpy) in _BINARY.items()
        for prefix, name in [("_", in_nd), ("_npi_", in_numpy)]
        for is_first in (False, True)
    },
    **dict.fromkeys(["Cast", "amp_cast", "_copy", "_np_copy", "_npi_copy"], _fixed("0")),
    **dict.fromkeys(["_power_scalar", "_npi_power_scalar"], _power),
    "Activation": _activation,
    "BatchNorm": _batch_norm,
    "Dropout": lambda operation: "0" if operation.get("mode") != "always" else None,
    "LeakyReLU": _leaky_relu,
    "clip": _clip,
    "hard_sigmoid": _hard_sigmoid,
}
