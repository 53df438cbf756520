"""Reductions in float64: the reference for kernels, and NumPy's own operators."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tvmops.ir.formula import State
from tvmops.ir.functions import Value
from tvmops.ir.numpy_math import NumpyMath
from tvmops.ir.problem import UNFUSED
from tvmops.ir.reduction import Reduction
from tvmops.ir.reference import sampling
from tvmops.ir.reference.sampling import Arrays, Chunk, Example, Expected
from tvmops.ir.reference.values import Bounded, BoundedMath
from tvmops.ir.tensor import EPSILON

_SLACK = 64 * EPSILON["float32"]  # float32's roundings on the way, relative to a magnitude
_LEAST_SPREAD = 1e-3  # that a normalisation divides by, given its eps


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
    """The core on one chunk. Every value has the axes batch, group, member and position."""

    def __init__(self, problem: Reduction, inputs: Arrays, chunk: Chunk) -> None:
        formula, geometry, fusion = problem.formula, problem.geometry, problem.fusion
        self.m = NumpyMath(
            next(iter(problem.scalars), None), float(geometry.pool * geometry.length)
        )
        by_row = [each.name for each in formula.row_inputs]
        names, first = (*formula.inputs, *formula.parameters, *by_row), formula.inputs[0]
        views = {name: _view(problem, name, inputs[name], chunk) for name in names}
        if formula.reads_statistics:
            views |= zip(formula.statistics, _statistics(problem, inputs, chunk), strict=True)
        self.at = {name: values.astype(np.float64, order="C") for name, values in views.items()}
        fused = sampling.broadcast(fusion.inputs, inputs, problem.domain)
        self.fused = sampling.exact_in(chunk, {k: _by_row(problem, v) for k, v in fused.items()})
        self.prologue = fusion.before(BoundedMath(), Bounded(self.at[first]), self.fused)
        self.at[first] = self.prologue.value
        if formula.has_labels:
            self.at["one_hot"] = 1.0 * (np.trunc(self.at["labels"]) == np.arange(geometry.length))

        self.group = _Group(formula.term(self.m, self.at), self.at[first].shape)
        self.state = state = formula.combine(self.m, self.group)
        scalars = dict(zip(problem.scalar_names, problem.scalars, strict=False))
        self.row_results = formula.row_results(self.m, {**self.at, **scalars}, state)
        self.summary = formula.summary(self.m, state)
        self.to_save = formula.to_save(self.m, state, self.summary)
        if formula.output:
            self.at[formula.output] = formula.result(self.m, self.at, self.summary)


def evaluate(problem: Reduction, inputs: Arrays) -> NDArray[Any]:
    """A forward formula's result, in the shape of the kernel's tensor."""
    if problem.geometry.interleaved:
        together = {name: _gathered(problem, name, each) for name, each in inputs.items()}
        return _scattered(problem, "y", evaluate(_with_whole_rows(problem), together))
    result = np.empty(problem.outputs[0].shape, problem.dtype)
    with np.errstate(all="ignore"):
        for chunk in _chunks(problem) if result.size else []:
            done = _Evaluation(problem, inputs, chunk)
            _view(problem, "y", result, chunk)[...] = {**done.at, **done.row_results}["y"]
    return result


def example(problem: Reduction) -> Example:
    if not problem.geometry.interleaved:
        return _example(problem)
    found = _example(_with_whole_rows(problem))
    inputs = {name: _scattered(problem, name, each) for name, each in found.inputs.items()}
    outputs = {
        name: Expected(*(_scattered(problem, name, each) for each in expected))
        for name, expected in found.outputs.items()
    }
    return Example(inputs, outputs)


def _example(problem: Reduction) -> Example:
    formula, fusion, inputs = problem.formula, problem.fusion, _draw(problem)
    outputs = {each.name: Expected.empty(each.shape) for each in problem.outputs}
    dtypes = {
        name: dtype if dtype in EPSILON else "float32" for name, _, dtype, _ in problem.outputs
    }
    if formula.sums_rows:
        by_row = problem.geometry.outer, problem.geometry.groups
        outputs |= {each.name: Expected.empty(by_row) for each in formula.row_outputs}

    def expect(name: str, chunk: Chunk, exact: Bounded) -> None:
        part = Expected(*(_view(problem, name, each, chunk) for each in outputs[name]))
        part.fill(..., exact, dtypes[name])

    def solve(chunk: Chunk) -> list[tuple[Value, Value]]:
        done = _Evaluation(problem, inputs, chunk)
        m, at, summary, slack = done.m, done.at, done.summary, _slack(problem, done.prologue)
        if formula.output:
            y = Bounded(at[formula.output], slack * formula.magnitude(m, at, summary))
            expect(formula.output, chunk, fusion.after(BoundedMath(), y, done.fused))
        if fusion.returns_prologue:
            expect("prologue", chunk, done.prologue)
        if formula.summary_output:
            errors = [slack * each for each in formula.summary_magnitude(at, done.group, summary)]
            if formula.saved:
                for name, *saved in zip(formula.statistics, done.to_save, errors, strict=True):
                    expect(name, chunk, Bounded(*saved))
            else:
                packed = Bounded(np.array(summary), np.array(errors))
                last = packed if formula.output else fusion.after(BoundedMath(), packed, {})
                expect(formula.summary_output, chunk, last)
        magnitudes = formula.row_magnitudes(m, at, done.group, done.state)
        for name, *_ in formula.row_outputs:
            value = done.row_results[name]
            expect(name, chunk, Bounded(value, slack * (abs(value) + magnitudes.get(name, 0))))
        others = (0, 3) if formula.per_channel else (0, 1, 2)
        terms = formula.parameter_terms(m, at)
        bound = formula.magnitude(m, at, summary).sum(others, keepdims=True) if terms else None
        return [(term.sum(others, keepdims=True), bound) for term in terms]

    chunks = _chunks(problem)
    for chunk, sums in zip(chunks, sampling.in_threads(solve, chunks), strict=True):
        for name, (total, magnitude) in zip(formula.parameter_gradients, sums, strict=True):
            _view(problem, name, outputs[name].reference, chunk)[...] += total
            _view(problem, name, outputs[name].tolerance, chunk)[...] += _SLACK / 32 * magnitude
    for name in formula.parameter_gradients:
        outputs[name].tolerance[...] += sampling.rounding(outputs[name].reference, dtypes[name])
    for name, *_ in formula.row_outputs if formula.sums_rows else ():
        outputs[name] = Expected(*(each.sum().reshape(1) for each in outputs[name]))
    return Example(inputs, outputs)


def _slack(problem: Reduction, prologue: Bounded) -> Any:
    """The error of each row's results, relative to their magnitudes."""
    if _reads_result(problem):  # the forward kernel may have rounded it the other way
        return _SLACK + EPSILON[problem.dtype]
    if problem.fusion.prologue == UNFUSED.prologue:
        return _SLACK
    error = np.broadcast_to(prologue.error, prologue.value.shape).max((2, 3), keepdims=True)
    return _SLACK + 4 * error / np.clip(prologue.value.std((2, 3), keepdims=True), _LEAST_SPREAD, 1)


