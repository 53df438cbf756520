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
    [(own_operator, True), (filled, True), (with_two_masks, False), (with_two_masks, True)],
)
def test_one_kernel_serves_each_pass(spelling, trains):
    assert attention_calls(spelling, trains) == 1 + trains


@pytest.mark.parametrize("spelling", [reading_the_weights, changing_a_key])
def test_what_a_kernel_cannot_compute_stays(spelling):
    assert attention_calls(spelling, trains=False) == 0
