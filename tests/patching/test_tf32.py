"""Where a call asks for TF32. Without a GPU, the decisions are made for a stand-in."""

import dataclasses

import numpy as np
import pytest

import tvmops
from tests.support import Front, make_comparison, make_record
from tvmops import device, frontends
from tvmops.frontends import dispatch, plan
from tvmops.frontends.call import Call
from tvmops.frontends.describing import describe_call
from tvmops.frontends.functions import bind
from tvmops.logs import log
from tvmops.logs.parsing import parse_workload
from tvmops.logs.records import Settings
from tvmops.runtime import modes
from tvmops.runtime.policy import Caller
from tvmops.runtime.routing import KernelCall, Router
from tvmops.tuning import framework_benchmark, limits

GPU = device.nominal_gpu(90)
TURING = dataclasses.replace(GPU, arch="sm_75")
CONV = "conv2d 2x8x6x6 4x8x3x3 float32"
DOT = "dot 64x64 64x64 float32"


def asked(lowered, where=GPU, mode=modes.AUTO):
    """Whether each of its kernel calls is for TF32."""
    router = Router(where, Caller("any", Settings()), mode)
    calls = (each for group in lowered.groups for each in group)
    return [router.asked_for(each.workload, each.tf32).tf32 for each in calls]


def log_a_verdict(text, settings, speedup, where=GPU, framework="torch"):
    comparison = make_comparison(framework, settings, waited=speedup, kernel=speedup)
    log.append(log.path_for(where), [make_record(parse_workload(text), where, [comparison])])
    dispatch.forget()


@pytest.fixture
def torch():
    """With its settings restored afterwards."""
    module = pytest.importorskip("torch")
    conv, matmul = module.backends.cudnn.conv, module.backends.cuda.matmul
    before = conv.fp32_precision, matmul.fp32_precision, module.backends.cudnn.enabled
    yield module
    conv.fp32_precision, matmul.fp32_precision, module.backends.cudnn.enabled = before


def in_pytorch(name, *shapes, dtype="float32", groups=1, allow_tf32=True):
    import torch

    from tvmops.frontends.torch.lowering import OPERATORS
    from tvmops.frontends.torch.tensors import Tensor

    tensors = [
        Tensor(position, dtype, 0, False, shape, torch.empty(shape).stride(), shape)
        for position, shape in enumerate(shapes)
    ]
    geometry = None, (1,), (0,), (1,), False, (0,), groups
    others = {
        "_convolution": (*geometry, False, False, torch.backends.cudnn.enabled, allow_tf32),
        "convolution_backward": (*geometry, (True, True, True)),
        "addmm": (1, 1),
    }
    return OPERATORS[name](*tensors, *others.get(name, ()))


@pytest.mark.parametrize("cudnn", ["tf32", "ieee", "off"])
@pytest.mark.parametrize("cublas", ["tf32", "ieee"])
def test_pytorchs_operators_follow_its_settings(torch, cudnn, cublas):
    torch.backends.cuda.matmul.fp32_precision = cublas
    torch.backends.cudnn.conv.fp32_precision = cudnn.replace("off", "tf32")
    torch.backends.cudnn.enabled = cudnn != "off"
    gemm, conv = cublas == "tf32", (cublas if cudnn == "off" else cudnn) == "tf32"
    x, weight, dy = (2, 8, 6, 6), (8, 8, 3, 3), (2, 8, 4, 4)
    assert asked(in_pytorch("mm", (4, 5), (5, 6))) == [gemm]
    assert asked(in_pytorch("bmm", (2, 4, 5), (2, 5, 6))) == [gemm]
    assert asked(in_pytorch("addmm", (6,), (4, 5), (5, 6))) == [gemm]
    assert asked(in_pytorch("_convolution", x, weight)) == [conv]
    assert asked(in_pytorch("convolution_backward", dy, x, weight)) == [conv, conv, False]
    for never in [
        in_pytorch("mv", (4, 5), (5,)),
        in_pytorch("dot", (5,), (5,)),
        in_pytorch("mm", (4, 5), (5, 6), dtype="float16"),
        in_pytorch("_convolution", x, (8, 1, 3, 3), groups=8),
    ]:
        assert asked(never) == [False]


def test_a_trace_that_was_made_without_tf32_stays_so(torch):
    assert asked(in_pytorch("_convolution", (2, 8, 6, 6), (8, 8, 3, 3), allow_tf32=False)) == [
        False
    ]


def test_never_on_a_cpu_or_before_sm_80_or_against_nvidias_switch(torch, monkeypatch):
    lowered = in_pytorch("_convolution", (2, 8, 6, 6), (8, 8, 3, 3))
    for where in (device.cpu(), TURING):
        assert asked(lowered, where) == [False]
        assert "sm_80 or later" in limits.refusal(parse_workload(f"{CONV} tf32"), where)
    assert asked(lowered, device.nominal_gpu(80), modes.TUNED) == [True]
    monkeypatch.setenv("NVIDIA_TF32_OVERRIDE", "0")
    assert asked(lowered) == [False]


