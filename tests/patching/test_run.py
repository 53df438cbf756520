"""`tvmops run`, as a user types it."""

import dataclasses
import os
import re
import shlex
import signal
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

from tests.custom.manual import EXAMPLE
from tests.support import start_python
from tvmops import device, frontends
from tvmops.logs import log, parsing
from tvmops.running import Run, forecast, summary
from tvmops.running.usage import Usage, with_each_pass_once
from tvmops.runtime.counters import Outcome
from tvmops.runtime.prediction import Times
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


def row(text, *cells):
    return re.search("^" + " +".join(cells), text, re.MULTILINE)


def test_the_manuals_mxnet_program_is_recorded_tuned_and_run():
    if "mxnet" not in frontends.installed():
        pytest.skip("it is not installed")
    write(re.search(r"```python\n(.*?)```", MANUAL.read_text(), re.DOTALL)[1])
    first = tvmops("run --record shapes.txt script.py")
    assert recorded() == {
        "layernorm 4096x1024 float32": 20,
        "dense 4096x1024 64x1024 float32 bias": 20,
        "softmax 4096x64 float32": 20,
    }
    assert "tvmops saved no time in this run of" in first.stderr
    assert re.search(r"that it covers took [.\d]+ m?s, or .*% of the run", first.stderr)
    assert row(
        first.stderr, "softmax 4096x64 float32", "fallback", "not tuned", "20", r"[.\d]+ m?s"
    )

    untuned = tvmops("run script.py", TVMOPS_MODE="tuned")
    assert untuned.stderr.count(" default kernel ") == 3
    assert "tvmops cannot tell what it saved" in untuned.stderr

    threads, command = re.search(r"Next: OMP_NUM_THREADS=(\d+) tvmops (.*)", first.stderr).groups()
    tvmops(f"{command} --budget 1s", OMP_NUM_THREADS=threads)
    last = tvmops("run script.py")
    assert last.stderr.count("  not tuned") < first.stderr.count("  not tuned") == 3
    assert first.stdout == last.stdout == untuned.stdout


#: NumPy has no fast float16 GEMM, so any kernel wins.
SLOW_IN_NUMPY = """
    import sys, numpy as np, tvmops
    for rows in range(int(sys.argv[1]), 128, 2):
        a, b = np.ones((rows, 256), "float16"), np.ones((256, 256), "float16")
        results = [tvmops.dot(a, b) for _ in range(2)]
    print(results[0].max())
    sys.exit(3)
"""


def test_one_command_tunes_a_range_of_lengths_and_new_ones_are_served():
    write(SLOW_IN_NUMPY)
    advised = tvmops("run script.py 96", status=3).stderr
    assert "It has no time for 32 call(s)" in advised
    command = re.search("To tune the rest, run: tvmops (.*)", advised)[1]
    assert command == "run --tune 2m script.py 96"

    first = tvmops(command.replace("2m", "2s"), status=3)
    assert first.stdout == "256.0\n"
    assert "Tuning 1 workload(s)" in first.stderr
    assert "next `tvmops run` should save about" in first.stderr
    (winner,) = (each for each in log.read_all() if each.kind == "winner")
    assert winner.workload == "dot 126x256 256x256 float16"

    second = tvmops("run script.py 97", status=3)
    assert second.stdout == "256.0\n"
    assert "tvmops saved about" in second.stderr
    assert row(second.stderr, "dot Nx256 256x256 float16", "tuned", "won on a similar shape", "32")
    assert "compiling" not in second.stderr
    assert "Nothing new is left to tune." in second.stderr


def test_an_operator_of_the_script_itself_is_tuned():
    write(f"{EXAMPLE}\nimport numpy\nx = numpy.ones((8, 64), 'f')\nprint(rmsnorm(x, x[0]).shape)")
    said = tvmops("run --record shapes.txt script.py").stderr
    assert "Next: tvmops run --tune 2m script.py" in said
    assert tvmops("run --tune 1s script.py").stdout == "(8, 64)\n"
    *_, winner = log.read(log.path_for(device.cpu())).records
    assert (winner.kind, winner.workload) == ("winner", "rmsnorm 8x64 64 float32")


def test_a_failure_to_tune_keeps_the_programs_status():
    write(SLOW_IN_NUMPY)
    done = tvmops("run --tune 1s script.py 126", status=3, TVMOPS_LOG_DIR="/dev/null/logs")
    assert "tvmops cannot tune this program: cannot write the log" in done.stderr


def test_the_programs_gpu_is_found_under_another_number(monkeypatch):
    old, new = device.nominal_gpu(80), dataclasses.replace(device.nominal_gpu(120), index=1)
    monkeypatch.setattr(device, "gpus", lambda: (old, new))
    assert forecast._as_numbered_here(device.nominal_gpu(120)).index == 1
    with pytest.raises(RuntimeError, match="cannot see"):
        forecast._as_numbered_here(device.nominal_gpu(90))


