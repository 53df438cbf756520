"""The C++ in native/, and the frameworks' libraries that are built against it."""

import ctypes
import functools
import platform
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from tvmops.compiler import cache, toolchain

_SOURCES = Path(__file__).parent / "native"
_building = threading.RLock()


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
        recipe = self._source_hash, self.versions, toolchain.tvm_version(), platform.machine()
        return cache.path_for(self.name, recipe)

    def find(self) -> cache.Binary | None:
        return cache.find(self._path)

    def build(
        self, check: Callable[[Path], object] = lambda draft: None, anew: bool = False
    ) -> cache.Binary:
        """It enters the cache only if `check` does not raise."""

        def write(draft: Path) -> None:
            # As one unit, so that a framework's headers are read once.
            *others, last = map(str, self.sources)
            inputs = [word for each in others for word in ("-include", each)]
            options = ["-std=c++17", "-O2", f"-I{_SOURCES}", *self.options]
            toolchain.run_compiler(draft, [*inputs, last], options)
            check(draft)

        with _building:
            return (not anew and self.find()) or cache.publish(self._path, self._source_hash, write)


def build(anew: bool = False) -> cache.Binary:
    options = ["-fopenmp", f"-I{toolchain.include_dir()}", "-ldl"]
    return Library("native-runtime", sorted(_SOURCES.glob("*.cc")), options).build(anew=anew)


@functools.cache
def library() -> ctypes.CDLL:
    toolchain.load_tvm_runtime()
    loaded = cache.loaded(toolchain.load, build().path, lambda: build(anew=True).path)
    loaded.tvmops_launch.argtypes = [ctypes.c_void_p] * 3
    for function in (loaded.tvmops_load, loaded.tvmops_launch):
        function.restype = ctypes.c_char_p
    return loaded
