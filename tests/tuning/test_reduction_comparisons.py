"""The tuner can time the operators that have no public function, or operands with no gradient."""

import pytest

import tvmops
from tvmops import schedules
from tvmops.logs.parsing import parse_workload
from tvmops.tuning import framework_benchmark


@pytest.mark.parametrize(
    "text",
    [
        "batchnorm 4x8x6x6 float32",
        "batchnorm 4x8x6x6 float32 channels_last backward",
        "batchnorm 4x8x36 float32 gamma=none channels_last inference",
        "batchnorm 4x8x6x6 float32 inference backward",
        "cross_entropy 5x67 float32 backward",
        "mean 4x8x30 float32 axis=0,2",
        "attention 2x4x19x16 2x2x37x16 2x2x37x16 float32 mask causal backward",
        "attention 1x2x9x16 1x2x37x16 1x2x37x16 float32 mask mask_dtype=float32 backward",
    ],
)
def test_a_kernel_is_compared_with_the_frameworks_own_operator(front, text):
    if front.name not in ("torch", "mxnet"):
        pytest.skip("the tuner calls neither")
    workload = parse_workload(text)
    kernel = schedules.defaults(workload.problem, front.device)[0]
    (comparison,) = framework_benchmark.compare(front.name, workload, kernel, seconds=0.01)
    assert max(comparison.tuned_error, comparison.native_error) < 1e-5
    assert all(each.native_us > 0 for each in comparison.timings.values())


@pytest.mark.parametrize("operands", ["4x24x1x1 16x24x1x1", "4x1x6x6 16x1x3x3"])
def test_operands_that_lie_alike_in_both_formats_are_timed_with_their_own_kernel(front, operands):
    if front.name != "torch":
        pytest.skip("only PyTorch tells the format by strides")
    workload = parse_workload(f"conv2d {operands} float32 channels_last bias epilogue=y*y")
    kernel = schedules.defaults(workload.problem, front.device)[0]
    (comparison,) = framework_benchmark.compare(front.name, workload, kernel, seconds=0.01)
    assert comparison.tuned_error < 1e-5
    assert comparison.native_error < 1e-2  # cuDNN may use TF32
    assert [text for text, calls in tvmops.stats().items() if calls["tuned"]] == [str(workload)]
