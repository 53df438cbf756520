import sys

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import tvmops
from tests import references
from tests.support import DTYPES, Front, calls, log_a_call, outline
from tvmops.errors import InputError, TvmopsError
from tvmops.ir.tensor import EPSILON
from tvmops.logs.parsing import parse_workload

both_paths = pytest.mark.parametrize("mode", ["tuned", "fallback"])


def operands(front, dtype="float32", heads=(4, 2), lengths=(19, 37), widths=(16, 16)):
    shapes = [(heads[0], lengths[0], widths[0]), *((heads[1], lengths[1], each) for each in widths)]
    return [front.random(2, *shape, dtype=dtype, seed=seed) for seed, shape in enumerate(shapes)]


def random_mask(shape, kind, seed=0):
    """The first of its rows hides every key."""
    rng = np.random.default_rng(seed)
    is_seen = rng.random(shape) < 0.7
    is_seen[(0,) * (len(shape) - 1)] = len(shape) < 2
    return is_seen if kind == "bool" else np.where(is_seen, rng.integers(-2, 3, shape), -np.inf)


def assert_close(front, result, exact, dtype):
    tolerance = max(8 * EPSILON[dtype], 4e-6) * max(1, np.abs(exact).max(initial=0))
    np.testing.assert_allclose(front.values(result), exact, rtol=0, atol=tolerance)


def attend(front, arrays, dy=None, **options):
    """The result, and with a dy the gradients too."""
    if dy is None:
        return [tvmops.attention(*arrays, **options)]
    if front.name == "numpy":
        pytest.skip("NumPy has no autograd")
    if front.name == "torch":
        y = tvmops.attention(*(each.requires_grad_() for each in arrays), **options)
        return [y, *sys.modules["torch"].autograd.grad(y, arrays, dy)]
    for each in arrays:
        each.attach_grad()
    with sys.modules["mxnet"].autograd.record():
        y = tvmops.attention(*arrays, **options)
    y.backward(dy)
    return [y, *(each.grad for each in arrays)]


def assert_is_attention(front, arrays, dtype, mask=None, mask_dtype="bool", dy=None, **options):
    own = None if mask is None else front.array(mask, mask_dtype)
    results = attend(front, arrays, dy, mask=own, **options)
    values = [front.values(each) for each in (*arrays, *([] if dy is None else [dy]))]
    for result, exact in zip(
        results, references.attention(*values, mask=mask, **options), strict=True
    ):
        assert_close(front, result, exact, dtype)
    return results


@pytest.mark.parametrize("dtype", DTYPES)
def test_both_paths_agree_with_float64(front, dtype):
    if dtype == "bfloat16" and front.name == "mxnet.np":
        pytest.skip("mx.np has no bfloat16")
    arrays, outlines = operands(front, dtype, widths=(16, 24)), []
    for mode in ("tuned", "fallback"):
        with tvmops.mode(mode):
            (y,) = assert_is_attention(front, arrays, dtype, causal=True, scale=0.4)
        outlines.append(outline(front, y))
    assert outlines[0] == outlines[1]
    assert (calls("tuned"), calls("fallback")) == (1, 1)


@both_paths
@pytest.mark.parametrize("kind", ["bool", "float32"])
@pytest.mark.parametrize("shape", [(19, 37), (2, 1, 1, 37), (4, 19, 1), (37,)], ids=str)
def test_masks_broadcast_and_a_masked_row_is_zero(front, mode, kind, shape):
    with tvmops.mode(mode):
        assert_is_attention(front, operands(front), "float32", random_mask(shape, kind), kind)
    assert calls(mode) == 1


@both_paths
@pytest.mark.parametrize("has_mask", [False, True])
def test_gradients(front, mode, has_mask):
    mask, dy = (
        random_mask((19, 37), "bool") if has_mask else None,
        front.random(2, 4, 19, 16, seed=9),
    )
    with tvmops.mode(mode):
        assert_is_attention(front, operands(front), "float32", mask, dy=dy, causal=True)
    assert calls("tuned") == (2 if mode == "tuned" else 0)


