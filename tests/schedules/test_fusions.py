"""Seeded random expressions on every family, against float64."""

import random

import pytest

from tests import expressions
from tests.support import slow
from tvmops import device, schedules
from tvmops.ir import reference
from tvmops.ir.attention import Attention
from tvmops.ir.convolution import WeightGradient
from tvmops.logs.parsing import parse_workload
from tvmops.ops import batchnorm, cross_entropy, expression_text
from tvmops.schedules.hoisting import hoist
from tvmops.tuning import verify

#: A core, the shape of a full input, and those of inputs that broadcast.
CORES = [
    ("dense 70x48 136x48 float16 bias", "70x136", "136 70x1 1"),
    ("dot 37x523 523x67 bfloat16", "37x67", "67 37x1"),
    ("dense 3x130 67x130 float32", "3x67", "67 3x1"),
    ("dot 40x36 40x70 float32 transpose_a", "36x70", "70 36x1"),
    ("batch_dot 3x40x520 3x520x72 bfloat16", "3x40x72", "40x72 3x1x72 3x1x1"),
    ("conv2d 2x24x8x8 40x24x3x3 float16 padding=1", "2x40x8x8", "40x1x1 2x40x1x1 8x1"),
    ("conv2d 2x32x5x7 48x16x1x1 float16 groups=2 channels_last", "2x48x5x7", "48x1x1 2x1x5x7"),
    ("conv2d 2x16x9x7 16x1x3x3 float16 groups=16 channels_last", "2x16x7x5", "16x1x1 7x1"),
    ("conv2d 2x3x17x15 24x3x7x7 float16 stride=2 padding=3", "2x24x9x8", "24x1x1 2x1x9x8"),
    ("conv2d 2x8x5x9 16x8x1x1 float16 channels_last", "2x16x5x9", "16x1x1 2x1x5x1 9"),
    ("layernorm 17x264 float16", "17x264", "264 17x1"),
    ("rmsnorm 5x1031 bfloat16", "5x1031", "1031 1"),
    ("softmax 3x70x12 float32 axis=1", "3x70x12", "70x1 3x1x12 3x70x1"),
    ("groupnorm 2x12x5x7 float16 num_groups=3 channels_last", "2x12x5x7", "12x1x1 2x1x5x7"),
    ("sum 9x300 float32 axis=1", "9x300", "300"),
    ("add 4099 4099 float16", "4099", "4099"),
    ("mul 7x9 7x9 float32", "7x9", "9 7x1"),
]
SEEDS = list(range(6))


def random_workload(core, full, broadcast, seed):
    draw, name = random.Random(f"{core} {seed}"), core.split()[0]
    inputs = {"full": full, "also": full} if draw.random() < 0.3 else {"full": full}
    for number, shape in enumerate(broadcast.split()):
        inputs[f"part{number}"] = shape + draw.choice(["", "", ":float32"])
    names = draw.sample(list(inputs), len(inputs))
    is_contraction, words = name in ("dense", "dot", "batch_dot", "conv2d"), []
    early = 0 if is_contraction else len(names) if name == "sum" else draw.randint(0, len(names))
    if early:
        words = [f"prologue={expressions.random_expression(draw, 'x', names[:early])}"]
        words += ["returns_prologue"] * (name != "sum" and draw.random() < 0.5)
    words.append(f"epilogue={expressions.random_expression(draw, 'y', names[early:])}")
    return parse_workload(" ".join([core, *words, *map("=".join, inputs.items())]))


def assert_right(target, workload, candidates):
    example = reference.example(workload.problem)
    for candidate in candidates:
        (outputs,) = target.run(candidate, workload.problem, [example.inputs])
        assert verify.check(outputs, example) < 0.005, (str(workload), str(candidate))


@pytest.mark.parametrize("case", CORES, ids=lambda case: case[0])
def test_each_family_computes_random_expressions(target, sample, case):
    workloads = [random_workload(*case, seed) for seed in sample(SEEDS, 1)]
    if not any(target.defaults(each.problem) for each in workloads):
        pytest.skip("only a generic kernel takes it")
    for workload in workloads:
        assert_right(target, workload, target.defaults(workload.problem))


