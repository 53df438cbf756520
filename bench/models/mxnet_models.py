"""Transformer encoders and a gated MLP of Gluon's layers, and its model zoo's ResNets."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import mxnet as mx
from mxnet.gluon import nn

from tvmops import api
from tvmops.bench.models import Compiler, Model, Program
from tvmops.bench.results import FUSED
from tvmops.device import Device
from tvmops.frontends.call import Array
from tvmops.frontends.mxnet.builds import IS_VERSION_1

Step = Callable[[Any, Array], Array]


class _Sizes(NamedTuple):
    layers: int
    width: int
    heads: int


_BASE = _Sizes(6, 512, 8)  # of Vaswani et al., 2017
_BERT = _Sizes(12, 768, 12)
_TINY = _Sizes(4, 64, 4)
_STATIC = {"static_alloc": True, "static_shape": True}
_CROSS_ENTROPY = mx.gluon.loss.SoftmaxCrossEntropyLoss()


def models(device: Device) -> list[Model]:
    on_gpu = device.kind == "cuda"
    context = mx.gpu(device.index) if on_gpu else mx.cpu()
    (batch, length), images = ((32, 512), 64) if on_gpu else ((2, 512), 1)

    def encoder(name: str, sizes: _Sizes, tokens: tuple[int, int], **options: Any) -> Model:
        network, shape = partial(_encoder, sizes, *tokens), (*tokens, sizes.width)
        title = name.format("x".join(map(str, tokens)))
        return Model(title, partial(_program, network, shape, context, **options))

    zoo, samples = mx.gluon.model_zoo.vision, 128 if on_gpu else 4
    found = [
        encoder(
            "transformer encoder on {} tokens, float32", _BASE, (batch, length), hybrid=_STATIC
        ),
        Model(
            f"ResNet-50 at batch {images}, float32",
            partial(_program, zoo.resnet50_v1, (images, 3, 224, 224), context, {}),
        ),
        Model(
            f"static ResNet-34 at batch {samples}, training step, float32",
            partial(
                _program, zoo.resnet34_v1, (samples, 3, 224, 224), context, _STATIC, step=_classify
            ),
        ),
        Model(
            "static gated MLP on 8192 rows, float32",
            partial(_program, partial(_GatedMlp, 128, 512), (8192, 128), context, _STATIC),
        ),
        encoder("eager small encoder on {} tokens, float32", _TINY, (1, 16), hybrid=None),
    ]
    static = partial(encoder, sizes=_BERT, tokens=(batch, length), hybrid=_STATIC, dtype="float16")
    name = "static encoder of 12 layers on {} tokens"
    halves = [static(f"{name}, float16"), static(f"{name}, training step, float16", step=_train)]
    resnet = partial(_program, zoo.resnet50_v1, (images, 3, 224, 224), context, _STATIC, "float16")
    halves.append(Model(f"static ResNet-50 at batch {images}, float16", resnet))
    return found + halves * on_gpu


def compilers(device: Device) -> dict[str, Compiler]:
    return {FUSED[0]: api.compile}


def _infer(net: Any, x: Array) -> Array:
    return net(x)


def _train(net: Any, x: Array) -> Array:
    with mx.autograd.record():
        result = net(x)
    result.backward(x * 2.0**-6)
    return _descend(net, net[0].value)


def _classify(net: Any, x: Array) -> Array:
    if not hasattr(net, "labels"):
        labels = mx.nd.arange(len(x), ctx=x.ctx, dtype=x.dtype)
        net.labels = labels if IS_VERSION_1 else labels.as_np_ndarray()
    with mx.autograd.record():
        loss = _CROSS_ENTROPY(net(x), net.labels)
    loss.backward()
    return _descend(net, net.features[0])


def _descend(net: Any, first_layer: Any) -> Array:
    """Returns that layer's gradient. At a rate of 0, all steps do the same work."""
    if not hasattr(net, "trainer"):
        net.trainer = mx.gluon.Trainer(
            net.collect_params(), "sgd", {"learning_rate": 0}, kvstore=None
        )
    net.trainer.step(1)
    return first_layer.weight.grad()


def _program(
    network: Callable[[], Any],
    shape: tuple[int, ...],
    context: Any,
    hybrid: dict[str, bool] | None,
    dtype: str = "float32",
    step: Step = _infer,
) -> Program:
    def in_dtype(own: str, compiler: Compiler = lambda net: net) -> Callable[[], Array]:
        """Its weights and its input have the values that they have in `dtype`."""
        mx.random.seed(0)
        net, x = network(), mx.nd.random.normal(shape=shape, ctx=context)
        x = x if IS_VERSION_1 else x.as_np_ndarray()
        net.initialize(mx.init.Xavier(), context)
        net(x)
        for each in (dtype, own):
            net.cast(each)
            x = x.astype(each)
        if hybrid is not None:
            net.hybridize(**hybrid)
        return partial(step, compiler(net), x)

    # TF32, or a backward pass through many layers, is too far from float32's own precision.
    is_rough = dtype == "float32" and (context.device_type == "gpu" or step is not _infer)
    wide = "float64" if is_rough else "float32"
    return Program(in_dtype(dtype), lambda: in_dtype(wide)(), partial(in_dtype, dtype))


def _encoder(sizes: _Sizes, batch: int, length: int) -> Any:
    net = nn.HybridSequential()
    net.add(*(_EncoderLayer(sizes, batch, length) for _ in range(sizes.layers)))
    return net


class _Layers(nn.HybridBlock):  # type: ignore[misc]
    """A block for both versions of Gluon."""

    def layers(self, front: Any, x: Array) -> Array:
        raise NotImplementedError

    if IS_VERSION_1:

        def hybrid_forward(self, front: Any, x: Array) -> Array:
            return self.layers(front, x)
    else:

        def forward(self, x: Array) -> Array:
            return self.layers(mx.npx, x)


class _EncoderLayer(_Layers):
    def __init__(self, sizes: _Sizes, batch: int, length: int) -> None:
        super().__init__()
        self._sizes, self._tokens = sizes, (batch, length)
        self.query, self.key, self.value, self.mix, self.narrow = (
            nn.Dense(sizes.width, flatten=False) for _ in range(5)
        )
        self.widen = nn.Dense(4 * sizes.width, "relu", flatten=False)
        self.first_norm, self.second_norm = nn.LayerNorm(), nn.LayerNorm()

    def layers(self, front: Any, x: Array) -> Array:
        (batch, length), (_, width, heads) = self._tokens, self._sizes
        depth = width // heads

        def by_head(array: Array) -> Array:
            split = array.reshape((batch, length, heads, depth)).transpose((0, 2, 1, 3))
            return split.reshape((batch * heads, length, depth))

        query, key = by_head(self.query(x) * depth**-0.5), by_head(self.key(x))
        weights = front.softmax(front.batch_dot(query, key, transpose_b=True))
        mixed = front.batch_dot(weights, by_head(self.value(x)))
        joined = mixed.reshape((batch, heads, length, depth)).transpose((0, 2, 1, 3))
        x = self.first_norm(x + self.mix(joined.reshape((batch, length, width))))
        return self.second_norm(x + self.narrow(self.widen(x)))


class _GatedMlp(_Layers):
    def __init__(self, width: int, hidden: int) -> None:
        super().__init__()
        self.gate, self.up, self.down = (
            nn.Dense(each, use_bias=False) for each in (hidden, hidden, width)
        )

    def layers(self, front: Any, x: Array) -> Array:
        gate = self.gate(x)
        return self.down(gate * front.sigmoid(gate) * self.up(x))
