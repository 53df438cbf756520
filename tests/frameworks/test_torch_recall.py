"""A repeated PyTorch call skips the dispatcher, and must notice whatever has changed."""

import pytest

import tvmops
from tests.support import Front, calls, log_a_call, run_script
from tvmops.runtime import dispatch

torch = pytest.importorskip("torch")


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def front(request):
    return Front("torch", request.param)


@pytest.fixture(params=["tvmops.dot", "torch.mm"])
def multiply(request, front):
    """It has been called twice on two matrices of 16x16, whose kernel has won."""
    a, b = front.random(16, 16), front.random(16, 16, seed=1)
    log_a_call(tvmops.dot, (a, b), {})
    with tvmops.patch():
        function = tvmops.dot if request.param == "tvmops.dot" else torch.mm
        function(a, b), function(a, b)
        yield function


def exact(a, b):
    return torch.einsum("ij,jk", a, b)


def test_a_repeat_is_right_and_counted_without_python(front, multiply, monkeypatch):
    monkeypatch.delattr(dispatch, "key_of")
    a, b = front.random(16, 16, seed=2), front.random(16, 16, seed=3)
    torch.testing.assert_close(multiply(a, b), exact(a, b))
    assert (calls("tuned"), calls("fallback")) == (3, 0)


def test_one_tensor_as_both_operands_teaches_nothing_about_two(front, multiply):
    a, b = front.random(16, 16, seed=2), front.random(16, 16, seed=3)
    for pair in [(a, a), (b, b), (a, b), (b, a), (a, a.T), (b, b.T), (a, b.T), (a, a)]:
        torch.testing.assert_close(multiply(*pair), exact(*pair))


@pytest.mark.parametrize(
    "change",
    [
        lambda a: a.clone().requires_grad_(),
        lambda a: torch._neg_view(a),
        lambda a: torch.cat([a, a], 1)[:, ::2],
        lambda a: a[:1].expand(16, 16),
        lambda a: a.to_sparse(),
    ],
    ids=["gradient", "negated", "strided", "broadcast", "sparse"],
)
def test_another_kind_of_tensor_is_noticed(front, multiply, change):
    a, b = change(front.random(16, 16)), front.random(16, 16, seed=1)
    for _ in range(2):
        torch.testing.assert_close(result := multiply(a, b), exact(a.to_dense(), b))
        assert result.requires_grad == a.requires_grad
    assert (calls("tuned"), calls("fallback")) == (2, 2)


def test_the_threads_state_is_noticed(front, multiply):
    a, b = front.random(16, 16), front.random(16, 16, seed=1)
    with tvmops.mode("fallback"):
        multiply(a, b)
    with torch.autocast(a.device.type, torch.bfloat16):
        assert multiply(a, b).dtype == torch.bfloat16
    with torch.autograd.forward_ad.dual_level():
        dual = multiply(torch.autograd.forward_ad.make_dual(a, b), b)
        torch.testing.assert_close(torch.autograd.forward_ad.unpack_dual(dual).tangent, exact(b, b))
    torch.set_float32_matmul_precision("high" if a.is_cuda else "medium")
    try:
        multiply(a, b)
    finally:
        torch.set_float32_matmul_precision("highest")
    assert (calls("tuned"), calls("fallback")) == (2, 4)
    multiply(a, b)
    log_a_call(tvmops.dot, (a, b), {}, waited=0.5)
    multiply(a, b)
    assert (calls("tuned"), calls("fallback")) == (3, 5)


def test_options_and_workspaces_are_repeated(front):
    x, gamma = front.random(3, 8, 50, 50), front.random(8)
    with tvmops.mode("tuned"):
        for eps in [1e-5, 1e-5, 3.0, 3.0]:
            ours = tvmops.groupnorm(
                last := x.to(memory_format=torch.channels_last), 2, gamma, eps=eps
            )
            torch.testing.assert_close(ours, torch.group_norm(x, 2, gamma, eps=eps))
            assert ours.stride() == last.stride()


@pytest.mark.gpu
def test_a_repeat_off_the_kernels_alignment_falls_back():
    store = Front("torch", "cuda").random(1025, dtype="float16")
    aligned, shifted = store[:-1].view(32, 32), store[1:].view(32, 32)
    log_a_call(tvmops.softmax, (aligned,), {})
    for x in (aligned, aligned, shifted, shifted):
        torch.testing.assert_close(tvmops.softmax(x), x.softmax(-1))
    assert (calls("tuned"), calls("fallback")) == (2, 2)


def test_without_a_compiler_a_patched_call_warns_once_and_works(tmp_path):
    script = """
        import torch, tvmops
        with tvmops.patch():
            assert [(torch.ones(2) @ torch.ones(2)).item() for _ in range(3)] == [2] * 3
        assert tvmops.stats() == {"dot 1x2 2x1 float32": {"tuned": 0, "fallback": 3}}
    """
    _, errors = run_script(script, CXX="no-such-compiler", TVMOPS_CACHE_DIR=str(tmp_path))
    assert errors.count("needs a C++ compiler") == 1
