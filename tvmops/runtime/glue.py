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
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from tvmops import device
from tvmops.errors import TvmopsError
from tvmops.runtime import cache

_SOURCES = Path(__file__).parent / "native"

_building = threading.RLock()


@functools.cache
def tvm_version() -> str:
    return importlib.metadata.version("apache-tvm")


def include_dir() -> Path:
    return _folder_of("tvm_ffi") / "include"


def run_compiler(output: Path, inputs: list[str], options: list[str] | None = None) -> None:
    """Make a shared library with the C++ compiler."""
    try:
        compiler = shlex.split(os.environ.get("CXX", "")) or ["c++"]
    except ValueError as error:
        raise TvmopsError(f"cannot read the command in CXX: {error}") from None
    if not shutil.which(compiler[0]):
        raise TvmopsError(f"building kernels needs a C++ compiler, and {compiler[0]} was not found")
    command = [*compiler, "-shared", "-fPIC", "-o", str(output), *inputs, *(options or [])]
    done = subprocess.run(command, capture_output=True, text=True, errors="replace", check=False)
    if done.returncode:
        raise TvmopsError(f"{shlex.join(command)} failed: {done.stderr.strip()}")


@dataclass(frozen=True)
class Library:
    """One that is compiled into the cache, against the headers in native/."""

    name: str
    sources: Sequence[Path]
    options: Sequence[str] = ()
    versions: object = None  # of whatever else it is built against

    @functools.cached_property
    def _source_hash(self) -> str:
        folders = {_SOURCES, *(source.parent for source in self.sources)}
        return cache.digest_files(file for each in folders for file in each.glob("*.[ch]*"))

    @property
    def _path(self) -> Path:
        recipe = self._source_hash, self.versions, tvm_version(), platform.machine()
        return cache.path_for(self.name, recipe)

    def find(self) -> cache.Binary | None:
        return cache.find(self._path)

    def build(self, check: Callable[[Path], object] = lambda draft: None) -> cache.Binary:
        """It enters the cache only if `check` does not raise."""

        def write(draft: Path) -> None:
            # As one unit, so that a framework's headers are read once.
            *others, last = map(str, self.sources)
            inputs = [word for each in others for word in ("-include", each)]
            options = ["-std=c++17", "-O2", f"-I{_SOURCES}", *self.options]
            run_compiler(draft, [*inputs, last], options)
            check(draft)

        with _building:
            return self.find() or cache.publish(self._path, self._source_hash, write)


def build() -> cache.Binary:
    options = ["-fopenmp", f"-I{include_dir()}", "-ldl"]
    return Library("glue", sorted(_SOURCES.glob("*.cc")), options).build()


@functools.cache
def library() -> ctypes.CDLL:
    _open(_folder_of("tvm_ffi") / "lib" / "libtvm_ffi.so")
    _open(_folder_of("tvm") / "lib" / "libtvm_runtime.so")
    glue = _open(build().path)
    glue.tvmops_launch.argtypes = [ctypes.c_void_p] * 3
    for function in (glue.tvmops_load, glue.tvmops_launch):
        function.restype = ctypes.c_char_p
    return glue


@functools.cache
def load_cuda_runtime() -> None:
    """TVM's CUDA library needs libcudart but does not find the one that pip installs."""
    library()
    device.require_recent_driver()
    try:
        ctypes.CDLL("libcudart.so.13")  # at once, if the framework has loaded it
    except OSError:
        try:
            from cuda import pathfinder

            pathfinder.load_nvidia_dynamic_lib("cudart")
            ctypes.CDLL("libcudart.so.13")  # a framework for CUDA 12 brings another
        except (ImportError, OSError, RuntimeError) as error:
            needs = "tvmops's [cuda] extra, and any framework beside it must be for CUDA 13"
            raise TvmopsError(f"CUDA kernels need {needs} ({error})") from error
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
