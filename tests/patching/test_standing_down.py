"""Where a hook cannot be built or trusted, or a machine lacks what kernels need."""

import ctypes
import re
import shutil
import types

import numpy as np
import pytest

import tvmops
from tests.cli.test_commands import run
from tests.support import Front, log_a_call, log_a_dot, make_comparison, make_record, run_script
from tvmops import device, folders, frontends
from tvmops.compiler import cache, toolchain
from tvmops.logs import log
from tvmops.logs.parsing import parse_workload
from tvmops.logs.records import Settings
from tvmops.runtime import modes, table
from tvmops.runtime.policy import Caller
from tvmops.runtime.routing import KernelCall, Lowered, Router
from tvmops.worker import Worker

every_framework = pytest.mark.parametrize(
    "name", sorted({"mxnet", "torch"} & set(frontends.installed()))
)

#: Patched calls, then a function's in inference and in training. It prints their paths.
PROGRAM = """
    import tvmops
    from tests.support import Front, calls
    front = Front("{}", "{}")
    framework, a = front.framework, front.array([[1.0] * 16] * 16)
    {}
    _, call = tvmops.frontends.describing.describe_call(tvmops.api.DOT, (a, a), (0, 0), None)
    own = framework.native(call)
    for _ in range(2):
        with tvmops.patch(), tvmops.mode("tuned"):
            assert (front.values(own(a, a)) == 16).all()
    print(calls("tuned"), calls("fallback"))
    with tvmops.mode("tuned"):
        assert (front.values(tvmops.dot(a, a)) == 16).all()
        framework.benchmarking.require_gradient(a)
        (gradient,) = framework.benchmarking.training_step(lambda a: tvmops.dot(a, a))(a * 1, a)
        assert (front.values(gradient) == 32).all()
    print(calls("tuned"), calls("fallback"))
"""


@pytest.fixture
def cache_without_hooks(tmp_path, monkeypatch):
    with tvmops.mode("tuned"):
        tvmops.dot(*[np.ones((16, 16), np.float32)] * 2)
    (tmp_path / "cache").mkdir()
    for pattern in ("native-runtime-*", "cpu.packed_gemm-*"):
        for file in folders.cache_dir().glob(pattern):
            shutil.copy(file, tmp_path / "cache")
    monkeypatch.setenv("TVMOPS_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


@every_framework
@pytest.mark.parametrize("kind", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("#error its headers are missing", "its headers are missing"),
        ("int crash = (__builtin_abort(), 0);", "the worker died"),
    ],
    ids=["unbuildable", "crashing"],
)
def test_the_patch_stands_down_and_the_functions_keep_their_kernels(
    cache_without_hooks, tmp_path, name, kind, source, cause
):
    if not frontends.load(name).benchmarking.reaches(device.find(kind, 0)):
        pytest.skip("it does not reach the GPU")
    (tmp_path / "hook.cc").write_text(source)
    spoil = (
        "import pathlib; framework.hook.recipe = lambda: "
        f"tvmops.runtime.native_runtime.Library('hook', [pathlib.Path('{tmp_path}/hook.cc')])"
    )
    output, errors = run_script(PROGRAM.format(name, kind, spoil))
    assert output.split("\n") == ["0 0", "2 0", ""]
    assert errors.count(f"RuntimeWarning: tvmops cannot patch {name}") == 1
    assert cause in errors
    assert not list(cache_without_hooks.glob("hook-*"))


@pytest.mark.parametrize("compiler", ["no-such-compiler", "it's"])
def test_without_a_compiler_a_patched_call_warns_once_and_works(tmp_path, compiler):
    pytest.importorskip("torch")
    script = """
        import torch, tvmops
        with tvmops.patch():
            assert [(torch.ones(2) @ torch.ones(2)).item() for _ in range(3)] == [2] * 3
    """
    _, errors = run_script(script, CXX=compiler, TVMOPS_CACHE_DIR=str(tmp_path))
    assert errors.count("RuntimeWarning: tvmops cannot patch torch") == 1


@every_framework
def test_threads_that_make_their_first_call_at_once_build_nothing(name):
    front = Front(name)
    log_a_dot(a := front.array(np.ones((16, 16))), a)
    tvmops.dot(a, a)
    script = f"""
        import threading, tvmops
        from tests.support import Front, calls
        a, gate = Front("{name}").array([[1.0] * 16] * 16), threading.Barrier(6)

        def call():
            gate.wait()
            with tvmops.patch():
                tvmops.dot(a, a)

        threads = [threading.Thread(target=call) for _ in range(6)]
        [thread.start() for thread in threads]
        [thread.join() for thread in threads]
        hook = tvmops.frontends.load("{name}").hook
        print(calls("tuned") + calls("fallback"), bool(hook.functions))
    """
    output, errors = run_script(script, CXX="no-such-compiler")
    assert (output, "tvmops" in errors) == ("6 True\n", False)


