"""The direct convolution of few channels against float64, between guard bands."""

import dataclasses
import random

import numpy as np
import pytest

from tests.schedules import checks, emulator
from tvmops import device, schedules
from tvmops.logs.parsing import parse_workload
from tvmops.runtime import prediction

FAMILY = schedules.named("cuda.direct_conv")
TEXTS = [
    f"conv2d {text}"
    for text in [
        "3x3x29x41 16x3x3x3 float16 channels_last stride=2 padding=1 bias activation=relu",
        "2x3x21x40 40x3x7x7 bfloat16 channels_last stride=2 padding=3",
        "5x16x9x20 16x16x1x1 float16 channels_last epilogue=y*s+r s=1x16x1x1 r=5x16x9x20",
        "2x24x7x9 72x24x1x1 bfloat16 channels_last bias epilogue=y*s+r s=9 r=2x1x7x1",
        "2x6x17x35 12x6x2x3 float16 channels_last stride=1,3 padding=2,0 dilation=3,2",
        "1x9x11x13 20x9x3x3 float16 channels_last padding=1",
        "2x1x12x12 8x1x5x5 float16 channels_last",
    ]
]
LARGE = [
    "conv2d 32x3x224x224 64x3x7x7 float16 channels_last stride=2 padding=3 bias activation=relu",
    "conv2d 32x16x112x112 16x16x1x1 float16 channels_last epilogue=y+r r=32x16x112x112",
]
SMALL_GPU = dataclasses.replace(device.nominal_gpu(90), multiprocessors=1)


def kernels(workload, where, others):
    space = FAMILY.space(workload.problem, where)
    drawn = random.Random(str(workload)).sample(space, min(others, len(space)))
    return [FAMILY.default_candidate(workload.problem, where), *drawn]


@pytest.mark.parametrize("text", TEXTS)
def test_on_the_emulator(worker, sample, text):
    workload = parse_workload(text)
    for kernel in sample(kernels(workload, SMALL_GPU, others=2), 1):
        assert worker.call(emulator.verify, kernel, workload) < 0.005, kernel


@pytest.mark.gpu
@pytest.mark.parametrize("text", [*TEXTS, *LARGE])
def test_on_a_gpu(text):
    workload, gpu = parse_workload(text), device.find("cuda", 0)
    checks.assert_right_and_repeatable(workload, gpu, kernels(workload, gpu, others=2))


@pytest.mark.parametrize("in_nchw", [(), ("x", "weight")])
def test_an_infinite_pixel_reaches_only_its_own_windows(worker, in_nchw):
    workload = parse_workload("conv2d 1x3x6x12 8x3x3x3 float16 channels_last")
    problem = dataclasses.replace(workload.problem, in_nchw=in_nchw)
    random_values = np.random.default_rng(0).integers
    x, weight = random_values(1, 4, (1, 3, 6, 12)) * 1.0, random_values(1, 4, (8, 3, 3, 3)) * 1.0
    x[0, 2, 3, 4] = np.inf
    windows = np.lib.stride_tricks.sliding_window_view(x, (3, 3), axis=(2, 3))
    exact = (windows[:, None] * weight[:, :, None, None]).sum(axis=(2, 5, 6)).transpose(0, 2, 3, 1)
    order = (0, 1, 2, 3) if in_nchw else (0, 2, 3, 1)
    inputs = {"x": x.transpose(order), "weight": weight.transpose(order)}
    kernel = FAMILY.default_candidate(problem, SMALL_GPU)
    ((y,),) = worker.call(emulator.run_each, kernel, problem, [(inputs,)])
    np.testing.assert_array_equal(y.reshape(exact.shape), exact)


@pytest.mark.parametrize("capability", [80, 90, 120])
def test_the_default_kernels_do_not_spill(worker, sample, capability):
    for text in sample(LARGE, 1):
        (kernel,) = kernels(parse_workload(text), device.nominal_gpu(capability), others=0)
        assert checks.resources(worker, kernel).spilled_bytes == 0, text


def test_a_config_is_predicted_for_other_filters():
    known, new = (
        parse_workload(f"conv2d 32x3x224x224 {filters}x3x3x3 float16 stride=2 channels_last")
        for filters in (16, 32)
    )
    kernel, times = FAMILY.default_candidate(known.problem, SMALL_GPU), prediction.Times(10, 20)
    predicted = prediction.predict(new, [prediction.Evidence(1, known, kernel, 2, "", times)])
    assert predicted.kernel.config == kernel.config
    assert predicted.kernel.serves(new.problem)
    assert not kernel.serves(new.problem)
