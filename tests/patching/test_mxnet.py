"""MXNet's own functions and Gluon's blocks under `tvmops.patch`."""

import contextlib
import json

import numpy as np
import pytest

import tvmops
from tests.support import Front, calls, log_a_call, run_script
from tvmops import frameworks
from tvmops.runtime import tallies

if "mxnet" not in frameworks.installed():
    pytest.skip("MXNet is not installed", allow_module_level=True)
frameworks.load("mxnet")

import mxnet as mx  # noqa: E402
from mxnet.gluon import nn  # noqa: E402

IS_LEGACY = mx.__version__.startswith("1.")
nd, npx = mx.nd, mx.npx
IMAGE, FILTERS, AFFINE = (2, 8, 6, 6), (4, 8, 3, 3), (4,) if IS_LEGACY else (8,)
CONV = {"kernel": (3, 3), "num_filter": 4}

#: The call, its operands' shapes, and how its workload begins.
LEGACY = [
    (lambda a, b: nd.dot(a, b), [(2, 5, 7), (7, 3, 2)], "dot 10x7 7x6"),
    (lambda a, b: nd.dot(rhs=b, lhs=a, transpose_a="False"), [(7, 7), (7, 3)], "dot 7x7 7x3"),
    (lambda a, b: nd.op.dot(a, b, True, True, name="x"), [(7, 5), (3, 7)], "dot 7x5 3x7"),
    (lambda a, b: nd.dot(a, b), [(7,), (7,)], "dot 1x7 7x1"),
    (lambda a, b: nd.batch_dot(a, b, transpose_b=1), [(2, 5, 7)] * 2, "batch_dot 2x5x7"),
    (lambda x, w, b: nd.FullyConnected(x, w, b, 3), [(2, 5, 7), (3, 35), (3,)], "dense 2x35"),
    (
        lambda x, w: nd.FullyConnected(x, w, num_hidden=3, no_bias=True, flatten=False),
        [(2, 5, 7), (3, 7)],
        "dense 10x7 3x7",
    ),
    (
        lambda x, w, b: nd.Convolution(x, w, b, stride=[2, 1], pad="(1, 0)", workspace=9, **CONV),
        [IMAGE, FILTERS, (4,)],
        "conv2d 2x8x6x6 4x8x3x3 float32 stride=2,1 padding=1,0 bias",
    ),
    (lambda x: nd.softmax(x, None, 0, 2.0), [(5, 7)], "softmax 5x7 float32 axis=0"),
    (lambda x: x.softmax(), [(5, 7)], "softmax 5x7"),
    (lambda x, g, b: nd.LayerNorm(x, g, b, 0, 0.5), [(5, 7), (5,), (5,)], "layernorm 5x7"),
    (lambda x, g, b: nd.GroupNorm(x, g, b, 4), [IMAGE, AFFINE, AFFINE], "groupnorm 2x8x6x6"),
]
NUMPY_LIKE = [
    (lambda a, b: mx.np.dot(a, b), [(2, 5, 7), (7, 3)], "dot 10x7 7x3"),
    (lambda a, b: a.dot(b), [(7,), (7,)], "dot 1x7 7x1"),
    (lambda a, b: a @ b, [(5, 7), (7, 3)], "dot 5x7 7x3"),
    (lambda a, b: mx.np.matmul(a, b), [(2, 3, 5, 7), (2, 3, 7, 5)], "batch_dot 6x5x7"),
    (lambda a, b: npx.batch_dot(a, b, True), [(2, 5, 7)] * 2, "batch_dot 2x5x7"),
    (lambda x, w, b: npx.fully_connected(x, w, b, 3, False), [(2, 7), (3, 7), (3,)], "dense 2x7"),
    (lambda x, w: npx.convolution(x, w, no_bias=True, **CONV), [IMAGE, FILTERS], "conv2d 2x8x6x6"),
    (lambda x: npx.softmax(x, axis=1), [(3, 5, 7)], "softmax 3x5x7"),
    (lambda x, g, b: npx.layer_norm(x, g, b, -1, 0.1), [(5, 7), (7,), (7,)], "layernorm 5x7"),
    *[(lambda x, g, b: npx.group_norm(x / 50, g, b, 4), [IMAGE, (8,), (8,)], "groupnorm")]
    * (not IS_LEGACY),
]


def assert_same(ours, theirs, tolerance=1e-4):
    assert (type(ours), ours.shape, ours.dtype) == (type(theirs), theirs.shape, theirs.dtype)
    np.testing.assert_allclose(ours.asnumpy(), theirs.asnumpy(), tolerance, tolerance)


@contextlib.contextmanager
def patched(mode="tuned"):
    with tvmops.patch(), tvmops.mode(mode):
        yield


