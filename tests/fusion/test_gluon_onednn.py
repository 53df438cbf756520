"""Which of a CPU's convolutions a compiled block takes from oneDNN."""

import numpy as np
import pytest

import tvmops
from tests.patching.test_mxnet import IS_LEGACY, mx
from tests.support import Front, calls, log_a_win
from tvmops.frontends.mxnet import builds

pytestmark = pytest.mark.skipif(not builds.HAS_ONEDNN, reason="this MXNet has no oneDNN")
nn = mx.gluon.nn


def convolution(taps=3, groups=1):
    return nn.Conv2D(128, taps, padding=taps // 2, groups=groups, activation="relu")


def kernel_calls_of(*layers):
    """In mode auto, where the log says that every fusion wins."""
    front, net = Front("mxnet" if IS_LEGACY else "mxnet.np", "cpu"), nn.HybridSequential()
    net.add(*layers)
    net.initialize()
    x = front.random(1, 128, 12, 12)
    compiled = tvmops.compile(net, budget=0)
    with tvmops.mode("tuned"):
        compiled(x)
    for each in tvmops.explain(compiled):
        log_a_win(front, each.workload)
    before = calls("tuned")
    for _ in range(2):
        expected = net(x).asnumpy()  # which rearranges the weights
        np.testing.assert_allclose(compiled(x).asnumpy(), expected, atol=1e-5 * expected.max())
    return (calls("tuned") - before) / 2


def test_a_chain_runs_kernels_on_the_weights_that_onednn_reads_too():
    assert kernel_calls_of(convolution(), convolution()) == 2


def test_the_layer_before_a_pooling_stays():
    assert kernel_calls_of(convolution(), nn.MaxPool2D(3, 1, 1), convolution(), convolution()) == 2


def test_layers_that_do_too_little_between_onednns_stay():
    grouped = [convolution(groups=4) for _ in range(2)]
    assert kernel_calls_of(grouped[0], convolution(taps=1), grouped[1]) == 0
