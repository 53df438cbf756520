"""The operators that `scaled_dot_product_attention` calls on a GPU."""

import itertools

import pytest

import tvmops
from tests.support import run_script
from tvmops.frontends.hook import Declined
from tvmops.ir.tensor import contiguous_strides

torch = pytest.importorskip("torch")

from torch.nn.attention import SDPBackend, sdpa_kernel  # noqa: E402

from tvmops.frontends.torch.lowering import cuda_attention  # noqa: E402
from tvmops.frontends.torch.tensors import DTYPES, Tensor  # noqa: E402

BACKENDS = {
    "flash": SDPBackend.FLASH_ATTENTION,
    "efficient": SDPBackend.EFFICIENT_ATTENTION,
    "cudnn": SDPBackend.CUDNN_ATTENTION,
}
#: From contiguous (batch, heads, length, width) to the same values in another layout.
LAYOUTS = {
    "contiguous": lambda x: x,
    "heads inside": lambda x: x.transpose(1, 2).contiguous().transpose(1, 2),
    "packed": lambda x: torch.stack([x.permute(2, 0, 1, 3)] * 3, 2)[:, :, 1].permute(1, 2, 0, 3),
}


def operands(device, layout="contiguous", queries=64, keys=64, key_heads=4, dtype=torch.float16):
    generator = torch.Generator().manual_seed(0)
    shapes = (2, 4, queries, 64), (2, key_heads, keys, 64), (2, key_heads, keys, 64)
    arrays = (torch.randn(shape, generator=generator).to(device, dtype) for shape in shapes)
    return dict(zip(["query", "key", "value"], map(LAYOUTS[layout], arrays), strict=True))


def operator(backend, step=""):
    return getattr(torch.ops.aten, f"_scaled_dot_product_{backend}_attention{step}").default


def arguments_of(op, values):
    """By name, in the order of its schema."""
    values = {"compute_log_sumexp": True, "dropout_p": 0.0, "is_causal": False} | values
    return {each.name: values.get(each.name, each.default_value) for each in op._schema.arguments}


def backward_arguments(backend, values, results):
    names = (each.name for each in operator(backend)._schema.returns)
    saved = dict(zip(names, results, strict=True))
    saved = {"philox_seed": saved.get("rng_state"), "philox_offset": saved.get("unused")} | saved
    dy = torch.ones_like(results[0]).cumsum(2).sin()
    others = {"grad_out": dy, "grad_out_": dy, "out": results[0], "logsumexp": results[1]}
    wanted = {"grad_input_mask": [True, True, True, False]}
    return arguments_of(operator(backend, "_backward"), wanted | values | saved | others)


def lower(op, arguments):
    def described(position, value):
        if not torch.is_tensor(value):
            return value
        dtype, shape = str(value.dtype).removeprefix("torch."), tuple(value.shape)
        return Tensor(position, dtype, 0, False, shape, value.stride(), shape)

    own = itertools.starmap(described, enumerate(arguments.values()))
    return cuda_attention.OPERATORS[op._opname](*own)


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_compiled_graph_asks_for_both_passes(backend):
    from tvmops.frontends.torch.fusing import cores

    def workload(op, arguments):
        graph, tensors = torch.fx.Graph(), {}
        for name, value in arguments.items():
            if torch.is_tensor(value):
                tensors[name] = graph.placeholder(name)
                tensors[name].meta["val"] = value
        node = graph.call_function(op, (), arguments | tensors)
        return str(cores.attention_call(node, torch.device("cuda", 0)).workload)

    values = arguments_of(operator(backend), operands("meta"))
    backward = backward_arguments(backend, values, operator(backend)(**values))
    expected = "attention 2x4x64x64 2x4x64x64 2x4x64x64 float16"
    assert workload(operator(backend), values) == expected
    assert workload(operator(backend, "_backward"), backward) == f"{expected} backward"


def form(result):
    """The stride of an axis of one element means nothing."""
    if not torch.is_tensor(result):
        return result
    strides = [
        stride for size, stride in zip(result.shape, result.stride(), strict=True) if size > 1
    ]
    return result.dtype, result.shape, strides


def declared(layout):
    if layout is None or layout.dtype == cuda_attention.INTEGER:
        return layout and layout.shape[0]
    dtype = getattr(torch, (DTYPES | {cuda_attention.PHILOX: "int64", 29: "uint64"})[layout.dtype])
    strides = layout.strides or contiguous_strides(layout.shape)
    return torch.empty_strided(layout.shape, strides, dtype=dtype, device="meta")


def assert_declares_what_pytorch_does(op, arguments):
    lowered, expected = lower(op, arguments), op(**arguments)
    assert [form(declared(each)) for each in lowered.results] == list(map(form, expected))
    ((call,),) = lowered.groups
    assert call.arrays[call.problem.outputs[0].name] == len(arguments)
    return expected


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_results_are_laid_out_as_pytorchs_meta_functions_say(backend, layout):
    key_heads = 4 if backend == "efficient" else 2
    values = operands("meta", layout, keys=77, key_heads=key_heads)
    op = operator(backend)
    results = assert_declares_what_pytorch_does(op, arguments_of(op, values))
    arguments = backward_arguments(backend, values, results)
    assert_declares_what_pytorch_does(operator(backend, "_backward"), arguments)


