"""Liger-Kernel and FlagGems as peers. The stand-ins have the real functions' parameters."""

import os
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType

import pytest

from tvmops import device
from tvmops.bench import probes, runner
from tvmops.errors import TvmopsError
from tvmops.frontends.call import Call
from tvmops.logs.parsing import parse_workload

torch = pytest.importorskip("torch")
aten, functional = torch.ops.aten, torch.nn.functional
BOTH, GEMS = ["Liger-Kernel", "FlagGems"], ["FlagGems"]


def cross_entropy(input, target, weight=None, *, reduction="mean", ignore_index=-100):
    return functional.cross_entropy(input, target, reduction=reduction, ignore_index=ignore_index)


def liger_group_norm(x, weight, bias, num_channels, num_groups, eps):
    assert num_channels == x.size(1)
    return torch.group_norm(x, num_groups, weight, bias, eps)


def without_autograd(operator):
    return torch.no_grad()(lambda *arguments: operator(*arguments))


LIGER = {
    "liger_softmax": lambda x: torch.softmax(x, -1),
    "liger_layer_norm": lambda x, w, b, eps: torch.layer_norm(x, x.shape[-1:], w, b, eps),
    "liger_rms_norm": lambda x, w, eps: torch.rms_norm(x, x.shape[-1:], w, eps),
    "liger_group_norm": liger_group_norm,
    "liger_cross_entropy": cross_entropy,
}
FLAG_GEMS = {
    **{name: getattr(torch, name) for name in ["mm", "bmm", "addmm", "add", "mul", "conv2d"]},
    **{"sum": torch.sum, "sum_dim": torch.sum, "mean": torch.mean, "mean_dim": torch.mean},
    "softmax": without_autograd(torch.softmax),
    "softmax_backward": aten._softmax_backward_data,
    "log_softmax": without_autograd(torch.log_softmax),
    "log_softmax_backward": aten._log_softmax_backward_data,
    "layer_norm": without_autograd(aten.native_layer_norm),
    "layer_norm_backward": aten.native_layer_norm_backward,
    "group_norm": without_autograd(aten.native_group_norm),
    "group_norm_backward": aten.native_group_norm_backward,
    "rms_norm": torch.rms_norm,
    "cross_entropy_loss": cross_entropy,
    "scaled_dot_product_attention": functional.scaled_dot_product_attention,
}


@pytest.fixture
def libraries(monkeypatch):
    """Neither has `enable` or `use_gems`, so nothing can patch ATen."""
    monkeypatch.setattr("tvmops.frontends.torch.kernel_libraries._TRITON_KIND", "cpu")
    monkeypatch.setattr(torch, "compile", lambda function, **_: function)
    contents = {
        "liger_kernel": {},
        "liger_kernel.transformers.functional": LIGER,
        "flag_gems": FLAG_GEMS,
    }
    for name, functions in contents.items():
        module = ModuleType(name)
        vars(module).update(functions, __spec__=ModuleSpec(name, None))
        monkeypatch.setitem(sys.modules, name, module)
    return sys.modules["liger_kernel.transformers.functional"], sys.modules["flag_gems"]


def checked(workload):
    """The libraries that would be timed, and why the others would not."""
    benchmark = probes.FrameworkBenchmark("torch", parse_workload(workload), device.cpu())
    left_out = {}
    return [each for each in probes._peers(benchmark, left_out) if each in BOTH], left_out


