"""What many tests need: arrays in any framework, made-up records, and fresh processes."""

import contextlib
import subprocess
import sys
import textwrap

import ml_dtypes  # noqa: F401
import numpy as np
import pytest

import tvmops
from tvmops import device, frontends, schedules
from tvmops.frontends import dispatch, functions
from tvmops.frontends.call import Call
from tvmops.frontends.describing import describe_call
from tvmops.ir.tensor import EPSILON
from tvmops.logs import log
from tvmops.logs.parsing import parse_workload
from tvmops.logs.records import Comparison, Record, Settings, Timing
from tvmops.runtime import modes, policy
from tvmops.worker import child_environment

DTYPES = ["float32", "float16", "bfloat16"]
FLAGS = [(), ("transpose_a",), ("transpose_b",), ("transpose_a", "transpose_b")]


class Front:
    """One kind of array on one device."""

    def __init__(self, name, kind="cpu"):
        self.name, self.device = name, device.find(kind, 0)
        self.framework = frontends.load(name.partition(".")[0])

    def scope(self):
        if self.name == "mxnet.np":
            return sys.modules["mxnet"].util.np_shape(True)
        return contextlib.nullcontext()

    def array(self, values, dtype="float32"):
        array = self.framework.arrays.from_numpy(np.asarray(values).astype(dtype), self.device)
        return array.as_np_ndarray() if self.name == "mxnet.np" else array

    def random(self, *shape, dtype="float32", seed=0):
        return self.array(np.random.default_rng([seed, *shape]).standard_normal(shape), dtype)

    def values(self, array):
        return self.framework.arrays.to_numpy(array).astype(np.float64)


def slow(*cases):
    return [pytest.param(each, marks=pytest.mark.slow) for each in cases]


def exact_dot(a, b, transpose_a=False, transpose_b=False):
    return np.tensordot(a, b, ([0 if transpose_a else -1], [-1 if transpose_b else 0]))


def assert_is_gemm(result, a, b, dtype="float32", **flags):
    """All are float64. One rounding of the result is allowed, and float32's error in the sums."""
    exact = exact_dot(a, b, **flags)
    tolerance = 1e-6 * exact_dot(abs(a), abs(b), **flags) + EPSILON[dtype] * (abs(exact) + 1e-4)
    assert result.size == exact.size
    assert (abs(result.reshape(exact.shape) - exact) <= tolerance).all()


def outline(front, array):
    """All that the two paths must agree on, besides the values."""
    strides = getattr(array, "strides", None) if front.name == "numpy" else None
    strides = array.stride() if front.name == "torch" else strides
    if strides:  # an axis of one element may have any stride
        strides = [stride for stride, size in zip(strides, array.shape, strict=True) if size > 1]
    return type(array), array.shape, array.dtype, strides, getattr(array, "ctx", None)


def needs_strides(front):
    if front.framework.name == "mxnet":
        pytest.skip("MXNet's arrays have no strides")


def sparsified(front, array):
    if front.name not in ("torch", "mxnet"):
        pytest.skip("it has no sparse arrays")
    return array.to_sparse() if front.name == "torch" else array.tostype("row_sparse")


def densified(front, array):
    return array.to_dense() if front.name == "torch" else array.tostype("default")


def with_default_kernel(rank):
    """Runs the default of the family at that place among those that take the call."""
    return modes.using(modes.Mode("tuned", lambda *where: policy.default_kernels(*where)[rank]))


def calls(path):
    return sum(paths[path] for paths in tvmops.stats().values())


def make_record(workload, where=None, comparisons=(), **changes):
    where = where or device.cpu()
    candidate = schedules.defaults(workload.problem, where)[0]
    family = schedules.named(changes.get("family", "")) or candidate.family
    fields = {
        "format": 1,
        "kind": "winner",
        "workload": str(workload),
        "device": where.name,
        "arch": where.arch,
        "family": candidate.family.name,
        "revision": family.revision,
        "config": candidate.fields,
        "tvm": "0",
        "date": "2026-01-01",
        "kernel_us": 10.0,
        "comparisons": tuple(comparisons),
    }
    return Record(**fields | changes)


def make_comparison(framework, settings, noise=0.0, error=0.0, version="0", **speedups):
    timings = {
        timing_mode: Timing(10.0, 10.0 * speedup, speedup, noise)
        for timing_mode, speedup in speedups.items()
    }
    return Comparison(framework, version, settings, error, 0.0, timings)


def log_a_dot(a, b, *, flags=(), changes=None, **speedups):
    """Make the log say how dot's default kernel did on these arrays; by default, that it won."""
    return log_a_call(tvmops.dot, (a, b), dict.fromkeys(flags, True), changes=changes, **speedups)


def log_a_call(function, arguments, options, *, backward=False, changes=None, **speedups):
    framework, call = describe_call(*functions.bind(function, arguments, options))
    workload = call.workload.backward() if backward else call.workload
    return _log(framework, call, workload, changes, speedups)


def log_a_win(front, text):
    """For a workload that has no function."""
    workload = parse_workload(text)
    return _log(front.framework, Call.of(workload, front.device.kind), workload, None, {})


def _log(framework, call, workload, changes, speedups):
    settings = Settings(*framework.conditions(call)[:2])
    on_gpu = {"kernel": 2} if call.kind == "cuda" else {}
    comparison = make_comparison(framework.name, settings, **(speedups or {"waited": 2} | on_gpu))
    where = device.find(call.kind, call.index)
    record = make_record(workload, where, **{"comparisons": [comparison]} | (changes or {}))
    log.append(log.path_for(where), [record])
    dispatch.forget()
    return record


def start_python(*arguments, **environment):
    return subprocess.Popen(
        [sys.executable, *arguments],
        env=child_environment() | environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )


def run_script(source, **environment):
    """In a new process, which must exit normally. Returns its stdout and its stderr."""
    process = start_python("-c", textwrap.dedent(source), **environment)
    try:
        output, errors = process.communicate(timeout=240)
    finally:
        process.kill()
    assert process.returncode == 0, errors
    return output, errors
