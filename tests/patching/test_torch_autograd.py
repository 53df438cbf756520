"""What PyTorch does above its kernels stays its own under `tvmops.patch`."""

import sys

import pytest

import tvmops
from tests.support import calls
from tvmops.runtime import modes

torch = pytest.importorskip("torch")
nn, F = torch.nn, torch.nn.functional


@pytest.fixture
def patch():
    with tvmops.patch() as patch, tvmops.mode("tuned"):
        yield patch
    assert calls("tuned") > 0


def test_a_checkpoint_may_be_recomputed_unpatched(front, patch):
    from torch.utils.checkpoint import checkpoint

    a, b = front.array([[1, 2], [3, 4]]).requires_grad_(), front.array([[1, 0], [0, 1]])
    loss = checkpoint(torch.matmul, a, b.requires_grad_(), use_reentrant=False).sum()
    patch.undo()
    loss.backward()
    assert a.grad.tolist() == [[1, 1], [1, 1]]


def test_autocast_casts_a_weight_once(front, patch):
    layer, x = nn.Linear(64, 64).to(front.device.kind), front.random(8, 64)
    casts = set()

    def note(saved):
        casts.update([saved.data_ptr()] * (saved.shape == (64, 64)))
        return saved

    with torch.autocast(front.device.kind), torch.autograd.graph.saved_tensors_hooks(note, note):
        for _ in range(20):
            x = layer(x)
    assert (len(casts), calls("tuned")) == (1, 20)


def test_a_vectorised_jacobian(front, patch):
    layer = nn.Linear(32, 32).to(front.device.kind)
    jacobian = torch.autograd.functional.jacobian(layer, front.random(32), vectorize=True)
    torch.testing.assert_close(jacobian, layer.weight.detach())


def test_a_gradient_that_has_no_memory(front, patch):
    x = front.random(4, 8).requires_grad_()
    x.softmax(-1).sgn().sum().backward()
    tvmops.softmax(x).sgn().sum().backward()
    assert not x.grad.any()


def test_the_profiler_has_pytorchs_events_and_flops(front, patch):
    layer, x = nn.Linear(16, 8).to(front.device.kind), front.random(4, 16)
    activities = [torch.profiler.ProfilerActivity.CPU]
    with torch.profiler.profile(activities=activities, with_flops=True) as profile:
        layer(x)
    flops = {event.key: event.flops for event in profile.key_averages()}
    assert (flops["aten::linear"], flops["aten::addmm"]) == (0, 2 * 4 * 16 * 8)


@pytest.mark.filterwarnings("ignore")
def test_fx_normalises_the_arguments_of_linear(patch):
    from torch.fx.experimental.normalize import NormalizeArgs

    graph = NormalizeArgs(
        torch.fx.symbolic_trace(lambda x, weight: F.linear(x, weight))
    ).transform()
    assert graph(torch.ones(1, 3), torch.ones(2, 3)).tolist() == [[3, 3]]


@pytest.mark.parametrize(
    "normalise",
    [
        lambda x, gamma: F.layer_norm(x, [1], gamma, eps=1e-12),
        lambda x, gamma: tvmops.layernorm(x, gamma, eps=1e-12),
    ],
)
def test_a_layernorm_of_one_element_passes_no_gradient(front, patch, normalise):
    x, gamma = front.random(16, 1).requires_grad_(), front.random(1).requires_grad_()
    normalise(x, gamma).backward(front.random(16, 1, seed=1))
    assert not x.grad.any()
    assert tvmops.stats()["layernorm 16x1 float32 beta=none backward"]["tuned"] == 1


@pytest.mark.parametrize("view", [lambda weight: weight.T, lambda weight: weight[:, ::2]])
def test_the_gradient_of_a_weight_with_gaps_has_pytorchs_strides(front, patch, view):
    def gradient():
        weight = view(front.random(6, 12)).requires_grad_()
        return torch.autograd.grad(F.linear(front.random(5, 6), weight).square().sum(), weight)[0]

    ours = gradient()
    patch.undo()
    torch.testing.assert_close(ours, gradient(), check_stride=True, rtol=1e-4, atol=1e-4)


def test_transforms_run_kernels(front, patch):
    a, b = front.random(3, 4, 5), front.random(5, 6)
    ours = torch.vmap(torch.func.grad(lambda a: (a @ b).softmax(-1)[0, 0]))(a)
    patch.undo()
    torch.testing.assert_close(
        ours, torch.vmap(torch.func.grad(lambda a: (a @ b).softmax(-1)[0, 0]))(a)
    )


def test_entering_a_mode_does_not_free_its_number():
    """PyTorch 2.11 releases what is stashed for its threads, without ever having held it."""
    from tvmops.frontends.torch.hook import stashed_mode

    mode = [modes.Mode("tuned") for _ in range(50)][-1]  # past the integers that Python shares
    held = [mode.number] * 100
    before = sys.getrefcount(held[0])
    with tvmops.patch():
        for _ in range(20):
            with modes.using(mode):
                assert stashed_mode() is mode
    assert sys.getrefcount(held[0]) >= before
