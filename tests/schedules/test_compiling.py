"""Machine code for devices that need not be here."""

import dataclasses
import re

import pytest

from tests.schedules import checks
from tvmops import device, schedules
from tvmops.compiler import codegen
from tvmops.logs.parsing import parse_workload
from tvmops.schedules.cuda.gemm import hopper

FAMILIES_BY_CAPABILITY = {
    80: ["cuda.mma_gemm"],
    90: ["cuda.hopper_gemm", "cuda.tma_mma_gemm", "cuda.mma_gemm"],
    120: ["cuda.tma_mma_gemm", "cuda.mma_gemm"],
}
TRAINING = [
    *(f"dot 4096x4096 4096x4096 float32 tf32 {words}" for words in ("", "transpose_a")),
    *(
        f"{name} {layer.format(dtype)} {layout}"
        for name in ("conv2d", "conv2d_dgrad", "conv2d_wgrad")
        for layer in (
            "64x256x32x32 256x256x3x3 {} padding=1",
            "64x64x56x56 128x64x3x3 {} stride=2 padding=1",
            "64x256x56x56 64x256x1x1 {}",
            "32x3x224x224 64x3x7x7 {} stride=2 padding=3",
        )
        for dtype, layout in [("float16", "channels_last"), ("float32 tf32", "")]
    ),
]


@pytest.mark.parametrize("capability", FAMILIES_BY_CAPABILITY)
@pytest.mark.parametrize(
    "text",
    [
        "dot 4096x4096 4096x4096 float16",
        "dot 512x512 512x512 bfloat16 transpose_a transpose_b",
        "dense 1028x1028 1025x1028 float32 bias activation=gelu",
        "dense 4096x4096 4096x4096 float16 bias activation=gelu epilogue=y+r r=4096x4096",
        "conv2d 8x64x28x28 64x64x3x3 float16 padding=1 bias activation=relu",
    ],
)
def test_every_cuda_family_compiles_for_each_architecture_that_it_claims(worker, capability, text):
    gpu = device.nominal_gpu(capability)
    candidates = schedules.defaults(parse_workload(text).problem, gpu)
    expected = FAMILIES_BY_CAPABILITY[capability]
    if "float32" in text:
        expected = ["cuda.hopper_gemm"] * (capability == 90) + ["cuda.fma_gemm", "cuda.mma_gemm"]
    assert [each.family.name for each in candidates[:-1]] == expected
    for candidate in candidates:
        used = checks.resources(worker, candidate)
        assert used.code_bytes > 1000
        assert used.spilled_bytes == 0, candidate
        assert used.shared_bytes <= gpu.shared_bytes


@pytest.mark.parametrize("capability", FAMILIES_BY_CAPABILITY)
def test_the_defaults_for_training_do_not_spill(worker, capability, sample):
    gpu = device.nominal_gpu(capability)
    for text in sample(TRAINING, 2):
        for candidate in schedules.defaults(parse_workload(text).problem, gpu)[:2]:
            assert checks.resources(worker, candidate).spilled_bytes == 0, (text, candidate)


@pytest.mark.parametrize("capability", FAMILIES_BY_CAPABILITY)
def test_the_default_leaves_registers_for_a_residual_of_odd_rows(worker, capability):
    text = "dense 4097x4096 4099x4096 float16 bias activation=gelu epilogue=y+r r=4097x4099"
    default = schedules.defaults(parse_workload(text).problem, device.nominal_gpu(capability))[0]
    assert checks.resources(worker, default).spilled_bytes == 0


def test_wgmmas_that_read_registers_stay_asynchronous(worker):
    default = schedules.defaults(parse_workload(TRAINING[0]).problem, device.nominal_gpu(90))[0]
    assert hopper.is_swapped(default.variant)
    assert not checks.resources(worker, default).serialises_wgmma


@pytest.mark.parametrize("size", ["1028x1028", "1026x1026", "1025x1025"])
@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_unaligned_sizes_compile_for_sm_120(worker, size, dtype):
    workload = parse_workload(f"dot {size} {size} {dtype}")
    candidate = schedules.defaults(workload.problem, device.nominal_gpu(120))[0]
    assert checks.resources(worker, candidate).registers > 0


def test_the_mma_space_fits_99_kb_on_every_gpu():
    space = schedules.space(
        parse_workload("dot 512x4096 4096x512 float16").problem, device.nominal_gpu(90)
    )
    sizes = [each.config.shared_bytes for each in space if each.family.name == "cuda.mma_gemm"]
    assert 0 < max(sizes) <= 99 * 1024


@pytest.mark.parametrize(
    ("arch", "multiply_add"),
    [
        ("x86-64-v3", r"vfmadd\w+\s.*ymm"),
        ("x86-64-v4", r"vfmadd\w+\s.*zmm"),
        ("neon", r"fmla\s.*4s"),
    ],
)
@pytest.mark.parametrize(
    ("text", "least"),
    [
        ("dot 99x99 99x99 float32", 96),
        ("conv2d 1x64x28x28 64x64x1x1 float32 channels_last", 24),
        ("conv2d 1x64x28x28 64x64x3x3 float32 stride=2 padding=1 channels_last", 24),
    ],
)
def test_the_cpu_kernel_keeps_its_accumulators_in_the_targets_vector_registers(
    worker, arch, multiply_add, text, least
):
    cpu = dataclasses.replace(device.cpu(), arch=arch)
    candidate = schedules.defaults(parse_workload(text).problem, cpu)[0]
    blocks = re.split(r"\n\.LBB\w+:", worker.call(codegen.assembly, candidate))
    inner_loop = max(blocks, key=lambda block: len(re.findall(multiply_add, block)))
    assert len(re.findall(multiply_add, inner_loop)) >= least
    assert not re.search(r"vmov\w+\s+%[yz]mm\d+, .*\(|\bst[rp]\s", inner_loop)
