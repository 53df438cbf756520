"""Formulas on NumPy's arrays, in float64: the reference for kernels, and NumPy's own operator."""

import functools
import itertools
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tvmops.ops import normalisation, sampling, softmax
from tvmops.ops.formula import STATISTICS, State, Value
from tvmops.ops.lines import Lines
from tvmops.ops.operator import Example, Expected
from tvmops.workload import EPSILON

Arrays = dict[str, NDArray[Any]]
Window = tuple[slice, slice]  # some slabs, and some groups of each

_SLACK = 64 * EPSILON["float32"]  # float32's roundings on the way, relative to a magnitude
_KINK = 1e-3  # nearer to relu's kink than this, rounding decides the slope


@dataclass
class NumpyMath:
    scalar: Value = None
    count: Value = None
    exp = staticmethod(np.exp)
    sqrt = staticmethod(np.sqrt)
    maximum = staticmethod(np.maximum)
    reciprocal = staticmethod(np.reciprocal)

    def erf(self, x: Value) -> Value:
        from scipy.special import erf

        return erf(x)

    def rsqrt(self, x: Value) -> Value:
        return x**-0.5

    def if_positive(self, x: Value, then: Value, otherwise: Value) -> Value:
        return np.where(x <= 0, otherwise, then)


@dataclass
class _Group:
    members: State
    shape: tuple[int, ...]

    def sum(self, *terms: Callable[..., Value]) -> State:
        return tuple(self._values(term).sum((2, 3), keepdims=True) for term in terms)

    def max(self, term: Callable[..., Value]) -> Value:
        return self._values(term).max((2, 3), keepdims=True, initial=-np.inf)

    def _values(self, term: Callable[..., Value]) -> NDArray[Any]:
        return np.broadcast_to(term(*self.members), self.shape)


class _Evaluation:
    """A formula on one window. Every value has the axes slab, group, member and position."""

    def __init__(self, lines: Lines, inputs: Arrays, scalar: float, window: Window) -> None:
        formula, geometry = lines.formula, lines.geometry
        self.m = NumpyMath(scalar, float(geometry.pool * geometry.length))
        self.at = {
            name: _view(lines, name, inputs[name], window).astype(np.float64, order="C")
            for name in (*formula.inputs, *formula.parameters)
        }
        if formula.reads_statistics:
            saved = zip(STATISTICS, _statistics(lines, inputs, window), strict=True)
            self.at |= {name: values.astype(np.float64) for name, values in saved}
        self.group = _Group(formula.term(self.m, self.at), self.at[formula.inputs[0]].shape)
        state = formula.combine(self.m, self.group)
        self.summary = formula.summary(self.m, state)
        self.to_save = formula.to_save(self.m, state, self.summary)
        if formula.output:
            self.at[formula.output] = formula.result(self.m, self.at, self.summary)


def evaluate(lines: Lines, inputs: Arrays, scalar: float) -> NDArray[Any]:
    """A forward formula's result, in the shape of the kernel's operand."""
    result = np.empty(lines.geometry.shape, lines.dtype)
    with np.errstate(all="ignore"):
        for window in _windows(lines) if result.size else []:
            done = _Evaluation(lines, inputs, scalar, window)
            _view(lines, "y", result, window)[...] = done.at["y"]
    return result


