"""Normalisations that keep their statistics in a framework's own arrays."""

import numpy as np
import pytest

from tvmops import device, schedules
from tvmops.errors import InputError
from tvmops.ops import OPERATORS
from tvmops.parsing import parse_workload
from tvmops.runtime import compiler
from tvmops.tuning import verify

CASES = [
    ("layernorm 37x264 float16", "rstd", "float32"),
    ("layernorm 3x70x44 float32 axis=1", "std", "bfloat16"),
    ("groupnorm 2x32x9x9 float16 num_groups=8 channels_last", "variance", "float16"),
    ("layernorm 37x264 float32 backward", "variance", "float32"),
    ("layernorm 2x37x40 float16 axis=1 backward", "std", "bfloat16"),
    ("groupnorm 3x12x5x7 bfloat16 num_groups=2 backward", "rstd", "float16"),
]
EPS = 0.25  # large enough to tell the spreads apart


def derive(text, spread, dtype):
    plain = parse_workload(text)
    return plain, OPERATORS[plain.operator].saving(plain, spread, dtype)


def textbook(workload, inputs, spread):
    """The statistics and dx in float64, without the operator's formula."""
    geometry = OPERATORS[workload.operator].geometry(workload)
    axes = (2, 3) if geometry.rows else (1, 3)
    x = inputs["x"].astype("float64")
    mean, variance = x.mean(axes, keepdims=True), x.var(axes, keepdims=True)
    std = np.sqrt(variance + EPS)
    spreads = {"rstd": 1 / std, "std": std, "variance": variance}
    results = {"mean": mean.squeeze(axes), "spread": spreads[spread].squeeze(axes)}
    if workload.is_backward:
        by_channel = 1, geometry.groups, geometry.pool, 1
        shape = by_channel if workload.operator == "groupnorm" else (1, 1, 1, geometry.length)
        gamma = inputs["gamma"].astype("float64").reshape(geometry.index(*shape))
        g, normal = inputs["dy"].astype("float64") * gamma, (x - mean) / std
        along = normal * (g * normal).mean(axes, keepdims=True)
        results["dx"] = (g - g.mean(axes, keepdims=True) - along) / std
    return results


def assert_close(got, exact):
    np.testing.assert_allclose(got.astype("float64"), exact, atol=0.01 * np.abs(exact).max())


@pytest.mark.parametrize(("text", "spread", "dtype"), CASES)
def test_the_plain_workloads_configs_give_right_results(target, text, spread, dtype):
    plain, workload = derive(text, spread, dtype)
    example = OPERATORS[plain.operator].example(workload)
    exact = textbook(workload, example.inputs, spread)
    for logged in target.defaults(plain):
        candidate = logged.family.candidate(logged.config, workload, target.device)
        assert candidate.serves(workload)
        assert not candidate.serves(plain)
        assert not logged.serves(workload)
        # Frameworks do not hand beta to their backward operators.
        junk = {"beta": np.full_like(example.inputs["beta"], np.nan)} if plain.is_backward else {}
        (outputs,) = target.run(candidate, workload, [example.inputs | junk])
        assert verify.check(outputs, example) < 0.005, candidate

        inputs = example.inputs | exact
        (outputs,) = target.run(candidate, workload, [inputs], options={"eps": EPS})
        names = ["dx"] if plain.is_backward else ["mean", "spread"]
        for name in names:
            assert_close(dict(zip(example.outputs, outputs, strict=True))[name], exact[name])


def test_the_two_arrays_take_the_place_of_the_packed_one():
    plain, forward = derive("groupnorm 3x12x5 float16 num_groups=2", "std", "bfloat16")
    operator = OPERATORS["groupnorm"]
    saved = ("mean", (3, 2), "bfloat16"), ("spread", (3, 2), "bfloat16")
    assert operator.outputs(forward) == (operator.outputs(plain)[0], *saved)
    assert operator.saving(plain.backward(), "std", "bfloat16") == forward.backward()
    assert operator.inputs(forward.backward()) == (*operator.inputs(plain.backward())[:-1], *saved)


def test_a_derived_workload_can_be_neither_typed_nor_given_a_trace():
    _, workload = derive(*CASES[0])
    with pytest.raises(InputError):
        parse_workload(str(workload))
    assert schedules.unscheduled(workload, device.cpu()) is None


@pytest.mark.parametrize(("spread", "dtype"), [("sigma", "float32"), ("std", "float64")])
def test_unknown_statistics_are_refused(spread, dtype):
    with pytest.raises(ValueError, match="no kernel saves"):
        derive("layernorm 4x8 float32", spread, dtype)


@pytest.mark.parametrize("capability", [90, 120])
@pytest.mark.parametrize("case", [CASES[1], CASES[4]], ids=str)
def test_cuda_kernels_compile(worker, case, capability):
    for candidate in schedules.defaults(derive(*case)[1], device.nominal_gpu(capability)):
        assert worker.call(compiler.inspect, candidate).registers > 0


def cuda_source(candidate):
    compiler.start()
    return compiler._compile(candidate.prim_func(), candidate).imports[0].inspect_source("cuda")


@pytest.mark.parametrize("case", CASES, ids=str)
def test_the_generic_cuda_kernel_shares_each_reduction_among_its_threads(worker, case):
    """It is not emulated, and without the shuffles its threads would race for the sum."""
    _, workload = derive(*case)
    generic = schedules.defaults(workload, device.nominal_gpu(90))[-1]
    kernels = worker.call(cuda_source, generic).split("__global__")[1:]
    stages = OPERATORS[workload.operator].intermediates(workload)
    assert sum("__shfl_down_sync" in each for each in kernels) == len(stages)
