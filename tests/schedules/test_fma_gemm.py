"""The SGEMM against float64, on the emulator and on a GPU."""

import dataclasses
import random

import numpy as np
import pytest

from tests.schedules import checks
from tests.schedules.targets import on_gpus
from tests.schedules.test_fusions import (
    BATCH_NORM,
    CORES,
    assert_right,
    random_workload,
    with_batch_norm,
)
from tvmops import device
from tvmops.ir import reference
from tvmops.logs.parsing import parse_workload
from tvmops.schedules.cuda.gemm.fma import FmaGemm
from tvmops.tuning import verify

FAMILY = FmaGemm()
WORKLOADS = [
    "dot 1x1 1x1 float32",
    "dot 132x268 268x100 float32",
    "dot 67x531 531x131 float32",
    "dot 260x136 140x260 float32 transpose_a transpose_b",
    "dot 259x134 259x70 float32 transpose_a",
    "batch_dot 3x72x4 3x4x136 float32",
    "batch_dot 2x65x387 2x84x387 float32 transpose_b",
    "dense 33x520 67x520 float32 bias activation=gelu",
    "conv2d 2x30x6x10 68x30x3x3 float32 stride=2 padding=1 bias activation=silu",
    "conv2d 3x32x9x7 72x32x3x3 float32 padding=1 channels_last bias activation=relu",
    "conv2d 2x3x21x19 20x3x5x4 float32 stride=2,3 padding=3,1 channels_last",
    "conv2d 2x140x7x7 34x70x2x3 float32 padding=2,0 dilation=3,2 groups=2 bias",
    "conv2d 2x24x9x9 66x12x2x2 float32 dilation=2 groups=2 channels_last bias",
    "conv2d 3x44x6x10 72x22x1x1 float32 groups=2 bias",
]
LARGE = [
    "dot 1000x1000 1000x1000 float32",
    "dot 1044x1044 1044x1044 float32",
    "dot 1096x1096 1096x1096 float32",
    "batch_dot 32x512x512 32x512x512 float32",
    "dot 4097x4097 4097x4097 float32",
    "dot 4096x4096 4096x4096 float32 transpose_a",
    "dense 4096x4096 4096x4096 float32 bias activation=gelu epilogue=y+r r=4096x4096",
    "dense 4096x4096 4096x4096 float32 bias activation=gelu",
    "dense 16x4096 4096x4096 float32 bias",
    "conv2d 64x128x28x28 128x128x3x3 float32 padding=1 bias activation=relu",
    "conv2d 64x128x28x28 128x128x3x3 float32 padding=1 channels_last",
    "conv2d 32x3x224x224 64x3x7x7 float32 stride=2 padding=3",
]


def default_on_h100(problem):
    h100 = dataclasses.replace(device.nominal_gpu(90), multiprocessors=132)
    return FAMILY.default_candidate(problem, h100)


def assert_repeatable(target, candidate, problem):
    example = reference.example(problem)
    first, second = target.run(candidate, problem, [example.inputs], [example.inputs])
    assert verify.check(first, example) < 0.005, str(candidate)
    assert first[0].tobytes() == second[0].tobytes(), str(candidate)


@on_gpus
def test_defaults_are_right_and_the_same_every_time(target, sample):
    for text in sample(WORKLOADS, 3):
        problem = parse_workload(text).problem
        assert_repeatable(target, FAMILY.default_candidate(problem, target.device), problem)


@on_gpus
def test_random_configs_are_right_and_the_same_every_time(target, sample):
    for text, seed in sample([(text, seed) for text in WORKLOADS for seed in range(3)], 4):
        problem = parse_workload(text).problem
        candidate = random.Random(f"{text} {seed}").choice(FAMILY.space(problem, target.device))
        assert_repeatable(target, candidate, problem)


