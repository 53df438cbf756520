"""The tvmops functions under torch.compile."""

import functools
import io

import numpy as np
import pytest

import tvmops
from tests.support import Front, calls, log_a_call, run_script
from tvmops.frontends import functions

torch = pytest.importorskip("torch")

pytestmark = pytest.mark.usefixtures("no_tf32")

IMAGE = (2, 8, 6, 6)
CALLS = [
    (tvmops.dot, [(2, 5, 7), (3, 7)], {"transpose_b": True}),
    (tvmops.batch_dot, [(2, 5, 7), (2, 7, 3)], {}),
    (tvmops.dense, [(5, 7), (3, 7), (3,)], {"activation": "gelu"}),
    (tvmops.conv2d, [IMAGE, (8, 8, 3, 3), (8,)], {"stride": [2, 1], "padding": 1}),
    (tvmops.softmax, [(5, 7)], {"axis": 0, "temperature": 2.0}),
    (tvmops.log_softmax, [(5, 7)], {}),
    (tvmops.rmsnorm, [(5, 7), (7,)], {}),
    (tvmops.layernorm, [(5, 7), (7,), (7,)], {"eps": 0.1}),
    (functools.partial(tvmops.groupnorm, num_groups=2), [IMAGE], {"activation": "silu"}),
    (tvmops.add, [(5, 7), (7,)], {}),
    (tvmops.mul, [(5, 7), (5, 7)], {}),
    (tvmops.copy, [(5, 7)], {}),
    (tvmops.sum, [(3, 5, 7)], {"axis": (1, 2)}),
]


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def front(request):
    torch.compiler.reset()
    return Front("torch", request.param)


def operands(front, shapes):
    arrays = [front.random(*shape, seed=seed) for seed, shape in enumerate(shapes)]
    last = [a.to(memory_format=torch.channels_last) if a.ndim == 4 else a for a in arrays]
    return [array.requires_grad_() for array in last]


def compiled(function, **options):
    return torch.compile(function, fullgraph=True, **{"backend": "aot_eager"} | options)


