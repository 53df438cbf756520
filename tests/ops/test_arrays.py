"""Every operator but dot on awkward arrays, and with wrong arguments."""

import numpy as np
import pytest

import tvmops
from tests import references
from tests.references import assert_close
from tests.support import Front, calls, densified, log_a_call, needs_strides, outline, sparsified
from tvmops import frontends

SHAPE = (2, 8, 6, 8)
#: Each operator's arguments after x. "x" stands for x again.
CALLS = {
    "softmax": [1],
    "log_softmax": [1],
    "rmsnorm": ["vector"],
    "layernorm": ["vector", "vector"],
    "groupnorm": [4, "vector", "vector"],
    "add": ["x"],
    "mul": ["x"],
    "copy": [],
    "sum": [1],
}
every_operator = pytest.mark.parametrize("name", CALLS)
auto_and_tuned = pytest.mark.parametrize("mode", ["auto", "tuned"])


def arguments(front, name, x, vector=None):
    arrays = {"x": x, "vector": front.random(8) if vector is None else vector}
    return x, *(arrays.get(each, each) for each in CALLS[name])


def check(front, name, given):
    result = getattr(tvmops, name)(*given)
    assert_is_right(front, name, given, result)
    return result


def assert_is_right(front, name, given, result):
    values = [each if isinstance(each, int) else front.values(each) for each in given]
    assert_close(front.values(result), getattr(references, name)(*values), "float32")


def win(front, name, x):
    given = arguments(front, name, x)
    log_a_call(getattr(tvmops, name), given, {})
    check(front, name, given)
    assert calls("tuned") == 1


@every_operator
@auto_and_tuned
@pytest.mark.parametrize("offset", [1, 8])
def test_a_view_into_its_buffer_after_the_shape_was_tuned(front, name, mode, offset):
    win(front, name, front.random(*SHAPE))
    view = front.random(768 + offset)[offset:].reshape(SHAPE)
    with tvmops.mode(mode):
        check(front, name, arguments(front, name, view, front.random(8 + offset)[offset:]))


@every_operator
@auto_and_tuned
@pytest.mark.parametrize("kind", ["transposed", "strided", "broadcast"])
def test_an_array_with_gaps_after_the_shape_was_tuned(front, name, mode, kind):
    needs_strides(front)
    win(front, name, front.random(*SHAPE))
    row = front.random(2, 8, 1, 8)
    view = {
        "transposed": front.random(*SHAPE).swapaxes(1, 3),
        "strided": front.random(2, 8, 6, 16)[..., ::2],
        "broadcast": row.expand(SHAPE) if front.name == "torch" else np.broadcast_to(row, SHAPE),
    }[kind]
    given = arguments(front, name, view, front.random(16)[::2])
    with tvmops.mode(mode):
        result = check(front, name, given)
    with tvmops.mode("fallback"):
        assert outline(front, check(front, name, given)) == outline(front, result)


@every_operator
def test_channels_last_is_kept_on_both_paths(front, name):
    if front.name != "torch":
        pytest.skip("only PyTorch has the format")
    x = front.random(2, 6, 8, 8).movedim(-1, 1)
    given, contiguous = arguments(front, name, x), arguments(front, name, x.contiguous())
    for mode in ("tuned", "fallback"):
        with tvmops.mode(mode):
            assert check(front, name, contiguous).is_contiguous()
            result = check(front, name, given)
        assert result.is_contiguous() if name == "sum" else result.stride() == x.stride()
    if name != "sum":
        log_a_call(getattr(tvmops, name), given, {})
        assert tvmops.explain(getattr(tvmops, name), *given).path == "tuned"


@pytest.mark.parametrize("name", ["add", "mul", "copy", "sum"])
def test_a_sparse_array_after_the_shape_was_tuned(front, name):
    if front.name not in ("torch", "mxnet"):
        pytest.skip("it has no sparse arrays")
    x = front.random(8, 8)
    win(front, name, x)
    sparse = x.to_sparse_csr() if front.name == "torch" else x.tostype("csr")
    result = getattr(tvmops, name)(*arguments(front, name, sparse)[: 1 if name == "sum" else 2])
    dense = densified(front, result)
    assert_is_right(front, name, arguments(front, name, x)[: 1 if name == "sum" else 2], dense)
    assert calls("tuned") == 1


