"""The wgmma kernels of attention's backward pass, on the emulator and on a Hopper GPU."""

import random
from dataclasses import replace

import numpy as np
import pytest

from tests.schedules import checks, targets
from tests.schedules.test_attention_families import problem_of
from tests.schedules.test_hopper_attention import HOPPER, hopper  # noqa: F401 (a fixture)
from tvmops import device, schedules
from tvmops.ir import reference
from tvmops.ir.attention import View
from tvmops.schedules.cuda.attention.hopper_backward import Config, HopperAttentionBackward
from tvmops.tuning import verify

FAMILY = HopperAttentionBackward()
WIDTHS = [(8, 8), (40, 72), (64, 64), (96, 96), (128, 56), (128, 128)]


@pytest.fixture
def run(hopper):  # noqa: F811
    """Runs this family's kernels on outputs that are full of NaN."""

    def run(problem, *inputs, config=None):
        config = config or FAMILY.default(problem, hopper.device)
        candidate = FAMILY.candidate(config, problem, hopper.device)
        return hopper.run(candidate, problem, *([each] for each in inputs))

    return run


def assert_right(run, problem, config=None, times=1):
    example = reference.example(problem)
    first, *others = run(problem, *[example.inputs] * times, config=config)
    assert verify.measure(first, example)[1] == [], config
    for other in others:
        assert [each.tobytes() for each in other] == [each.tobytes() for each in first], config


@targets.on_gpus
@pytest.mark.parametrize(
    ("queries", "keys", "widths", "options", "config"),
    [
        # The emulated GPU has four multiprocessors, so a persistent block takes several tiles.
        ("1x4x200", "1x2x270", (40, 40), "bfloat16 causal", Config(64, 64, 1, persistent=1)),
        ("1x1x260", "1x1x250", (128, 72), "float16", Config(80, 80)),
    ],
)
def test_pipelines_wrap_round(run, queries, keys, widths, options, config):
    assert_right(run, problem_of(queries, keys, widths, f"{options} backward"), config)


@targets.on_gpus
def test_random_configs_on_random_problems(run, sample):
    for seed in sample(list(range(30)), 1):
        draw = random.Random(seed)
        queries, keys = draw.choice([64, 65, 150, 197, 260]), draw.choice([1, 17, 128, 197, 400])
        heads, key_heads = draw.choice([(1, 1), (2, 2), (3, 1)])
        options = f"{draw.choice(['half', 'bf16'])} {draw.choice(['', 'causal'])} backward"
        shapes = f"1x{heads}x{queries}", f"1x{key_heads}x{keys}", draw.choice(WIDTHS)
        problem = problem_of(*shapes, options)
        assert_right(run, problem, draw.choice(FAMILY.space(problem, HOPPER)).config)


@targets.on_gpus
def test_views_of_one_packed_array_with_a_logsumexp_repeat(run):
    batch, heads, length, width = 2, 2, 70, 16
    plain = problem_of("2x2x70", "2x2x70", (width, width), "float16 causal backward")
    span, strides = 3 * batch * heads * length * width, (3 * heads * width, 3 * width)
    views = {
        prefix + name: View(f"{prefix}qkv", span, place * width, *strides, batch * strides[0])
        for prefix in ("", "d")
        for place, name in enumerate("qkv")
    }
    views["dy"] = View.of("dy", plain.shape("y"), (length * heads * width, width, heads * width, 1))
    views["statistics"] = View.of("statistics", (batch, heads, length, 1))
    assert_right(run, replace(plain, saves_logsumexp=True).with_views(**views), times=2)


@targets.on_gpus
def test_padding_and_unseen_keys_add_nothing_beside_very_low_scores(run):
    """The weight of a score of zero, which is that of the padding, would overflow."""
    problem = problem_of("1x1x70", "1x1x150", (16, 16), "float16 causal backward")
    seen, ones = np.arange(1.0, 71), np.ones((150, 16))
    inputs = {"q": -8 * ones[:70], "k": 8 * ones, "v": ones, "y": ones[:70], "dy": ones[:70]}
    inputs["statistics"] = np.stack([np.full(70, -256.0), np.log(seen)], 1)
    ((dq, dk, dv),) = run(problem, inputs)
    np.testing.assert_array_equal(np.concatenate([dq, dk]), 0)
    expected = np.pad(np.cumsum(1 / seen[::-1])[::-1], (0, 80))
    np.testing.assert_allclose(dv, expected.repeat(16), rtol=2e-3)


@pytest.mark.parametrize("target", targets.NAMES[2:], indirect=True)
@pytest.mark.parametrize("options", ["float16", "bfloat16 causal"])
@pytest.mark.parametrize("width", [64, 128])
def test_large_problems_repeat_with_many_tiles_for_each_block(run, sample, width, options):
    problem = problem_of("4x16x1100", "4x8x1000", (width, width), f"{options} backward")
    others = [each.config for each in sample(FAMILY.space(problem, HOPPER), 2)]
    for config in (None, *others):
        assert_right(run, problem, config, times=3)


def test_what_it_leaves_to_the_other_families():
    def families(problem, where=HOPPER):
        return [each.family.name for each in schedules.defaults(problem, where)][:-1]

    def heads(options="float16", queries=512, widths=(64, 64)):
        return problem_of(f"2x4x{queries}", "2x4x1024", widths, f"{options} backward")

    for width in range(8, 129, 24):
        for problem in heads(widths=(width, width)), heads(widths=(width, 136 - width)):
            assert set(families(problem)) == {"cuda.mma_attention_backward", FAMILY.name}
            assert len(FAMILY.space(problem, HOPPER)) == 16
    broadcast = heads().with_views(dy=View.of("dy", (2, 1, 512, 64)))
    wide = heads(widths=(64, 136))
    for problem in heads("float32"), heads("float16 mask"), heads(queries=1), wide, broadcast:
        assert families(problem) == ["cuda.mma_attention_backward"]
    assert families(heads(), device.nominal_gpu(120)) == ["cuda.mma_attention_backward"]
    assert FAMILY.name not in families(problem_of("2x4x512", "2x4x512", (64, 64), "float16"))


def test_defaults_neither_spill_nor_serialise_nor_wait_for_registers(worker, sample):
    problems = [
        problem_of(f"8x8x{length}", f"8x2x{length}", (width, width), f"bfloat16 {causal} backward")
        for width in (40, 64, 128)
        for length in (197, 1024, 4096)
        for causal in ("", "causal")
    ]
    defaults = dict.fromkeys(FAMILY.default_candidate(each, HOPPER) for each in problems)
    for candidate in sample(list(defaults), 1):
        found, config = checks.resources(worker, candidate), candidate.config
        assert (found.spilled_bytes, found.serialises_wgmma) == (0, False), str(candidate)
        kept, taken = config.registers
        assert kept + config.consumers * taken <= (config.consumers + 1) * found.registers
