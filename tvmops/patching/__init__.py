"""Putting the dispatcher in the place of the frameworks' own functions, and taking it out again."""

import contextlib
import functools
import importlib
import threading
import warnings
from typing import Self

_FRAMEWORKS = ("mxnet", "torch")

_lock = threading.RLock()
_patches: set["Patch"] = set()
_imported: list[str] = []
_undoing = contextlib.ExitStack()


class Patch:
    """The frameworks stay patched until every patch is undone."""

    def __init__(self) -> None:
        _watch_imports()
        with _lock:
            if not _patches:
                for name in _imported:
                    _install(name)
            _patches.add(self)

    def undo(self) -> None:
        with _lock:
            _patches.discard(self)
            if not _patches:
                _undoing.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.undo()


@functools.cache
def _watch_imports() -> None:
    """A script may set a framework's variables before importing it, so we must not be first."""
    import wrapt

    for name in _FRAMEWORKS:
        wrapt.register_post_import_hook(lambda module: _notice(module.__name__), name)


def _notice(name: str) -> None:
    with _lock:
        _imported.append(name)
        if _patches:
            _install(name)


def _install(name: str) -> None:
    try:
        importlib.import_module(f"{__name__}.{name}_functions").install(_undoing)
    except (AttributeError, ImportError) as error:  # which must not break the program's import
        message = f"tvmops cannot patch this version of {name}: {error}"
        warnings.warn(message, RuntimeWarning, stacklevel=2)
