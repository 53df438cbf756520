"""A transformer encoder of Gluon's layers, and its model zoo's ResNet-50, both hybridized."""

from collections.abc import Callable
from functools import partial
from typing import Any

import mxnet as mx
from mxnet.gluon import nn

from tvmops.bench.models import Model, Program
from tvmops.device import Device
from tvmops.frameworks.framework import Array

_IS_LEGACY = mx.__version__.startswith("1.")
# The base model of Vaswani et al., 2017.
_LAYERS, _WIDTH, _HEADS, _HIDDEN = 6, 512, 8, 2048


def models(device: Device) -> list[Model]:
    context = mx.gpu(device.index) if device.kind == "cuda" else mx.cpu()
    tokens, images = ((32, 512), 64) if device.kind == "cuda" else ((2, 512), 1)
    return [
        Model(
            f"transformer encoder on {tokens[0]}x{tokens[1]} tokens, float32",
            partial(_program, partial(_encoder, *tokens), (*tokens, _WIDTH), context),
        ),
        Model(
            f"ResNet-50 at batch {images}, float32",
            partial(
                _program, mx.gluon.model_zoo.vision.resnet50_v1, (images, 3, 224, 224), context
            ),
        ),
    ]


def _program(network: Callable[[], Any], shape: tuple[int, ...], context: Any) -> Program:
    net, x = network(), mx.nd.random.normal(shape=shape, ctx=context)
    net.initialize(mx.init.Xavier(), context)
    net.hybridize()
    run = partial(net, x if _IS_LEGACY else x.as_np_ndarray())
    return Program(run, run)


def _encoder(batch: int, length: int) -> Any:
    net = nn.HybridSequential()
    net.add(*(_EncoderLayer(batch, length) for _ in range(_LAYERS)))
    return net


class _EncoderLayer(nn.HybridBlock):  # type: ignore[misc]
    def __init__(self, batch: int, length: int) -> None:
        super().__init__()
        self._tokens = batch, length
        self.query, self.key, self.value, self.mix, self.narrow = (
            nn.Dense(_WIDTH, flatten=False) for _ in range(5)
        )
        self.widen = nn.Dense(_HIDDEN, "relu", flatten=False)
        self.first_norm, self.second_norm = nn.LayerNorm(), nn.LayerNorm()

    def _layers(self, front: Any, x: Array) -> Array:
        (batch, length), depth = self._tokens, _WIDTH // _HEADS

        def by_head(array: Array) -> Array:
            heads = array.reshape((batch, length, _HEADS, depth)).transpose((0, 2, 1, 3))
            return heads.reshape((batch * _HEADS, length, depth))

        query, key = by_head(self.query(x) * depth**-0.5), by_head(self.key(x))
        weights = front.softmax(front.batch_dot(query, key, transpose_b=True))
        heads = front.batch_dot(weights, by_head(self.value(x)))
        joined = heads.reshape((batch, _HEADS, length, depth)).transpose((0, 2, 1, 3))
        x = self.first_norm(x + self.mix(joined.reshape((batch, length, _WIDTH))))
        return self.second_norm(x + self.narrow(self.widen(x)))

    if _IS_LEGACY:
        hybrid_forward = _layers
    else:

        def forward(self, x: Array) -> Array:
            return self._layers(mx.npx, x)