@pytest.mark.parametrize(
    ("workload", "expected"),
    [
        *(
            (f"{workload} {step}", expected)
            for step in ("", "backward")
            for workload, expected in [
                ("softmax 8x64 float32", BOTH),
                ("softmax 8x64 float32 axis=0", GEMS),
                ("log_softmax 8x64 float32", GEMS),
                ("layernorm 8x64 float32", BOTH),
                ("layernorm 8x64 float32 beta=false", GEMS),
                ("rmsnorm 8x64 float32", BOTH),
                ("groupnorm 2x8x6x6 float32 num_groups=4 activation=silu", BOTH),
                ("cross_entropy 8x64 float32", BOTH),
                ("attention 1x4x9x8 1x2x9x8 1x2x9x8 float32 causal", GEMS),
            ]
        ),
        ("dot 8x9 7x9 float32 transpose_b", GEMS),
        ("batch_dot 2x8x9 2x9x7 float32", GEMS),
        ("dense 8x9 7x9 float32 bias activation=gelu", GEMS),
        ("addmm 8x9 9x7 float32", GEMS),
        ("conv2d 1x4x9x9 8x2x3x3 float32 stride=2 padding=1 groups=2 channels_last bias", GEMS),
        ("add 64 64 float32", GEMS),
        ("mul 64 64 float32", GEMS),
        ("sum 64 float32", GEMS),
        ("mean 8x64 float32 axis=0", GEMS),
        ("copy 64 float32", []),
        ("softmax 8x64 float32 epilogue=y*2", []),
    ],
)
def test_each_library_computes_the_operators_that_it_has(libraries, workload, expected):
    assert checked(workload) == (expected, {})


def test_a_wrong_or_failing_peer_is_left_out_of_a_row_with_a_note(libraries):
    def refuse(*_):
        raise RuntimeError("out of shared memory\nand a long trace")

    liger, gems = libraries
    liger.liger_softmax, gems.softmax = torch.zeros_like, refuse
    workload, extras = parse_workload("softmax 8x64 float32"), probes.Extras(False, False, True)
    (row,) = probes.rows("torch", workload, device.cpu(), 0, extras)
    assert list(row.peers) == ["compiled", "max-autotune"]
    assert row.peers_left_out == {
        "Liger-Kernel": "wrong result",
        "FlagGems": "RuntimeError: out of shared memory",
    }


def test_a_library_that_does_not_import_is_noted(libraries, monkeypatch, tmp_path):
    monkeypatch.delitem(sys.modules, "flag_gems")
    (tmp_path / "flag_gems.py").write_text("raise ImportError('no Triton')")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("USE_C_EXTENSION", "1")
    assert checked("softmax 8x64 float32") == (BOTH[:1], {"FlagGems": "ImportError: no Triton"})
    assert "USE_C_EXTENSION" not in os.environ


def test_what_liger_overwrites_is_not_the_next_peers_input(libraries):
    libraries[0].liger_softmax = lambda x: x.copy_(torch.softmax(x, -1))
    assert checked("softmax 8x64 float32") == (BOTH, {})


def test_a_peer_that_kills_the_worker_does_not_cost_the_row():
    class Dying:
        restarts = 0

        def run(self, function, *arguments):
            if arguments[-1].peers:
                raise TvmopsError("the worker died")
            return function("torch", *arguments[:2], 0, arguments[-1])

        def restart(self):
            self.restarts += 1

    workload, worker = parse_workload("softmax 8x64 float32"), Dying()
    run = runner.Run(runner.Request({"": {workload: 1}}, device.cpu()), None, print, print)
    (row,) = run._rows(worker, workload, probes.Extras(False, False, True))
    assert (row.peers_left_out, worker.restarts) == ({"every peer": "the worker died"}, 1)


@pytest.mark.parametrize(("hip", "tunes"), [(None, False), ("6.4", True)])
def test_tunable_op_is_a_peer_only_in_builds_where_it_tunes(libraries, monkeypatch, hip, tunes):
    from tvmops.frontends.torch.benchmarking import TorchBenchmarking

    monkeypatch.setattr(torch.version, "hip", hip)
    workload = parse_workload("dot 8x8 8x8 float16")
    call = Call(workload.operator, workload.options, object, False, workload, kind="cuda")
    assert ("TunableOp" in TorchBenchmarking().peers(call, torch.mm)) == tunes