def _reads_result(problem: Reduction) -> bool:
    forward = problem.formula.forward
    return forward is not None and forward.output in problem.formula.inputs


def _draw(problem: Reduction) -> Arrays:
    """Random arguments. For a backward formula, also what the forward kernel would have saved."""
    formula = problem.formula.forward
    forward = replace(problem, formula=formula or problem.formula)
    inputs = sampling.draw_fused_inputs(problem, problem.domain)
    wanted = {each for each in (*forward.inputs, *problem.inputs) if each.name not in inputs}
    inputs |= {each.name: sampling.normal(each) for each in wanted}
    for name in {
        each.name
        for each in forward.formula.row_inputs + problem.formula.row_inputs
        if each.is_positive
    }:
        inputs[name][...] = np.abs(inputs[name].astype(np.float32)) + 0.5
    if problem.formula.has_labels:
        _draw_labels(problem, inputs["labels"])
    if formula:
        sampling.in_threads(functools.partial(_save, problem, forward, inputs), _chunks(problem))
    return inputs


def _draw_labels(problem: Reduction, labels: NDArray[Any]) -> None:
    """Some are the scalar, which is the label to ignore, if their dtype can hold it."""
    most = np.iinfo(labels.dtype).max if labels.dtype.kind in "iu" else 1 << 8  # exact in any float
    classes = min(problem.geometry.length, most)
    labels[...] = np.random.default_rng().integers(0, classes, labels.shape)
    if problem.scalars and labels.dtype.kind == "i":
        labels[:, 3::8] = problem.scalars[0]


