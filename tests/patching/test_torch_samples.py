"""PyTorch's own OpInfo and ModuleInfo samples, patched in mode tuned against unpatched.

A seeded few run by default, since most need a kernel of their own. `--all-samples` runs them all.
"""

import copy
import re

import pytest

import tvmops
from tests.support import calls

torch = pytest.importorskip("torch")
pytest.importorskip("expecttest")
pytestmark = [pytest.mark.usefixtures("no_tf32"), pytest.mark.filterwarnings("ignore")]

from torch.utils._pytree import tree_leaves  # noqa: E402

FEW = 4
OPERATORS = [
    *("mm", "bmm", "addmm", "mv", "dot", "matmul", "einsum", "tensordot", "nn.functional.linear"),
    *("softmax", "_softmax_backward_data", "nn.functional.layer_norm", "native_layer_norm"),
    *("nn.functional.group_norm", "nn.functional.conv2d", "log_softmax", "nn.functional.rms_norm"),
    *("nn.functional.batch_norm", "native_batch_norm", "_native_batch_norm_legit", "sum", "mean"),
    *("_batch_norm_with_update", "nn.functional.instance_norm"),
    "nn.functional.scaled_dot_product_attention",
]
MODULES = [
    "Linear",
    "Softmax",
    "LogSoftmax",
    "LayerNorm",
    "GroupNorm",
    "BatchNorm1d",
    "BatchNorm2d",
    "BatchNorm3d",
    "Conv2d",
    "MultiheadAttention",
    "TransformerEncoderLayer",
]
DTYPES = [torch.float32, torch.bfloat16]

every_device = pytest.mark.parametrize("kind", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
every_dtype = pytest.mark.parametrize("dtype", DTYPES, ids=str)


@pytest.fixture(scope="module", autouse=True)
def databases():
    """Importing them forbids setting PyTorch's flags, which other tests do."""
    from torch.testing._internal import common_methods_invocations, common_modules

    vars(torch.backends)["__allow_nonbracketed_mutation_flag"] = True
    torch.backends.flags_frozen.__globals__["__allow_nonbracketed_mutation_flag"] = True
    return common_methods_invocations.op_db, common_modules.module_db


@pytest.fixture
def choose(request, dtype, sample):
    if dtype != torch.float32 and not request.config.getoption("--all-samples"):
        pytest.skip("it runs with --all-samples")
    return lambda samples: sample(samples, FEW)


def with_gradients(run, inputs):
    torch.manual_seed(0)  # for dropout, and for dy
    results = [each for each in tree_leaves(run()) if isinstance(each, torch.Tensor)]
    wanted = [each for each in tree_leaves(inputs) if getattr(each, "requires_grad", False)]
    outputs = [each for each in results if each.requires_grad]
    if not (outputs and wanted):
        return results
    dy = [torch.randn(each.shape).to(each) for each in outputs]
    return [*results, *torch.autograd.grad(outputs, wanted, dy, allow_unused=True)]


def assert_agree(run, inputs, dtype):
    try:
        theirs = with_gradients(run, inputs)
    except RuntimeError as error:  # PyTorch refuses a few of its own samples
        refusal = re.escape(str(error))
        with tvmops.patch(), tvmops.mode("tuned"), pytest.raises(RuntimeError, match=refusal):
            with_gradients(run, inputs)
        return
    with tvmops.patch(), tvmops.mode("tuned"):
        ours = with_gradients(run, inputs)
    # A gradient that cancels to nothing has the rounding of the largest.
    sizes = [
        each.float().nan_to_num(0, 0, 0).abs().max().item()
        for each in theirs
        if each is not None and each.numel()
    ]
    tolerance = 1e-4 if dtype == torch.float32 else 0.04
    for own, other in zip(ours, theirs, strict=True):
        torch.testing.assert_close(
            own, other, rtol=tolerance, atol=tolerance * max(sizes, default=0), equal_nan=True
        )
        if own is not None and own.numel():
            steps = [
                [s for s, size in zip(t.stride(), t.shape, strict=True) if size > 1]
                for t in (own, other)
            ]
            assert steps[0] == steps[1]


def report(record_property, samples):
    record_property("counts", (samples, calls("tuned"), calls("fallback")))
    assert calls("tuned") > 0


@every_device
@every_dtype
@pytest.mark.parametrize("name", OPERATORS)
def test_operator(databases, choose, record_property, name, kind, dtype):
    info = next(each for each in databases[0] if each.name == name and not each.variant_test_name)
    if dtype not in info.supported_backward_dtypes(kind):
        pytest.skip("PyTorch has no such gradient")
    if kind == "cpu" and "rms_norm" in name:
        pytest.skip("PyTorch has no such kernel")
    samples = list(info.sample_inputs(kind, dtype, requires_grad=True))
    samples += [each.noncontiguous() for each in samples]
    if name not in ("sum", "mean"):  # few of whose samples are worth a kernel
        samples = choose(samples)
    for sample in samples:
        inputs = sample.input, sample.args, sample.kwargs
        assert_agree(lambda s=sample: info.op(s.input, *s.args, **s.kwargs), inputs, dtype)
    report(record_property, len(samples))


@every_device
@every_dtype
@pytest.mark.parametrize("name", MODULES)
def test_module(databases, choose, record_property, name, kind, dtype):
    info = next(each for each in databases[1] if each.module_cls is getattr(torch.nn, name))
    samples = info.module_inputs_func(info, kind, dtype, requires_grad=True, training=True)
    samples = choose([each for each in samples if each.forward_input])
    for sample in samples:
        arguments, given = copy.deepcopy(sample.constructor_input), sample.forward_input
        module = info.module_cls(*arguments.args, **arguments.kwargs).to(kind, dtype)
        inputs = given.args, given.kwargs, list(module.parameters())
        assert_agree(lambda m=module, g=given: m(*g.args, **g.kwargs), inputs, dtype)
    report(record_property, len(samples))
