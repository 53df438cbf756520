"""The backward kernels under each framework's autograd, against PyTorch's in float64."""

import sys
import weakref

import numpy as np
import pytest

import tvmops
from tests.references import ACTIVATIONS, assert_close
from tests.support import calls, log_a_call

torch = pytest.importorskip("torch")

SHAPE = (3, 8, 5, 8)
CASES = [
    ("softmax", (), {}),
    ("softmax", (), {"axis": 1, "temperature": 0.5}),
    ("layernorm", ("gamma", "beta"), {}),
    ("layernorm", ("beta",), {"axis": 1}),
    ("layernorm", (), {"eps": 0.1}),
    ("log_softmax", (), {}),
    ("log_softmax", (), {"axis": 1, "temperature": 0.5}),
    ("rmsnorm", ("gamma",), {}),
    ("rmsnorm", (), {"axis": 1, "eps": 0.1}),
    ("groupnorm", ("beta",), {"num_groups": 8}),
    ("groupnorm", ("gamma",), {"num_groups": 2, "layout": "NHWC", "activation": "silu"}),
    *(("groupnorm", ("gamma", "beta"), {"num_groups": 4, "activation": a}) for a in ACTIVATIONS),
]
ROUNDED = {"softmax": 4e-3, "log_softmax": 4e-2}
one_of_each = pytest.mark.parametrize(
    "case", [CASES[i] for i in (0, 2, 5, 7, -1)], ids=lambda c: c[0]
)


class Step:
    """One call with its arrays, in a framework that has autograd."""

    def __init__(self, front, case, dtype="float32"):
        if front.name == "numpy":
            pytest.skip("NumPy has no autograd")
        self.front, (name, given, self.options) = front, case
        self.function, self.mx = getattr(tvmops, name), sys.modules.get("mxnet")
        self.arrays = {"x": front.random(*SHAPE, dtype=dtype)}
        self.arrays |= {each: front.random(8, dtype=dtype, seed=len(each)) for each in given}
        self.dy = front.random(*SHAPE, dtype=dtype, seed=1)

    def watch(self, names=None, request="write"):
        for name in names or self.arrays:
            array = self.arrays[name]
            array.requires_grad_() if self.front.name == "torch" else array.attach_grad(request)
        return self

    def forward(self):
        if self.front.name == "torch":
            return self.function(**self.arrays, **self.options)
        with self.mx.autograd.record():
            return self.function(**self.arrays, **self.options)

    def gradient(self, name):
        return self.front.values(self.arrays[name].grad)

    def exact(self):
        values = {name: torch.tensor(self.front.values(each)) for name, each in self.arrays.items()}
        with tvmops.mode("fallback"):
            result = self.function(
                **{k: v.requires_grad_() for k, v in values.items()}, **self.options
            )
        result.backward(torch.tensor(self.front.values(self.dy)).reshape(result.shape))
        return {name: each.grad.numpy() for name, each in values.items()}


@pytest.mark.parametrize("case", [CASES[2], CASES[7], CASES[-1]], ids=lambda case: case[0])
@pytest.mark.parametrize("mode", ["tuned", "fallback"])
def test_float32_parameters_of_half_precision_get_float32_gradients(front, case, mode):
    step = Step(front, case, "float16")
    step.arrays |= {name: front.random(8, seed=len(name)) for name in case[1]}
    step.watch(request="add")
    with tvmops.mode(mode):
        for _ in range(2):
            step.forward().backward(step.dy)
    assert calls("tuned") == (4 if mode == "tuned" else 0)
    for name, exact in step.exact().items():
        assert step.arrays[name].grad.dtype == step.arrays[name].dtype
        if mode == "tuned":
            assert_close(
                step.gradient(name), 2 * exact, "float16" if name == "x" else "float32", 2e-4
            )
        else:
            np.testing.assert_allclose(step.gradient(name), 2 * exact, 0.02, 0.05)


def needs(front, name):
    if front.framework.name != name:
        pytest.skip(f"this is {name}'s")


@pytest.mark.parametrize("mode", ["tuned", "fallback"])
@pytest.mark.parametrize("case", CASES, ids=str)
def test_gradients_are_right(front, case, mode):
    step = Step(front, case).watch()
    with tvmops.mode(mode):
        result = step.forward()
    result.backward(step.dy)  # outside the block: it keeps its forward's path
    for name, exact in step.exact().items():
        assert_close(step.gradient(name), exact, "float32", 5e-5)
    assert calls("tuned") == (2 if mode == "tuned" else 0)


@one_of_each
@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_half_precision(front, case, dtype):
    if (front.framework.name, dtype) == ("mxnet", "bfloat16"):
        pytest.skip("MXNet cannot attach a gradient to bfloat16")
    step = Step(front, case, dtype).watch()
    with tvmops.mode("tuned"):
        step.forward().backward(step.dy)
    for name, exact in step.exact().items():  # softmax's backward kernel reads a rounded result
        assert_close(step.gradient(name), exact, dtype, ROUNDED.get(case[0], 5e-5))


@one_of_each
def test_gradients_accumulate(front, case):
    step = Step(front, case).watch(request="add")
    with tvmops.mode("tuned"):
        for _ in range(3):
            step.forward().backward(step.dy)
    for name, exact in step.exact().items():
        assert_close(step.gradient(name), 3 * exact, "float32", 1e-4)