def _save(problem: Reduction, forward: Reduction, inputs: Arrays, chunk: Chunk) -> None:
    done, formula = _Evaluation(forward, inputs, chunk), problem.formula
    if _reads_result(problem):
        _view(problem, "y", inputs["y"], chunk)[...] = done.at["y"]
    if formula.reads_statistics:
        saved = _statistics(problem, inputs, chunk)
        for name, array, values in zip(formula.statistics, saved, done.to_save, strict=True):
            array[...] = values
            done.at[name] = array.astype(np.float64)
    for name in done.row_results.keys() & {each.name for each in formula.row_inputs}:
        _view(problem, name, inputs[name], chunk)[...] = done.row_results[name]
    dy = _view(problem, "dy", inputs["dy"], chunk)
    is_unsure = formula.is_unsure(done.m, {**done.row_results, **done.at}, problem.dtype)
    dy[np.broadcast_to(is_unsure, dy.shape)] = 0


def _chunks(problem: Reduction) -> list[Chunk]:
    geometry = problem.geometry
    return sampling.chunks((geometry.outer, geometry.groups, geometry.pool * geometry.length))


def _statistics(problem: Reduction, inputs: Arrays, chunk: Chunk) -> list[NDArray[Any]]:
    if problem.formula.saved:
        return [_view(problem, name, inputs[name], chunk) for name in problem.formula.statistics]
    return list(_view(problem, "statistics", inputs["statistics"], chunk))


def _view(problem: Reduction, name: str, array: NDArray[Any], chunk: Chunk) -> NDArray[Any]:
    """A tensor's part in a chunk. Packed summaries get a leading axis."""
    formula, geometry = problem.formula, problem.geometry
    if name in ("statistics", formula.summary_output):
        return array[:, *chunk, None, None]
    if name in (
        *formula.statistics,
        *(each.name for each in formula.row_inputs + formula.row_outputs),
    ):
        return array.reshape(geometry.outer, geometry.groups)[*chunk, None, None]
    if name not in (*formula.parameters, *formula.parameter_gradients):
        return _by_row(problem, array.reshape(geometry.shape))[chunk]
    if formula.per_channel:
        return array.reshape(1, geometry.groups, geometry.pool, 1)[:, chunk[1]]
    return array.reshape(1, 1, 1, geometry.length)


def _with_whole_rows(problem: Reduction) -> Reduction:
    geometry, fusion = problem.geometry.gathered(), problem.fusion
    inputs = tuple(each._replace(follows=(True,) * len(geometry.shape)) for each in fusion.inputs)
    return replace(problem, geometry=geometry, fusion=fusion._replace(inputs=inputs))


def _gathered(problem: Reduction, name: str, array: NDArray[Any]) -> NDArray[Any]:
    """A tensor of a problem with interleaved rows, as `_with_whole_rows` has it."""
    if not _has_every_element(problem, name):
        return array
    return array.reshape(problem.domain).transpose(problem.geometry.gathered_axes).ravel()


def _scattered(problem: Reduction, name: str, array: NDArray[Any]) -> NDArray[Any]:
    """The inverse of `_gathered`."""
    if not _has_every_element(problem, name):
        return array
    axes = problem.geometry.gathered_axes
    return array.reshape([problem.domain[axis] for axis in axes]).transpose(np.argsort(axes)).copy()


def _has_every_element(problem: Reduction, name: str) -> bool:
    fused = (each.name for each in problem.fusion.inputs)
    return name in (
        *problem.formula.inputs,
        *fused,
        *(each.name for each in problem.element_outputs),
    )


def _by_row(problem: Reduction, array: NDArray[Any]) -> NDArray[Any]:
    return array if problem.geometry.is_contiguous else np.moveaxis(array, 1, 3)