def test_the_saving_is_that_on_record_unless_the_calls_were_quicker():
    tuned, times = Outcome("dot", "tuned"), Times(kernel_us=1e6, framework_us=3e6)
    savings = [Usage(tuned, 10, measured, times).saved for measured in (0, 5, 10, 40)]
    assert savings == [20, 10, 20, 20]
    assert Usage(Outcome("dot", "fallback"), 10, 15, times).saved == 0
    assert Usage(Outcome("dot", "fallback"), 10, 15).saving(times) == 10


def test_the_summary_leads_with_time_and_lists_the_costliest_first(capfd):
    often = Usage(Outcome("add 9 9 float32", "fallback", "not tuned", can_be_tuned=True), 999, 0.1)
    costly = Usage(Outcome("copy 9 float32", "tuned", "won"), 10, 4, Times(4e5, 6e5))
    run = Run(0, "", 0, b"", False, b"", "", "")
    summary.report(run, [often, costly], seconds=8)
    saved, share, _, _, first, second, advice = capfd.readouterr().err.splitlines()
    assert saved == "tvmops saved about 2.0 s (20%) in this run of 8.0 s."
    assert share == "The operators that it covers took 4.1 s, or 51% of the run."
    assert (first.split()[0], second.split()[0]) == ("copy", "add")
    assert advice == "Tuning has little to gain: what is not tuned took only 100 ms."


def test_a_forward_pass_is_not_counted_again_with_its_backward_one():
    forward = Usage(Outcome("softmax 9 float32", "tuned"), 1, times=Times(1e6, 2e6))
    backward = Usage(Outcome("softmax 9 float32 backward", "tuned"), 1, times=Times(3e6, 7e6))
    assert [each.saved for each in with_each_pass_once([forward, backward])] == [1, 3]


def test_a_signal_reaches_the_program_and_ends_the_command_untuned():
    write("import time; print('ready', flush=True); time.sleep(600)")
    process = start_python("-P", "-m", "tvmops", "run", "--tune", "1h", "script.py")
    assert process.stdout.readline() == "ready\n"
    process.terminate()
    _, errors = process.communicate(timeout=240)
    assert process.returncode == -signal.SIGTERM
    assert errors == "tvmops tunes nothing, because the program was stopped.\n"


def test_a_frequent_shape_is_recorded_after_many_rare_ones():
    write("""
        import numpy as np, tvmops
        for size in [*range(2, 12_002), *[1] * 1000]:
            tvmops.copy(np.ones(size, "float32"))
    """)
    assert "Recorded 12,001 workload(s)" in tvmops("run --record shapes.txt script.py").stderr
    assert Path("shapes.txt").read_text().splitlines()[1] == "copy 1 float32 calls=1000"


@pytest.mark.parametrize("start", ["script.py", "-m script", "--tune 1h script.py"])
def test_the_script_keeps_its_arguments_its_place_and_its_status(start):
    write("""
        import os, sys
        print(__name__, sys.argv[1:], os.path.samefile(sys.path[0], "."), "torch" in sys.modules)
        sys.exit(7)
    """)
    write("raise ImportError", "rich.py")
    done = tvmops(f"run {start} --help -m 'a b' -- --record", status=7)
    assert done.stdout == "__main__ ['--help', '-m', 'a b', '--', '--record'] True False\n"
    assert re.fullmatch("tvmops has nothing to gain here: .*\n", done.stderr)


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
        ("run --tune script.py script.py", "not a duration"),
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
    assert row(done.stderr, "dot .*", "fallback", "not tuned", "1")


def test_an_unedited_program_imports_mxnet_under_a_numpy_without_bool(tmp_path):
    if "mxnet" not in frontends.installed():
        pytest.skip("it is not installed")
    (tmp_path / "own").mkdir()
    write("import numpy; numpy.__dict__.pop('bool', None)", "own/sitecustomize.py")
    write("import numpy; print('bool' in vars(numpy))")
    path = os.pathsep.join([str(tmp_path / "own"), child_environment()["PYTHONPATH"]])
    assert tvmops("run script.py", PYTHONPATH=path).stdout == "True\n"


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
            torch.set_num_threads(1)  # as a data loader does; a forked child has no more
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
    assert "the kernel needs arrays" in errors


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
            results = [net(x if mx.__version__ < "2" else x.as_np_ndarray()) for _ in range(3)]
            print(results[0].asnumpy().sum())
        """,
        "torch": """
            import torch
            layer = torch.compile(lambda *arrays: torch.nn.functional.linear(*arrays).relu())
            arrays = torch.ones(6, 16), torch.full([32, 16], 0.5), torch.zeros(32)
            print([layer(*arrays) for _ in range(3)][0].sum().item())
        """,
    }
    write(scripts[framework])
    fused = "dense 6x16 32x16 float32 bias epilogue=relu(y)"
    assert tvmops("run --record shapes.txt script.py").stdout == "1536.0\n"
    assert recorded()[fused] == 3
    done = tvmops("run script.py", TVMOPS_MODE="tuned")
    assert done.stdout == "1536.0\n"
    assert row(done.stderr, re.escape(fused), "default kernel")
    assert "fallback" not in done.stderr