def test_a_float_mask_gets_its_gradient_from_the_framework(front):
    if front.name == "numpy":
        pytest.skip("NumPy has no autograd")
    arrays, mask, dy = operands(front), front.random(19, 37), front.random(2, 4, 19, 16, seed=9)
    log_a_call(tvmops.attention, arrays, {"mask": mask}, backward=True)
    front.framework.benchmarking.require_gradient(mask)
    step = front.framework.benchmarking.training_step(
        lambda own: tvmops.attention(*arrays, mask=own)
    )
    (gradient,) = step(dy, mask)

    def loss(shift):
        values, moved = map(front.values, arrays), front.values(mask)
        moved[3, 5] += shift
        return (references.attention(*values, mask=moved)[0] * front.values(dy)).sum()

    assert front.values(gradient)[3, 5] == pytest.approx((loss(1e-4) - loss(-1e-4)) / 2e-4, 1e-4)
    assert calls("tuned") == 0
    with tvmops.mode("tuned"), pytest.raises(TvmopsError, match="mask may need a gradient"):
        step(dy, mask)


@both_paths
def test_scores_beyond_float16_do_not_overflow(front, mode):
    q, k = np.full((1, 1, 1, 16), 300), np.zeros((1, 1, 3, 16))
    k[0, 0, 1] = 300
    v = np.arange(3).repeat(16).reshape(k.shape) + 5
    with tvmops.mode(mode):
        y = tvmops.attention(*(front.array(each, "float16") for each in (q, k, v)))
    assert (front.values(y) == 6).all()


@both_paths
@pytest.mark.parametrize("lengths", [(0, 5), (5, 0)])
def test_no_queries_or_no_keys(front, mode, lengths):
    if front.name == "mxnet":
        pytest.skip("mx.nd has no empty arrays")
    with tvmops.mode(mode):
        y = tvmops.attention(*operands(front, lengths=lengths))
    assert y.shape == (2, 4, lengths[0], 16)
    assert not front.values(y).any()


@settings(max_examples=25)
@given(
    heads=st.sampled_from([(1, 1), (3, 3), (4, 2), (6, 1)]),
    lengths=st.tuples(st.integers(1, 150), st.integers(1, 300)),
    mask_axes=st.sampled_from([None, (0, 0), (1, 0), (0, 1), (1, 1)]),
    causal=st.booleans(),
    scale=st.none() | st.floats(-1, 1),
)
def test_any_sizes_against_float64(heads, lengths, mask_axes, causal, scale):
    pytest.importorskip("torch")
    front = Front("torch")
    arrays = operands(front, heads=heads, lengths=lengths)
    shape = mask_axes and (2 ** mask_axes[0], heads[0] ** mask_axes[1], *lengths)
    mask, dy = shape and random_mask(shape, "bool"), front.random(*arrays[0].shape, seed=9)
    with tvmops.mode("tuned"):
        assert_is_attention(front, arrays, "float32", mask, dy=dy, causal=causal, scale=scale)


def test_views_of_a_packed_tensor_are_not_copied(front):
    if front.name != "torch":
        pytest.skip("only PyTorch's views reach a kernel")
    torch = sys.modules["torch"]
    arrays = [each.transpose(1, 2) for each in front.random(2, 19, 3, 4, 16).unbind(2)]
    mask = random_mask((2, 1, 1, 19), "bool")
    expanded, dy = (
        front.array(mask, "bool").expand(2, 4, 19, 19),
        front.random(2, 4, 19, 16, seed=9),
    )
    exact = references.attention(*map(front.values, (*arrays, dy)), mask=mask)
    with tvmops.mode("fallback"):
        strides = attend(front, arrays, mask=expanded)[0].stride()
    with tvmops.mode("tuned"):
        for saving in (torch.autograd.graph.save_on_cpu(pin_memory=True), torch.enable_grad()):
            with saving:
                results = attend(front, arrays, dy, mask=expanded)
            for result, own in zip(results, exact, strict=True):
                assert_close(front, result, own, "float32")
        with torch.profiler.profile() as profile:
            attend(front, arrays, results[0].detach(), mask=expanded)
    assert results[0].stride() == strides == (19 * 64, 16, 64, 1)
    assert not [each for each in profile.events() if each.name in ("aten::copy_", "aten::clone")]
    assert any("mask_shape=2,1,1,19" in workload for workload in tvmops.stats())


