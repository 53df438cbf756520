"""The family that feeds mma.sync by TMA, against float64, on the emulator and on a GPU."""

import dataclasses
import random

import pytest

from tests.schedules import checks, test_fusions, test_gemm_families
from tests.schedules.targets import on_gpus
from tvmops import device
from tvmops.logs.parsing import parse_workload
from tvmops.schedules.cuda.gemm.tma_mma import Config, TmaMmaGemm

FAMILY = TmaMmaGemm()
WORKLOADS = [
    *(text for text in test_gemm_families.MATRICES if "float32" not in text),
    "dense 200x140 136x140 float32 tf32 bias activation=relu",
    "dot 70x600 67x70 float32 tf32 transpose_a transpose_b",
    "conv2d 3x40x9x11 72x40x3x3 float32 tf32 padding=1 channels_last bias",
    "conv2d 2x24x8x16 72x24x3x3 float32 tf32 stride=2 padding=1",
    "conv2d_dgrad 3x72x9x11 40x72x3x3 float16 padding=1 channels_last",
    "conv2d_dgrad 2x24x13x11 72x24x3x3 bfloat16 stride=2 padding=1",
    "conv2d_dgrad 2x72x12x12 24x72x1x1 float16 stride=2 channels_last",
    "conv2d_wgrad 5x72x11x11 40x72x3x3 float16 padding=1 channels_last",
    "conv2d_wgrad 5x40x8x16 72x40x1x1 bfloat16",
]
FUSIONS = [
    case
    for case in test_fusions.CORES
    if FAMILY.variant_for(parse_workload(case[0]).problem, device.nominal_gpu(120))
]
DEFAULTS = [
    "dot 4096x4096 4096x4096 float16",
    "dot 4095x4097 4095x4097 bfloat16 transpose_a",
    "dense 4096x4096 4096x4096 float32 tf32 bias",
    "dense 4096x4096 4096x4096 float16 epilogue=y*s+r r=4096x4096 s=4096x4096",
    "conv2d 64x64x55x55 256x64x3x3 float16 padding=1 bias epilogue=relu(y+r) r=64x256x55x55",
    "conv2d 64x256x32x32 256x256x3x3 float16 padding=1 channels_last",
    "conv2d 64x256x32x32 256x256x3x3 float16 padding=1 bias activation=gelu",
    "conv2d 64x64x56x56 256x64x1x1 float16 channels_last bias epilogue=relu(y+r) r=64x256x56x56",
    "conv2d 64x64x55x55 256x64x3x3 float32 tf32 padding=1 bias",
    "conv2d_dgrad 64x256x32x32 256x256x3x3 float16 padding=1 channels_last",
    "conv2d_dgrad 64x64x56x56 128x64x3x3 float32 tf32 stride=2 padding=1",
    "conv2d_wgrad 64x256x32x32 256x256x3x3 float16 padding=1 channels_last",
]


def one_multiprocessor(target):
    """So that every block takes several tiles, even of a small result."""
    if target.device.capability < 90:
        pytest.skip("this GPU has no TMA")
    return dataclasses.replace(target.device, multiprocessors=1)


def check_some_configs(target, workload, count):
    space = FAMILY.space(workload.problem, one_multiprocessor(target))
    assert space, str(workload)
    chosen = random.Random(str(workload)).sample(space, min(count, len(space)))
    test_fusions.assert_right(target, workload, chosen)


@on_gpus
def test_gemms_and_convolutions(target, sample):
    for text in sample(WORKLOADS, 3):
        check_some_configs(
            target, parse_workload(text), count=2 if target.device in device.gpus() else 1
        )


@on_gpus
def test_random_epilogues(target, sample):
    for case in sample(FUSIONS, 1):
        check_some_configs(target, test_fusions.random_workload(*case, seed=0), count=1)


@on_gpus
@pytest.mark.parametrize("config", [Config(256, 128, 4, 2, 2), Config(96, 64, 2, 2, 4)], ids=str)
def test_a_tile_may_have_fewer_steps_than_stages_or_more(target, config):
    for k in range(56, 64 * (config.stages + 1), 64):
        workload = parse_workload(f"dense 264x{k} 136x{k} float16 epilogue=y+r r=264x136")
        candidate = FAMILY.candidate(config, workload.problem, one_multiprocessor(target))
        test_fusions.assert_right(target, workload, [candidate])


@on_gpus
def test_every_shape_of_tile(target, sample):
    for words in ("264x136 136x264 float16", "136x264 264x136 bfloat16 transpose_a transpose_b"):
        workload = parse_workload(f"dot {words}")
        space = FAMILY.space(workload.problem, one_multiprocessor(target))
        shapes = {(each.config.extents, each.config.warp_tile): each for each in space}
        test_fusions.assert_right(target, workload, sample(list(shapes.values()), 1))


@pytest.mark.gpu
@pytest.mark.parametrize("text", [each for each in test_gemm_families.LARGE if "t32" not in each])
def test_large_results_are_the_same_every_time(text, sample):
    workload, gpu = parse_workload(text), device.find("cuda", 0)
    checks.assert_right_and_repeatable(
        workload, gpu, sample(FAMILY.space(workload.problem, gpu), 6)
    )


@pytest.mark.parametrize("capability", [90, 120])
def test_defaults_do_not_spill(worker, capability, sample):
    for text in sample(DEFAULTS, 1):
        default = FAMILY.default_candidate(
            parse_workload(text).problem, device.nominal_gpu(capability)
        )
        assert checks.resources(worker, default).spilled_bytes == 0, text


def test_hopper_has_the_very_space_of_sm_120_and_older_gpus_have_none():
    problem = parse_workload(DEFAULTS[0]).problem
    ada, hopper, blackwell = (
        [each.config for each in FAMILY.space(problem, device.nominal_gpu(capability))]
        for capability in (89, 90, 120)
    )
    assert (ada, hopper) == ([], blackwell)
    assert 0 < max(each.shared_bytes for each in hopper) <= 99 * 1024


@pytest.mark.parametrize(("l2_megabytes", "group"), [(0, 8), (24, 8), (64, 16), (128, 32)])
def test_the_default_group_follows_l2(l2_megabytes, group):
    gpu = dataclasses.replace(device.nominal_gpu(120), l2_bytes=l2_megabytes << 20)
    problem = parse_workload("dot 8192x4096 4096x8192 float16").problem
    assert FAMILY.default(problem, gpu).group == group
