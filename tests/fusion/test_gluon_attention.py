"""Attention, as MXNet's programs spell it, under `tvmops.compile`."""

import numpy as np
import pytest

import tvmops
from tests.patching.conftest import kind  # noqa: F401
from tests.patching.test_mxnet import IS_LEGACY, mx
from tests.support import Front

sym = mx.sym
BATCH, HEADS, LENGTH, WIDTH = 2, 4, 21, 16
TOKENS = BATCH, LENGTH, HEADS * WIDTH


def by_head(x):
    return x.reshape((0, 0, HEADS, -1)).transpose((0, 2, 1, 3)).reshape((-3, -2))


def joined(y):
    return y.reshape((-4, -1, HEADS, -2)).transpose((0, 2, 1, 3)).reshape((0, 0, -3))


def plain(q, k, v, weigh=sym.softmax):
    scores = sym.batch_dot(by_head(q * 0.5), by_head(k), transpose_b=True) / 2
    return joined(sym.batch_dot(weigh(scores), by_head(v)))


def packed(x):
    return plain(*x.split(3, axis=2), weigh=lambda s: sym.Dropout(s.softmax(temperature=2), p=0))


def with_padding(q, k, v, is_real):
    def weigh(scores):
        bias = (1 - is_real.astype("float32")).reshape((0, 1, 1, -1)) * -1e9
        return (
            sym.broadcast_add(scores.reshape((-4, -1, HEADS, -2)), bias).softmax().reshape((-3, -2))
        )

    return plain(q, k, v, weigh)


def with_lengths(q, k, v, lengths):
    each = lengths.reshape((-1, 1, 1)).broadcast_to((BATCH, HEADS, LENGTH)).reshape((-3, -2))
    return plain(q, k, v, lambda scores: sym.softmax(scores, each, use_length=True))


def with_masked_softmax(q, k, v, mask):
    def weigh(scores):
        own = scores.reshape((-4, -1, HEADS, -2))
        return sym.masked_softmax(own, mask, temperature=3).reshape((-3, -2))

    return plain(q, k, v, weigh)


def interleaved(x):
    weights = sym.contrib.interleaved_matmul_selfatt_qk(x, heads=HEADS).softmax()
    return sym.contrib.interleaved_matmul_selfatt_valatt(x, weights, heads=HEADS)


def interleaved_cross(q, memory):
    weights = sym.contrib.interleaved_matmul_encdec_qk(q, memory, heads=HEADS).softmax()
    return sym.contrib.interleaved_matmul_encdec_valatt(memory, weights, heads=HEADS)


def grouped(q, x):
    shared = x.repeat(2, axis=1)
    return sym.linalg.gemm2(
        sym.linalg.gemm2(q, shared, transpose_b=True, alpha=0.3).softmax(), shared
    )


def our_function(q, k, v, mask):
    return tvmops.attention(q, k, v, mask=mask.astype("bool"), causal=True)


def _mask(*shape):
    mask = np.random.default_rng(0).random(shape) < 0.7
    mask[0, 0, 3] = False
    return mask


SPLIT = BATCH, HEADS, LENGTH, WIDTH
#: With the shapes of the float arrays, any other array, and a part of the workload's text.
SPELLINGS = [
    (plain, [TOKENS, *[(BATCH, 30, HEADS * WIDTH)] * 2], None, "2x4x21x16 2x4x30x16 2x4x30x16"),
    (packed, [(BATCH, LENGTH, 3 * HEADS * WIDTH)], None, "2x4x21x16"),
    (with_padding, [TOKENS] * 3, np.int32(np.arange(LENGTH) < [[9], [LENGTH]]), "2,1,1,21"),
    (with_lengths, [TOKENS] * 3, np.int32([0, 13]), "mask_shape=2,1,1,1"),
    (with_masked_softmax, [TOKENS] * 3, _mask(BATCH, 1, LENGTH, LENGTH), "2,1,21,21"),
    (interleaved, [(LENGTH, BATCH, 3 * HEADS * WIDTH)], None, "8x21x16"),
    (interleaved_cross, [(5, BATCH, HEADS * WIDTH), (9, BATCH, 2 * HEADS * WIDTH)], None, "8x9x16"),
    (grouped, [SPLIT, (BATCH, 2, LENGTH, WIDTH)], None, "4x2x21x16 4x1x21x16"),
    (our_function, [SPLIT] * 3, _mask(1, 1, LENGTH, LENGTH), "mask mask_dtype=float32"),
]


