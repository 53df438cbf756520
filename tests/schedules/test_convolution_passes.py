"""A convolution's three passes on tensor cores, against float64 values that tvmops has no part in.

The operands are small whole numbers, whose sums are exact in any order and in TF32.
"""

import dataclasses
import random

import numpy as np
import pytest

from tests import references
from tests.ops import conv_gradients
from tests.schedules import checks, targets
from tvmops import device
from tvmops.ir.expression import apply
from tvmops.ir.problem import Fusion, Input
from tvmops.logs.parsing import parse_workload
from tvmops.schedules.cuda.gemm.hopper import HopperConvAsGemm, HopperGemm
from tvmops.schedules.cuda.gemm.mma import Config, MmaConvAsGemm, MmaGemm

on_gpus = pytest.mark.parametrize("target", targets.NAMES[1:], indirect=True)
#: The one for convolutions that can be a GEMM of one tap, and the one for the others.
FAMILIES = {"hopper": (HopperConvAsGemm(), HopperGemm()), "mma": (MmaConvAsGemm(), MmaGemm())}
on_both = pytest.mark.parametrize("kind", FAMILIES)

#: Each reaches a loader, a k loop or an epilogue that the others do not.
CASES = [
    "conv2d 3x40x9x11 72x40x3x3 float32 tf32 padding=1 channels_last",
    "conv2d 2x3x21x19 20x3x7x7 float16 stride=2 padding=3",
    "conv2d_dgrad 3x72x9x11 40x72x3x3 float32 tf32 stride=2 padding=1 channels_last",
    "conv2d_dgrad 2x24x9x12 20x12x2x3 bfloat16 stride=3,2 padding=0,2 dilation=1,2 groups=2",
    "conv2d_dgrad 2x24x12x12 72x24x1x1 float32 tf32",
    "conv2d_wgrad 9x40x8x8 72x40x3x3 float32 tf32 padding=1",
    "conv2d_wgrad 5x48x13x11 16x24x3x2 float16 stride=1,2 padding=2 groups=2 channels_last",
    "conv2d_wgrad 4x24x12x14 72x24x1x1 bfloat16",
]
MORE_CASES = [
    "conv2d 2x3x32x48 72x3x16x16 float32 tf32 stride=16 channels_last",
    "conv2d 3x1x12x12 6x1x5x5 bfloat16 dilation=2,1",
    "conv2d 3x40x8x17 72x40x1x1 float16",
    "conv2d_dgrad 2x3x32x32 24x3x16x16 float16 stride=16",
    "conv2d_dgrad 3x72x9x10 40x72x1x1 float16 stride=2 channels_last",
    "conv2d_dgrad 3x40x8x8 136x40x3x3 float16 padding=1",
    "conv2d_dgrad 2x20x7x9 66x10x3x3 float32 stride=2 padding=3 groups=2 channels_last",
    "conv2d_wgrad 4x3x37x35 64x3x7x7 float16 stride=2 padding=3 channels_last",
    "conv2d_wgrad 4x4x32x48 72x4x16x16 float32 tf32 stride=16",
    "conv2d_wgrad 7x40x7x7 24x40x3x3 float32 tf32 padding=1",
    "conv2d_wgrad 7x40x9x9 136x40x1x1 float32 tf32 channels_last",
    "conv2d_wgrad 7x20x9x9 18x10x3x3 float32 padding=1 groups=2",
]
#: Persistent blocks take several tiles of these, or k is split over the whole GPU.
LARGE = [
    f"conv2d{name} {operands.format(dtype)} {layout}"
    for name in ("", "_dgrad", "_wgrad")
    for operands in (
        "20x128x32x32 256x128x3x3 {} padding=1",
        "16x64x56x56 128x64x3x3 {} stride=2 padding=1",
        "16x256x28x28 64x256x1x1 {}",
        "4x3x224x224 64x3x7x7 {} stride=2 padding=3",
    )
    for dtype, layout in [("float16", "channels_last"), ("float32 tf32", "")]
]


