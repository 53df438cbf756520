"""Attention, as PyTorch's programs spell it, under `tvmops.compile`."""

import math

import pytest

import tvmops
from tests.patching.tensors import torch

functional = torch.nn.functional
SHAPE = 2, 3, 21, 16


def own_operator(q, k, v, is_seen):
    return functional.scaled_dot_product_attention(q, k, v, is_seen)


def filled(q, k, v, is_seen):
    scores = (q @ k.transpose(-2, -1)) * (1 / math.sqrt(k.size(-1)))
    return functional.dropout(scores.masked_fill(~is_seen, -1e4).softmax(-1), 0.5, False) @ v


def with_two_masks(q, k, v, is_seen):
    scores = torch.bmm(q[0], k[0].mT) / 4
    scores += torch.arange(21) / 8
    scores.masked_fill_(~is_seen, -math.inf)
    return torch.bmm(functional.softmax(scores, dim=-1, dtype=torch.float32).to(q.dtype), v[0])


def in_windows(q, k, v, is_seen):
    """As Swin's shifted windows are masked."""
    scores = (q @ k.mT + is_seen.to(q.dtype)).view(1, 2, 3, 21, 21)
    by_window = q.new_zeros(1, 2, 1, 21, 21)
    by_window[0, 1, 0, :, 9:] = 1
    return (scores + -100 * by_window).view(-1, 3, 21, 21).softmax(-1) @ v


def with_a_mask_that_is_read_twice(q, k, v, is_seen):
    is_hidden = ~is_seen
    fewer = is_hidden & (torch.arange(21) < 9)
    return (q @ k.mT).masked_fill(is_hidden, -1e4).softmax(-1) @ v + fewer[:, :16]


def reading_the_weights(q, k, v, is_seen):
    weights = (q @ k.mT).softmax(-1)
    return weights @ v + weights[..., :16]


def changing_a_key(q, k, v, is_seen):
    own = k * 1
    weights = (q @ own.mT).softmax(-1)
    own.mul_(2)
    return weights @ v + own


def attention_calls(spelling, trains):
    torch.compiler.reset()
    torch.manual_seed(0)
    arrays = [torch.randn(SHAPE, requires_grad=trains) for _ in range(3)]
    is_seen = torch.rand(21, 21) < 0.7
    is_seen[4] = spelling is with_two_masks and trains  # or NaN would hide every gradient

    def run(function):
        y = function(*arrays, is_seen)
        dy = torch.arange(y.numel()).view_as(y).cos()
        return y, *(torch.autograd.grad(y, arrays, dy) if trains else ())

    with tvmops.mode("tuned"):
        found = run(tvmops.compile(spelling, budget=0))
    for ours, theirs in zip(found, run(spelling), strict=True):
        torch.testing.assert_close(ours, theirs, equal_nan=True)
    assert found[0].stride() == run(spelling)[0].stride()
    return sum(paths["tuned"] for text, paths in tvmops.stats().items() if "attention" in text)


@pytest.mark.parametrize(
    ("spelling", "trains"),
    [
        (own_operator, True),
        (filled, True),
        (with_two_masks, False),
        (with_two_masks, True),
        (in_windows, False),
        (with_a_mask_that_is_read_twice, False),
    ],
)
def test_one_kernel_serves_each_pass(spelling, trains):
    assert attention_calls(spelling, trains) == 1 + trains


@pytest.mark.parametrize("spelling", [reading_the_weights, changing_a_key])
def test_what_a_kernel_cannot_compute_stays(spelling):
    assert attention_calls(spelling, trains=False) == 0


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("spelling", [filled, in_windows])
def test_masks_in_half_precision_on_a_gpu(spelling, dtype):
    torch.compiler.reset()
    arrays = [torch.randn(SHAPE, device="cuda").to(dtype) / 2 for _ in range(3)]
    is_seen = torch.rand(21, 21, device="cuda") < 0.7
    with tvmops.mode("tuned"):
        found = tvmops.compile(spelling, budget=0)(*arrays, is_seen)
    exact = spelling(*(each.double() for each in arrays), is_seen)
    assert (found - exact).norm() <= 2 * (spelling(*arrays, is_seen) - exact).norm()
    ran = any(paths["tuned"] for text, paths in tvmops.stats().items() if "attention" in text)
    assert ran == (dtype == torch.float16)  # the hook declines a bfloat16 mask