@pytest.mark.parametrize("name", ["x", "gamma", "beta"])
def test_only_one_array_needs_a_gradient(front, name):
    step = Step(front, CASES[2]).watch([name])
    with tvmops.mode("tuned"):
        step.forward().backward(step.dy)
    assert_close(step.gradient(name), step.exact()[name], "float32")


@one_of_each
def test_auto_trains_with_kernels_only_where_the_training_step_won(front, case):
    if (front.framework.name, case[0]) == ("mxnet", "rmsnorm"):
        pytest.skip("MXNet has no such operator, so a kernel always runs")
    step = Step(front, case).watch()
    record = log_a_call(step.function, (), step.arrays | step.options)
    step.forward().backward(step.dy)
    assert calls("tuned") == 0
    log_a_call(step.function, (), step.arrays | step.options, backward=True)
    step.forward().backward(step.dy)
    step.gradient("x")
    assert tvmops.stats()[f"{record.workload} backward"] == {"tuned": 1, "fallback": 0}


@one_of_each
def test_a_second_derivative_is_right_in_pytorch(front, case):
    needs(front, "torch")
    results = []
    for mode in ("tuned", "fallback"):
        step = Step(front, case).watch()
        with tvmops.mode(mode):
            (first,) = torch.autograd.grad(
                step.forward(), step.arrays["x"], step.dy, create_graph=True
            )
        first.square().sum().backward()
        results.append(step.gradient("x"))
    assert abs(results[0]).max() > 0.01
    np.testing.assert_allclose(*results, rtol=1e-3, atol=1e-4)


@one_of_each
def test_a_second_derivative_raises_in_mxnet(front, case):
    needs(front, "mxnet")
    step = Step(front, case).watch()
    x, autograd = step.arrays["x"], step.mx.autograd
    with tvmops.mode("tuned"), autograd.record():
        (first,) = autograd.grad(step.forward(), [x], step.dy, create_graph=True)
        first = first.as_nd_ndarray()
        penalty = (first * first).sum() + x.as_nd_ndarray().sum()
    with pytest.raises(step.mx.MXNetError, match=r"differentiable|gradient"):
        penalty.backward()


@one_of_each
def test_mxnet_may_overwrite_the_input_as_soon_as_backward_returns(front, case):
    needs(front, "mxnet")
    step = Step(front, case).watch()
    exact = step.exact()
    with tvmops.mode("tuned"):
        result = step.forward()
        result.backward(step.dy)
    for array in (result, *step.arrays.values()):
        array[:] = 0
    assert_close(step.gradient("x"), exact["x"], "float32")


@one_of_each
@pytest.mark.parametrize("kind", ["channels-last", "expanded", "batched"])
def test_pytorch_hands_back_any_kind_of_gradient(front, case, kind):
    needs(front, "torch")
    step = Step(front, case)
    if kind == "channels-last":
        step.arrays["x"] = step.arrays["x"].contiguous(memory_format=torch.channels_last)
    elif kind == "expanded":
        step.dy = step.dy[:1].expand(SHAPE)
    with tvmops.mode("tuned"):
        result, x = step.watch().forward(), step.arrays["x"]
    if kind == "batched":
        dx = torch.autograd.grad(result, x, step.dy[None], is_grads_batched=True)[0][0]
    else:
        (dx,) = torch.autograd.grad(result, x, step.dy)
        assert dx.stride() == x.stride()
    assert_close(front.values(dx), step.exact()["x"], "float32")


def test_pytorch_notices_an_input_that_changed_before_backward(front):
    needs(front, "torch")
    step = Step(front, CASES[2]).watch(["gamma"])
    with tvmops.mode("tuned"):
        result = step.forward()
        tvmops.add(step.arrays["x"], step.dy, out=step.arrays["x"])
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        result.backward(step.dy)


def test_pytorch_frees_what_is_saved_and_goes_backward_once(front):
    needs(front, "torch")
    x = front.random(4, 8).requires_grad_()
    with tvmops.mode("tuned"):
        kept, dropped = tvmops.softmax(x), weakref.ref(tvmops.softmax(x).untyped_storage())
    assert (calls("tuned"), dropped()) == (2, None)
    kept.sum().backward(retain_graph=True)
    kept.sum().backward()
    with pytest.raises(RuntimeError, match="a second time"):
        kept.sum().backward()


def test_pytorch_gets_no_gradient_for_none(front):
    needs(front, "torch")

    class Blocked(torch.autograd.Function):
        forward, backward = staticmethod(lambda _, y: y.clone()), staticmethod(lambda *_: None)

    x = front.random(4, 8).requires_grad_()
    with tvmops.mode("tuned"):
        Blocked.apply(tvmops.softmax(x)).sum().backward()
    assert (calls("tuned"), x.grad) == (1, None)


def test_pytorch_drops_a_long_chain_without_recursing(front):
    needs(front, "torch")
    x = front.random(1, 8).requires_grad_()
    with tvmops.mode("tuned"):
        for _ in range(100_000):
            x = tvmops.softmax(x)
    del x
    assert calls("tuned") == 100_000