def test_a_worker_needs_no_memfd(monkeypatch):
    monkeypatch.delattr("os.memfd_create", raising=False)
    worker = Worker()
    try:
        assert worker.call(abs, -1) == 1
    finally:
        worker.close()


@pytest.mark.parametrize(
    ("driver_version", "cause"),
    [(12040, r"driver 580 or later, .* CUDA 12\.4"), (13000, "any framework .* for CUDA 13")],
    ids=["old driver", "framework for CUDA 12"],
)
def test_a_gpu_without_cuda_13_warns_once_and_doctor_names_it(monkeypatch, driver_version, cause):
    def get_version(version):
        version._obj.value = driver_version
        return 0

    def load(name, *arguments, own=ctypes.CDLL, **options):
        if "libcudart" in name:
            raise OSError("no such file")
        driver = types.SimpleNamespace(cuDriverGetVersion=get_version)
        return driver if name == "libcuda.so.1" else own(name, *arguments, **options)

    gpu, workload = device.nominal_gpu(89), parse_workload("add 7 7 float16")
    monkeypatch.setattr(device, "gpus", lambda: (gpu,))
    monkeypatch.setattr(ctypes, "CDLL", load)
    monkeypatch.setattr(toolchain, "load_cuda_runtime", toolchain.load_cuda_runtime.__wrapped__)
    monkeypatch.setattr(frontends, "installed", list)
    won = make_comparison("torch", Settings(), waited=2)
    log.append(log.path_for(gpu), [make_record(workload, gpu, [won])])
    table.start()
    router = Router(gpu, Caller("torch", Settings()), modes.AUTO)
    call = Lowered([[KernelCall(workload, {})]])
    with pytest.warns(RuntimeWarning, match=f"falls back: .*{cause}") as warned:
        assert router.route(call, False) is router.route(call, False)  # a shared, empty route
    assert len(warned) == 1
    assert re.search(f"FAILED  CUDA driver and runtime: .*{cause}", run("doctor", status=1))


@pytest.mark.parametrize(
    ("variable", "value", "warnings"),
    [
        ("CXX", "it's", 1),
        ("CXX", " ", 0),
        ("TVMOPS_LOG_DIR", "~nobody9/x", 1),
        ("TVMOPS_CACHE_DIR", "~nobody9/x", 1),
    ],
)
def test_a_mistyped_variable_costs_at_most_one_warning(
    cache_without_hooks, variable, value, warnings
):
    log_a_call(tvmops.copy, (np.ones(9, "float16"),), {})
    script = """
        import numpy as np, tvmops
        print([float(tvmops.copy(np.ones(9, "float16")).sum()) for _ in range(2)], tvmops.stats())
    """
    output, errors = run_script(script, **{variable: value})
    assert output.startswith("[9.0, 9.0]")
    assert f"'fallback': {2 * warnings}" in output
    assert errors.count("RuntimeWarning: tvmops") == warnings


def test_a_cache_that_needs_a_missing_library_is_rebuilt(cache_without_hooks, tmp_path):
    (tmp_path / "empty.cc").touch()
    absent, foreign = tmp_path / "libabsent.so", tmp_path / "foreign.so"
    toolchain.run_compiler(absent, [f"{tmp_path}/empty.cc"])
    toolchain.run_compiler(foreign, [f"{tmp_path}/empty.cc", "-Wl,--no-as-needed", str(absent)])
    absent.unlink()
    for path in list(cache_without_hooks.iterdir()):
        cache.publish(path, "0" * 16, lambda draft: shutil.copy(foreign, draft))
    script = """
        import numpy as np, tvmops
        print(tvmops.dot(*[np.ones((16, 16), "float32")] * 2).max())
    """
    log_a_dot(*[np.ones((16, 16), np.float32)] * 2)
    output, errors = run_script(script, CXX="none")
    assert (output, "libabsent.so" in errors, "C++ compiler" in errors) == ("16.0\n", True, True)
    assert run_script(script, TVMOPS_MODE="tuned")[0] == "16.0\n"
    assert run_script(script, TVMOPS_MODE="tuned", CXX="none") == ("16.0\n", "")