@pytest.mark.parametrize(
    ("name", "function", "shapes", "workload"),
    [*(("mxnet", *case) for case in LEGACY), *(("mxnet.np", *case) for case in NUMPY_LIKE)],
)
def test_a_kernel_gives_mxnets_result_and_gradients(name, function, shapes, workload):
    front = Front(name)

    def step():
        arrays = [front.random(*shape, seed=seed) for seed, shape in enumerate(shapes)]
        for array in arrays:
            array.attach_grad()
        with mx.autograd.record():
            result = function(*arrays)
        result.backward(front.random(*result.shape, seed=9))
        return function(*arrays), result, *(array.grad for array in arrays)

    with front.scope():
        with patched():
            ours = step()
            nd.waitall()
        for each, theirs in zip(ours, step(), strict=True):
            assert_same(each, theirs, 1e-3)
    assert calls("fallback") == 0
    assert sum(v["tuned"] for k, v in tvmops.stats().items() if k.startswith(workload)) >= 2


@pytest.mark.parametrize(
    "function",
    [
        lambda a: nd.dot(a.astype("float64"), a.astype("float64")),
        lambda a: nd.dot(a.tostype("csr"), a),
        lambda a: nd.dot(a, a, out=nd.empty((4, 4))),
        lambda a: nd.softmax(a, nd.array([1, 2, 3, 4], dtype="int32"), use_length=True),
        lambda a: nd.softmax(a, dtype="float64"),
        lambda a: nd.LayerNorm(a, a[0], a[1], output_mean_var=True)[1],
        lambda a: nd.Convolution(*[a.reshape(4, 1, 4)] * 2, None, (4,), num_filter=4, no_bias=1),
        lambda a: mx.np.dot(a.as_np_ndarray(), a.reshape(1, 4, 4).as_np_ndarray()),
        lambda a: a.reshape(1, 4, 4).as_np_ndarray() @ nd.stack(a, a).as_np_ndarray(),
    ],
)
def test_anything_else_passes_through(function):
    a = Front("mxnet").random(4, 4)
    with patched():
        ours = function(a)
    assert (calls("tuned"), calls("fallback")) == (0, 1)
    assert_same(ours, function(a), tolerance=0)


@pytest.mark.parametrize(
    "function",
    [
        lambda a: nd.dot(a, a),
        lambda a: nd.dot(a.as_np_ndarray(), a.T.as_np_ndarray()),
        lambda a: nd.dot(a, a.T, colour=3),
        lambda a: nd.FullyConnected(a, a, num_hidden=5, no_bias=True),
        lambda a: nd.FullyConnected(a, a, num_hidden=2),
        lambda a: nd.Convolution(*[a.reshape(1, 1, 2, 3)] * 2, no_bias=True, **CONV),
    ],
)
def test_a_wrong_call_gets_mxnets_own_error(function):
    with pytest.raises((mx.MXNetError, TypeError, ValueError)) as theirs:
        function(nd.ones((2, 3)))
    with patched(), pytest.raises(theirs.type):
        function(nd.ones((2, 3)))
    assert calls("tuned") == 0


def test_a_fallback_is_counted_once_and_undoing_leaves_no_trace():
    a, before = nd.ones((4, 4)), [nd.dot, npx.softmax, mx.np.matmul, mx.library.load]
    with tvmops.patch():
        tvmops.dot(a, a)
        nd.dot(a, a)
        mx.np.dot(a.as_np_ndarray(), a.as_np_ndarray())
    assert tvmops.stats() == {"dot 4x4 4x4 float32": {"tuned": 0, "fallback": 3}}
    after = [nd.dot, npx.softmax, mx.np.matmul, mx.library.load]
    assert list(map(id, after)) == list(map(id, before))


def test_auto_leaves_a_cpus_convolution_in_onednns_layouts():
    x, w = nd.ones(IMAGE), nd.ones(FILTERS)
    log_a_call(tvmops.conv2d, (x, w), {}, queued=50, waited=50)
    with patched("auto"):
        assert (nd.Convolution(x, w, no_bias=True, **CONV).asnumpy() == 72).all()
        assert (calls("tuned"), calls("fallback")) == (0, 1)
        tvmops.conv2d(x, w)
    assert calls("tuned") == 1


class Net(nn.HybridBlock):
    """It has a branch, a shared layer, running statistics and two results."""

    def __init__(self):
        super().__init__()
        self.conv, self.batch = nn.Conv2D(8, 3, padding=1), nn.BatchNorm()
        self.groups, self.norm = nn.GroupNorm(2), nn.LayerNorm()
        self.dense, self.head = nn.Dense(8, flatten=False), nn.Dense(6)

    def _layers(self, front, x):
        image = self.batch(self.conv(x))
        image = front.relu(self.groups(image)) + image
        tokens = self.norm(self.dense(self.dense(image.reshape((-1, 8, 8)))))
        weights = front.softmax(front.batch_dot(tokens, tokens, transpose_b=True) / 4)
        return self.head(front.batch_dot(weights, tokens)), weights

    if IS_LEGACY:
        hybrid_forward = _layers
    else:

        def forward(self, x):
            return self._layers(npx, x)