@pytest.mark.parametrize(
    ("is_fork", "environment", "wanted"),
    [
        (False, {}, set()),
        (True, {}, {"np.dot", "FullyConnected", "Convolution"}),
        (True, {"MXNET_CUDA_ALLOW_TENSOR_CORE": "0"}, {"np.dot", "FullyConnected"}),
        (True, {"MXNET_CUDA_TENSOR_OP_MATH_ALLOW_CONVERSION": "0"}, {"np.dot", "FullyConnected"}),
        (
            True,
            {"MXNET_CUDA_ALLOW_TENSOR_CORE": "1"},
            {"np.dot", "FullyConnected", "Convolution", "batch_dot", "np.matmul"},
        ),
    ],
)
@pytest.mark.parametrize("is_backward", [False, True])
def test_mxnets_operators(monkeypatch, is_backward, is_fork, environment, wanted):
    if "mxnet" not in frontends.installed():
        pytest.skip("MXNet is not installed")
    frontends.load("mxnet")
    from tvmops.frontends.mxnet import builds
    from tvmops.frontends.mxnet.lowering import contractions
    from tvmops.frontends.mxnet.lowering.replacement import Signature

    monkeypatch.setattr(builds, "IS_FORK", is_fork)
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    matrices, stacks = ((4, 4),) * 2, ((2, 4, 4),) * 2
    images, geometry = ((2, 8, 6, 6), (8, 8, 3, 3)), (1, 0, 1, 1, 0, 0, 1, 1)
    operators = {
        "nd.dot": (contractions.dot, matrices, (0, 0)),
        "np.dot": (contractions.numpy_dot, matrices, ()),
        "np.matmul": (contractions.matmul, matrices, ()),
        "batch_dot": (contractions.batch_dot, stacks, (0, 0)),
        "FullyConnected": (contractions.fully_connected, matrices, (True,)),
        "Convolution": (contractions.convolution, images, (True, *geometry)),
    }
    for name, (lower, shapes, parameters) in operators.items():
        lowered = lower(Signature(is_backward, True, "float32", shapes), *parameters)
        assert set(asked(lowered)) == {name in wanted}, name


@pytest.mark.parametrize(
    ("in_tf32", "in_float32", "serves"),
    [(2, 2, "tf32"), (2, None, "tf32"), (0.5, 2, "float32"), (None, 2, "float32"), (None, 0.5, "")],
)
def test_a_float32_kernel_that_won_against_tf32_still_serves(in_tf32, in_float32, serves):
    settings = Settings(precision="tf32")
    if in_tf32:
        log_a_verdict(f"{DOT} tf32", Settings(), in_tf32)
    if in_float32:
        log_a_verdict(DOT, settings, in_float32)
    router = Router(GPU, Caller("torch", settings), modes.AUTO)
    workload, choice = router.choose(parse_workload(f"{DOT} tf32"))
    assert (bool(choice.candidate), workload.tf32) == (bool(serves), serves != "float32")
    if not serves:
        assert f"run: tvmops tune '{DOT} tf32'" in choice.explanation().reason


def test_tf32_records_serve_no_float32_call_and_predict_their_neighbours():
    log_a_verdict("dot 4096x4096 4096x4096 float32 tf32", Settings(), 2)
    router = Router(GPU, Caller("torch", Settings()), modes.AUTO)
    for text, is_served in [
        ("dot 4096x4096 4096x4096 float32", False),
        ("dot 8192x4096 4096x4096 float32 tf32", True),
    ]:
        assert bool(router.choose(parse_workload(text))[1].candidate) == is_served


def test_a_convolutions_precision_does_not_hide_the_record_of_its_bias_gradient(torch):
    lowered = in_pytorch("convolution_backward", (2, 8, 4, 4), (2, 8, 6, 6), (8, 8, 3, 3))
    (dbias,) = lowered.groups[-1]
    log_a_verdict(str(dbias.workload), Settings(), 2)
    router = Router(GPU, Caller("torch", Settings(precision="convolutions in ieee")), modes.AUTO)
    assert router.decide(dbias)[1].candidate


def test_a_call_that_falls_back_is_counted_as_float32(monkeypatch):
    monkeypatch.setattr(tvmops.runtime.counters, "is_recording", True)
    router = Router(GPU, Caller("torch", Settings()), modes.AUTO)
    counter, _ = router._fallback(
        *router.decide(KernelCall(parse_workload(DOT), {}, tf32=True)), False
    )
    counter.calls += 1
    ((outcome, _),) = tvmops.runtime.counters.counted()
    assert (outcome.subject, outcome.wanted.workload) == (DOT, f"{DOT} tf32")


@pytest.mark.parametrize(("mode", "is_tf32"), [(modes.AUTO, True), (modes.TUNED, False)])
def test_a_function_stays_full_float32_in_mode_tuned(torch, mode, is_tf32):
    arrays = torch.ones(2, 8, 6, 6), torch.ones(4, 8, 3, 3)
    framework, call = describe_call(*bind(tvmops.conv2d, arrays, {}))
    router = Router(GPU, framework.caller(call), mode)
    assert plan.Plan(framework, call, mode)._asked_for(router, trains=False).tf32 == is_tf32