def example(lines: Lines, scalar: float = 0.0) -> Example:
    formula, inputs = lines.formula, _draw(lines, scalar)
    outputs = {
        each.name: Expected(np.zeros(each.shape), np.zeros(each.shape, np.float32))
        for each in lines.outputs
    }
    # A kernel before this one may have rounded y the other way.
    slack = _SLACK + EPSILON[lines.dtype] * ("y" in formula.inputs)
    dtypes = {each.name: each.dtype for each in lines.outputs}

    def expect(name: str, window: Window, exact: Value, magnitude: Value) -> None:
        reference, tolerance = (_view(lines, name, each, window) for each in outputs[name])
        reference[...] = exact
        tolerance[...] = sampling.rounding(exact, dtypes[name]) + slack * magnitude

    @np.errstate(over="ignore")  # a sigmoid's exp, whose reciprocal is then rightly 0
    def solve(window: Window) -> list[tuple[Value, Value]]:
        done = _Evaluation(lines, inputs, scalar, window)
        m, at, summary = done.m, done.at, done.summary
        if formula.output:
            expect(formula.output, window, at[formula.output], formula.magnitude(m, at, summary))
        if formula.summary_output:
            magnitude = formula.summary_magnitude(at, done.group, summary)
            if formula.saved:
                for name, exact, own in zip(STATISTICS, done.to_save, magnitude, strict=True):
                    expect(name, window, exact, own)
            else:
                expect(formula.summary_output, window, np.array(summary), np.array(magnitude))
        others = (0, 3) if formula.per_channel else (0, 1, 2)
        terms = formula.parameter_terms(m, at)
        bound = formula.magnitude(m, at, summary).sum(others, keepdims=True) if terms else None
        return [(term.sum(others, keepdims=True), bound) for term in terms]

    windows = _windows(lines)
    for window, sums in zip(windows, sampling.in_threads(solve, windows), strict=True):
        for name, (total, magnitude) in zip(formula.parameter_gradients, sums, strict=True):
            _view(lines, name, outputs[name].reference, window)[...] += total
            _view(lines, name, outputs[name].tolerance, window)[...] += _SLACK / 32 * magnitude
    for name in formula.parameter_gradients:
        outputs[name].tolerance[...] += sampling.rounding(outputs[name].reference, lines.dtype)
    return Example(inputs, outputs)


def _draw(lines: Lines, scalar: float) -> Arrays:
    """Random arguments. For a backward formula, also what the forward kernel would have saved."""
    formula = lines.formula
    if isinstance(formula, softmax.Backward):
        forward = replace(lines, formula=softmax.Forward())
    elif isinstance(formula, normalisation.Backward):
        bare = normalisation.Forward((), formula.per_channel, None, formula.saved)
        forward = replace(lines, formula=bare)
    else:
        return {each.name: sampling.normal(each) for each in lines.inputs}
    inputs = {each.name: sampling.normal(each) for each in {*forward.inputs, *lines.inputs}}
    sampling.in_threads(functools.partial(_save, lines, forward, inputs, scalar), _windows(lines))
    return inputs


def _save(lines: Lines, forward: Lines, inputs: Arrays, scalar: float, window: Window) -> None:
    done, formula = _Evaluation(forward, inputs, scalar, window), lines.formula
    if not isinstance(formula, normalisation.Backward):
        y = done.at["y"]
        _view(lines, "y", inputs["y"], window)[...] = y
        if lines.dtype == "float16":  # where a subnormal y could round either way, so would dx
            low, high = ((y * (1 + side)).astype(np.float16) for side in (-_SLACK, _SLACK))
            is_unsure = (low != high) & (y < np.finfo(np.float16).tiny)
            _view(lines, "dy", inputs["dy"], window)[is_unsure] = 0
        return
    for array, values in zip(_statistics(lines, inputs, window), done.to_save, strict=True):
        array[...] = values
    if formula.activation == "relu":
        z = formula.before_activation(done.m, _Evaluation(lines, inputs, scalar, window).at)
        _view(lines, "dy", inputs["dy"], window)[np.abs(z) < _KINK] = 0


def _windows(lines: Lines) -> list[Window]:
    geometry = lines.geometry
    groups = max(1, sampling.CHUNK // (geometry.pool * geometry.length))
    slabs = max(1, groups // geometry.groups)
    starts = itertools.product(range(0, geometry.outer, slabs), range(0, geometry.groups, groups))
    return [(slice(slab, slab + slabs), slice(group, group + groups)) for slab, group in starts]


def _statistics(lines: Lines, inputs: Arrays, window: Window) -> list[NDArray[Any]]:
    """The means and the spreads in a window."""
    if lines.formula.saved:
        return [_view(lines, name, inputs[name], window) for name in STATISTICS]
    return list(_view(lines, "statistics", inputs["statistics"], window))


def _view(lines: Lines, name: str, array: NDArray[Any], window: Window) -> NDArray[Any]:
    """An operand's part in a window. Packed summaries get a leading axis."""
    formula, geometry = lines.formula, lines.geometry
    if name in ("statistics", formula.summary_output):
        return array[:, *window, None, None]
    if name in STATISTICS:
        return array[*window, None, None]
    if name not in (*formula.parameters, *formula.parameter_gradients):
        whole = array.reshape(geometry.shape)
        return (whole if geometry.rows else np.moveaxis(whole, 1, 3))[window]
    if formula.per_channel:
        return array.reshape(1, geometry.groups, geometry.pool, 1)[:, window[1]]
    return array.reshape(1, 1, 1, geometry.length)