def new_net(hybrid=None, rows=6):
    mx.random.seed(0)
    net, front = Net(), Front("mxnet" if IS_LEGACY else "mxnet.np")
    net.initialize(mx.init.Xavier())
    x = front.random(rows, 4, 2, 4)
    net(x)
    if hybrid is not None:
        net.hybridize(**hybrid)
    return net, x


HYBRID = [{}, {"static_alloc": True, "static_shape": True}]


@pytest.mark.parametrize("hybrid", [None, *HYBRID])
def test_training_follows_the_same_losses(hybrid):
    def losses(net, x):
        trainer = mx.gluon.Trainer(net.collect_params(), "sgd", {"learning_rate": 0.02})
        labels = nd.arange(6) if IS_LEGACY else mx.np.arange(6)
        for _ in range(50):
            with mx.autograd.record():
                loss = mx.gluon.loss.SoftmaxCrossEntropyLoss()(net(x)[0], labels)
            loss.backward()
            trainer.step(6)
            yield float(loss.asnumpy().mean())
        yield float(abs(net(x)[0].asnumpy()).mean())  # with the running statistics

    theirs, arguments = list(losses(*new_net(hybrid))), new_net(hybrid)
    with patched():
        ours = list(losses(*arguments))
    assert ours == pytest.approx(theirs, rel=2e-3)
    assert ours[-2] < ours[0] / 4
    assert calls("fallback") == 0
    assert tvmops.stats()["softmax 48x8 float32 backward"]["tuned"] == 50


@pytest.mark.parametrize("hybrid", HYBRID)
def test_a_hybridized_block_at_a_second_shape_and_exported(hybrid, tmp_path):
    net, x = new_net(hybrid)
    expected = [*net(x), *net(x[:2])]
    with patched():
        for ours, theirs in zip([*net(x), *net(x[:2])], expected, strict=True):
            assert_same(ours, theirs)
        net.export(str(tmp_path / "net"))
    assert (calls("tuned"), calls("fallback")) == (18, 0)
    net.export(str(tmp_path / "plain"))
    exported = (tmp_path / "net-symbol.json").read_text()
    assert exported == (tmp_path / "plain-symbol.json").read_text()
    assert "LayerNorm" in {node["op"] for node in json.loads(exported)["nodes"]}
    files = str(tmp_path / "net-symbol.json"), ["data"], str(tmp_path / "net-0000.params")
    with patched():
        assert_same(mx.gluon.SymbolBlock.imports(*files)(x)[0], expected[0])
    assert calls("tuned") == 27


@pytest.mark.parametrize(("speedup", "path"), [(50, "tuned"), (2, "fallback")])
def test_auto_cuts_a_graph_only_where_the_log_repays_it(speedup, path):
    net, x = new_net({})
    expected = net(x)[0]
    with tvmops.patch():
        net(x)
        log_a_call(tvmops.softmax, (nd.ones((48, 8)),), {}, waited=speedup)
        assert_same(net(x)[0], expected)
    assert tvmops.stats()["softmax 48x8 float32"][path] == (1 if path == "tuned" else 2)
    assert calls("tuned") + calls("fallback") == 18


@pytest.mark.skipif(not IS_LEGACY, reason="MXNet 2 hashes its blocks")
def test_a_block_need_not_be_hashable(monkeypatch):
    net, x = new_net({})
    expected = net(x)[0]
    monkeypatch.setattr(Net, "__hash__", None)
    with patched():
        assert_same(net(x)[0], expected)


def test_a_static_block_on_a_gpu_stays_whole(monkeypatch):
    net, x = new_net(HYBRID[1])
    log_a_call(tvmops.softmax, (nd.ones((48, 8)),), {}, waited=50)
    net(x)
    monkeypatch.setattr("tvmops.patching.gluon._CAPTURING_DEVICE", "cpu")
    with tvmops.patch():
        net(x)
        assert calls("tuned") == 0
        assert any("CUDA graph" in outcome.reason for outcome, _ in tallies.counted())
        with tvmops.mode("tuned"):
            net(x)
    assert calls("tuned") == 9


@pytest.mark.skipif(not IS_LEGACY, reason="amp.init for bfloat16 fails in 2.0.0b1")
def test_amp_still_casts_after_the_patch_is_undone():
    run_script("""
        import tvmops, tvmops.mxnet, mxnet as mx
        from mxnet.contrib import amp
        a, b = mx.nd.ones((4, 4)), mx.nd.ones(4)
        with tvmops.patch(), tvmops.mode("tuned"):
            amp.init("bfloat16")
            assert "bfloat16" in str(mx.nd.FullyConnected(a, a, b, num_hidden=4).dtype)
            mx.nd.softmax(a).wait_to_read()
        assert "bfloat16" in str(mx.nd.FullyConnected(a, a, b, num_hidden=4).dtype)
        mx.nd.softmax(a).wait_to_read()
        assert tvmops.stats()["softmax 4x4 float32"] == {"tuned": 1, "fallback": 0}
    """)