@pytest.mark.parametrize(("function", "shapes", "options"), CALLS)
def test_each_function_is_traced_whole_and_runs_its_kernel(front, function, shapes, options):
    arrays = operands(front, shapes)
    with tvmops.mode("tuned"):
        ours = compiled(lambda *arrays: function(*arrays, **options))(*arrays)
    assert (calls("tuned"), calls("fallback")) == (1, 0)
    theirs = function(*arrays, **options)
    torch.testing.assert_close(ours, theirs, rtol=1e-4, atol=1e-4, check_stride=True)
    dy = torch.randn_like(theirs)
    gradients = (torch.autograd.grad(each, arrays, dy) for each in (ours, theirs))
    torch.testing.assert_close(*gradients, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(("function", "shapes", "options"), CALLS)
def test_opcheck(front, function, shapes, options):
    from tvmops.frontends.torch import compiling  # noqa: F401

    keywords = options | getattr(function, "keywords", {})
    plain = getattr(function, "func", function)
    operator, arrays, values, _ = functions.bind(plain, tuple(operands(front, shapes)), keywords)
    values = tuple(tuple(each) if isinstance(each, list) else each for each in values)
    with tvmops.mode("tuned"):
        torch.library.opcheck(
            getattr(torch.ops.tvmops, operator.name), (list(arrays), repr(values))
        )
    assert calls("tuned") > 0


def test_rmsnorms_backward_pass_gets_a_symbolic_widths_value():
    """The meta device takes a GPU's path through PyTorch."""
    from torch._dynamo.testing import AotEagerAndRecordGraphs

    backend = AotEagerAndRecordGraphs()
    arrays = [torch.empty(shape, device="meta", requires_grad=True) for shape in [(5, 7), (7,)]]
    run = compiled(lambda x, gamma: tvmops.rmsnorm(x, gamma), backend=backend, dynamic=True)
    run(*arrays).sum().backward()
    operator = torch.ops.aten._fused_rms_norm_backward.default
    (node,) = backend.bw_graphs[0].graph.find_nodes(op="call_function", target=operator)
    assert node.args[2] == [7]


def test_auto_keeps_only_the_winners_from_the_compiler(front):
    a, b = front.random(8, 8), front.random(900, 8)
    log_a_call(tvmops.softmax, (a,), {})
    run = compiled(
        lambda a, b: tvmops.dot(tvmops.softmax(b), tvmops.softmax(a)), backend="inductor"
    )
    for _ in range(2):
        torch.testing.assert_close(run(a, b), b.softmax(-1) @ a.softmax(-1))
    assert tvmops.stats() == {"softmax 8x8 float32": {"tuned": 2, "fallback": 0}}
    with tvmops.mode("tuned"):
        run(a, b)
    assert calls("tuned") == 5


@pytest.mark.parametrize("mode", ["auto", "tuned"])
def test_one_graph_serves_every_size(front, mode):
    def layer(x, weight):
        return tvmops.sum(tvmops.add(tvmops.layernorm(tvmops.dot(x, weight)), weight[0]), 0)

    run = compiled(layer, dynamic=True)
    for position, (rows, width) in enumerate([(5, 6), (9, 12)]):
        arrays = front.random(rows, 3, 7), front.random(7, width)
        stance = torch.compiler.set_stance("fail_on_recompile" if position else "default")
        with tvmops.mode(mode), stance:
            result = run(*arrays)
        torch.testing.assert_close(result, layer(*arrays), rtol=1e-4, atol=1e-4)
    assert calls("tuned") == (8 if mode == "tuned" else 0)


def test_out_is_written_and_autocast_obeyed(front):
    def run(a, out):
        tvmops.add(a, a, out=out)
        with torch.autocast(a.device.type, torch.bfloat16):
            return tvmops.dot(a, a)

    a = front.random(5, 5)
    with tvmops.mode("tuned"):
        assert compiled(run)(a, out := torch.empty_like(a)).dtype == torch.bfloat16
    assert torch.equal(out, 2 * a)


@pytest.mark.filterwarnings("error:Dynamo does not know how to trace")
def test_a_wrong_out_is_refused_and_a_numpy_option_taken(front):
    a = front.random(4, 16)
    with pytest.raises(Exception, match="out is 2x4x16, but the result is 4x16"):
        compiled(lambda out: tvmops.add(a, a, out=out))(a.new_empty(2, 4, 16))
    run = torch.compile(lambda x: tvmops.softmax(x, temperature=np.sqrt(16)), backend="eager")
    torch.testing.assert_close(run(a), (a / 4).softmax(-1))


@pytest.mark.parametrize("strict", [False, True])
def test_an_exported_program_holds_pytorchs_operators(strict):
    class Net(torch.nn.Module):
        def forward(self, x):
            return tvmops.layernorm(x)

    x = torch.randn(3, 8)
    log_a_call(tvmops.layernorm, (x,), {})
    rows = {"x": {0: torch.export.Dim("rows")}}
    program = torch.export.export(Net(), (x,), dynamic_shapes=rows, strict=strict)
    assert "ops.tvmops" not in program.graph_module.code
    torch.export.save(program, saved := io.BytesIO())
    loaded = torch.export.load(saved).module()
    torch.testing.assert_close(loaded(x[:2]), torch.layer_norm(x[:2], [8]))


def test_a_process_may_make_its_first_call_inside_the_compiler():
    script = """
        import torch, tvmops
        run = torch.compile(tvmops.softmax, fullgraph=True, backend="aot_eager")
        assert run(torch.zeros(2, 4)).tolist() == [[0.25] * 4] * 2
        assert tvmops.stats() == {"softmax 2x4 float32": {"tuned": 1, "fallback": 0}}
    """
    run_script(script, TVMOPS_MODE="tuned")