def drawn(seed):
    """The text of a workload with random options."""
    pick = random.Random(seed).choice
    groups, channels, filters = pick([1, 1, 2, 3]), pick([2, 3, 8, 13, 32, 72]), pick([5, 16, 72])
    choices = [1, 2, 3, 5], [1, 1, 2, 3], [0, 1, 3], [1, 1, 2]
    taps, stride, padding, dilation = ([pick(each), pick(each)] for each in choices)
    image = [(taps[axis] - 1) * dilation[axis] + pick([1, 4, 8, 9]) for axis in range(2)]
    shapes = (pick([1, 3, 7]), groups * channels, *image), (groups * filters, channels, *taps)
    options = {"stride": stride, "padding": padding, "dilation": dilation}
    words = [
        pick(["conv2d", "conv2d_dgrad", "conv2d_dgrad", "conv2d_wgrad", "conv2d_wgrad"]),
        *("x".join(map(str, shape)) for shape in shapes),
        pick(["float16", "bfloat16", "float32", "float32 tf32", "float32 tf32"]),
        *(f"{name}={down},{across}" for name, (down, across) in options.items()),
        f"groups={groups}",
        pick(["", "channels_last"]),
    ]
    return " ".join(words)


def kernel_for(target, kind, problem, seed=None):
    """The default, or with a seed any config."""
    where = target.device
    if kind == "hopper" and where.arch != "sm_90a":
        pytest.skip("needs Hopper")
    family = next(each for each in FAMILIES[kind] if each.variant_for(problem, where))
    if seed is None:
        return family.default_candidate(problem, where)
    return random.Random(seed).choice(family.space(problem, where))


def operands(workload):
    """All three, in NCHW."""
    x, weight = workload.shapes
    dy = x[0], weight[0], *workload.problem.sizes[-2:]
    numbers, shapes = np.random.default_rng(0), {"x": x, "weight": weight, "dy": dy}
    return {name: numbers.integers(-2, 3, shape).astype(float) for name, shape in shapes.items()}


def exact(workload, x, weight, dy):
    geometry = workload.options.pairs(), workload.options.groups
    with np.errstate(invalid="ignore"):
        if workload.problem.result == "y":
            return references.conv2d(x, weight, 0, *geometry[0], geometry[1])
        dx, dweight, _ = conv_gradients.exact(dy, x, weight, *geometry[0], geometry[1])
    return dx if workload.problem.result == "dx" else dweight


def stored(problem, array):
    return np.moveaxis(array, 1, -1) if problem.channels_last else array


def assert_exact(target, kernel, workload, arrays):
    problem = workload.problem
    inputs = {name: stored(problem, array) for name, array in arrays.items()}
    ((result,),) = target.run(kernel, problem, [inputs])
    expected = stored(problem, exact(workload, **arrays)).astype(result.dtype)
    np.testing.assert_array_equal(
        result.astype(float).ravel(), expected.astype(float).ravel(), f"{workload}: {kernel}"
    )


def check(target, kind, text, seed=None):
    workload = parse_workload(text)
    kernel = kernel_for(target, kind, workload.problem, seed)
    assert_exact(target, kernel, workload, operands(workload))


@on_gpus
@on_both
@pytest.mark.parametrize("text", CASES)
def test_defaults_are_exact(target, kind, text):
    check(target, kind, text)


@on_gpus
@on_both
def test_other_configs_are_exact(target, kind, sample):
    for text in sample(CASES + MORE_CASES, 12 if target.device in device.gpus() else 1):
        check(target, kind, text, seed=text)


@on_gpus
@on_both
def test_any_options_and_config_are_exact(target, kind, sample):
    for seed in sample(range(60), 2):
        check(target, kind, drawn(seed), seed)


@pytest.mark.gpu
@pytest.mark.parametrize("target", ["cuda"], indirect=True)
@on_both
@pytest.mark.parametrize("text", LARGE)
def test_large_results_are_right_and_repeat(target, kind, text):
    workload = parse_workload(text)
    kernel = kernel_for(target, kind, workload.problem)
    checks.assert_right_and_repeatable(workload, target.device, [kernel])


