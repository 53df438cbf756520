"""`tvmops run`, as a user types it."""

import os
import re
import shlex
import signal
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

from tests.support import slow
from tvmops import device, frontends
from tvmops.logs import parsing
from tvmops.worker import child_environment

MANUAL = Path(__file__).parents[2] / "docs" / "programs.md"


@pytest.fixture(autouse=True)
def in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def tvmops(command, status=0, **environment):
    done = subprocess.run(
        [sys.executable, "-P", "-m", "tvmops", *shlex.split(command)],
        env=child_environment() | environment,
        capture_output=True,
        text=True,
        timeout=240,
        check=False,
    )
    assert done.returncode == status, done.stderr
    return done


def write(source, name="script.py"):
    Path(name).write_text(textwrap.dedent(source))


def recorded(name="shapes.txt"):
    return {str(each): calls for each, calls in parsing.read_workloads(Path(name)).items()}


@pytest.mark.parametrize("framework", [*slow("torch"), "mxnet"])
def test_the_manuals_example_is_recorded_tuned_and_run(framework):
    if framework not in frontends.installed():
        pytest.skip("it is not installed")
    if framework == "torch" and device.gpus():
        pytest.skip("the tuner's own tests cover GPUs")
    examples = re.findall(r"```python\n(.*?)```", MANUAL.read_text(), re.DOTALL)
    write(next(each for each in examples if each.startswith(f"import {framework}")))
    first = tvmops("run --record shapes.txt script.py")
    assert recorded() == {
        "layernorm 4096x1024 float32": 20,
        "dense 4096x1024 64x1024 float32 bias": 20,
        "softmax 4096x64 float32": 20,
    }
    assert "0 of 60 calls ran tuned" in first.stderr
    assert re.search(r"softmax 4096x64 float32 +this workload is not tuned .* 20\n", first.stderr)

    threads, command = re.search(r"Next: OMP_NUM_THREADS=(\d+) tvmops (.*)", first.stderr).groups()
    tvmops(f"{command} --budget 12s", OMP_NUM_THREADS=threads)
    last = tvmops("run script.py")
    assert last.stderr.count("is not tuned") < first.stderr.count("is not tuned") == 3
    forced = tvmops("run script.py", TVMOPS_MODE="tuned")
    assert "60 of 60 calls ran tuned" in forced.stderr
    assert first.stdout == last.stdout == forced.stdout


@pytest.mark.parametrize("start", ["script.py", "-m script"])
def test_the_script_keeps_its_arguments_its_place_and_its_status(start):
    write("""
        import os, sys
        print(__name__, sys.argv[1:], os.path.samefile(sys.path[0], "."), "torch" in sys.modules)
        sys.exit(7)
    """)
    write("raise ImportError", "rich.py")
    done = tvmops(f"run {start} --help -m 'a b' -- --record", status=7)
    assert done.stdout == "__main__ ['--help', '-m', 'a b', '--', '--record'] True False\n"
    assert done.stderr == "tvmops: 0 of 0 calls ran tuned kernels.\n"


def test_a_failure_keeps_its_traceback_its_signal_and_the_last_recording():
    write("1 / 0")
    write("dot 2x2 2x2 float32", "shapes.txt")
    errors = tvmops("run --record shapes.txt script.py", status=1).stderr
    assert errors.count('File "') == 1
    assert "shapes.txt was not written" in errors
    assert recorded() == {"dot 2x2 2x2 float32": 1}
    write("import os, signal; os.kill(os.getpid(), signal.SIGTERM)")
    tvmops("run script.py", status=-signal.SIGTERM, TMPDIR=os.getcwd())


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("run missing.py", "missing.py: No such file"),
        ("run --record no/folder.txt script.py", "not a writable folder"),
        ("run --record script.py script.py", "replaces only a workload file"),
        ("run", "Missing argument"),
    ],
)
def test_wrong_usage_runs_nothing(command, cause):
    write("print('ran')")
    done = tvmops(command, status=2)
    assert cause in done.stderr
    assert (done.stdout, Path("script.py").read_text()) == ("", "print('ran')")


def test_mxnets_old_operator_needs_no_import():
    if "mxnet" not in frontends.installed():
        pytest.skip("it is not installed")
    write("from mxnet import nd; a = nd.ones(2); print(nd.contrib.tvm_dot(a, a).asscalar())")
    done = tvmops("run script.py")
    assert done.stdout == "2.0\n"
    assert "0 of 1 calls ran tuned" in done.stderr


def test_the_users_own_sitecustomize_still_runs(tmp_path):
    (tmp_path / "own").mkdir()
    write("NAME = 'own'", "own/sitecustomize.py")
    write("import sitecustomize; print(sitecustomize.NAME)")
    path = os.pathsep.join([str(tmp_path / "own"), child_environment()["PYTHONPATH"]])
    assert tvmops("run script.py", PYTHONPATH=path).stdout == "own\n"


def test_recording_counts_backward_passes_and_children_but_no_hopeless_call():
    pytest.importorskip("torch")
    write("""
        import multiprocessing, os, torch

        def work():
            torch.ones(3, 3).softmax(1)

        if __name__ == "__main__":
            for method in ("fork", "spawn"):
                (child := multiprocessing.get_context(method).Process(target=work)).start()
                child.join()
            work()
            os.chdir("/")
            net = torch.nn.Sequential(torch.nn.Linear(4, 6), torch.nn.LayerNorm(6))
            for _ in range(2):
                net(torch.ones(5, 4)).sum().backward()
            a = torch.ones(8, 8)
            a.double() @ a.double(), a[::2, ::2] @ a[:4]
    """)
    errors = tvmops("run --record shapes.txt script.py").stderr
    assert recorded() == {
        "softmax 3x3 float32": 3,
        "dense 5x4 6x4 float32 bias": 2,
        "dot 5x6 5x4 float32 transpose_a": 2,
        "sum 5x6 float32 axis=0": 2,
        "layernorm 5x6 float32": 2,
        "layernorm 5x6 float32 backward": 2,
    }
    assert "there are no kernels for float64" in errors
    assert "the kernel needs arrays whose rows" in errors


@pytest.mark.parametrize("framework", ["mxnet", "torch"])
def test_what_a_program_compiles_is_recorded_as_fusions_and_then_fused(framework):
    if framework not in frontends.installed():
        pytest.skip("it is not installed")
    scripts = {
        "mxnet": """
            import mxnet as mx
            net, x = mx.gluon.nn.Dense(32, "relu"), mx.nd.ones((6, 16))
            net.initialize(mx.init.Constant(0.5))
            net.hybridize()
            print(net(x if mx.__version__ < "2" else x.as_np_ndarray()).asnumpy().sum())
        """,
        "torch": """
            import torch
            layer = torch.compile(lambda *arrays: torch.nn.functional.linear(*arrays).relu())
            print(layer(torch.ones(6, 16), torch.full([32, 16], 0.5), torch.zeros(32)).sum().item())
        """,
    }
    write(scripts[framework])
    fused = "dense 6x16 32x16 float32 bias epilogue=relu(y)"
    assert tvmops("run --record shapes.txt script.py").stdout == "1536.0\n"
    assert fused in recorded()
    done = tvmops("run script.py", TVMOPS_MODE="tuned")
    assert done.stdout == "1536.0\n"
    assert fused in done.stderr
    assert "1 of 1 " in done.stderr
