"""Whole PyTorch models under `tvmops.patch`."""

import copy
import io
import pickle

import pytest

import tvmops
from tests.patching.tensors import assert_same
from tests.support import calls, run_script

torch = pytest.importorskip("torch")
nn, F = torch.nn, torch.nn.functional

pytestmark = pytest.mark.usefixtures("no_tf32")


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.groups = nn.Conv2d(4, 8, 3, padding=1), nn.GroupNorm(2, 8)
        self.norm, self.linear = nn.LayerNorm(8), nn.Linear(8, 8)
        self.activate = torch.softmax

    def forward(self, x):
        tokens = self.norm(F.silu(self.groups(self.conv(x))).flatten(2).mT.contiguous())
        return self.linear(self.activate(tokens @ tokens.mT, -1).bmm(tokens)).mean(1)


@pytest.fixture
def net_and_input(front):
    torch.manual_seed(0)
    x = front.random(6, 4, 4, 4)
    return Net().to(x.device), x


def test_training_follows_the_same_losses(net_and_input):
    def losses(net, x):
        optimizer, labels = (
            torch.optim.Adam(net.parameters(), 0.01),
            torch.arange(6, device=x.device),
        )
        for _ in range(50):
            optimizer.zero_grad()
            (loss := F.cross_entropy(net(x), labels)).backward()
            optimizer.step()
            yield loss.item()

    theirs = list(losses(*copy.deepcopy(net_and_input)))
    with tvmops.patch(), tvmops.mode("tuned"):
        ours = list(losses(*copy.deepcopy(net_and_input)))
    assert ours == pytest.approx(theirs, rel=2e-3)
    assert ours[-1] < ours[0] / 4
    assert calls("fallback") == 0
    assert tvmops.stats()["layernorm 96x8 float32 backward"]["tuned"] == 50


@pytest.mark.parametrize("backward", ["tuned", "fallback"])
@pytest.mark.parametrize("forward", ["tuned", "fallback"])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_either_forward_pass_goes_with_either_backward_pass(
    net_and_input, dtype, forward, backward
):
    net, x = (each.to(getattr(torch, dtype)) for each in net_and_input)
    theirs = torch.autograd.grad(net(x).square().sum(), list(net.parameters()))
    with tvmops.patch():
        with tvmops.mode(forward):
            loss = net(x).square().sum()
        assert (calls("tuned") > 0) == (forward == "tuned")
        with tvmops.mode(backward):
            ours = torch.autograd.grad(loss, list(net.parameters()))
    counts = [paths[backward] for name, paths in tvmops.stats().items() if "backward" in name]
    assert counts == [1] * 3
    for own, other in zip(ours, theirs, strict=True):
        assert (own - other).norm() <= (1e-4 if dtype == "float32" else 0.1) * (other.norm() + 0.01)


def test_autocast_runs_kernels_in_its_dtypes(net_and_input):
    net, x = net_and_input

    def step():
        with torch.autocast(x.device.type, torch.bfloat16):
            result = net(x)
        return result, *torch.autograd.grad(result.square().sum(), net.conv.weight)

    theirs = step()
    with tvmops.patch(), tvmops.mode("tuned"):
        ours = step()
    assert_same(ours[0], theirs[0], tolerance=0.03)
    assert (ours[1] - theirs[1]).norm() < 0.05 * theirs[1].norm()
    assert tvmops.stats()["dense 96x8 8x8 bfloat16 bias"] == {"tuned": 1, "fallback": 0}


@pytest.mark.filterwarnings("ignore")
def test_traced_and_compiled_models_run_kernels(net_and_input):
    (net, x), expected = net_and_input, net_and_input[0](net_and_input[1])
    rows = {"x": {0: torch.export.Dim("rows")}}
    torch.compiler.reset()
    with tvmops.patch(), tvmops.mode("tuned"):
        net = copy.deepcopy(net)
        others = [
            torch.jit.script(net),
            torch.jit.trace(net, x, check_trace=False),
            torch.compile(net, fullgraph=True, backend="aot_eager"),
        ]
        if x.is_cpu:  # export refuses the cuDNN setting of `no_tf32`
            others.append(torch.export.export(net, (x,), dynamic_shapes=rows).module())
        for other in others:
            before = calls("tuned")
            assert_same(other(x), expected)
            assert calls("tuned") > before
        assert_same(pickle.loads(pickle.dumps(torch.fx.symbolic_trace(net)))(x), expected)


def test_a_model_saved_under_the_patch_loads_without_tvmops(tmp_path):
    with tvmops.patch(), tvmops.mode("tuned"):
        net = nn.Sequential(nn.Linear(4, 4), nn.LayerNorm(4))
        net.functions = [torch.softmax, F.linear, torch.Tensor.mm]
        expected = net(torch.ones(1, 4))
        torch.save(net, saved := io.BytesIO())
    assert b"tvmops" not in saved.getvalue()
    torch.testing.assert_close(
        torch.load(io.BytesIO(saved.getvalue()), weights_only=False)(torch.ones(1, 4)), expected
    )


def test_forked_data_loaders_run_kernels_and_the_patch_imports_no_framework():
    run_script("""
        import sys, tvmops, warnings
        warnings.filterwarnings("error", message=".*[Oo]verrid.*")
        with tvmops.patch(), tvmops.mode("tuned"):
            assert "torch" not in sys.modules and "mxnet" not in sys.modules
            import torch

            def square(batch):
                a = torch.full((256, 256), float(batch[0]))
                return (a @ a)[0, 0].item(), tvmops.stats()["dot 256x256 256x256 float32"]["tuned"]

            assert square([1]) == (256, 1)
            loader = torch.utils.data.DataLoader(
                [1, 2, 3, 4], num_workers=2, collate_fn=square, multiprocessing_context="fork"
            )
            assert list(map(tuple, loader)) == [(256, 1), (1024, 1), (2304, 2), (4096, 2)]
    """)


@pytest.mark.gpu
@pytest.mark.parametrize("front", ["cuda"], indirect=True)
def test_a_model_on_a_side_stream_and_in_a_graph(net_and_input):
    net, x = net_and_input
    late = torch.zeros_like(x)
    with tvmops.patch(), tvmops.mode("tuned"), torch.no_grad():
        with torch.cuda.stream(stream := torch.cuda.Stream()):
            net(late)
            torch.cuda.synchronize()
            torch.cuda._sleep(400_000_000)
            on_the_side = net(late.copy_(x))
            assert not stream.query(), "a call waited for the GPU"
        torch.cuda.synchronize()
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            captured = net(late)
    late.neg_()
    graph.replay()
    assert (calls("tuned"), calls("fallback")) == (3 * 8, 0)
    assert_same(on_the_side, net(x).detach())
    assert_same(captured, net(-x).detach())
