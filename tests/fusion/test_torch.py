"""`tvmops.compile` and `backend="tvmops"` on PyTorch's models."""

import copy
import types

import pytest

import tvmops
from tests.fusion import programs
from tests.patching.tensors import assert_same, torch
from tests.support import Front, calls, log_a_win, make_comparison, make_record, run_script, slow
from tvmops.frontends import dispatch
from tvmops.frontends.call import Call
from tvmops.ir.tensor import EPSILON
from tvmops.logs import log
from tvmops.logs.parsing import parse_workload
from tvmops.logs.records import Settings

nn, functional = torch.nn, torch.nn.functional

pytestmark = pytest.mark.usefixtures("no_tf32")

FUNCTIONS = types.SimpleNamespace(
    **{
        name: getattr(torch, name)
        for name in ("relu", "tanh", "sigmoid", "exp", "erf", "rsqrt", "clip")
    },
    leaky_relu=functional.leaky_relu,
    times=torch.mul,
    conv=lambda x, weight, bias, taps, groups: torch.conv2d(
        x, weight, bias, 1, taps // 2, 1, groups
    ),
    batch_norm=lambda x, gamma, beta, mean, var: functional.batch_norm(x, mean, var, gamma, beta),
    max_pool=lambda x: functional.max_pool2d(x, 3, 1, 1),
    tokens=lambda x: x.reshape(x.shape[0], -1, programs.WIDTH),
    dense=functional.linear,
    layer_norm=lambda x, gamma, beta: functional.layer_norm(x, [programs.WIDTH], gamma, beta),
    row_mean=lambda x: x.mean(-1, keepdim=True),
    softmax=lambda x: x.softmax(-1),
)
#: Inductor would pad other sizes, if its own timing said so.
DENSE = "dense 8x16 32x16 float32 bias epilogue=gelu(y)"


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def kind(request):
    torch.compiler.reset()
    torch.manual_seed(0)
    return request.param


class RmsNorm(nn.Module):
    """As language models spell it."""

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(16))

    def forward(self, x):
        wide = x.float()
        return self.weight * (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-6)).to(
            x.dtype
        )


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Conv2d(16, 16, 3, padding=1, bias=False), nn.Conv2d(16, 16, 1)
        self.batch, self.groups, self.rms = nn.BatchNorm2d(16), nn.GroupNorm(4, 16), RmsNorm()
        self.gate, self.up = nn.Linear(16, 32, bias=False), nn.Linear(16, 32, bias=False)
        self.down, self.norm = nn.Linear(32, 16), nn.LayerNorm(16)

    def forward(self, x):
        image = torch.relu(self.batch(self.first(x)) + x)
        image = self.second(functional.silu(self.groups(image)))
        tokens = self.rms(image.flatten(2).transpose(1, 2).contiguous())
        gated = functional.silu(self.gate(tokens)) * self.up(tokens)
        return self.norm(tokens + self.down(gated)), image


