"""`tvmops.compile` on Gluon's blocks."""

import numpy as np
import pytest

import tvmops
from tests.fusion import programs
from tests.patching.conftest import kind  # noqa: F401
from tests.patching.test_mxnet import IS_LEGACY, mx
from tests.support import Front, calls, log_a_win, run_script, slow
from tvmops.frontends.mxnet import gluon
from tvmops.ir.tensor import EPSILON
from tvmops.logs import log

nn = mx.gluon.nn
DENSE = "dense 6x16 32x16 float32 bias epilogue=relu(y)"


@pytest.fixture
def front(kind):  # noqa: F811
    mx.random.seed(0)
    return Front("mxnet" if IS_LEGACY else "mxnet.np", kind)


class Functions:
    """Those of `programs`, from mx.nd or mx.sym."""

    def __init__(self, own):
        self._own, self.times = own, own.broadcast_mul

    def __getattr__(self, name):
        return getattr(self._own, name)

    def leaky_relu(self, x, slope):
        return self.LeakyReLU(x, act_type="leaky", slope=slope)  # a GPU's executor needs the type

    def conv(self, x, weight, bias, taps, groups):
        window = {"kernel": (taps, taps), "pad": (taps // 2,) * 2, "no_bias": bias is None}
        return self.Convolution(
            x, weight, bias, num_filter=programs.CHANNELS, num_group=groups, **window
        )

    def batch_norm(self, x, *parameters):
        return self.BatchNorm(x, *parameters, fix_gamma=False)

    def max_pool(self, x):
        return self.Pooling(x, kernel=(3, 3), pad=(1, 1), pool_type="max")

    def tokens(self, x):
        return x.reshape((0, -1, programs.WIDTH))

    def dense(self, x, weight, bias):
        options = {"num_hidden": programs.WIDTH, "no_bias": bias is None, "flatten": False}
        return self.FullyConnected(x, weight, bias, **options)

    def layer_norm(self, x, gamma, beta):
        return self.LayerNorm(x, gamma, beta)

    def row_mean(self, x):
        return self.mean(x, axis=-1, keepdims=True)


class Residual(nn.HybridBlock):
    def __init__(self):
        super().__init__()
        self.conv, self.batch = nn.Conv2D(8, 3, padding=1), nn.BatchNorm()
        self.pool, self.dense = nn.MaxPool2D(2), nn.Dense(16, flatten=False)
        self.relu, self.norm = nn.Activation("relu"), nn.LayerNorm()

    def _layers(self, x):
        image = self.pool(self.relu(self.batch(self.conv(self.conv(x))) + x))  # a shared layer
        tokens = image.reshape((-1, 16))
        return self.norm(tokens + self.dense(tokens)), image

    if IS_LEGACY:

        def hybrid_forward(self, _, x):
            return self._layers(x)
    else:
        forward = _layers


def initialised(net, x, *others):
    net.initialize(mx.init.Xavier(), x.ctx)
    net(x, *others)
    return net


def small_mlp(front):
    x, net = front.random(6, 16), nn.HybridSequential()
    net.add(nn.Dense(32, "relu"))
    return initialised(net, x), x


def assert_close(front, ours, theirs, tolerance=1e-4):
    tolerance *= 100 if front.device.kind == "cuda" else 1  # in TF32
    for own, other in zip(ours, theirs, strict=True):
        assert (type(own), own.dtype, own.ctx) == (type(other), other.dtype, other.ctx)
        np.testing.assert_allclose(own.asnumpy(), other.asnumpy(), rtol=tolerance, atol=tolerance)


def fused_calls():
    return {text: paths["tuned"] for text, paths in tvmops.stats().items() if "logue=" in text}


@pytest.mark.parametrize("seed", [0, 1, 2, *slow(*range(3, 40))])
def test_random_graphs_are_as_accurate_as_unfused_ones(kind, seed):  # noqa: F811
    front, program = Front("mxnet", kind), programs.Program(seed)
    arrays = [front.array(each) for each in (programs.images(seed), *program.parameters)]
    variables = [mx.sym.var(f"array{position}") for position in range(len(arrays))]
    block = mx.gluon.SymbolBlock(
        mx.sym.Group(program.run(Functions(mx.sym), *variables)), variables
    )
    with tvmops.mode("tuned"):
        compiled = tvmops.compile(block)
        ours = compiled(*arrays)
    theirs, exact = (
        program.run(Functions(mx.nd), *(each.astype(dtype) for each in arrays))
        for dtype in ("float32", "float64")
    )
    ours = ours if isinstance(ours, list) else [ours]
    epsilon = EPSILON["float16" if kind == "cuda" else "float32"]
    programs.assert_as_accurate(
        *(list(map(front.values, own)) for own in (ours, theirs, exact)), epsilon
    )
    assert fused_calls()
    assert calls("tuned") == sum(each.count for each in tvmops.explain(compiled))


def test_a_block_is_fused_and_follows_its_weights_and_shapes(front, tmp_path):
    net = initialised(Residual(), x := front.random(2, 8, 8, 8))
    other = initialised(Residual(), x)
    other.save_parameters(str(tmp_path / "other.params"))
    compiled = tvmops.compile(net)
    with tvmops.mode("tuned"):
        assert_close(front, compiled(x), net(x))
        net.batch.running_var.data()[:] = 3
        assert_close(front, compiled(x), net(x))
        compiled.load_parameters(str(tmp_path / "other.params"), x.ctx)
        for own in (x, front.random(3, 8, 4, 8), x):
            assert_close(front, compiled(own), other(own))
    fusions = fused_calls()
    counts = sorted(fusions.values())
    is_replayed = front.device.kind == "cuda"  # and a CUDA graph's replay is not counted
    assert len(counts) == 4 if is_replayed else counts == [1, 1, 4, 4]
    assert all("channels_last" in text for text in fusions if text.startswith("conv2d"))
    assert not net._active


@pytest.mark.skipif(IS_LEGACY, reason="only MXNet 2 traces arrays")
def test_a_call_does_not_name_the_parameters_for_tracing(front, monkeypatch):
    (net, x), named = small_mlp(front), []
    compiled = tvmops.compile(net, budget=0)
    compiled(x)
    net[0].bias.set_data(net[0].bias.data() + 1)
    expected = net(x)
    monkeypatch.setattr(mx._deferred_compute, "set_variable", lambda *given: named.append(given))
    assert_close(front, [compiled(x)], [expected])
    assert named == []


def test_export_writes_the_original(front, tmp_path):
    net = initialised(Residual(), x := front.random(2, 8, 8, 8))
    compiled = tvmops.compile(net)
    with tvmops.mode("tuned"):
        compiled(x)
    compiled.export(str(tmp_path / "net"))
    symbol, parameters = tmp_path / "net-symbol.json", tmp_path / "net-0000.params"
    assert "tvmops" not in symbol.read_text()
    loaded = mx.gluon.SymbolBlock.imports(str(symbol), ["data"], str(parameters), x.ctx)
    assert_close(front, loaded(x), net(x))


class Classifier(nn.HybridBlock):
    """It returns its losses."""

    def __init__(self):
        super().__init__()
        self.convs = nn.HybridSequential()
        self.convs.add(*(nn.Conv2D(8, 3, padding=1, use_bias=False) for _ in range(2)))
        self.first, self.second, self.relu = nn.BatchNorm(), nn.BatchNorm(), nn.Activation("relu")
        self.head, self.loss = nn.Dense(5), mx.gluon.loss.SoftmaxCrossEntropyLoss()

    def _layers(self, x, labels):
        hidden = self.relu(self.first(self.convs[0](x)))
        return self.loss(self.head(self.relu(self.second(self.convs[1](hidden)) + hidden)), labels)

    if IS_LEGACY:

        def hybrid_forward(self, _, x, labels):
            return self._layers(x, labels)
    else:
        forward = _layers


@pytest.mark.parametrize(("request_", "hybrid"), [("write", None), ("add", {})])
def test_training_fuses_batch_norms_and_the_loss_in_both_passes(front, request_, hybrid):
    x, labels = front.random(4, 8, 6, 6), front.array([0, 3.5, 9, -2])  # which MXNet clips
    net, plain = initialised(Classifier(), x, labels), initialised(Classifier(), x, labels)
    pairs = list(zip(net.collect_params().values(), plain.collect_params().values(), strict=True))
    for own, other in pairs:
        other.set_data(own.data())
        own.grad_req = other.grad_req = request_ if own.grad_req != "null" else "null"
    if hybrid is not None:
        net.hybridize(**hybrid)
    compiled, losses = tvmops.compile(net), []
    for model in (compiled, plain, compiled, plain):
        with tvmops.mode("tuned"), mx.autograd.record():
            losses.append(model(x, labels))
        losses[-1].backward(front.random(4))
    assert_close(front, losses[::2], losses[1::2])
    for own, other in pairs:  # the running statistics have no gradients
        ours, theirs = (
            each.data() if own.grad_req == "null" else each.grad() for each in (own, other)
        )
        assert_close(front, [ours], [theirs])
    ran = {text: paths["tuned"] for text, paths in tvmops.stats().items() if paths["tuned"]}
    assert ran.keys() <= {each.workload for each in tvmops.explain(compiled)}
    assert {text: count for text, count in ran.items() if text.startswith(("batch", "cross"))} == {
        "batchnorm 4x8x6x6 float32 epilogue=relu(y)": 2,
        "batchnorm 4x8x6x6 float32 epilogue=relu(y+t0) t0=4x8x6x6": 2,
        "batchnorm 4x8x6x6 float32 backward": 4,
        "cross_entropy 4x5 float32": 2,
        "cross_entropy 4x5 float32 backward": 2,
    }
    assert any(text.startswith("conv2d_wgrad") for text in ran)
    with tvmops.mode("tuned"):
        assert_close(front, [compiled(x, labels)], [plain(x, labels)])


def test_the_gradient_of_the_input_image_is_not_tuned(front):
    x, net = front.random(2, 3, 8, 8), nn.HybridSequential()
    net.add(nn.Conv2D(4, 3), nn.Conv2D(4, 3))
    compiled = tvmops.compile(initialised(net, x), budget=0)
    with mx.autograd.record():
        compiled(x)
    passes = [each.workload.split()[:2] for each in tvmops.explain(compiled)]
    assert [shape for name, shape in passes if name == "conv2d_dgrad"] == ["2x4x6x6"]


def test_mode_auto_fuses_only_what_the_logs_choose(front):
    net, x = small_mlp(front)
    compiled = tvmops.compile(net, budget=0)
    assert_close(front, [compiled(x)], [net(x)])
    dense = tvmops.explain(compiled)[0]
    assert (dense.workload.replace(" tf32", ""), dense.path) == (DENSE, "fallback")
    assert calls("tuned") == 0
    log_a_win(front, dense.workload)
    assert_close(front, [compiled(x)], [net(x)])
    with tvmops.mode("fallback"):
        compiled(x)
    assert fused_calls() == {dense.workload: 1}


@pytest.mark.filterwarnings("ignore:tvmops cannot hybridize")
def test_a_block_that_reads_shapes_is_right_for_each(front):
    class Scaled(nn.HybridBlock):
        if IS_LEGACY:

            def hybrid_forward(self, _, x):
                return x * 2 / x.shape[0]
        else:

            def forward(self, x):
                return x * 2 / x.shape[0]

    compiled = tvmops.compile(Scaled())
    with tvmops.mode("tuned"):
        for rows in (4, 8, 4):
            assert (compiled(front.array(np.ones((rows, 3)))).asnumpy() == 2 / rows).all()
    assert calls("tuned") == (0 if IS_LEGACY or front.device.kind == "cuda" else 3)


@pytest.mark.parametrize("is_hybridized", [False, True])
def test_shapes_past_the_limit_run_unfused(front, monkeypatch, is_hybridized):
    monkeypatch.setattr(gluon, "MOST_SHAPES", 2)
    net, _ = small_mlp(front)
    net.hybridize(is_hybridized)
    compiled = tvmops.compile(net)
    with tvmops.mode("tuned"):
        for rows in (1, 2, 3, 1):
            x = front.random(rows, 16)
            assert_close(front, [compiled(x)], [net(x)])
    assert sorted(fused_calls().values()) == [1, 2]


def test_the_hybrid_children_of_a_plain_block_are_fused(front):
    inner, x = small_mlp(front)
    net = nn.Sequential()
    net.add(inner)
    compiled = tvmops.compile(net)
    with tvmops.mode("tuned"):
        assert_close(front, [compiled(x)], [net(x)])
    (fusion,) = tvmops.explain(compiled)
    assert fused_calls() == {fusion.workload: 1}
    assert fusion.workload.replace(" tf32", "") == DENSE


def test_a_sparse_result_stays_sparse():
    x = mx.sym.var("x")
    block = mx.gluon.SymbolBlock(mx.sym.cast_storage(x, "csr") * 2 * 3, [x])
    with tvmops.mode("tuned"):
        result = tvmops.compile(block)(mx.nd.ones((2, 4)))
    assert result.stype == "csr"
    assert (result.asnumpy() == 6).all()


def test_a_block_with_a_loop_trains():
    x, weight = mx.sym.var("x"), mx.sym.var("weight")
    rows = mx.sym.FullyConnected(x, weight, num_hidden=4, no_bias=True)
    looped, _ = mx.sym.contrib.foreach(
        lambda row, state: (row * 2 + state[0], state), rows, [weight.sum(axis=0)]
    )
    compiled = tvmops.compile(mx.gluon.SymbolBlock(looped, [x, weight]))
    arrays = mx.nd.ones((6, 4)), mx.nd.ones((4, 4))
    arrays[1].attach_grad()
    with tvmops.mode("tuned"), mx.autograd.record():
        result = compiled(*arrays)
    result.backward()
    assert (result.asnumpy() == 12).all()
    assert (arrays[1].grad.asnumpy() == 18).all()


def test_a_wrong_shape_gets_mxnets_error(front):
    compiled = tvmops.compile(small_mlp(front)[0])
    with tvmops.mode("tuned"), pytest.raises(mx.MXNetError, match=r"(?i)shape"):
        compiled(front.random(6, 17)).asnumpy()


def test_a_parameter_that_was_cast_behind_its_back_is_not_misread(front):
    net, x = small_mlp(front)
    compiled = tvmops.compile(net)
    with tvmops.mode("tuned"):
        compiled(x).asnumpy()
        net.cast("float16")
        with pytest.raises(mx.MXNetError, match="changed its dtype"):
            compiled(x).asnumpy()


def test_the_first_process_measures_and_the_second_does_not(log_dir):
    script = """
        import tvmops.mxnet, mxnet as mx
        net, x = mx.gluon.nn.HybridSequential(), mx.nd.ones((6, 16))
        net.add(mx.gluon.nn.Dense(32, "relu"), mx.gluon.nn.Dense(8, "tanh"))
        net.initialize()
        compiled = tvmops.compile(net, budget=0.1)
        compiled(x if mx.__version__ < "2" else x.as_np_ndarray()).asnumpy()
        print([each.speedup for each in tvmops.explain(compiled)])
    """
    first, progress = run_script(script)
    written = {each: each.read_bytes() for each in log_dir.iterdir()}
    (winner,) = (each for each in log.read_all() if each.kind == "winner")
    assert winner.workload in progress
    assert str(winner.comparisons[0].deciding_timing(capturing=False).speedup) in first
    second, silence = run_script(script)
    assert first == second
    assert "%]" not in silence
    assert written == {each: each.read_bytes() for each in log_dir.iterdir()}