def lower_triangle():
    return torch.arange(21)[:, None] >= torch.arange(21)


def changed_through_a_view():
    mask = torch.ones(21, 21, dtype=torch.bool)
    mask[3][5:] = False
    return mask


def changed_by_an_operator():
    mask = torch.ones(21, 21, dtype=torch.int32)
    rows = mask[3:]
    rows &= torch.arange(21, dtype=torch.int32)
    return mask > 0


def served_workload(make_mask):
    def attend(q, k, v):
        k, v = (x[:, :, None].expand(2, 3, 2, 21, 16).reshape(q.shape) for x in (k, v))
        return functional.scaled_dot_product_attention(q, k, v, make_mask())

    torch.compiler.reset()
    arrays = [torch.randn(2, heads, 21, 16) for heads in (6, 3, 3)]
    with tvmops.mode("tuned"):
        torch.testing.assert_close(tvmops.compile(attend, budget=0)(*arrays), attend(*arrays))
    (workload,) = (text for text in tvmops.stats() if "attention" in text)
    return workload


@pytest.mark.parametrize(
    ("make_mask", "words"),
    [
        (lambda: lower_triangle() & torch.ones(()).__eq__(1), " causal"),
        (lambda: torch.where(lower_triangle(), 0, torch.finfo().min), " causal"),
        (lambda: (torch.arange(21)[:, None] >= 0).expand(2, 1, 21, 21), ""),
    ],
)
def test_a_constant_mask_and_repeated_key_heads_become_flags(make_mask, words):
    assert served_workload(make_mask) == f"attention 2x6x21x16 2x3x21x16 2x3x21x16 float32{words}"


@pytest.mark.parametrize(
    "make_mask",
    [
        lambda: lower_triangle().T.contiguous(),
        lambda: torch.where(lower_triangle(), 0, -3.0),
        lambda: torch.rand(21, 21) < 2,
        changed_through_a_view,
        changed_by_an_operator,
    ],
)
def test_any_other_mask_stays(make_mask):
    assert " mask" in served_workload(make_mask)


@pytest.mark.gpu
def test_one_head_of_attention_trains_between_convolutions():
    def network(x, weight, mix):
        pixels = functional.conv2d(x, weight, padding=1).flatten(2).mT[:, None] @ mix
        y = functional.scaled_dot_product_attention(pixels, pixels * 2, pixels * 3)
        return functional.conv2d(y.mT.reshape(x.shape), weight, padding=1)

    torch.compiler.reset()
    shapes = (1, 512, 8, 8), (512, 512, 3, 3), (512, 512)
    arrays = [torch.randn(each, device="cuda").bfloat16().div(32) for each in shapes]
    arrays = [each.requires_grad_() for each in arrays]
    with tvmops.mode("tuned"):
        found = torch.autograd.grad(tvmops.compile(network, budget=0)(*arrays).sum(), arrays)
    for ours, theirs in zip(
        found, torch.autograd.grad(network(*arrays).sum(), arrays), strict=True
    ):
        assert (ours - theirs).norm() < 0.05 * theirs.norm()


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_a_permuted_bias_reaches_a_fused_kernel(dtype):
    def attend(q, k, v, bias):
        return functional.scaled_dot_product_attention(q, k, v, bias.permute(2, 0, 1)[None])

    torch.compiler.reset()
    shapes = *[(2, 4, 32, 64)] * 3, (32, 32, 4)
    arrays = [torch.randn(each, device="cuda").to(dtype) for each in shapes]
    arrays[-1][0], arrays[-1][1] = -torch.inf, torch.finfo(dtype).min  # two queries see no key
    compiled = tvmops.compile(attend, budget=0)
    found, (code,) = torch._inductor.utils.run_and_get_code(compiled, *arrays)
    assert "aten._scaled_dot_product_" in code
    assert found.isfinite().all()
    assert not found[:, :, 0].any()
    torch.testing.assert_close(found[:, :, 2:], attend(*arrays)[:, :, 2:], atol=0.03, rtol=0.03)