def test_the_efficient_operators_logsumexp_may_be_empty_or_padded():
    op, values = operator("efficient"), operands("meta", queries=50)
    values["value"] = values["value"][..., :32]
    values["attn_bias"] = values["query"].new_empty(2, 1, 1, 64).expand(2, 4, 50, 64)
    assert_declares_what_pytorch_does(op, arguments_of(op, values | {"compute_log_sumexp": False}))
    arguments = backward_arguments("efficient", values, op(**arguments_of(op, values)))
    assert_declares_what_pytorch_does(operator("efficient", "_backward"), arguments)
    ((call,),) = lower(operator("efficient", "_backward"), arguments).groups
    assert call.problem.view("statistics").strides == (4 * 64, 64, 1)
    assert call.workload.options.mask_shape == (2, 1, 1, 64)


@pytest.mark.parametrize(
    ("backend", "sizes", "options", "reason"),
    [
        ("flash", {"keys": 77}, {"is_causal": True}, "ends at the last key"),
        ("flash", {}, {"dropout_p": 0.1}, "dropout"),
        ("flash", {}, {"return_debug_mask": True}, "returns the weights"),
        ("flash", {"dtype": torch.float32}, {}, "unusual"),
        ("efficient", {"queries": 50}, {}, "padded with infinity"),
        ("efficient", {"dtype": torch.bfloat16}, {"attn_bias": True}, "huge mask"),
        ("cudnn", {}, {"attn_bias": True}, "fully masked row"),
    ],
)
def test_what_cannot_be_reproduced_is_declined(backend, sizes, options, reason):
    values = operands("meta", **sizes) | options
    if "attn_bias" in options:
        values["attn_bias"] = values["query"].new_empty(2, 4, 64, 64)
    with pytest.raises(Declined, match=reason):
        lower(operator(backend), arguments_of(operator(backend), values))


def serve_on_the_cpu():
    """In a process of its own. The hook takes any backend for which an operator has a kernel."""

    def refuse(*arguments, **options):
        raise LookupError

    library = torch.library.Library("aten", "IMPL")
    for name in cuda_attention.OPERATORS:
        library.impl(name, refuse, "CPU")
    values = {name: each.requires_grad_() for name, each in operands("cpu", "packed").items()}
    exact = [each.detach().double().requires_grad_() for each in values.values()]
    y = torch.nn.functional.scaled_dot_product_attention(*exact, is_causal=True, scale=0.2)
    expected = y, *torch.autograd.grad(y.square().sum(), exact)

    for backend, saves in itertools.product(BACKENDS, (True, False)):
        op, options = operator(backend), {"is_causal": True, "scale": 0.2}
        arguments = arguments_of(op, values | options | {"compute_log_sumexp": saves})
        with tvmops.patch(), tvmops.mode("auto"), pytest.raises(LookupError):
            op(**arguments)
        with tvmops.patch(), tvmops.mode("tuned"):
            y, *_ = results = op(**arguments)
            gradients = torch.autograd.grad(y.square().sum(), [*values.values()]) if saves else ()
        layouts = lower(op, arguments).results
        assert list(map(form, results)) == [form(declared(each)) for each in layouts]
        for ours, theirs in zip((y, *gradients), expected, strict=False):
            torch.testing.assert_close(ours.double(), theirs, atol=0.03, rtol=0.01)
    print("served")


def test_the_hook_returns_every_kind_of_result_and_autograd_takes_them():
    source = f"from {__name__} import serve_on_the_cpu; serve_on_the_cpu()"
    assert run_script(source)[0] == "served\n"


def served():
    return sum(each["tuned"] for name, each in tvmops.stats().items() if "attention" in name)


def assert_same_results(ours, theirs, computed):
    assert list(map(form, ours)) == list(map(form, theirs))
    for position, (own, other) in enumerate(zip(ours, theirs, strict=True)):
        if torch.is_tensor(own):
            assert own.device == other.device
            if position < computed:
                torch.testing.assert_close(own, other, atol=0.01, rtol=0.01)


@pytest.mark.gpu
@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("causal", [False, True])
def test_each_pass_agrees_with_pytorchs_and_takes_what_that_saved(backend, layout, causal):
    keys = 96 if causal and backend == "flash" else 136
    values = operands("cuda", layout, 96, keys, 4 if backend == "efficient" else 2)
    values |= {"is_causal": causal, "scale": 0.2}
    forward, backward = operator(backend), operator(backend, "_backward")
    theirs = forward(**arguments_of(forward, values))
    gradients = backward(**backward_arguments(backend, values, theirs))
    with tvmops.patch(), tvmops.mode("tuned"):
        ours = forward(**arguments_of(forward, values))
        our_gradients = backward(**backward_arguments(backend, values, theirs))
    assert served() == 2
    assert_same_results(ours, theirs, computed=2)
    assert_same_results(our_gradients, gradients, computed=3)
    assert_same_results(backward(**backward_arguments(backend, values, ours)), gradients, 3)


@pytest.mark.gpu
@pytest.mark.parametrize("backend", BACKENDS)
def test_inference_is_served_only_where_a_kernel_was_chosen(backend):
    values, results = operands("cuda", queries=50), []
    for mode in ("fallback", "auto", "tuned"):
        with sdpa_kernel(BACKENDS[backend]), tvmops.patch(), tvmops.mode(mode):
            results.append(torch.nn.functional.scaled_dot_product_attention(**values))
        assert served() == (mode == "tuned")
    assert torch.equal(results[0], results[1])
    assert_same_results(results[2:], results[:1], computed=1)
