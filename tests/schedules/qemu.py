"""Runs a NEON kernel under qemu-user. These functions import TVM, so only workers call them."""

import ctypes
import dataclasses
import struct
import subprocess
import tempfile
from pathlib import Path

from tvmops import device
from tvmops.compiler import codegen
from tvmops.runtime.launch import _described
from tvmops.tuning.kernel_harness import KernelHarness

COMPILER, EMULATOR = "aarch64-linux-gnu-gcc", "qemu-aarch64"
NEON = dataclasses.replace(device.cpu(), arch="neon")


def verify(candidate, workload):
    with tempfile.TemporaryDirectory() as folder:
        launch = _Launch(candidate, workload.problem, _link(candidate, Path(folder)))
        return KernelHarness(workload, device.cpu()).verify(launch)


def _link(candidate, folder):
    codegen.start()
    from tvm_ffi import libinfo

    kernel, program = folder / "kernel.o", folder / "program"
    codegen._compile(candidate.prim_func(), candidate).write_to_file(str(kernel))
    includes = [f"-I{each}" for each in libinfo.include_paths()]
    driver = Path(__file__).with_name("qemu_driver.c")
    subprocess.run(
        [COMPILER, "-static", *includes, driver, kernel, "-lm", "-o", program], check=True
    )
    return program


class _Launch:
    def __init__(self, candidate, problem, program):
        self._problem, self._program = problem, program
        self.workspaces = candidate.family.workspaces(candidate.config, candidate.variant, problem)

    def __call__(self, addresses, stream):
        problem = self._problem
        tensors = list(zip((*problem.arguments, *self.workspaces), addresses, strict=True))
        message = _words(len(tensors))
        for spec, address in tensors:
            own = _described(spec)
            message += _words(own.code, own.bits, own.rank, *own.shape[: own.rank], spec.nbytes)
            message += ctypes.string_at(address, spec.nbytes)
        message += struct.pack(f"q{len(problem.scalars)}d", len(problem.scalars), *problem.scalars)
        message += _words(len(problem.integers), *problem.integers)
        command = [EMULATOR, self._program]
        answer = subprocess.run(command, input=message, stdout=subprocess.PIPE, check=True).stdout
        for spec, address in tensors:
            ctypes.memmove(address, answer, spec.nbytes)
            answer = answer[spec.nbytes :]


def _words(*numbers):
    return struct.pack(f"{len(numbers)}q", *numbers)
