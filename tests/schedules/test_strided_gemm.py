"""GEMMs on views with padded rows and any batch stride. The examples' padding is NaN."""

import numpy as np
import pytest

from tests.schedules import checks
from tvmops import device, schedules
from tvmops.ir import reference
from tvmops.logs.parsing import parse_workload
from tvmops.tuning import verify

#: A workload, A's and B's strides, and whether tensor cores need a staged copy of each.
CASES = {
    "heads": (
        "batch_dot 3x72x40 3x70x40 float16 transpose_b",
        (40, 120),
        (40, 360),
        (False, False),
    ),
    "odd_rows": ("addmm 70x67 67x133 bfloat16", (0, 72), (0, 144), (False, False)),
    "broadcast": (
        "batch_dot 3x43x19 3x33x43 float16 transpose_a transpose_b",
        (0, 24),
        (1600, 48),
        (False, False),
    ),
    "odd_strides": ("batch_dot 2x24x64 2x64x72 bfloat16", (1540, 64), (7, 75), (True, True)),
    "one_view": (
        "dense 9x600 70x600 float16 bias activation=gelu",
        (0, 602),
        (0, 600),
        (True, False),
    ),
    "float32": ("dot 132x40 132x68 float32 transpose_a", (0, 44), (0, 70), (True, True)),
}
LARGE = [
    ("batch_dot 96x512x64 96x512x64 float16 transpose_b", (64, 6144), (64, 18432)),
    ("batch_dot 8x1031x515 8x515x1027 bfloat16", (1031 * 520, 520), (0, 1032)),
]


def derive(text, a, b):
    plain = parse_workload(text).problem
    return plain, plain.strided(a, b)


def candidates(target, plain, problem):
    """With the plain problem's configs."""
    logged = [each for each in target.defaults(plain) if "generic" not in each.family.name]
    assert logged
    return [each.family.candidate(each.config, problem, target.device) for each in logged]


def assert_right(target, candidate, problem):
    example = reference.example(problem)
    (outputs,) = target.run(candidate, problem, [example.inputs])
    assert verify.check(outputs, example) < 0.005, candidate


@pytest.mark.parametrize("name", CASES)
def test_the_plain_workloads_configs_give_right_results(target, name):
    *case, staged = CASES[name]
    plain, problem = derive(*case)
    for candidate in candidates(target, plain, problem):
        assert getattr(candidate.variant, "staged", staged) == staged  # only tensor cores stage
        assert not candidate.serves(plain)
        assert_right(target, candidate, problem)


@pytest.mark.gpu
@pytest.mark.parametrize("target", ["cuda"], indirect=True)
@pytest.mark.parametrize("case", LARGE, ids=str)
def test_large_results(target, case):
    plain, problem = derive(*case)
    for candidate in candidates(target, plain, problem):
        assert_right(target, candidate, problem)


def test_one_binary_serves_other_strides_and_sizes(target):
    built_for = derive(*CASES["odd_rows"][:3])
    _, other = derive("addmm 33x48 48x72 bfloat16", (0, 96), (0, 80))
    for candidate in candidates(target, *built_for):
        assert candidate.serves(other)
        assert_right(target, candidate, other)


def test_a_binary_for_aligned_views_serves_no_others():
    text, gpu = "dot 64x64 64x64 float16", device.nominal_gpu(90)
    plain, aligned = derive(text, (0, 72), (0, 64))
    _, odd_stride = derive(text, (0, 68), (0, 64))
    _, odd_rows = derive("dot 64x60 60x64 float16", (0, 72), (0, 64))
    for each in schedules.defaults(aligned, gpu):
        assert not any(map(each.serves, [plain, odd_stride, odd_rows]))
    assert not any(each.serves(aligned) for each in schedules.defaults(plain, gpu))


def test_the_example_is_the_gemm_of_the_views():
    _, problem = derive("batch_dot 2x3x4 2x5x4 float32 transpose_b", (4, 16), (0, 6))
    example = reference.example(problem)
    a, b = (np.append(example.inputs[name], np.zeros(8)) for name in "ab")
    a, b = a.reshape(3, 4, 4)[:, :2].swapaxes(0, 1), b[:30].reshape(5, 6)[:, :4]
    np.testing.assert_allclose(example.outputs["y"].reference, a @ b.T, atol=1e-12)
    assert np.isnan(example.inputs["b"]).sum() == 8


def test_the_inputs_keep_their_names_and_span_their_views():
    _, problem = derive("dense 3x4 5x4 float32 bias", (0, 6), (0, 4))
    inputs = [(each.name, each.stored_shape) for each in problem.inputs]
    assert inputs == [("a", (16,)), ("b", (20,)), ("bias", (5,))]
    assert problem.is_derived


@pytest.mark.parametrize(
    "case",
    [
        ("batch_dot 2x3x4 2x4x5 float16", (12, 4), (20, 5)),
        ("dot 3x4 4x5 float16", (999, 4), (0, 5)),
        ("dot 1x4 4x5 float16", (0, 1), (0, 5)),
        ("addmm 3x0 0x5 float16", (0, 8), (0, 8)),
    ],
    ids=str,
)
def test_compact_operands_need_no_other_problem(case):
    plain, problem = derive(*case)
    assert problem == plain


@pytest.mark.parametrize("a", [(12, 3), (-12, 4)])
def test_overlapping_rows_and_negative_strides_are_refused(a):
    with pytest.raises(ValueError, match="strides"):
        derive("batch_dot 2x3x4 2x4x5 float16", a, (20, 5))


@pytest.mark.parametrize("capability", [90, 120])
@pytest.mark.parametrize("name", ["odd_rows", "odd_strides"])
def test_cuda_kernels_compile(worker, name, capability):
    _, problem = derive(*CASES[name][:3])
    for candidate in schedules.defaults(problem, device.nominal_gpu(capability)):
        assert checks.resources(worker, candidate).registers > 0
