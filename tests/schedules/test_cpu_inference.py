"""The CPU's families for GEMMs of few rows, direct and Winograd convolutions, and sums."""

from dataclasses import replace

import numpy as np
import pytest

from tests.schedules import checks, launching
from tvmops import device, schedules
from tvmops.ir import reference
from tvmops.ir.tensor import EPSILON
from tvmops.logs.parsing import parse_workload
from tvmops.runtime.launch import Launch
from tvmops.tuning import verify

BATCH_NORM = "epilogue=relu((y-m)*rsqrt(v+1e-5)*g+b+r) m=41x1x1 v=41x1x1 g=41x1x1 b=41x1x1"
CASES = {
    "cpu.gemv": [
        "dense 1x531 203x531 bfloat16 bias activation=silu",
        "dense 7x3 3001x3 float32 epilogue=y+r r=7x3001",
        "dot 3x300 300x4203 float16",
        "batch_dot 3x133x16 3x133x70 float32 transpose_a",
    ],
    "cpu.direct_conv": [
        f"conv2d 2x150x13x12 41x150x1x1 float32 channels_last {BATCH_NORM} r=2x41x13x12",
        "conv2d 2x3x40x38 33x3x7x7 float32 stride=2 padding=3 bias",
        "conv2d 3x128x9x5 70x128x3x2 bfloat16 stride=2,1 padding=4,0 dilation=2,3 channels_last",
        "conv2d 1x20x5x5 32x20x5x5 float32 channels_last",
    ],
    "cpu.winograd": [
        f"conv2d 2x35x13x12 41x35x3x3 float32 padding=1 channels_last {BATCH_NORM} r=2x41x13x12",
        "conv2d 3x16x21x40 17x16x3x3 float16 bias",
        "conv2d 40x20x1x1 70x20x3x3 float32 padding=1",
        "conv2d 1x70x7x9 16x70x3x3 bfloat16 padding=3,4 channels_last",
    ],
    "cpu.direct_depthwise": [
        f"conv2d 2x41x13x12 41x1x3x3 float32 padding=1 groups=41 channels_last {BATCH_NORM} "
        "r=2x41x13x12",
        "conv2d 2x16x23x40 16x1x5x4 bfloat16 stride=2,3 padding=7,5 dilation=2 groups=16 "
        "channels_last",
        "conv2d 1x17x2x1 17x1x7x7 float32 padding=3 groups=17 channels_last bias",
    ],
    "cpu.total": ["sum 3 float32", "mean 100003 float32"],
}


def default_of(name, problem):
    return schedules.named(name).default_candidate(problem, device.cpu())


def run(name, problem, inputs):
    launch = Launch(default_of(name, problem), problem, 2)
    return launching.run(launch, device.cpu(), inputs)


@pytest.mark.parametrize(("name", "text"), [(name, each) for name in CASES for each in CASES[name]])
def test_results_are_right_and_the_same_every_time(sample, name, text):
    workload = parse_workload(text)
    others = schedules.named(name).space(workload.problem, device.cpu())
    kernels = [default_of(name, workload.problem), *sample(others[1::5], 0)]
    checks.assert_right_and_repeatable(workload, device.cpu(), kernels)


@pytest.mark.parametrize("name", ["cpu.direct_conv", "cpu.winograd"])
def test_channels_last_images_with_an_nchw_weight(name):
    problem = parse_workload("conv2d 2x35x9x12 41x35x3x3 float32 padding=1 channels_last").problem
    example, mixed = reference.example(problem), replace(problem, in_nchw=("weight",))
    inputs = example.inputs | {"weight": np.moveaxis(example.inputs["weight"], -1, 2)}
    assert verify.check(run(name, mixed, inputs), example) < 1e-5
    takers = {each.family.name for each in schedules.space(mixed, device.cpu())}
    assert takers == {"cpu.direct_conv", "cpu.winograd"}


@pytest.mark.parametrize("operand", ["x", "weight"])
@pytest.mark.parametrize("value", [np.inf, -np.inf, np.nan, 3e38])
def test_winograd_keeps_infinities_and_huge_values_where_a_direct_sum_has_them(operand, value):
    problem = parse_workload("conv2d 1x16x14x14 32x16x3x3 float32").problem
    inputs = {"x": np.full((16, 14, 14), 0.5), "weight": np.full((32, 16, 3, 3), 0.25)}
    inputs[operand][(5, 6, slice(6, 8)) if operand == "x" else (5, 6, 1, slice(2))] = value
    (direct,), (winograd,) = (
        run(each, problem, inputs) for each in ("cpu.direct_conv", "cpu.winograd")
    )
    assert (direct == 18).any()
    assert (direct != 18).any()
    np.testing.assert_allclose(winograd, direct, rtol=1e-6)


def test_a_float32_sum_that_cancels_is_within_rounding():
    problem = parse_workload("sum 1000000 float32").problem
    x = np.full(1_000_000, 0.1, np.float32)
    x[500_000:] = -np.nextafter(x[0], 0, dtype="float32")
    exact = x.sum(dtype=np.float64)
    assert abs(run("cpu.total", problem, {"x": x})[0].item() - exact) <= EPSILON["float32"] * exact
    names = {each.family.name for each in schedules.space(problem, device.cpu())}
    assert names == {"cpu.total", "cpu.generic"}


def test_a_batch_norm_with_a_tiny_scale_is_within_tolerance(monkeypatch):
    draw = reference.sampling.draw_fused_inputs

    def with_tiny_gamma(problem, domain):
        drawn = draw(problem, domain)
        return drawn | {"t2": drawn["t2"] * np.float32(1e-5)}

    monkeypatch.setattr(reference.sampling, "draw_fused_inputs", with_tiny_gamma)
    workload = parse_workload(CASES["cpu.direct_conv"][0])
    kernels = [default_of("cpu.direct_conv", workload.problem)]
    checks.assert_right_and_repeatable(workload, device.cpu(), kernels)
