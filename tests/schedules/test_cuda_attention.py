"""The mma.sync attention kernels in many configs, on the emulator and on a GPU."""

import random

import pytest

from tests.schedules import checks, targets
from tests.schedules.test_attention_families import PASSES, problem_of
from tvmops import device, schedules
from tvmops.bench import attention
from tvmops.ir import reference
from tvmops.logs.parsing import parse_workload
from tvmops.tuning import verify

MASKS = ["", "mask", "mask mask_shape={keys} mask_dtype=float32", "mask mask_shape={queries}x1"]
WIDTHS = [(8, 8), (40, 72), (64, 64), (128, 128), (200, 136), (512, 512)]


def random_problem(draw, step):
    queries, keys = draw.choice([1, 5, 33, 70, 150]), draw.choice([1, 17, 64, 131, 530])
    words = (draw.choice(each) for each in (["half", "bf16", "fp32"], MASKS, ["", "causal"]))
    options = " ".join([*words, step]).format(queries=queries, keys=keys)
    heads, key_heads = draw.choice([(1, 1), (2, 2), (3, 1), (4, 2)])
    return problem_of(f"1x{heads}x{queries}", f"1x{key_heads}x{keys}", draw.choice(WIDTHS), options)


def mma_space(problem, where):
    return [each for each in schedules.space(problem, where) if "mma" in each.family.name]


@targets.on_gpus
@pytest.mark.parametrize("step", PASSES)
def test_random_configs_on_random_problems(target, sample, step):
    for seed in sample(list(range(30)), 2):
        draw = random.Random(f"{seed} {step}")
        problem = random_problem(draw, step)
        candidate, example = (
            draw.choice(mma_space(problem, target.device)),
            reference.example(problem),
        )
        (outputs,) = target.run(candidate, problem, [example.inputs])
        assert verify.measure(outputs, example)[1] == [], (seed, str(candidate))


@targets.on_gpus
def test_one_query_is_split_along_a_long_cache(target):
    problem = problem_of("1x4x1", "1x1x1100", (64, 64), "bfloat16 mask")
    candidate, example = target.defaults(problem)[0], reference.example(problem)
    assert candidate.config.split == 4
    assert verify.check(target.run(candidate, problem, [example.inputs])[0], example) < 0.02


@pytest.mark.parametrize("capability", [80, 90, 120])
def test_the_suites_defaults_compile_and_do_not_spill(worker, sample, capability):
    for text in sample(attention.suite("cuda"), 1):
        found = schedules.defaults(parse_workload(text).problem, device.nominal_gpu(capability))
        (candidate,) = (each for each in found if "mma" in each.family.name)
        allowed = 32 if "float32" in text else 0  # bytes
        assert checks.resources(worker, candidate).spilled_bytes <= allowed, (text, str(candidate))


@pytest.mark.parametrize("step", PASSES)
@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_every_width_has_a_default_within_99_kb(sample, step, dtype):
    for width in sample(list(range(8, 513, 8)), 6):
        problem = problem_of("2x4x300", "2x2x300", (width, width), f"{dtype} mask {step}")
        candidate = schedules.defaults(problem, device.nominal_gpu(120))[0]
        layouts = candidate.family.layouts(candidate.config, problem)
        assert max(each.shared_bytes for each in layouts) <= 99 * 1024
