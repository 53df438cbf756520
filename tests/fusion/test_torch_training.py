"""What a compiled training step takes from Inductor besides GEMMs and convolutions."""

import copy

import pytest

import tvmops
from tests.fusion.test_torch import log_against_inductor
from tests.patching.tensors import assert_same, torch
from tests.support import slow
from tvmops.frontends.torch.fusing import max_pool, training
from tvmops.logs import log

nn, functional = torch.nn, torch.nn.functional

pytestmark = pytest.mark.usefixtures("no_tf32")

FORWARD = "batchnorm 4x8x6x6 float32 channels_last epilogue=relu(y)"
BACKWARD = "batchnorm 4x8x6x6 float32 channels_last backward"
LAYERS = {
    "batch norm": lambda: [nn.BatchNorm2d(8, momentum=0.3), nn.ReLU(inplace=True)],
    "groupnorm": lambda: [nn.GroupNorm(2, 8, eps=0.1), nn.SiLU(), nn.Dropout(0)],
    "no statistics": lambda: [nn.BatchNorm2d(8, track_running_stats=False), nn.GELU("tanh")],
    "pooled": lambda: [nn.BatchNorm2d(8), nn.SiLU(), nn.MaxPool2d(3, 2, 1)],
}


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def kind(request, monkeypatch):
    """Both rewrites are for GPUs, but are as right on a CPU."""
    for module in (max_pool, training):
        monkeypatch.setattr(module, "_DEVICE", request.param)
    torch.compiler.reset()
    torch.manual_seed(0)
    return request.param


def between_convolutions(kind, layers):
    net = nn.Sequential(nn.Conv2d(3, 8, 1, bias=False), *layers, nn.Conv2d(8, 5, 2)).to(kind)
    for each in net.parameters():
        nn.init.normal_(each)
    return net, torch.randn(4, 3, 6, 6, device=kind, requires_grad=True)


def step(model, net, x):
    """The result, the gradients and the buffers."""
    y = model(x)
    gradients = torch.autograd.grad(y.float().sin().sum(), [x, *net.parameters()])
    return [y.detach(), *gradients, *(each.clone() for each in net.buffers())]


def assert_same_steps(compiled, net, x, plain, tolerance=1e-3):
    for ours, theirs in zip(step(compiled, net, x), step(plain, plain, x), strict=True):
        assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape)
        assert (ours - theirs).double().norm() <= tolerance * theirs.double().norm()


def normalisations():
    """The number of kernel calls, by workload."""
    stats = tvmops.stats().items()
    return {text: paths["tuned"] for text, paths in stats if "norm " in text and paths["tuned"]}


@pytest.mark.parametrize("name", ["batch norm", "groupnorm", *slow("no statistics", "pooled")])
def test_both_passes_are_kernels_until_the_mode_turns_them_off(kind, name):
    net, x = between_convolutions(kind, LAYERS[name]())
    plain = copy.deepcopy(net)
    with tvmops.mode("tuned"):
        compiled = tvmops.compile(net)
        for _ in range(2):
            assert_same_steps(compiled, net, x, plain)
    with tvmops.mode("fallback"):
        assert_same_steps(compiled, net, x, plain)
    passes = {" backward" in text: count for text, count in normalisations().items()}
    assert passes == {False: 2, True: 2}


@pytest.mark.parametrize("has_autocast", slow(False, True))
def test_batch_norm_in_half_precision(kind, has_autocast):
    net, x = between_convolutions(kind, [nn.BatchNorm2d(8), nn.SiLU()])
    if not has_autocast:
        net, x = net.bfloat16(), x.detach().bfloat16().requires_grad_()
    plain = copy.deepcopy(net)
    with tvmops.mode("tuned"), torch.autocast(kind, torch.bfloat16, enabled=has_autocast):
        assert_same_steps(tvmops.compile(net), net, x, plain, tolerance=0.2)
    assert [text.split()[2] for text in normalisations()] == ["bfloat16"] * 2


