"""The wgmma attention kernel, on the emulator and on a Hopper GPU."""

import random
from dataclasses import replace

import numpy as np
import pytest

from tests.schedules import checks, targets
from tests.schedules.test_attention_families import problem_of
from tvmops import device, schedules
from tvmops.ir import reference
from tvmops.ir.attention import View
from tvmops.schedules.cuda.attention.hopper import Config, HopperAttention
from tvmops.tuning import verify

FAMILY = HopperAttention()
HOPPER = device.nominal_gpu(90)
WIDTHS = [(8, 8), (40, 72), (64, 64), (128, 128), (192, 128), (136, 200), (256, 256)]


@pytest.fixture
def hopper(target):
    if target.device.arch != HOPPER.arch:
        pytest.skip("it needs wgmma")
    return target


def assert_right(target, candidate, problem):
    example = reference.example(problem)
    (outputs,) = target.run(candidate, problem, [example.inputs])
    assert verify.measure(outputs, example)[1] == [], str(candidate)


@targets.on_gpus
@pytest.mark.parametrize(
    ("queries", "keys", "widths", "options", "config"),
    [
        # The emulated GPU has four multiprocessors, so a persistent block takes several tiles.
        ("1x4x330", "1x2x300", (40, 40), "bfloat16 causal", Config(2, 64, 3, 1, persistent=1)),
        ("1x1x70", "1x1x197", (64, 64), "bfloat16", Config(1, 112)),
        ("1x1x130", "1x1x250", (64, 64), "float16 causal", Config(2, 208, pingpong=1)),
        ("1x1x200", "1x1x290", (128, 72), "float16", Config(3, 64, 2, pingpong=1)),
    ],
)
def test_pipelines_wrap_round(hopper, queries, keys, widths, options, config):
    problem = problem_of(queries, keys, widths, options)
    assert_right(hopper, FAMILY.candidate(config, problem, hopper.device), problem)


@targets.on_gpus
def test_random_configs_on_random_problems(hopper, sample):
    for seed in sample(list(range(30)), 1):
        draw = random.Random(seed)
        queries, keys = draw.choice([64, 65, 150, 197, 260]), draw.choice([1, 17, 128, 197, 400])
        heads, key_heads = draw.choice([(1, 1), (2, 2), (3, 1)])
        options = f"{draw.choice(['half', 'bf16'])} {draw.choice(['', 'causal'])}"
        shapes = f"1x{heads}x{queries}", f"1x{key_heads}x{keys}", draw.choice(WIDTHS)
        problem = problem_of(*shapes, options)
        assert_right(hopper, draw.choice(FAMILY.space(problem, hopper.device)), problem)


@targets.on_gpus
def test_views_of_one_packed_array_with_a_logsumexp(hopper):
    batch, heads, length, width = 2, 3, 70, 16
    plain = problem_of("2x3x70", "2x3x70", (width, width), "float16 causal")
    span, strides = 3 * batch * heads * length * width, (3 * heads * width, 3 * width)
    views = {
        name: View("qkv", span, place * width, *strides, batch * strides[0])
        for place, name in enumerate("qkv")
    }
    views["y"] = View.of("y", plain.shape("y"), (length * heads * width, width, heads * width, 1))
    views["statistics"] = View.of("statistics", (batch, heads, length, 1))
    problem = replace(plain, saves_logsumexp=True).with_views(**views)
    assert_right(hopper, FAMILY.default_candidate(problem, hopper.device), problem)


@targets.on_gpus
def test_huge_scores_and_nan_stay_in_their_rows(hopper):
    problem = problem_of("1x1x64", "1x1x150", (16, 16), "float16")
    q, k, v = np.zeros((64, 16)), np.zeros((150, 16)), np.arange(150.0)[:, None].repeat(16, 1)
    q[0], k[140], q[1, 5] = 60000, 60000, np.nan
    candidate = FAMILY.default_candidate(problem, hopper.device)
    ((y, _),) = hopper.run(candidate, problem, [{"q": q, "k": k, "v": v}])
    np.testing.assert_array_equal(y, np.repeat([140, np.nan, *[74.5] * 62], 16))


def test_what_it_leaves_to_the_other_families():
    def families(problem, where=HOPPER):
        return [each.family.name for each in schedules.defaults(problem, where)][:-1]

    def heads(options="float16", queries=512, width=64):
        return problem_of(f"2x4x{queries}", "2x4x512", (width, width), options)

    for width in range(8, 257, 8):
        assert families(heads(width=width)) == [FAMILY.name, "cuda.mma_attention"]
    broadcast = heads().with_views(k=View.of("k", (2, 1, 512, 64)))
    others = heads("float32"), heads("float16 mask"), heads(queries=1), heads(width=264), broadcast
    for problem in others:
        assert families(problem) == ["cuda.mma_attention"]
    assert FAMILY.name not in families(heads("float16 backward"))
    assert families(heads(), device.nominal_gpu(120)) == ["cuda.mma_attention"]


def test_defaults_neither_spill_nor_serialise_nor_wait_for_registers(worker, sample):
    problems = [
        problem_of(f"8x8x{length}", f"8x2x{length}", (width, width), f"bfloat16 {causal}")
        for width in (64, 128, 192, 256)
        for length in (64, 128, 197, 1024, 4096)
        for causal in ("", "causal")
    ]
    defaults = dict.fromkeys(FAMILY.default_candidate(each, HOPPER) for each in problems)
    for candidate in sample(list(defaults), 2):
        found, config = checks.resources(worker, candidate), candidate.config
        assert (found.spilled_bytes, found.serialises_wgmma) == (0, False), str(candidate)
        kept, taken = config.registers
        assert kept + config.consumers * taken <= (config.consumers + 1) * found.registers