def test_a_backward_pass_that_outlives_its_mode_stays_full_float32(torch):
    exact, plain = modes.Mode("tuned", tf32=False).number, modes.Mode("tuned").number
    lowered = in_pytorch("_convolution", (2, 8, 6, 6), (8, 8, 3, 3))
    assert asked(lowered, mode=modes.numbered(exact)) == [False]
    assert modes.numbered(plain) is modes.TUNED


def test_the_tuner_compares_with_pytorch_in_tf32(torch):
    framework, call = frontends.load("torch"), Call.of(parse_workload(DOT), "cuda")
    assert not framework.uses_tf32(call)
    with framework.benchmarking.in_tf32():
        assert framework.uses_tf32(call)
    assert not framework.uses_tf32(call)
    assert framework_benchmark.can_call("torch", parse_workload(f"{DOT} tf32"), GPU)
    assert not framework_benchmark.can_call("numpy", parse_workload(f"{DOT} tf32"), GPU)


@pytest.fixture
def cpu_with_tf32(monkeypatch):
    """A stand-in on which calls run. Its kernels may round to TF32, and do not."""
    monkeypatch.setattr(device.Device, "has_tf32", True)
    return device.cpu()


def served():
    return {text for text, paths in tvmops.stats().items() if paths["tuned"]}


@pytest.mark.parametrize("caller", ["patch", "tuned function", "auto function"])
def test_both_passes_of_a_training_step_have_one_precision(torch, cpu_with_tf32, caller):
    arrays = [torch.ones(shape, requires_grad=True) for shape in [(2, 8, 6, 6), (4, 8, 3, 3)]]
    texts = {CONV.replace("conv2d", name) for name in ("conv2d", "conv2d_dgrad", "conv2d_wgrad")}
    for text in texts:
        log_a_verdict(f"{text} tf32", Settings(torch.get_num_threads()), 2, cpu_with_tf32)
    function = torch.conv2d if caller == "patch" else tvmops.conv2d
    with tvmops.patch(), tvmops.mode("auto" if "auto" in caller else "tuned"):
        function(*arrays).sum().backward()
    assert served() == (texts if caller == "tuned function" else {f"{each} tf32" for each in texts})
    assert (arrays[1].grad == 32).all()


@pytest.mark.parametrize("word", ["", " tf32"])
@pytest.mark.parametrize("text", [DOT, CONV.replace("conv2d", "conv2d_dgrad")])
def test_a_comparison_runs_the_kernel_of_its_own_precision(torch, cpu_with_tf32, text, word):
    workload = parse_workload(text + word)
    benchmark = framework_benchmark.FrameworkBenchmark("torch", workload, cpu_with_tf32)
    assert benchmark.error_of(benchmark.ours(modes.TUNED)) < 1e-5
    assert served() == {text + word}


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["torch", "mxnet"])
def test_on_a_gpu_a_patched_convolution_is_tf32_and_a_tuned_function_is_not(name):
    if name not in frontends.installed():
        pytest.skip(f"{name} is not installed")
    front = Front(name, "cuda")
    if not front.framework.benchmarking.reaches(front.device):
        pytest.skip(f"{name} does not reach the GPU")
    x, weight = front.random(2, 64, 6, 6), front.random(64, 64, 3, 3)
    framework, call = describe_call(*bind(tvmops.conv2d, (x, weight), {}))
    with tvmops.patch(), tvmops.mode("tuned"):
        exact, rounded = tvmops.conv2d(x, weight), framework.native(call)(x, weight)
    difference = np.abs(front.values(exact) - front.values(rounded)).max()
    assert 1e-3 < difference < 0.2
    assert served() == {call.name, f"{call.name} tf32"}


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["torch", "mxnet"])
@pytest.mark.parametrize(
    "text",
    [
        "dot 256x256 256x256 float32 tf32",
        # For smaller convolutions, cuDNN may pick float32.
        "conv2d 64x256x14x14 256x256x3x3 float32 tf32 padding=1 bias",
        "conv2d_dgrad 64x256x14x14 256x256x3x3 float32 tf32 padding=1",
        "conv2d_wgrad 32x256x16x16 256x256x3x3 float32 tf32 channels_last",
    ],
)
def test_on_a_gpu_both_sides_of_a_comparison_are_tf32(name, text):
    gpu, workload = device.find("cuda", 0), parse_workload(text)
    if name not in frontends.installed() or not framework_benchmark.reaches(name, gpu, None):
        pytest.skip(f"{name} does not reach the GPU")
    kernel = tvmops.schedules.defaults(workload.problem, gpu)[0]
    compared = framework_benchmark.compare(name, workload, kernel, 0.1)
    assert compared
    for each in compared:
        assert each.settings.precision == ""
        assert 1e-5 < each.native_error < 1e-2
        assert each.is_accurate("float32")
