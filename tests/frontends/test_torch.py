import pytest

import tvmops
from tests.support import Front, assert_is_gemm, calls, log_a_call, log_a_dot
from tvmops.errors import TvmopsError

torch = pytest.importorskip("torch")


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def front(request):
    return Front("torch", request.param)


@pytest.fixture
def gpu():
    return Front("torch", "cuda")


@pytest.fixture
def pair(front):
    """Operands of a workload that the log says is faster tuned."""
    a, b = front.random(64, 64), front.random(64, 64, seed=1)
    log_a_dot(a, b)
    assert tvmops.explain(tvmops.dot, a, b).path == "tuned"
    return a, b


def test_a_winner_serves_a_call_that_needs_a_gradient_unless_it_has_out(pair):
    a, b = pair
    a = torch.nn.Parameter(a)
    assert tvmops.explain(tvmops.dot, a, b).path == "tuned"
    tvmops.dot(a, b).sum().backward()
    torch.testing.assert_close(a.grad, b.sum(1).expand(64, 64))
    with tvmops.mode("tuned"), pytest.raises(TvmopsError, match="gradient"):
        tvmops.dot(a, b, out=torch.empty_like(b))
    with torch.no_grad():
        tvmops.dot(a, b)
    with torch.inference_mode():
        tvmops.dot(a, b, out=torch.empty_like(b))
    assert (calls("fallback"), calls("tuned")) == (1, 3)  # the gradient's GEMM has no record


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning")
def test_transforms_and_tracers_see_the_frameworks_operator(pair):
    a, b = pair
    with torch.autograd.forward_ad.dual_level():
        result = tvmops.dot(torch.autograd.forward_ad.make_dual(a, b), b)
        torch.testing.assert_close(torch.autograd.forward_ad.unpack_dual(result).tangent, b @ b)
    torch.testing.assert_close(torch.vmap(tvmops.dot)(a[None], b[None])[0], a @ b)
    traced = torch.jit.trace(lambda a, b: tvmops.dot(a, b), (a, b), check_trace=False)
    torch.testing.assert_close(traced(b, a), b @ a)
    assert calls("tuned") == 0


def test_autocast_gives_the_frameworks_dtype(pair):
    with torch.autocast(pair[0].device.type, torch.bfloat16):
        assert tvmops.dot(*pair).dtype == torch.bfloat16


def test_layers_follow_each_other_under_autocast(front):
    x, weight, matrix = front.random(2, 8, 5, 8), front.random(8, 8, 1, 1), front.random(8, 8)
    with torch.autocast(x.device.type, torch.bfloat16):
        result = tvmops.layernorm(tvmops.dense(tvmops.conv2d(x, weight), matrix), matrix[0])
        hidden = torch.nn.functional.linear(torch.conv2d(x, weight), matrix)
        assert torch.equal(result, torch.layer_norm(hidden, [8], matrix[0]))


@pytest.mark.filterwarnings("ignore:Sparse")
@pytest.mark.parametrize("sparsify", [torch.Tensor.to_sparse, torch.Tensor.to_sparse_csr])
def test_sparse_operands(front, pair, sparsify):
    a, b = pair[0].relu(), pair[1]
    assert_is_gemm(*map(front.values, (tvmops.dot(sparsify(a), b), a, b)))
    assert "sparse" in tvmops.explain(tvmops.dot, sparsify(a), b).reason


def test_autograd_notices_a_write_to_out(pair):
    saved = torch.ones_like(pair[0])
    loss = (torch.ones_like(saved, requires_grad=True) * saved).sum()
    tvmops.dot(*pair, out=saved)
    assert calls("tuned") == 1
    with pytest.raises(RuntimeError, match="inplace"):
        loss.backward()


def test_a_record_serves_only_its_own_precision(pair):
    torch.set_float32_matmul_precision("high" if pair[0].is_cuda else "medium")
    try:
        explanation = tvmops.explain(tvmops.dot, *pair)
    finally:
        torch.set_float32_matmul_precision("highest")
    assert explanation.path == "fallback"
    # A workload's text can say TF32, but no other precision.
    assert ("float32 tf32'" if pair[0].is_cuda else "call tvmops.tune") in explanation.reason
    assert tvmops.explain(tvmops.dot, *pair).path == "tuned"


def test_a_convolutions_record_serves_only_its_own_precision(front):
    arrays = front.random(1, 8, 9, 9), front.random(8, 8, 3, 3)
    backend = (torch.backends.cudnn if arrays[0].is_cuda else torch.backends.mkldnn).conv
    default, other = backend.fp32_precision, "ieee" if arrays[0].is_cuda else "bf16"
    log_a_call(tvmops.conv2d, arrays, {})
    assert tvmops.explain(tvmops.conv2d, *arrays).path == "tuned"
    try:
        front.framework.benchmarking.set_precision(f"convolutions in {other}", front.device)
        assert backend.fp32_precision == other
        assert f"convolutions in {other}" in tvmops.explain(tvmops.conv2d, *arrays).reason
    finally:
        backend.fp32_precision = default