@on_gpus
@on_both
@pytest.mark.parametrize("text", CASES[1:])
def test_an_infinity_or_nan_reaches_only_what_depends_on_it(target, kind, text):
    """Folded windows, phases and the ends of k must not multiply it by zeros of their own."""
    workload = parse_workload(text)
    arrays = {name: np.where(each, each, 1) for name, each in operands(workload).items()}
    images = arrays["dy" if workload.problem.result == "dx" else "x"]
    images[0, -1, 0, 1], images[1, 0, 2, 2], images[-1, 1, -1, -1] = np.inf, np.nan, -np.inf
    assert_exact(target, kernel_for(target, kind, workload.problem), workload, arrays)


@on_gpus
@pytest.mark.parametrize(("kind", "text"), [("hopper", CASES[2]), ("mma", CASES[5])])
def test_a_gradient_can_be_added_to_an_array(target, kind, text):
    workload = parse_workload(text)
    plain, arrays = workload.problem, operands(workload)
    added = Input("old", plain.dtype, follows=(True,) * len(plain.domain))
    problem = plain.fused(Fusion(epilogue=apply("+", "y", "old"), inputs=(added,)))
    gradient = stored(problem, exact(workload, **arrays))
    inputs = {name: stored(problem, array) for name, array in arrays.items()}
    old = np.arange(gradient.size) % 251
    ((result,),) = target.run(kernel_for(target, kind, problem), problem, [inputs | {"old": old}])
    np.testing.assert_array_equal(result.ravel(), gradient.ravel() + old)


@on_gpus
@on_both
@pytest.mark.parametrize("in_nchw", [("x", "weight"), ("x",)])
def test_a_channels_last_first_layer_reads_nchw_operands(target, kind, in_nchw):
    workload = parse_workload(f"{CASES[1]} channels_last")
    problem, arrays = dataclasses.replace(workload.problem, in_nchw=in_nchw), operands(workload)
    inputs = {name: a if name in in_nchw else stored(problem, a) for name, a in arrays.items()}
    ((result,),) = target.run(kernel_for(target, kind, problem), problem, [inputs])
    np.testing.assert_array_equal(
        result.ravel(), stored(problem, exact(workload, **arrays)).ravel()
    )
    assert not FAMILIES[kind][1].variant_for(problem, target.device)


@on_gpus
@pytest.mark.parametrize(
    "text", [CASES[0], CASES[2], "conv2d 3x24x9x11 72x24x1x1 float16 channels_last"]
)
def test_narrow_tiles_are_exact(target, text):
    workload, narrow = parse_workload(text), Config(128, 32, 32, warps_m=4, warps_n=1, stages=3)
    kernel = MmaGemm().candidate(narrow, workload.problem, target.device)
    assert_exact(target, kernel, workload, operands(workload))


@on_gpus
def test_a_wgrad_binary_splits_k_as_other_sizes_need(target):
    kernel, splits = kernel_for(target, "mma", parse_workload(CASES[7]).problem), set()
    for samples in (1, 16):
        workload = parse_workload(f"conv2d_wgrad {samples}x40x8x8 68x40x1x1 bfloat16")
        assert kernel.serves(workload.problem)
        assert_exact(target, kernel, workload, operands(workload))
        partials = kernel.family.workspaces(kernel.config, kernel.variant, workload.problem)[-1]
        splits.add(partials.shape[0])
    assert len(splits) == 2


@pytest.mark.parametrize("capability", [80, 90, 120])
def test_each_family_has_a_default_for_all_that_it_takes(capability):
    gpu = device.nominal_gpu(capability)
    for text in [*CASES, *MORE_CASES, *LARGE, *map(drawn, range(200))]:
        problem = parse_workload(text).problem
        families = [f for pair in FAMILIES.values() for f in pair if f.variant_for(problem, gpu)]
        assert MmaGemm() in families, text
        for family in families:
            assert family.default_candidate(problem, gpu), (text, family)