def test_rows_with_gaps_are_copied_in_mode_tuned(front):
    if front.framework.name == "mxnet":
        pytest.skip("MXNet's arrays have no strides")
    arrays = [each[..., ::2] for each in operands(front, widths=(32, 32))]
    with tvmops.mode("tuned"):
        assert_is_attention(front, arrays, "float32")
    assert calls("tuned") == 1


def test_mxnet_adds_to_gradients():
    mx, front = pytest.importorskip("tvmops.mxnet") and sys.modules["mxnet"], Front("mxnet")
    x, dy = front.random(2, 4, 19, 16), front.random(2, 4, 19, 16, seed=9)
    x.attach_grad("add")
    for _ in range(2):
        with tvmops.mode("tuned"), mx.autograd.record():
            tvmops.attention(x, x, x).backward(dy)
    _, *gradients = references.attention(*map(front.values, (x, x, x, dy)))
    assert_close(front, x.grad, 2 * sum(gradients), "float32")


@pytest.mark.parametrize(
    ("shapes", "message"),
    [
        (["4x9x8", "4x9x8", "4x9x8"], r"\(batch, heads, length, width\), but q is 4x9x8"),
        (["2x4x9x8", "1x4x9x8", "1x4x9x8"], "one batch.* k is 1x4x9x8"),
        (["2x4x9x8", "2x4x9x8", "2x4x7x8"], "rows in v as in k.* v is 2x4x7x8"),
        (["2x4x9x8", "2x4x9x16", "2x4x9x8"], "one width.* k is 2x4x9x16"),
        (["2x4x9x8", "2x3x9x8", "2x3x9x8"], "multiple of k's, but q is 2x4x9x8"),
        (["2x4x9x8", "2x4x7x8", "2x4x7x8", "7x9"], "it is 7x9, and the scores are 2x4x9x7"),
    ],
)
def test_mismatched_shapes_are_named(front, shapes, message):
    q, k, v, *mask = (front.random(*map(int, each.split("x"))) for each in shapes)
    with pytest.raises(InputError, match=message):
        tvmops.attention(q, k, v, mask=mask[0] if mask else None)


def test_wrong_dtypes_are_named(front):
    q, k, v = operands(front)
    with pytest.raises(TypeError, match="mask must be bool, float32 or of q's dtype, not int32"):
        tvmops.attention(q, k, v, mask=front.array(np.ones((19, 37)), "int32"))
    with pytest.raises(TypeError, match="k is float16"):
        tvmops.attention(q, front.framework.arrays.cast(k, "float16"), v)


def test_a_workload_has_one_spelling():
    shapes = "attention 2x4x9x8 2x2x7x8 2x2x7x8"
    text = f"{shapes} float16 mask mask_shape=1,1,1,7 mask_dtype=float16 causal"
    typed = f"{shapes} FP16 causal scale=0.5 mask mask_shape=1x7 mask_dtype=fp16"
    assert str(parse_workload(typed)) == str(parse_workload(text)) == text
    assert str(parse_workload(f"{shapes} float16 mask mask_shape=9x7")) == f"{shapes} float16 mask"
    for options, message in [
        ("mask_shape=9x7", "need the word mask"),
        ("mask mask_dtype=int8", "mask_dtype must be bool"),
        ("epilogue=relu(y)", "takes no prologue or epilogue"),
    ]:
        with pytest.raises(InputError, match=message):
            parse_workload(f"{shapes} float16 {options}")