def both_ways(kind, spelling, shapes, other=None, trains=False):  # noqa: F811
    """The results, or the gradients, of the block and of its compiled form."""
    front = Front("mxnet", kind)
    floats = [front.random(*shape, seed=seed) for seed, shape in enumerate(shapes)]
    arrays = floats + ([] if other is None else [front.array(other, other.dtype.name)])
    variables = [sym.var(f"array{position}") for position in range(len(arrays))]
    block = mx.gluon.SymbolBlock(spelling(*variables), variables)

    def run(own):
        mx.random.seed(0)
        for each in floats:
            each.attach_grad()
        with mx.autograd.record() if trains else mx.autograd.pause():
            y = own(*arrays)
        if trains:
            y.backward(front.random(*y.shape, seed=9))
        return [each.asnumpy() for each in (y, *(x.grad for x in floats if trains))]

    expected = run(block)
    with tvmops.mode("tuned"):
        found = run(tvmops.compile(block, budget=0))
    for ours, theirs in zip(found, expected, strict=True):
        np.testing.assert_allclose(ours, theirs, atol=2e-5 if kind == "cpu" else 1e-2)
    return {
        text: paths["tuned"]
        for text, paths in tvmops.stats().items()
        if "attention" in text and paths["tuned"]
    }


@pytest.mark.parametrize("trains", [False, True])
@pytest.mark.parametrize("case", SPELLINGS, ids=lambda case: case[0].__name__)
def test_one_kernel_serves_each_pass(kind, case, trains):  # noqa: F811
    spelling, shapes, other, words = case
    if spelling is with_masked_softmax and IS_LEGACY:
        pytest.skip("MXNet 1 has no such operator")
    fused = both_ways(kind, spelling, shapes, other, trains)
    assert list(fused.values()) == [1] * (1 + trains)
    assert all(words in text for text in fused)


def with_dropout(q, k, v):
    return plain(q, k, v, lambda scores: sym.Dropout(scores.softmax(), p=0.5))


def reading_the_weights(q, k, v):
    seen = []
    y = plain(q, k, v, lambda scores: seen.append(scores.softmax()) or seen[0])
    return sym.broadcast_add(y, seen[0].max().reshape((1, 1, 1)))


def with_a_learnt_bias(q, k, v, bias):
    return plain(q, k, v, lambda scores: sym.broadcast_add(scores, bias).softmax())


def across_the_queries(q, k, v):
    return plain(q, k, v, lambda scores: scores.softmax(axis=1))


@pytest.mark.parametrize(
    ("spelling", "is_fused_in_inference"),
    [
        (with_dropout, True),
        (with_a_learnt_bias, True),
        (reading_the_weights, False),
        (across_the_queries, False),
    ],
)
def test_what_a_kernel_cannot_compute_stays(kind, spelling, is_fused_in_inference):  # noqa: F811
    shapes = [TOKENS] * 3 + [(1, LENGTH, LENGTH)] * (spelling is with_a_learnt_bias)
    if spelling is not with_dropout:  # whose two runs would draw different masks
        assert not both_ways(kind, spelling, shapes, trains=True)
    assert bool(both_ways(kind, spelling, shapes)) == is_fused_in_inference


def test_swapped_axes_are_read_in_place(kind):  # noqa: F811
    """Not in training, where the fork's own hybridized gradient of swapaxes is wrong."""

    def spelling(*arrays):
        q, k, v = (each.swapaxes(0, 1) for each in arrays)
        return sym.batch_dot(sym.batch_dot(q, k, transpose_b=True).softmax(), v).swapaxes(0, 1)

    assert list(both_ways(kind, spelling, [(LENGTH, HEADS, WIDTH)] * 3).values()) == [1]


def test_active_dropout_stays(kind):  # noqa: F811
    variables = [sym.var(name) for name in "qkv"]
    block = mx.gluon.SymbolBlock(with_dropout(*variables), variables)
    with tvmops.mode("tuned"), mx.autograd.train_mode():
        compiled = tvmops.compile(block, budget=0)
        first, second = (compiled(*[Front("mxnet", kind).random(*TOKENS)] * 3) for _ in range(2))
    assert (first != second).asnumpy().any()
    assert not any("attention" in text for text in tvmops.stats())


def test_a_row_of_negative_infinities_stays_nan(kind):  # noqa: F811
    bias = np.zeros((1, LENGTH, LENGTH), "float32")
    bias[0, 2] = -np.inf
    assert both_ways(kind, with_a_learnt_bias, [TOKENS] * 3, bias)
