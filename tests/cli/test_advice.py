"""A command that a message suggests works as printed, and changes the outcome."""

import re
import sys

import numpy as np
import pytest

import tvmops
from tests.cli.test_commands import ON_CPU, run
from tests.custom.conftest import forgetting_operators  # noqa: F401
from tests.custom.manual import EXAMPLE, forget
from tests.support import log_a_dot
from tvmops import device

A = np.ones((16, 16), np.float32)
MEASURED = "the kernel( took|.s error)"


@pytest.fixture
def follow(monkeypatch, four_trials):
    def follow(message):
        threads, command = re.search(
            r"(?:OMP_NUM_THREADS=(\d+) )?tvmops (tune .*)", message
        ).groups()
        with monkeypatch.context() as shell:
            if threads:
                shell.setenv("OMP_NUM_THREADS", threads)
            run(command)

    return follow


@pytest.fixture
def in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    (tmp_path / "sub").mkdir()


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        (None, "is not tuned"),
        ({"revision": 0}, "is stale"),
        ({"comparisons": ()}, "no time is on record"),
    ],
)
def test_that_of_explain(follow, changes, cause):
    if changes:
        log_a_dot(A, A, changes=changes)
    reason = tvmops.explain(tvmops.dot, A, A).reason
    assert cause in reason
    assert reason.endswith("--refresh --target llvm") == bool(changes)
    follow(reason)
    assert re.search(MEASURED, tvmops.explain(tvmops.dot, A, A).reason)


def test_tuning_is_not_suggested_for_an_array_with_gaps():
    reason = tvmops.explain(tvmops.dot, A[::2, ::2], A[:8]).reason
    assert reason == "the kernel needs contiguous arrays"


@pytest.mark.parametrize("name", ["sub/select.py", "my.ops.py"])
def test_a_users_operator_is_imported_from_a_file_of_any_name(
    in_a_new_folder, tmp_path, follow, name
):
    (tmp_path / name).write_text(EXAMPLE)
    question = f"explain rmsnorm 8x64 64 float32 --import {name} {ON_CPU}"
    said = run(question)
    forget("rmsnorm")
    follow(said)
    assert re.search(MEASURED, run(question))


@pytest.mark.parametrize("flaw", [{"changes": {"revision": 0}}, {"waited": 2, "version": "1.0"}])
def test_that_of_logs_check(follow, monkeypatch, flaw):
    monkeypatch.setattr("tvmops.frontends.installed", lambda: ["numpy"])
    log_a_dot(A, A, **flaw)
    follow(run("logs check"))
    assert "tvmops tune" not in run("logs check")


def test_no_message_says_to_install_what_is_installed():
    log_a_dot(A, A, changes={"comparisons": ()})
    output = run("logs")
    assert "no framework was timed" in output
    assert "nstall" not in output


def test_that_for_an_absent_gpu():
    if any(gpu.arch == "sm_75" for gpu in device.gpus()):
        pytest.skip("this machine has one")
    wanted = "tune 'add 9 9 float16' --target cuda -arch=sm_75"
    option = re.search("`tvmops tune (.*?)`", run(wanted, status=1))[1]
    assert "cuda.elementwise" in run(f"{wanted} {option}")
