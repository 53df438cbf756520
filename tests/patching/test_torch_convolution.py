"""PyTorch's `convolution_backward` under `tvmops.patch`."""

import contextlib
import itertools

import numpy as np
import pytest

import tvmops
from tests.ops import conv_gradients
from tests.ops.conv_gradients import log_a_win
from tests.patching.tensors import assert_same, torch
from tests.support import calls, slow
from tvmops.logs.parsing import parse_workload
from tvmops.tuning.tuner import Request, run_tuner

pytestmark = pytest.mark.usefixtures("no_tf32")

X, WEIGHT = (3, 6, 9, 8), (4, 3, 3, 2)
GEOMETRY = {"stride": (2, 1), "padding": (1, 2), "dilation": (1, 2), "groups": 2}
CALL = "3x6x9x8 4x3x3x2 float32 stride=2,1 padding=1,2 dilation=1,2 groups=2"
DX, DWEIGHT, DBIAS = f"conv2d_dgrad {CALL}", f"conv2d_wgrad {CALL}", "sum 3x4x50 float32 axis=0,2"
LAST = torch.channels_last


def backward(dy, x, weight, mask=(True, True, True), **geometry):
    stride, padding, dilation, groups = (GEOMETRY | geometry).values()
    arguments = [len(weight)], stride, padding, dilation, False, (0, 0), groups, mask
    return torch.ops.aten.convolution_backward(dy, x, weight, *arguments)


def arrays(front):
    return front.random(3, 4, 5, 10), front.random(*X), front.random(*WEIGHT)


def assert_as_unpatched(run, mode="tuned"):
    with tvmops.patch(), tvmops.mode(mode):
        ours = run()
    for own, theirs in zip(ours, run(), strict=True):
        if own is not None:  # oneDNN returns more than it is asked for
            assert_same(own, theirs)
    return ours


def served():
    return {text for text, paths in tvmops.stats().items() if paths["tuned"]}


@pytest.mark.parametrize("mask", list(itertools.product([False, True], repeat=3))[1:])
def test_only_the_gradients_in_the_mask_are_computed(front, mask):
    given = arrays(front)
    ours = assert_as_unpatched(lambda: backward(*given, mask))
    assert tuple(each is not None for each in ours) == mask
    assert served() == set(itertools.compress([DX, DWEIGHT, DBIAS], mask))


@pytest.mark.parametrize("are_last", list(itertools.product([False, True], repeat=3)))
def test_gradients_have_pytorchs_strides_for_any_mix_of_formats(front, are_last):
    pairs = zip(arrays(front), are_last, strict=True)
    given = [each.contiguous(memory_format=LAST) if is_last else each for each, is_last in pairs]
    assert_as_unpatched(lambda: backward(*given))
    assert calls("tuned") == 3


@pytest.mark.parametrize(
    "view",
    [
        lambda array: array[:1, :1, :1, :1].expand_as(array),
        lambda array: torch.cat([array, array], 3)[..., ::2],
        lambda array: torch.cat([array.new_ones(1), array.flatten()])[1:].view(array.shape),
    ],
    ids=["broadcast", "strided", "misaligned"],
)
def test_views(front, view):
    given = list(map(view, arrays(front)))
    assert_as_unpatched(lambda: backward(*given))
    assert calls("tuned") == 3


@pytest.mark.parametrize(
    ("winners", "on_a_cpu"),
    [
        ({DX}, {DX}),
        ({DWEIGHT, DBIAS}, {DWEIGHT, DBIAS}),
        ({DX, DWEIGHT}, {DX}),  # oneDNN would compute the weight's gradient for that of the bias
        ({DBIAS}, set()),
    ],
)
def test_pytorch_computes_the_gradients_whose_kernels_did_not_win(front, winners, on_a_cpu):
    for text in winners:
        log_a_win(front, text)
    dy, x, weight = arrays(front)
    ours = assert_as_unpatched(
        lambda: backward(dy.contiguous(memory_format=LAST), x, weight), "auto"
    )
    assert all(each is not None for each in ours)
    assert served() == (winners if front.device.kind == "cuda" else on_a_cpu)
    assert calls("tuned") + calls("fallback") == 3


def test_a_nan_reaches_only_the_gradients_that_depend_on_it(front):
    dy, x, weight = arrays(front)
    dy[1, 3, 2, 4] = x[2, 0, 3, 3] = np.nan
    with tvmops.patch(), tvmops.mode("tuned"):
        ours = backward(dy, x, weight)
    exact = conv_gradients.exact(*map(front.values, (dy, x, weight)), **GEOMETRY)
    for own, expected in zip(ours, exact, strict=True):
        assert 0 < np.isnan(expected).sum() < expected.size
        np.testing.assert_allclose(front.values(own), expected, 1e-4, 1e-4)
    assert calls("tuned") == 3


def test_what_is_no_plain_conv2d_stays_pytorchs(front):
    def gradients(function, *shapes):
        leaves = [front.random(*shape).requires_grad_() for shape in shapes]
        return torch.autograd.grad(function(*leaves).square().sum(), leaves)

    assert_as_unpatched(lambda: gradients(torch.conv1d, (2, 3, 8), (4, 3, 3)))
    assert_as_unpatched(lambda: gradients(torch.conv_transpose2d, (2, 3, 4, 4), (3, 4, 2, 2)))
    assert_as_unpatched(lambda: gradients(torch.conv2d, (0, 3, 4, 4), (4, 3, 2, 2)))
    assert not any(text.startswith("conv2d") for text in served())


def test_a_dy_that_does_not_fit_is_not_served(front):
    _, x, weight = arrays(front)
    # On a GPU, PyTorch itself accepts it if cuDNN has a plan for this convolution already.
    refusal = contextlib.suppress if x.is_cuda else pytest.raises
    with tvmops.patch(), tvmops.mode("tuned"), refusal(RuntimeError):
        backward(front.random(3, 4, 2, 2), x, weight)
    assert (calls("tuned"), calls("fallback")) == (0, 1)


def test_second_derivatives(front):
    def run():
        leaves = [each.requires_grad_() for each in arrays(front)[1:]]
        y = torch.conv2d(*leaves, **GEOMETRY)
        dx, dweight = torch.autograd.grad(y.sin().sum(), leaves, create_graph=True)
        return torch.autograd.grad(dx.mean() + dweight.mean(), leaves)

    assert_as_unpatched(run)
    assert {DX, DWEIGHT} <= served()


@pytest.mark.parametrize("text", [*slow(DX), f"{DWEIGHT} channels_last"])
def test_tuning_compares_with_pytorchs_gradient_alone(front, text):
    (outcome,) = run_tuner(Request([parse_workload(text)], front.device, 1, "torch"))
    (compared,) = outcome.winner.comparisons
    assert compared.settings.opponent == ""
    assert compared.tuned_error < 1e-5
    assert compared.native_error < 1e-2


@pytest.mark.gpu
@pytest.mark.parametrize("front", ["cuda"], indirect=True)
def test_a_cuda_graph_of_a_split_backward_pass_follows_its_inputs(front):
    log_a_win(front, DWEIGHT)
    given, graph = arrays(front), torch.cuda.CUDAGraph()
    with tvmops.patch():
        backward(*given)
        with torch.cuda.graph(graph):
            ours = backward(*given)
    given[0].mul_(3)
    graph.replay()
    for own, theirs in zip(ours, backward(*given), strict=True):
        assert_same(own, theirs)
    assert tvmops.stats()[DWEIGHT] == {"tuned": 2, "fallback": 0}
