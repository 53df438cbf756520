"""Building and teaching torch_recall.cc. Without it, every call goes through Python."""

from __future__ import annotations

import ctypes
import functools
import importlib.util
import logging
import sysconfig
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch.autograd import forward_ad

from tvmops.errors import TvmopsError
from tvmops.frameworks import torch_precision
from tvmops.frameworks.framework import Array, Arrays, Runner
from tvmops.runtime import cache, dispatch, glue, modes
from tvmops.runtime.tallies import Tally

if TYPE_CHECKING:
    from tvmops.runtime.launch import Launch
    from tvmops.runtime.plan import Route

_SOURCE = Path(__file__).with_suffix(".cc")


class Lesson(NamedTuple):
    """What served a call: a fallback, or else a kernel."""

    tally: Tally
    fallback: Runner | None
    #: Whether it holds only for the present threads and precision, and outside a graph's capture.
    is_conditional: bool = False
    read_precision: Callable[[], object] | None = None
    launch: Launch | None = None
    function: int = 0
    description: int = 0
    addresses: Sequence[int] = ()
    extra_bytes: Sequence[int] = ()
    result: Array = None


def lesson_of(
    route: Route | Tally, fallback: Runner, arrays: Arrays, result: Array
) -> Lesson | None:
    """None if a kernel did not run alone, or if the route hung on what a key does not hold."""
    if forward_ad._current_level >= 0:
        return None
    if isinstance(route, Tally):
        return Lesson(route, fallback)
    read_precision = torch_precision.reader(route.call)
    if route.choice.candidate is None:
        return Lesson(route.tally, fallback, not route.is_certain, read_precision)
    launch = route.launch
    if not (launch and launch.has_work) or torch._C._is_any_autocast_enabled():
        return None
    function = ctypes.cast(launch.glue.tvmops_launch, ctypes.c_void_p).value
    assert function
    assert launch.pointer.value
    memory = [each.data_ptr() for each in arrays], [each.nbytes for each in launch.extras]
    kernel = launch, function, launch.pointer.value, *memory, result
    return Lesson(route.tally, None, True, read_precision, *kernel)


@functools.cache
def module() -> Any:
    """None, after one warning, if it cannot be built."""
    try:
        spec = importlib.util.spec_from_file_location(_SOURCE.stem, build().path)
        assert spec
        assert spec.loader
        native = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(native)
    except (ImportError, TvmopsError) as error:
        cause = next((line for line in str(error).splitlines() if "error" in line), error)
        warnings.warn(f"tvmops takes longer over each call: {cause}", RuntimeWarning, stacklevel=2)
        return None
    stream_functions = "_cuda_getCurrentRawStream", "_cuda_isCurrentStreamCapturing"
    native.start(modes.thread, *(getattr(torch._C, name, None) for name in stream_functions))
    dispatch.also_forgetting.append(native.forget)
    return native


def build() -> cache.Binary:
    source_hash, folder = cache.digest_files([_SOURCE]), Path(torch.__file__).parent
    versions = torch.__version__, torch.version.git_version, sysconfig.get_config_var("SOABI")
    path = cache.path_for(_SOURCE.stem, (source_hash, versions))
    options = [
        *("-std=c++20", "-O2", "-fvisibility=hidden"),
        f"-D_GLIBCXX_USE_CXX11_ABI={int(torch.compiled_with_cxx11_abi())}",
        *(f"-I{each}" for each in (folder / "include", sysconfig.get_path("include"))),
        *(f"-L{folder / 'lib'}", "-ltorch_python", "-ltorch_cpu", "-lc10"),
    ]

    def compile_source(output: Path) -> None:
        logging.getLogger("tvmops").warning("tvmops: building its link to PyTorch, once")
        glue.run_compiler(output, [str(_SOURCE)], options)

    return cache.find(path) or cache.publish(path, source_hash, compile_source)