@pytest.mark.parametrize("name", ["softmax", "layernorm", "groupnorm"])
def test_a_sparse_arrays_rows_after_the_shape_was_tuned(front, name):
    x = front.random(*SHAPE)
    sparse = sparsified(front, x)
    win(front, name, x)
    if front.name == "torch":  # whose own operators refuse one too
        with pytest.raises(RuntimeError, match=r"Sparse|memory format"):
            getattr(tvmops, name)(*arguments(front, name, sparse))
    else:
        # On a GPU, MXNet frees its dense copy too early, and may write it over a newer array.
        dense = arguments(front, name, x)
        result = getattr(tvmops, name)(sparse, *dense[1:])
        assert_is_right(front, name, dense, densified(front, result))
    assert (calls("tuned"), calls("fallback")) == (1, 1)


@pytest.mark.parametrize("mode", ["auto", "tuned", "fallback"])
def test_the_first_call_adds_in_place_once(front, mode):
    x, y = (front.array(np.ones((70, 70))) for _ in range(2))
    log_a_call(tvmops.add, (x, y), {})
    with tvmops.mode(mode):
        assert tvmops.add(x, y, out=x) is x
        assert (front.values(x) == 2).all()
        tvmops.mul(x, x, out=x)
    assert (front.values(x) == 4).all()


@pytest.mark.parametrize("mode", ["tuned", "fallback"])
def test_out_may_overlap_an_operand_partly(front, mode):
    buffer, row = front.random(100, 1000), front.random(1000)
    before = front.values(buffer)
    with tvmops.mode(mode):
        tvmops.add(buffer[:99], buffer[:99], out=buffer[1:])
        assert (front.values(buffer)[1:] == 2 * before[:99]).all()
        before = front.values(buffer)
        tvmops.add(buffer, buffer[0], out=buffer)
        assert_close(front.values(buffer), before + before[0], "float32")
        with pytest.raises(ValueError, match="out is 1000, but the result is 100x1000"):
            tvmops.add(row, buffer, out=row)


def test_queued_writes_are_ordered_around_an_add(front):
    x, ones = front.array(np.zeros((300, 300))), front.array(np.ones((300, 300)))
    for _ in range(100):
        x += 1
    with tvmops.mode("tuned"):
        result = tvmops.add(x, ones)
    x[:] = 0
    assert (front.values(result) == 101).all()


@every_operator
def test_other_dtypes_fall_back(front, name):
    x = front.random(*SHAPE, dtype="float64")
    assert (
        check(front, name, arguments(front, name, x, front.random(8, dtype="float64"))).dtype
        == x.dtype
    )
    assert (calls("tuned"), calls("fallback")) == (0, 1)


def test_scalars_choose_no_kernel(front):
    x = front.random(4, 8)
    log_a_call(tvmops.softmax, (x,), {})
    for temperature in (None, 0.5, 3):
        exact = references.softmax(front.values(x), temperature=temperature)
        assert_close(front.values(tvmops.softmax(x, temperature=temperature)), exact, "float32")
    assert tvmops.stats() == {"softmax 4x8 float32": {"tuned": 3, "fallback": 0}}