@on_gpus
def test_the_tiles_for_ragged_sizes_are_right(target, sample):
    problem = parse_workload(WORKLOADS[1]).problem
    configs = [default_on_h100(parse_workload(text).problem).config for text in LARGE[:4]]
    for config in sample(configs, 1):
        assert_repeatable(target, FAMILY.candidate(config, problem, target.device), problem)


@pytest.mark.gpu
@pytest.mark.parametrize("text", LARGE)
def test_large_results(text):
    workload, gpu = parse_workload(text), device.find("cuda", 0)
    default = FAMILY.default_candidate(workload.problem, gpu)
    checks.assert_right_and_repeatable(workload, gpu, [default])


@on_gpus
def test_epilogues_are_applied_once_with_and_without_a_split_k(target, sample):
    workloads = [
        random_workload("batch_dot 3x40x520 3x520x72 float32", *CORES[4][1:], seed=0),
        with_batch_norm("conv2d 2x32x8x8 40x32x3x3 float32 padding=1", f"relu({BATCH_NORM}+r)"),
    ]
    for workload, split in sample([(each, split) for each in workloads for split in (1, 2)], 2):
        config = dataclasses.replace(FAMILY.default(workload.problem, target.device), split=split)
        assert_right(target, workload, [FAMILY.candidate(config, workload.problem, target.device)])


@on_gpus
def test_views_are_read_in_place_and_their_padding_is_not(target, sample):
    plain = parse_workload("batch_dot 3x72x44 3x44x68 float32").problem
    for strides in sample([((44, 132), (0, 72)), ((7, 47), (3100, 70))], 1):
        problem = plain.strided(*strides)
        assert_repeatable(target, FAMILY.default_candidate(problem, target.device), problem)


@on_gpus
def test_every_magnitude_is_multiplied_exactly(target):
    special = [np.inf, -np.inf, np.nan, 0, 1, -1 / 3, 3.4e38, 1e-30, -1e-36, 1e30, 1e-40]
    a, b = np.array(special, "float32")[:, None], np.array(special, "float32")[None]
    problem = parse_workload("dot 11x1 1x11 float32").problem
    candidate = FAMILY.default_candidate(problem, target.device)
    ((result,),) = target.run(candidate, problem, [{"a": a, "b": b}])
    with np.errstate(all="ignore"):
        np.testing.assert_array_equal(result[0], a * b)


@on_gpus
def test_a_binary_for_odd_rows_serves_aligned_ones_but_not_the_reverse(target):
    odd = parse_workload("dot 11x1 1x11 float32").problem
    aligned = parse_workload("dot 12x36 36x20 float32").problem
    for_odd, for_aligned = (
        FAMILY.default_candidate(each, target.device) for each in (odd, aligned)
    )
    assert (for_odd.serves(aligned), for_aligned.serves(odd)) == (True, False)
    assert_repeatable(target, for_odd, aligned)


@pytest.mark.parametrize(
    "text",
    [
        "dot 64x64 64x64 float16",
        "dot 64x64 64x64 float32 tf32",
        "dot 40000x40000 40000x8 float32",
        "conv2d 2x8x9x9 8x1x3x3 float32 groups=8",
        "conv2d_dgrad 2x8x9x9 8x8x3x3 float32",
        "conv2d_wgrad 2x8x9x9 8x8x3x3 float32",
    ],
)
def test_other_problems_are_declined(text):
    assert FAMILY.variant_for(parse_workload(text).problem, device.nominal_gpu(120)) is None


def test_defaults_keep_an_h100_busy_at_ragged_sizes():
    for n in range(1000, 1100, 4):
        problem = parse_workload(f"dot {n}x{n} {n}x{n} float32").problem
        assert default_on_h100(problem).features(problem)["useful_share"] > 0.8


@pytest.mark.parametrize("capability", [80, 90, 120])
def test_defaults_do_not_spill(worker, capability, sample):
    gpu = device.nominal_gpu(capability)
    for text in sample(LARGE, 1):
        used = checks.resources(worker, FAMILY.default_candidate(parse_workload(text).problem, gpu))
        assert used.spilled_bytes == 0, text
