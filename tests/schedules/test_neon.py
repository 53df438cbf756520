import shutil

import pytest

from tests.schedules import qemu
from tvmops import schedules
from tvmops.logs.parsing import parse_workload

pytestmark = pytest.mark.skipif(
    not all(map(shutil.which, [qemu.COMPILER, qemu.EMULATOR])),
    reason="it needs qemu-user and gcc-aarch64-linux-gnu",
)

WORKLOADS = [
    "dense 3x70 137x70 bfloat16 bias activation=gelu",
    "dot 5x70 70x137 float16",
    "conv2d 2x18x9x11 21x18x3x3 float32 padding=1 bias activation=silu",
    "conv2d 2x9x9x20 9x1x3x3 float16 padding=1 groups=9 channels_last",
    "conv2d_dgrad 2x6x9x11 10x6x3x3 float32 stride=2",
    "conv2d_wgrad 2x9x8x8 9x1x3x3 float32 groups=9",
    "attention 1x2x3x24 1x1x61x24 1x1x61x24 float32 mask",
    "attention 1x2x50x24 1x1x61x24 1x1x61x24 bfloat16 causal backward",
    "softmax 7x301 float16",
    "layernorm 7x301 float32 backward",
    "groupnorm 2x12x5x7 bfloat16 num_groups=3 channels_last activation=silu",
    "cross_entropy 7x301 float32",
    "add 1001 1001 bfloat16",
    "sum 40001 float32",
]


def kernels():
    workloads = map(parse_workload, WORKLOADS)
    return [
        (own, each) for each in workloads for own in schedules.defaults(each.problem, qemu.NEON)
    ]


def test_the_workloads_reach_every_family():
    listed = {each for each in schedules.FAMILIES if each.kind == "cpu" and each.is_listed}
    assert {candidate.family for candidate, _ in kernels()} == listed


def test_neon_kernels_are_right_under_qemu(worker, sample):
    for candidate, workload in sample(kernels(), 8):
        assert worker.call(qemu.verify, candidate, workload) < 0.02, candidate