class Mlp(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(16, 32), nn.Linear(32, 8)

    def forward(self, x):
        return self.down(self.up(x).relu())


def small_mlp(kind):
    return nn.Sequential(nn.Linear(16, 32), nn.GELU()).to(kind), torch.randn(8, 16, device=kind)


def fused_calls():
    return {text: paths["tuned"] for text, paths in tvmops.stats().items() if "logue=" in text}


def log_against_inductor(kind, text, speedup):
    front, workload = Front("torch", kind), parse_workload(text)
    threads = front.framework.conditions(Call.of(workload, kind))[0]
    timing = {"kernel" if kind == "cuda" else "waited": speedup}
    comparison = make_comparison("torch", Settings(threads, "", "inductor"), **timing)
    log.append(log.path_for(front.device), [make_record(workload, front.device, [comparison])])
    dispatch.forget()


@pytest.mark.parametrize("seed", [1, 6, *slow(0, *range(2, 6), *range(7, 24))])
def test_random_graphs_are_as_accurate_as_unfused_ones(kind, seed):
    program, dtype = programs.Program(seed), ["float32", "bfloat16", "float16"][seed % 3]
    values = [programs.images(seed), *program.parameters]
    arrays = [torch.tensor(each, device=kind).to(getattr(torch, dtype)) for each in values]

    def run(*arrays):
        return program.run(FUNCTIONS, *arrays)

    with tvmops.mode("tuned"):
        compiled = tvmops.compile(run)
        ours = compiled(*arrays)
    theirs, exact = run(*arrays), run(*(each.double() for each in arrays))
    assert [(each.dtype, each.stride()) for each in ours] == [
        (each.dtype, each.stride()) for each in theirs
    ]
    programs.assert_as_accurate(
        *([each.double().cpu().numpy() for each in own] for own in (ours, theirs, exact)),
        EPSILON[dtype],
    )
    taken = [each for each in tvmops.explain(compiled) if each.path == "tuned"]
    assert fused_calls()
    assert calls("tuned") == sum(each.count for each in taken)


def test_a_model_is_fused_and_follows_its_weights_and_shapes(kind):
    net = Net().to(kind).eval().requires_grad_(False)
    with tvmops.mode("tuned"):
        compiled = tvmops.compile(net)
        for shape in [(2, 16, 8, 8), (3, 16, 7, 8), (5, 16, 9, 8)]:
            x = torch.randn(shape, device=kind)
            for each in (net.first.weight, net.batch.running_var, net.rms.weight):
                each.uniform_(0.1, 0.3)
            for ours, theirs in zip(compiled(x), net(x), strict=True):
                assert_same(ours, theirs)
    of_the_last = [text for text in fused_calls() if " 5x16x9x8 " in text or " 360x" in text]
    assert {text.partition("epilogue=")[2].split()[0] for text in of_the_last} == {
        "relu((y-t0)*rsqrt(t1+1e-05)*t2+t3+t4)",
        "silu(y)",
        "y*t0",
        "silu(y)*t0",
        "y+t0",
    }
    assert all("channels_last" in text for text in of_the_last if " 5x16x9x8 " in text)
    assert calls("fallback") == 0


@pytest.mark.parametrize("autocast", [False, *slow(True)])
def test_training_gives_the_same_gradients_and_statistics(kind, autocast):
    net, x = Net().to(kind), torch.randn(4, 16, 8, 8, device=kind)
    plain, dy = copy.deepcopy(net), torch.randn(4, 64, 16, device=kind)
    with tvmops.mode("tuned"):
        compiled = tvmops.compile(net)
        for model in (compiled, plain):
            with torch.autocast(kind, torch.bfloat16, enabled=autocast):
                tokens, _ = model(x)
            (tokens * dy).sum().backward()
    for ours, theirs in zip(net.parameters(), plain.parameters(), strict=True):
        assert (ours.grad - theirs.grad).norm() <= (0.1 if autocast else 1e-4) * theirs.grad.norm()
        assert ours.grad.is_contiguous()
    assert_same(net.batch.running_mean, plain.batch.running_mean, 1e-2 if autocast else 1e-4)
    assert net.batch.num_batches_tracked == 1
    ran = {text for text, paths in tvmops.stats().items() if paths["tuned"]}
    assert ran >= {each.workload for each in tvmops.explain(compiled)}
    # A backward one. Under autocast it ends in float32, which is not the kernel's dtype.
    assert autocast or any(text.startswith("dot") and "epilogue" in text for text in ran)
    assert all("channels_last" in text for text in ran if text.startswith("conv2d"))


@pytest.mark.parametrize(("speedup", "path"), [(2.0, "tuned"), (0.9, "fallback")])
def test_the_backend_follows_the_comparison_with_inductor(kind, speedup, path):
    (net, x), before = small_mlp(kind), log.read_all()
    log_against_inductor(kind, DENSE, speedup)
    compiled = torch.compile(net, backend="tvmops")
    with torch.no_grad():
        assert_same(compiled(x), net(x))
        with tvmops.mode("fallback"):
            assert_same(compiled(x), net(x))
    assert calls("tuned") == (path == "tuned")
    assert (DENSE, path, speedup) in [
        (e.workload, e.path, e.speedup) for e in tvmops.explain(compiled)
    ]
    assert len(log.read_all()) == len(before) + 1


def test_a_fusion_without_a_record_runs_where_its_core_wins(kind):
    net, x = small_mlp(kind)
    log_a_win(Front("torch", kind), DENSE.partition(" epilogue")[0])
    compiled = tvmops.compile(net, budget=0)
    with torch.no_grad():
        assert_same(compiled(x), net(x))
    assert fused_calls() == {DENSE: 1}
    assert DENSE in [each.workload for each in tvmops.explain(compiled)]
    assert "epilogue=gelu(y)" in str(tvmops.explain(compiled))


def test_what_is_not_fused_is_inductors_own_code_and_other_passes_are_kept(kind):
    seen = []

    class Spy(torch._inductor.custom_graph_pass.CustomGraphPass):
        def __call__(self, graph):
            seen.extend(str(each.target) for each in graph.nodes)

        def uuid(self):
            return None

    net = nn.Sequential(nn.GroupNorm(2, 6), nn.LayerNorm(4, elementwise_affine=False)).to(kind)
    x, compiled = torch.randn(3, 6, 4, device=kind), tvmops.compile(net, budget=0)
    with torch.no_grad(), torch._inductor.config.patch(post_grad_custom_post_pass=Spy()):
        assert_same(compiled(x), net(x))
    assert seen.count("aten.var_mean.correction") == 2
    assert {each.path for each in tvmops.explain(compiled)} == {"fallback"}


def test_a_shape_that_loses_runs_in_pytorchs_operators(kind):
    net, x = small_mlp(kind)
    log_against_inductor(kind, DENSE, 2.0)
    log_against_inductor(kind, DENSE.replace("8x16 ", "12x16 "), 0.5)
    compiled = torch.compile(net, backend="tvmops", dynamic=True)
    with torch.no_grad():
        for own in (x, torch.randn(12, 16, device=kind)):
            assert_same(compiled(own), net(own))
    assert (calls("tuned"), calls("fallback")) == (1, 1)


def test_arrays_in_other_strides_are_read_rightly(kind):
    net, _ = small_mlp(kind)
    conv = nn.Conv2d(4, 8, 3).to(kind)

    def run(wide, residual, images):
        gapped, padded, transposed = wide[:8, ::2], wide[:8, 4:20], wide[:16, :8].t()
        image = conv(images[:, 2:6]).relu()
        dense = net(gapped), net(padded) + residual.t(), net(transposed)
        return *dense, image.view(2, -1), image.as_strided((5, 5), (7, 2), 3) * 2

    arrays = [torch.randn(each, device=kind) for each in [(16, 32), (32, 8), (2, 8, 8, 8)]]
    with torch.no_grad(), tvmops.mode("tuned"):
        for ours, theirs in zip(tvmops.compile(run)(*arrays), run(*arrays), strict=True):
            assert_same(ours, theirs)
    assert any(text.startswith("conv2d") for text in fused_calls())


@pytest.mark.gpu
def test_cuda_graphs_replay_the_kernels():
    torch.compiler.reset()
    net = Net().cuda().eval().requires_grad_(False)
    with tvmops.mode("tuned"):
        compiled, counts = torch.compile(net, backend="tvmops", mode="reduce-overhead"), []
        for _ in range(5):
            x = torch.randn(2, 16, 8, 8, device="cuda")
            assert_same(compiled(x)[0], net(x)[0])
            counts.append(calls("tuned"))
    assert 0 < counts[0] < counts[-2] == counts[-1]


def test_distributed_training_is_fused(tmp_path):
    torch.compiler.reset()
    net, x = Mlp(), torch.randn(8, 16)
    plain = copy.deepcopy(net)
    torch.distributed.init_process_group(
        "gloo", f"file://{tmp_path / 'store'}", rank=0, world_size=1
    )
    try:
        with tvmops.mode("tuned"):
            parallel = nn.parallel.DistributedDataParallel(net)
            for model in (tvmops.compile(parallel), plain):
                model(x).square().sum().backward()
    finally:
        torch.distributed.destroy_process_group()
    assert_same(net.up.weight.grad, plain.up.weight.grad)
    assert calls("tuned") >= 5


def test_the_first_process_measures_and_the_second_reads_the_caches(log_dir):
    script = """
        import torch, tvmops
        net = torch.nn.Sequential(torch.nn.Linear(16, 32), torch.nn.GELU())
        compiled, x = tvmops.compile(net, budget=1), torch.randn(8, 16)
        with torch.no_grad():
            torch.testing.assert_close(compiled(x), net(x))
        print(tvmops.explain(compiled)[0].speedup)
        print(torch._dynamo.utils.counters["inductor"]["fxgraph_cache_hit"])
    """
    first, progress = run_script(script)
    written = {each: each.read_bytes() for each in log_dir.iterdir()}
    (winner,) = (
        each for each in log.read_all() if each.kind == "winner" and each.workload == DENSE
    )
    (comparison,) = winner.comparisons
    assert comparison.settings.opponent == "inductor"
    assert DENSE in progress
    second, silence = run_script(script)
    assert first.split()[0] == second.split()[0] == str(comparison.timings["waited"].speedup)
    assert second.split()[1] == "1"
    assert "%]" not in silence
    assert written == {each: each.read_bytes() for each in log_dir.iterdir()}


@pytest.mark.parametrize(
    ("model", "budget", "error"),
    [(3, None, TypeError), (abs, -1, ValueError), (abs, "soon", ValueError)],
)
def test_bad_arguments_are_named(model, budget, error):
    with pytest.raises(error, match="budget" if budget else "not int"):
        tvmops.compile(model, budget=budget)
