"""PyTorch's batch norms, sums and means, and its normalisations of mixed dtypes, under a patch."""

import contextlib
import itertools

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import tvmops
from tests import references
from tests.patching.tensors import assert_same
from tests.references import assert_close
from tests.support import calls, log_a_win

torch = pytest.importorskip("torch")
functional, aten = torch.nn.functional, torch.ops.aten
PAIRINGS = list(itertools.product([True, False], repeat=2))


@contextlib.contextmanager
def patched(is_ours=True):
    with tvmops.patch(), tvmops.mode("tuned" if is_ours else "fallback"):
        yield


def image(front, shape, dtype="float32", is_last=False, seed=0):
    x = front.random(*shape, dtype=dtype, seed=seed) * 2 + 1
    return x.movedim(1, -1).contiguous().movedim(-1, 1) if is_last and len(shape) > 3 else x


def vectors(front, channels, dtype="float32"):
    """gamma, beta, and the running mean and variance."""
    *others, root = (front.random(channels, dtype=dtype, seed=seed) for seed in range(4))
    return [*others, root * root + 0.5]


def keeps_format(x, training):
    """In inference, PyTorch's own backward pass on a GPU makes the gradient contiguous."""
    return training or not (
        x.is_cuda
        and x.ndim > 3
        and torch._prims_common.suggest_memory_format(x) != torch.contiguous_format
    )


def step(front, x, dy, training, pairing, parameter_dtype="float32"):
    """The result, the running statistics and the gradients."""
    gamma, beta, *running = vectors(front, x.size(1), parameter_dtype)
    leaves = [each.detach().requires_grad_() for each in (x, gamma, beta)]
    with patched(pairing[0]):
        y = functional.batch_norm(leaves[0], *running, *leaves[1:], training, 0.25, 0.01)
    with patched(pairing[1]):
        return y, *running, *torch.autograd.grad(y, leaves, dy)


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("is_last", [False, True])
@pytest.mark.parametrize(
    ("dtype", "parameter_dtype", "tolerance"),
    [("float32", "float32", 1e-4), ("float16", "float32", 0.01), ("bfloat16", "bfloat16", 0.1)],
)
def test_every_pairing_of_batch_norms_passes(
    front, training, is_last, dtype, parameter_dtype, tolerance
):
    x, dy = (image(front, (4, 8, 6, 6), dtype, is_last, seed) for seed in range(2))
    theirs = step(front, x, dy, training, (False, False), parameter_dtype)
    for pairing in PAIRINGS[:3]:
        before = calls("tuned")
        ours = step(front, x, dy, training, pairing, parameter_dtype)
        assert calls("tuned") - before == pairing[0] + (pairing[1] and keeps_format(x, training))
        for own, other in zip(ours, theirs, strict=True):
            assert_same(own, other, tolerance * (1 if own.ndim > 1 else 4))


@settings(max_examples=15)
@given(
    st.lists(st.sampled_from([1, 2, 7, 16]), min_size=2, max_size=5),
    st.booleans(),
    st.booleans(),
    st.sampled_from([0, 0.1, 1]),
)
def test_batch_norm_against_float64(front, shape, is_last, training, momentum):
    shape[0] += 2
    x, dy = (image(front, shape, is_last=is_last, seed=seed) for seed in range(2))
    gamma, beta, *running = vectors(front, shape[1])
    leaves, before = [each.requires_grad_() for each in (x, gamma, beta)], calls("tuned")
    exact_dy, exact_x, *affine, mean, variance = map(front.values, [dy, *leaves, *running])
    with patched():
        y = functional.batch_norm(x, *running, gamma, beta, training, momentum, 0.01)
        gradients = torch.autograd.grad(y, leaves, dy)
    assert calls("tuned") == before + 1 + keeps_format(x, training)

    options = {"running": None if training else (mean, variance), "eps": 0.01}
    assert_close(front.values(y), references.batchnorm(exact_x, *affine, **options), "float32")
    exact = references.batchnorm_gradients(exact_dy, exact_x, affine[0], **options)
    count, share = x.numel() // shape[1], momentum * training
    for own, other, terms in zip(gradients, exact, (1, count, count), strict=True):
        assert_close(front.values(own), other, "float32", 3e-5 * terms**0.5)
    new = np.array(references.channel_statistics(exact_x)) * [[1], [count / (count - 1)]]
    for own, old, batch in zip(running, (mean, variance), new, strict=True):
        assert_close(front.values(own), old * (1 - share) + batch * share, "float32")


@pytest.mark.parametrize("is_last", [False, True])
def test_the_variance_does_not_cancel_and_nan_stays_in_its_channel(front, is_last):
    values = np.tile([80000.0, 80001, 80002, 80003], (64, 3, 8, 1))
    values[5, 2, 1, 1] = np.nan
    form = torch.channels_last if is_last else torch.contiguous_format
    x, running = front.array(values).contiguous(memory_format=form), vectors(front, 3)[2:]
    with patched():
        y = functional.batch_norm(x, *running, training=True, momentum=1)
    assert calls("tuned") == 1
    assert_close(front.values(y), references.batchnorm(values), "float32")
    assert_close(front.values(running[1]), [1.25 * 2048 / 2047] * 2 + [np.nan], "float32")


