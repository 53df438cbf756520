"""The native libraries that a calling process loads: TVM's runtime, and our glue in native/.

Neither `tvm` nor `tvm_ffi` is imported. The first takes seconds, and the second imports PyTorch.
"""

import ctypes
import functools
import importlib.metadata
import importlib.util
import os
import platform
import shlex
import shutil
import subprocess
from pathlib import Path

from tvmops.errors import TvmopsError
from tvmops.runtime import cache

_SOURCES = Path(__file__).parent / "native"


@functools.cache
def tvm_version() -> str:
    return importlib.metadata.version("apache-tvm")


def include_dir() -> Path:
    return _folder_of("tvm_ffi") / "include"


def run_compiler(output: Path, inputs: list[str], options: list[str] | None = None) -> None:
    """Make a shared library with the C++ compiler."""
    compiler = shlex.split(os.environ.get("CXX") or "c++")
    if not shutil.which(compiler[0]):
        raise TvmopsError(f"building kernels needs a C++ compiler, and {compiler[0]} was not found")
    command = [*compiler, "-shared", "-fPIC", "-o", str(output), *inputs, *(options or [])]
    done = subprocess.run(command, capture_output=True, text=True, errors="replace", check=False)
    if done.returncode:
        raise TvmopsError(f"{shlex.join(command)} failed: {done.stderr.strip()}")


def build() -> cache.Binary:
    source_hash = cache.digest_files(_SOURCES.iterdir())
    path = cache.path_for("glue", (source_hash, tvm_version(), platform.machine()))
    sources = [str(source) for source in _SOURCES.glob("*.cc")]
    options = ["-std=c++17", "-O2", "-fopenmp", f"-I{include_dir()}", "-ldl"]
    return cache.find(path) or cache.publish(
        path, source_hash, lambda output: run_compiler(output, sources, options)
    )


@functools.cache
def library() -> ctypes.CDLL:
    _open(_folder_of("tvm_ffi") / "lib" / "libtvm_ffi.so")
    _open(_folder_of("tvm") / "lib" / "libtvm_runtime.so")
    glue = _open(build().path)
    glue.tvmops_launch.argtypes = [ctypes.c_void_p] * 3
    for function in (glue.tvmops_load, glue.tvmops_launch, glue.tvmops_mxnet_push):
        function.restype = ctypes.c_char_p
    return glue


@functools.cache
def load_cuda_runtime() -> None:
    """TVM's CUDA library needs libcudart but does not find the one that pip installs."""
    library()
    try:
        ctypes.CDLL("libcudart.so.13")  # at once, if the framework has loaded it
    except OSError:
        try:
            from cuda import pathfinder

            pathfinder.load_nvidia_dynamic_lib("cudart")
        except (ImportError, RuntimeError) as error:
            raise TvmopsError(f"CUDA kernels need tvmops's [cuda] extra ({error})") from error
    _open(_folder_of("tvm") / "lib" / "libtvm_runtime_cuda.so")


def _open(path: Path) -> ctypes.CDLL:
    try:
        return ctypes.CDLL(str(path), ctypes.RTLD_GLOBAL)
    except OSError as error:
        raise TvmopsError(f"cannot load {path.name}: {error}") from error


def _folder_of(package: str) -> Path:
    spec = importlib.util.find_spec(package)
    if not (spec and spec.origin):
        raise TvmopsError(f"the package {package} is not installed")
    return Path(spec.origin).parent