@pytest.mark.parametrize("mode", ["tuned", "fallback"])
def test_wrong_arguments_are_named(front, mode):
    x, short = front.random(2, 6, 4), front.random(3)
    wrong = [
        (ValueError, "x is 2x6x4, so it has no axis 3", lambda: tvmops.softmax(x, 3)),
        (ValueError, "temperature must be from", lambda: tvmops.softmax(x, temperature=0)),
        (TypeError, "temperature must be a number", lambda: tvmops.softmax(x, temperature=short)),
        (TypeError, r"axis must be a whole number, not \[0\]", lambda: tvmops.sum(x, [0])),
        (ValueError, "one or more different axes", lambda: tvmops.sum(x, (0, -3))),
        (
            ValueError,
            "beta must be a vector of 4, .* beta is 3",
            lambda: tvmops.layernorm(x, beta=short),
        ),
        (ValueError, "eps must be finite", lambda: tvmops.layernorm(x, eps=np.nan)),
        (ValueError, "eps must not be negative", lambda: tvmops.groupnorm(x, 2, eps=-1)),
        (ValueError, "gamma must be a vector of 6", lambda: tvmops.groupnorm(x, 3, short)),
        (ValueError, "6 channels cannot be split into 4", lambda: tvmops.groupnorm(x, 4)),
        (ValueError, "6 channels cannot be split into 0", lambda: tvmops.groupnorm(x, 0)),
        (ValueError, "needs samples and channels", lambda: tvmops.groupnorm(short, 1)),
        (
            ValueError,
            "unknown activation 'swish'",
            lambda: tvmops.groupnorm(x, 2, activation="swish"),
        ),
        (ValueError, "layout must be NCHW or NHWC", lambda: tvmops.groupnorm(x, 2, layout="CHWN")),
        (ValueError, "a is 2x6x4 and b is 3", lambda: tvmops.add(x, short)),
        (TypeError, "b must be an MXNet, PyTorch or NumPy array", lambda: tvmops.mul(x, 2)),
        (
            TypeError,
            "gamma is float16",
            lambda: tvmops.layernorm(x, front.random(4, dtype="float16")),
        ),
    ]
    with tvmops.mode(mode):
        for error, message, call in wrong:
            with pytest.raises(error, match=message):
                call()


def test_mixed_frameworks_are_named(front):
    for name in {"numpy", "torch", "mxnet"} & set(frontends.installed()) - {front.framework.name}:
        with pytest.raises(TypeError, match=r"one kind of array, but x is .*, gamma is"):
            tvmops.layernorm(front.random(3, 3), Front(name).random(3))


@pytest.mark.gpu
@every_operator
def test_a_cuda_graph_on_a_side_stream_follows_its_input(name):
    torch, front = pytest.importorskip("torch"), Front("torch", "cuda")
    given, graph = arguments(front, name, front.random(*SHAPE)), torch.cuda.CUDAGraph()
    log_a_call(getattr(tvmops, name), given, {}, kernel=2, waited=0.5)
    check(front, name, given)
    with torch.cuda.graph(graph):
        result = getattr(tvmops, name)(*given)
    given[0].copy_(front.random(*SHAPE, seed=1))
    graph.replay()
    assert_is_right(front, name, given, result)
    assert (calls("tuned"), calls("fallback")) == (1, 1)


@pytest.mark.gpu
def test_a_chain_of_kernels_waits_for_each_link():
    """Their launches overlap, so each must wait for its inputs by itself."""
    torch, front = pytest.importorskip("torch"), Front("torch", "cuda")
    x, graph = front.random(4, 32, 128, 128), torch.cuda.CUDAGraph()

    def chain(y):
        for _ in range(10):
            y = tvmops.groupnorm(tvmops.softmax(tvmops.add(y, x)), 2, layout="NHWC")
            y = tvmops.layernorm(tvmops.copy(y))
        return y

    with tvmops.mode("tuned"):
        eager = chain(x)
        with torch.cuda.graph(graph):
            replayed = chain(x)
    for _ in range(5):
        graph.replay()
        assert torch.equal(replayed, eager)


@pytest.mark.parametrize("first", [(4, 1, 1), (3,), (2, 4, 5, 3)])
def test_broadcasting_gives_the_same_strides_on_both_paths(front, first):
    needs_strides(front)
    a, b, outlines = front.random(*first), front.random(2, 3, 5, 4).swapaxes(1, 3), []
    for mode in ("tuned", "fallback"):
        with tvmops.mode(mode):
            outlines.append(outline(front, check(front, "add", (a, b))))
    assert outlines[0] == outlines[1]


def test_a_wrong_option_does_not_spoil_an_equal_right_one(front):
    x = front.random(3, 4)
    with pytest.raises(TypeError, match="axis must be a whole number, not True"):
        tvmops.sum(x, True)
    check(front, "sum", (x, 1))