BATCH_NORM = "(y-mean)*rsqrt(variance+1e-05)*gamma+beta"


def with_batch_norm(core, epilogue):
    vectors = (f"{name}=40x1x1:float32" for name in ("mean", "variance", "gamma", "beta"))
    residual = ["r=2x40x8x8"] * ("+r" in epilogue)
    return parse_workload(" ".join([core, f"epilogue={epilogue}", *vectors, *residual]))


@pytest.mark.parametrize(
    ("epilogue", "hoisted"),
    [
        (f"relu({BATCH_NORM}+r)", "relu((y-t0)*hoisted0+t3+t4)"),
        (
            f"({BATCH_NORM})*min(relu({BATCH_NORM}+3),6)",
            "((y-t0)*hoisted0+t3)*min(relu((y-t0)*hoisted0+t3+3.0),6.0)",
        ),
        ("relu(y*gamma+beta)*mean+variance", None),
    ],
)
def test_arithmetic_on_vectors_is_hoisted_where_that_saves_some(epilogue, hoisted):
    fusion = with_batch_norm("conv2d 2x8x8x8 40x8x1x1 float16", epilogue).problem.fusion
    found = hoist(fusion).fusion
    assert expression_text.spell(found.epilogue) == hoisted if hoisted else found == fusion


@pytest.mark.parametrize(
    "core",
    [
        "conv2d 2x24x8x8 40x24x3x3 float16 padding=1 bias channels_last",
        "conv2d 2x40x8x8 40x1x3x3 float16 padding=1 groups=40 channels_last",
        *slow(
            "conv2d 2x24x8x8 40x24x1x1 float32",
            "conv2d 2x40x8x8 40x1x3x3 bfloat16 padding=1 groups=40",
        ),
    ],
)
def test_each_family_computes_a_hoisted_batch_norm(target, core):
    workload = with_batch_norm(core, f"relu({BATCH_NORM}+r)")
    assert_right(target, workload, target.defaults(workload.problem))


def activated(text, activation):
    backward = parse_workload(f"batchnorm {text} backward").problem
    return batchnorm.through_activation(backward, activation)


def picked(text):
    return cross_entropy.as_picked(parse_workload(f"cross_entropy {text}"), "float32")


@pytest.mark.parametrize(
    "make",
    [
        lambda: activated("3x8x6x6 float32", "relu"),
        lambda: activated("3x16x5x7 float16 channels_last", "silu"),
        lambda: picked("9x300 float32"),
        lambda: picked("9x300 float16 backward"),
    ],
)
def test_each_family_computes_the_fusions_of_training(target, make):
    problem = make()
    example = reference.example(problem)
    for candidate in target.defaults(problem):
        (outputs,) = target.run(candidate, problem, [example.inputs])
        assert verify.check(outputs, example) < 0.005, str(candidate)


@pytest.mark.parametrize(
    "target", ["emulator", pytest.param("cuda", marks=pytest.mark.gpu)], indirect=True
)
@pytest.mark.parametrize("family", ["cuda.hopper_gemm", "cuda.mma_gemm"])
@pytest.mark.parametrize("joined", [0, 1])
def test_split_k_applies_the_epilogue_once(target, family, joined):
    workload = random_workload(*CORES[3], seed=0)
    own = (
        each
        for each in schedules.space(workload.problem, target.device)
        if each.family.name == family
    )
    split = [each for each in own if (each.config.split, each.config.joined) == (2, joined)]
    if not split:
        pytest.skip("this GPU has no such kernel")
    assert_right(target, workload, split[-1:])


@pytest.mark.parametrize("where", [device.cpu(), device.nominal_gpu(90)], ids=str)
def test_the_cases_reach_every_family(where):
    problems = [random_workload(*case, seed=0).problem for case in CORES]
    reached = {each.family for problem in problems for each in schedules.defaults(problem, where)}
    own = (each for each in schedules.FAMILIES if each.kind == where.kind and each.is_listed)
    fusing = (each for each in own if each.problem_types not in [(WeightGradient,), (Attention,)])
    assert reached == {each for each in fusing if each.name != "cpu.total"}