def test_a_record_serves_only_its_own_thread_count():
    a, threads = torch.ones(8, 8), torch.get_num_threads()
    log_a_dot(a, a)
    torch.set_num_threads(threads + 1)
    try:
        tvmops.dot(a, a)
        reason = tvmops.explain(tvmops.dot, a, a).reason
    finally:
        torch.set_num_threads(threads)
    tvmops.dot(a, a)
    assert f"OMP_NUM_THREADS={threads + 1} tvmops tune 'dot 8x8 8x8 float32'" in reason
    assert (calls("fallback"), calls("tuned")) == (1, 1)


def test_other_devices_fall_back_and_mixed_ones_are_named():
    real, meta = torch.ones(3, 3), torch.ones(3, 3, device="meta")
    log_a_dot(real, real)
    assert tvmops.dot(meta, meta).is_meta
    with pytest.raises(ValueError, match="a is cpu:0, b is meta:0"):
        tvmops.dot(real, meta)


@pytest.mark.gpu
@pytest.mark.parametrize("mode", ["auto", "tuned"])
@pytest.mark.parametrize("function", [tvmops.dot, tvmops.dense, tvmops.add])
def test_a_host_array_among_the_gpus_is_named(gpu, function, mode):
    a = gpu.random(64, 64)
    log_a_call(function, (a, a.clone()), {})
    with tvmops.mode(mode):
        for _ in range(2):  # the second is a repeat, which skips the dispatcher
            function(a, a.clone())
        with pytest.raises(ValueError, match=r"is cuda:0, \w+ is cpu:0"):
            function(a, a.cpu())


@pytest.mark.gpu
def test_a_side_stream_orders_the_kernel(gpu):
    a, identity = gpu.random(512, 512, dtype="float16"), torch.eye(512, device="cuda").half()
    late = torch.zeros_like(a)
    with tvmops.mode("tuned"):
        tvmops.dot(a, identity)
        torch.cuda.synchronize()
        with torch.cuda.stream(stream := torch.cuda.Stream()):
            torch.cuda._sleep(400_000_000)
            result = tvmops.dot(late.copy_(a), identity)
            assert not stream.query(), "the call waited for the GPU"
    stream.synchronize()
    assert torch.equal(result, a)


@pytest.mark.gpu
def test_a_chain_of_overlapping_launches_keeps_its_order(gpu):
    x = start = gpu.random(1024, 1024, dtype="float16")
    shift = torch.eye(1024, device="cuda").half().roll(1, 1)
    with tvmops.mode("tuned"):
        tvmops.dot(x, shift)
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            for _ in range(200):
                x = tvmops.dot(x, shift)
    graph.replay()
    assert torch.equal(x, start.roll(200, 1))


@pytest.mark.gpu
def test_a_graph_takes_the_winner_by_kernel_time_and_follows_its_input(gpu):
    # No other test uses this layout in this dtype by dispatch, so its first launch is captured.
    a, b = gpu.random(264, 136, dtype="bfloat16"), gpu.random(72, 264, dtype="bfloat16")
    flags = {"transpose_a": True, "transpose_b": True}
    log_a_dot(a, b, flags=flags, kernel=2, waited=0.5)
    tvmops.dot(a, b, **flags)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        result = tvmops.dot(a, b, **flags)
    assert (calls("fallback"), calls("tuned")) == (1, 1)
    a.normal_()
    graph.replay()
    assert_is_gemm(*map(gpu.values, (result, a, b)), "bfloat16", **flags)


@pytest.mark.gpu
def test_the_current_gpu_stays_current():
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    a = torch.ones(64, 64, device="cuda:1")
    with tvmops.mode("tuned"):
        assert torch.equal(tvmops.dot(a, a), a * 64)
    assert torch.cuda.current_device() == 0


@pytest.mark.parametrize("layout", ["NCHW", "NHWC"])
def test_groupnorm_trains_its_parameters_alone_on_channels_last(layout):
    x, gamma = torch.randn(2, 3, 3, 4), torch.ones(4, requires_grad=True)
    result = tvmops.groupnorm(x.movedim(-1, 1) if layout == "NCHW" else x, 2, gamma, layout=layout)
    result.sum().backward()
    others = (0, 2, 3) if layout == "NCHW" else (0, 1, 2)
    torch.testing.assert_close(gamma.grad, result.detach().sum(others))


@pytest.mark.parametrize(
    "function",
    [
        lambda x: tvmops.groupnorm(x, 2, layout="NHWC"),
        lambda x: tvmops.groupnorm(x.movedim(-1, 1), 2),
        lambda x: tvmops.layernorm(x.movedim(-1, 1)),
        lambda x: tvmops.softmax(x.transpose(0, 3)),
    ],
)
def test_vmap_over_images_in_any_format(function):
    batch = torch.randn(5, 2, 3, 3, 4)
    torch.testing.assert_close(torch.vmap(function)(batch), torch.stack([*map(function, batch)]))


def test_an_inference_tensor_is_not_written_outside_inference_mode():
    with torch.inference_mode():
        out = torch.ones(8)
    log_a_call(tvmops.add, (out, out), {})
    with pytest.raises(RuntimeError, match="inference tensor"):
        tvmops.add(out, out, out=out)
