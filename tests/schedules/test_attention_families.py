from dataclasses import replace

import numpy as np
import pytest

from tests.schedules import checks
from tvmops import device, schedules
from tvmops.errors import TvmopsError
from tvmops.ir import reference
from tvmops.ir.attention import Mask, View
from tvmops.logs.parsing import parse_workload
from tvmops.tuning import verify

PASSES = ["", "backward"]


def problem_of(queries, keys, widths, options):
    """Each of the first two is (batch, heads, length), spelled as in a workload."""
    width, value_width = widths
    shapes = f"{queries}x{width} {keys}x{width} {keys}x{value_width}"
    return parse_workload(f"attention {shapes} {options}").problem


def assert_right(target, problem):
    example = reference.example(problem)
    candidates = schedules.defaults(problem, target.device)
    assert candidates
    for candidate in candidates:
        first, second = target.run(candidate, problem, [example.inputs], [example.inputs])
        assert verify.check(first, example) < 0.02, candidate
        assert [each.tobytes() for each in first] == [each.tobytes() for each in second], candidate


@pytest.mark.parametrize("step", PASSES)
@pytest.mark.parametrize(
    ("queries", "keys", "widths", "options"),
    [
        ("2x2x70", "2x2x131", (64, 64), "float16"),
        ("1x4x133", "1x2x97", (40, 24), "bfloat16 causal mask mask_shape=1x4x1x97"),
        ("2x2x37", "2x1x150", (16, 16), "float32 mask mask_dtype=float32"),
        ("2x4x1", "2x1x300", (32, 32), "float16 mask mask_shape=2x1x1x300 mask_dtype=float16"),
        ("1x2x9", "1x2x5", (5, 3), "float32 causal mask mask_shape=9x1"),
    ],
)
def test_each_family_is_right_and_repeats(target, queries, keys, widths, options, step):
    assert_right(target, problem_of(queries, keys, widths, f"{options} {step}"))


@pytest.mark.parametrize("step", PASSES)
def test_views_of_one_packed_array_with_lengths_and_a_logsumexp(target, step):
    batch, heads, length, width = 2, 3, 45, 16
    plain = problem_of("2x3x45", "2x3x45", (width, width), f"float16 mask mask_shape=45x1 {step}")
    span, strides = 3 * batch * heads * length * width, (3 * heads * width, 3 * width)
    views = {
        prefix + name: View(f"{prefix}qkv", span, place * width, *strides, batch * strides[0])
        for prefix in ("", "d")
        for place, name in enumerate("qkv")
    }
    views["mask"] = View.of("mask", (batch, heads, length, 1))
    views["statistics"] = View.of("statistics", (batch, heads, length, 1))
    changed = replace(plain, mask=Mask("lengths", "int32", True, False), saves_logsumexp=True)
    assert_right(target, changed.with_views(**views))


@pytest.mark.parametrize("zeroes_masked_rows", [True, False])
def test_masked_rows_huge_scores_and_nan(target, zeroes_masked_rows):
    problem = problem_of("1x1x4", "1x1x80", (16, 16), "float16 mask mask_dtype=float32")
    problem = replace(problem, zeroes_masked_rows=zeroes_masked_rows)
    q, k, mask = np.zeros((4, 16)), np.zeros((80, 16)), np.zeros((4, 80))
    v = np.arange(80.0)[:, None].repeat(16, 1)
    q[0], k[77] = 300, 300  # a score of 360,000
    mask[1], mask[2], q[3, 5] = -np.inf, np.finfo("float32").min, np.nan
    for candidate in schedules.defaults(problem, target.device):
        ((y, _),) = target.run(candidate, problem, [{"q": q, "k": k, "v": v, "mask": mask}])
        expected = [77, 0 if zeroes_masked_rows else np.nan, 39.5, np.nan]
        np.testing.assert_array_equal(y.reshape(4, 16), np.repeat(expected, 16).reshape(4, 16))


@pytest.mark.parametrize("arch", checks.NARROWER_ARCHS)
@pytest.mark.parametrize("step", PASSES)
def test_narrower_vectors(arch, step):
    workload = parse_workload(f"attention 1x2x50x24 1x1x61x24 1x1x61x24 float32 mask causal {step}")
    checks.assert_right_with_narrower_vectors(workload, arch)


@pytest.mark.parametrize("step", PASSES)
def test_cpu_configs_repeat_on_any_number_of_threads(sample, step):
    workload = parse_workload(f"attention 1x2x200x24 1x1x190x24 1x1x190x8 float32 causal {step}")
    candidates = sample(schedules.space(workload.problem, device.cpu()), 3)
    checks.assert_right_and_repeatable(workload, device.cpu(), candidates)


@pytest.mark.parametrize("dtype", ["float32", "float16"])
@pytest.mark.parametrize("step", PASSES)
def test_the_tolerance_catches_an_error_of_one_percent(dtype, step):
    example = reference.example(problem_of("1x2x256", "1x2x256", (64, 64), f"{dtype} {step}"))
    exact = [each.reference for each in example.outputs.values()]
    assert verify.check(exact, example) == 0
    for wrong in range(len(exact)):
        with pytest.raises(TvmopsError, match="out of tolerance"):
            verify.check(
                [each * (1 + 0.01 * (i == wrong)) for i, each in enumerate(exact)], example
            )