@pytest.mark.parametrize(("backward", "calls"), [(2.0, 1), (0.9, 0)])
def test_it_is_taken_only_if_both_passes_beat_inductor(kind, backward, calls):
    net, x = between_convolutions(kind, LAYERS["batch norm"]())
    log_against_inductor(kind, FORWARD, 2.0)
    log_against_inductor(kind, BACKWARD, backward)
    assert_same_steps(tvmops.compile(net, budget=0), net, x, copy.deepcopy(net))
    assert normalisations() == dict.fromkeys([FORWARD, BACKWARD] * calls, 1)


def test_what_no_kernel_can_take_whole_is_left_to_inductor(kind):
    class Odd(nn.Module):
        def __init__(self):
            super().__init__()
            self.conv, self.plain = nn.Conv2d(3, 3, 1), nn.BatchNorm2d(3, affine=False)
            self.norm, self.frozen = nn.GroupNorm(1, 3), nn.BatchNorm2d(3).eval()

        def forward(self, x):
            x = self.conv(self.plain(x).relu()) + self.conv(self.frozen(x).relu())
            x = self.conv(functional.dropout(self.norm(x).relu(), 1e-9))
            shared = self.norm(x)
            self.norm(x)  # which nothing reads
            return self.norm(self.conv(shared.relu()) + shared)

    net, x = Odd().to(kind), torch.randn(4, 3, 6, 6, device=kind, requires_grad=True)
    with tvmops.mode("tuned"):
        assert_same(tvmops.compile(net)(x).detach(), net(x).detach())
    assert not normalisations()


def test_under_autocast_a_weights_gradient_needs_no_copy(kind):
    net = nn.Sequential(nn.Conv2d(8, 8, 3), nn.Conv2d(8, 8, 3)).to(kind)
    x = torch.randn(2, 8, 6, 6, device=kind)
    with tvmops.mode("tuned"), torch.autocast(kind, torch.bfloat16):
        loss = tvmops.compile(net)(x).sum()
    assert all(each.is_contiguous() for each in torch.autograd.grad(loss, [*net.parameters()]))
    assert any("channels_last" in text for text in tvmops.stats())


@pytest.mark.slow
def test_the_first_call_times_both_passes_against_inductor(kind):
    net, x = between_convolutions(kind, LAYERS["batch norm"]())
    assert_same_steps(tvmops.compile(net, budget=60), net, x, copy.deepcopy(net))
    winners = {each.workload: each for each in log.read_all() if each.kind == "winner"}
    for text in (FORWARD, BACKWARD):
        assert [each.settings.opponent for each in winners[text].comparisons] == ["inductor"]


@pytest.mark.parametrize(
    "window",
    [
        {"kernel_size": 3, "stride": 2, "padding": 1},
        {"kernel_size": (2, 3), "stride": (3, 1), "ceil_mode": True},
        *slow({"kernel_size": 2}, {"kernel_size": 3, "stride": 2, "ceil_mode": True}),
    ],
)
def test_max_pooling_sends_each_gradient_to_its_maximum(kind, monkeypatch, window):
    lowered, own = [], max_pool._windows
    monkeypatch.setattr(max_pool, "_windows", lambda *given: lowered.append(1) or own(*given))
    x = torch.randint(4, (2, 3, 11, 8), device=kind).float().requires_grad_()  # with ties

    def pool(x):
        return functional.max_pool2d(x * 2, **window)

    dy = torch.randn_like(pool(x))
    dy[0, 1, 2, 2] = torch.inf
    with torch._inductor.config.patch(fx_graph_cache=False):
        compiled = torch.compile(pool, backend="tvmops", dynamic="ceil_mode" in window)
        assert_same(*(torch.autograd.grad(each(x), x, dy)[0] for each in (compiled, pool)))
    assert lowered
