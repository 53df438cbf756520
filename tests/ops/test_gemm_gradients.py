"""The contractions' gradients under each framework's autograd, against PyTorch's in float64."""

import pytest

import tvmops
from tests.ops.test_gradients import Step, needs
from tests.references import assert_close
from tests.support import FLAGS, calls, log_a_call

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.usefixtures("no_tf32")

DENSE = ("dense", {"x": (2, 5, 8), "weight": (6, 8), "bias": (6,)}, {"activation": "gelu"})
CONV2D = (
    "conv2d",
    {"x": (2, 4, 7, 6), "weight": (6, 2, 3, 2), "bias": (6,)},
    {"stride": (2, 1), "padding": 1, "dilation": (1, 2), "groups": 2, "activation": "relu"},
)
CASES = [
    DENSE,
    ("dense", {"x": (8,), "weight": (6, 8)}, {}),
    CONV2D,
    ("conv2d", {"x": (2, 7, 6, 4), "weight": (5, 3, 2, 4)}, {"layout": "NHWC"}),
    *(("dot", {"a": (5, 3, 5), "b": (5, 2, 5)}, dict.fromkeys(flags, True)) for flags in FLAGS),
    ("dot", {"a": (5,), "b": (5,)}, {}),
    *(
        ("batch_dot", {"a": (2, 3, 4, 4), "b": (2, 3, 4, 4)}, dict.fromkeys(flags, True))
        for flags in FLAGS
    ),
]
both_layers = pytest.mark.parametrize("case", [DENSE, CONV2D], ids=lambda case: case[0])


def step_of(front, case, dtype="float32"):
    name, shapes, options = case
    step = Step(front, (name, (), options), dtype)
    step.arrays = {
        each: front.random(*shape, dtype=dtype, seed=ord(each[0])) for each, shape in shapes.items()
    }
    with tvmops.mode("fallback"):
        step.dy = front.random(*step.function(**step.arrays, **options).shape, dtype=dtype)
    return step


@pytest.mark.parametrize("mode", ["tuned", "fallback"])
@pytest.mark.parametrize("case", CASES, ids=str)
def test_gradients_are_right(front, case, mode):
    step = step_of(front, case).watch()
    with tvmops.mode(mode):
        result = step.forward()
    result.backward(step.dy)  # outside the block: it keeps its forward's mode
    where, (operator, _, options) = (front.framework.name, front.device.kind), case
    # The fork's FullyConnected uses TF32, and has no switch for it.
    is_tf32 = where == ("mxnet", "cuda") and operator == "dense" and mode == "fallback"
    for name, exact in step.exact().items():
        assert_close(step.gradient(name), exact, "float32", 2e-2 if is_tf32 else 5e-5)
    is_lacking = where == ("mxnet", "cpu") and "layout" in options
    backward_calls = 0 if is_lacking else len(step.arrays)
    assert calls("tuned") == (1 + backward_calls if mode == "tuned" else 0)


@both_layers
def test_half_precision(front, case):
    step = step_of(front, case, "float16").watch()
    with tvmops.mode("tuned"):
        step.forward().backward(step.dy)
    for name, exact in step.exact().items():
        assert_close(step.gradient(name), exact, "float16", 0.02)


@both_layers
@pytest.mark.parametrize("name", ["x", "weight", "bias"])
def test_one_gradient_alone_accumulates(front, case, name):
    step = step_of(front, case).watch([name], request="add")
    with tvmops.mode("tuned"):
        for _ in range(3):
            step.forward().backward(step.dy)
    assert_close(step.gradient(name), 3 * step.exact()[name], "float32", 1e-4)
    assert calls("tuned") == 6


@pytest.mark.parametrize("case", [DENSE, CONV2D, CASES[5]], ids=lambda case: case[0])
@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_the_fallbacks_gradients_accumulate(front, case, dtype):
    step = step_of(front, case, dtype).watch(request="add")
    with tvmops.mode("fallback"):
        for _ in range(2):
            step.forward().backward(step.dy)
    for name, exact in step.exact().items():
        assert_close(step.gradient(name), 2 * exact, dtype, 0.05)


@both_layers
def test_an_empty_batch_gives_zero_gradients(front, case):
    if front.name == "mxnet":
        pytest.skip("mx.nd has no empty arrays")
    name, shapes, options = case
    step = step_of(front, (name, shapes | {"x": (0, *shapes["x"][1:])}, options)).watch()
    with tvmops.mode("tuned"):
        step.forward().backward(step.dy)
    assert not step.gradient("weight").any()
    assert not step.gradient("bias").any()


@pytest.mark.parametrize("surrounding", ["autocast", "dispatch mode"])
def test_a_backward_pass_in_other_surroundings_than_its_forward(front, surrounding):
    needs(front, "torch")
    step = step_of(front, DENSE).watch()
    with tvmops.mode("tuned"):
        result = step.forward()
    counter = pytest.importorskip("torch.utils.flop_counter").FlopCounterMode(display=False)
    with torch.autocast(front.device.kind) if surrounding == "autocast" else counter:
        result.backward(step.dy)
    for name, exact in step.exact().items():  # autocast casts the GEMMs of any backward pass
        assert_close(
            step.gradient(name), exact, "float32", 0.05 if surrounding == "autocast" else 5e-5
        )


@both_layers
def test_second_derivatives(front, case):
    needs(front, "torch")

    def curvature(mode):
        step = step_of(front, case).watch()
        x, weight, _ = step.arrays.values()
        with tvmops.mode(mode):
            (slope,) = torch.autograd.grad(step.forward(), x, step.dy, create_graph=True)
        return torch.autograd.grad(slope.square().sum(), weight)[0]

    torch.testing.assert_close(curvature("tuned"), curvature("fallback"), rtol=1e-4, atol=1e-3)


@both_layers
def test_auto_trains_through_a_kernel_that_has_won(front, case):
    needs(front, "torch")
    step = step_of(front, case).watch()
    bare = step.options | {"activation": None}
    for speedup, path in [(1, "fallback"), (2, "tuned")]:
        log_a_call(step.function, step.arrays.values(), bare, waited=speedup)
        assert tvmops.explain(step.function, **step.arrays, **step.options).path == path
    step.forward().backward(step.dy)
    for name, exact in step.exact().items():
        assert_close(step.gradient(name), exact, "float32", 5e-5)
    assert calls("tuned") == 1