@pytest.mark.parametrize("training", [True, False])
def test_what_the_operators_save_is_pytorchs_own(front, training):
    x = image(front, (4, 8, 6, 6))
    operators = [
        lambda *given: aten.native_batch_norm(x, *given, training, 0.25, 0.01),
        lambda *given: aten._native_batch_norm_legit(x, *given, training, 0.25, 0.01),
    ]
    if training:
        operators.append(lambda g, b, *_: aten._native_batch_norm_legit(x, g, b, True, 0.25, 0.01))
        operators.append(lambda *given: aten._batch_norm_with_update(x, *given, 0.25, 0.01))
    if x.is_cuda:
        operators.append(lambda *given: aten.cudnn_batch_norm(x, *given, training, 0.25, 0.01))
    for operator in operators:
        own, others = vectors(front, 8), vectors(front, 8)
        with patched():
            ours = operator(*own)
        theirs = operator(*others)
        assert [each.dtype for each in ours] == [each.dtype for each in theirs]
        for pair in zip([*ours[:3], *own], [*theirs[:3], *others], strict=True):
            assert_same(*pair)
    assert calls("tuned") == len(operators)


def test_a_winning_record_serves_a_module_in_auto(front):
    x = image(front, (4, 8, 6, 6)).requires_grad_()
    ours, theirs = (torch.nn.BatchNorm2d(8).to(x.device) for _ in range(2))
    for step in ("", "backward"):
        log_a_win(front, f"batchnorm 4x8x6x6 float32 {step}")
    with tvmops.patch():
        ours(x).square().sum().backward()
    theirs(x).square().sum().backward()
    assert tvmops.stats() == {
        "batchnorm 4x8x6x6 float32": {"tuned": 1, "fallback": 0},
        "batchnorm 4x8x6x6 float32 backward": {"tuned": 1, "fallback": 0},
    }
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict())


def test_misaligned_and_strided_arrays_of_a_batch_norm(front):
    x = front.random(4 * 8 * 36 + 1)[1:].view(4, 8, 6, 6)
    for view, pick in itertools.product([x, x.mT], [slice(1, 9), slice(0, 16, 2)]):
        own, others = vectors(front, 16), vectors(front, 16)
        with patched():
            y = torch.native_batch_norm(view, *(each[pick] for each in own), True, 0.5, 0.01)[0]
        same = torch.native_batch_norm(view, *(each[pick] for each in others), True, 0.5, 0.01)[0]
        for pair in zip([y, *own], [same, *others], strict=True):
            assert_same(*pair)
    assert (calls("tuned"), calls("fallback")) == (1, 3)


@pytest.mark.parametrize(
    ("reduce", "is_last", "workload"),
    [
        (lambda x: x.sum((0, 2, 3)), False, "sum 4x8x30 float32 axis=0,2"),
        (lambda x: x.sum((0, -1, 2), keepdim=True), True, "sum 120x8 float32 axis=0"),
        (lambda x: x.mean((2, 3), keepdim=True), False, "mean 32x30 float32 axis=1"),
        (lambda x: x.mean((2, 3), dtype=torch.float32), True, "mean 4x30x8 float32 axis=1"),
        (lambda x: torch.sum(x, [0, 2]), False, "sum 4x8x6x5 float32 axis=0,2"),
        (lambda x: x.repeat(70, 1, 1, 1).mean(), False, "mean 67200 float32"),
    ],
)
def test_sums_and_means(front, reduce, is_last, workload):
    x = image(front, (4, 8, 6, 5), is_last=is_last)
    with patched():
        ours = reduce(x)
    assert_same(ours, reduce(x))
    assert tvmops.stats() == {workload: {"tuned": 1, "fallback": 0}}


def test_sums_that_no_kernel_could_speed_up_are_not_counted(front):
    x = image(front, (4, 8, 6, 5), is_last=True)
    reductions = [
        lambda: x.sum(),
        lambda: x.sum(0),
        lambda: x[:1].mean(0),
        lambda: x[..., ::2].sum(1),
        lambda: x[:0].sum(0),
        lambda: (x > 0).sum(1),
        lambda: x.sum(1, dtype=torch.float64),
    ]
    for reduce in reductions:
        with patched():
            ours = reduce()
        assert_same(ours, reduce(), 0)
    with patched(), pytest.raises(IndexError, match="out of range"):
        x.sum(4)
    assert tvmops.stats() == {}


@pytest.mark.parametrize(
    "normalise",
    [
        lambda x, *affine: functional.layer_norm(x, [8], *affine),
        lambda x, *affine: functional.group_norm(x, 2, *affine),
    ],
    ids=["layer_norm", "group_norm"],
)
def test_a_cpus_half_precision_takes_float32_parameters_in_every_pairing(normalise):
    torch.manual_seed(0)
    x, dy = torch.randn(2, 3, 8, 8, dtype=torch.bfloat16)
    leaves = [each.requires_grad_() for each in (x, torch.randn(8), torch.randn(8))]
    results = []
    for forward, backward in PAIRINGS:
        with patched(forward):
            y = normalise(*leaves)
        with patched(backward):
            results.append([y, *torch.autograd.grad(y, leaves, dy)])
    assert calls("tuned") == 4
    for ours in results[:3]:
        for pair in zip(ours, results[3], strict=True):
            assert_same(*pair, 0.04)
