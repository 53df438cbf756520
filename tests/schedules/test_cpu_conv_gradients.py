"""The CPU's kernels for conv2d's gradients against float64, between guard bands."""

import random

import pytest

from tests.schedules import checks
from tvmops import device, schedules
from tvmops.logs.parsing import parse_workload

GEOMETRIES = [
    "3x70x9x11 136x70x3x3 float32 padding=1",
    "3x70x9x11 136x70x3x3 float16 padding=1 channels_last",
    "2x20x37x40 18x10x3x3 bfloat16 stride=2 padding=1 groups=2",
    "2x36x15x14 20x18x5x4 float32 stride=2,3 padding=3,1 dilation=2,1 groups=2 channels_last",
    "35x16x7x6 24x16x1x1 float32 stride=2",
    "2x3x40x38 20x3x7x7 float32 stride=2 padding=3 channels_last",
    "2x1x28x28 6x1x5x5 float32 padding=2",
    "2x3x17x16 40x3x4x4 float16 stride=4 channels_last",
    "2x5x2x1 10x1x2x3 float32 stride=3,2 padding=4,1 dilation=3,1 groups=5 channels_last",
    "2x5x2x1 10x1x2x3 float32 stride=3,2 padding=4,1 dilation=3,1 groups=5",
]


@pytest.mark.parametrize("name", ["conv2d_dgrad", "conv2d_wgrad"])
def test_results_are_right_and_the_same_every_time(sample, name):
    for geometry in sample(GEOMETRIES, 3):
        workload = parse_workload(f"{name} {geometry}")
        packed, generic = schedules.defaults(workload.problem, device.cpu())
        other = random.Random(geometry).choice(packed.family.space(workload.problem, device.cpu()))
        kernels = [packed, *sample([other, generic], 0)]
        checks.assert_right_and_repeatable(workload, device.cpu(), kernels)


@pytest.mark.slow
@pytest.mark.parametrize("arch", checks.NARROWER_ARCHS)
@pytest.mark.parametrize(
    "geometry", [GEOMETRIES[2], GEOMETRIES[5], "2x9x8x8 9x1x3x3 half groups=9"]
)
@pytest.mark.parametrize("name", ["conv2d_dgrad", "conv2d_wgrad"])
def test_narrower_vectors(name, geometry, arch):
    checks.assert_right_with_narrower_vectors(parse_workload(f"{name} {geometry}"), arch)


def test_a_first_layer_copies_each_row_of_a_window_at_once():
    workload = parse_workload(f"conv2d {GEOMETRIES[5]} bias")
    kernel = schedules.named("cpu.packed_gemm").default_candidate(workload.problem, device.cpu())
    assert kernel.config.merged
    checks.assert_right_and_repeatable(workload, device.cpu(), [kernel])
    grouped = parse_workload(f"conv2d {GEOMETRIES[5].replace('2x3x40', '2x6x40')} bias groups=2")
    assert not kernel.serves(grouped.problem)
