"""MXNet computes a float32 layernorm in float64, and a kernel must be nearly as accurate."""

import numpy as np
import pytest

from tests import references
from tvmops.logs.parsing import parse_workload


def results(target, x):
    problem = parse_workload(f"layernorm {len(x)}x384 float32 gamma=none beta=none").problem
    for candidate in target.defaults(problem):
        [(y, _)] = target.run(candidate, problem, [{"x": x}])
        yield candidate, y.reshape(x.shape)


def test_the_error_is_about_twice_that_of_rounding_the_exact_result(target):
    x = np.random.default_rng(0).standard_normal((256, 384), "float32")
    exact = references.layernorm(x.astype("float64"))
    rounded_once = np.linalg.norm(exact.astype("float32") - exact)
    for candidate, y in results(target, x):
        assert np.linalg.norm(y - exact) < 2.2 * rounded_once, candidate


@pytest.mark.parametrize("value", [0.0, 0.1, -3.0, 1e6])
def test_a_constant_row_becomes_exactly_zero(target, value):
    for candidate, y in results(target, np.full((3, 384), value, "float32")):
        assert not y.any(), candidate
