"""Switching the frameworks' hooks on, and off again."""

import functools
import threading
import warnings
from typing import Self

from tvmops import frontends
from tvmops.runtime import table

_FRAMEWORKS = ("mxnet", "torch")

_lock = threading.RLock()
_patches: set["Patch"] = set()
_imported: list[str] = []


class Patch:
    """The frameworks stay patched until every patch is undone."""

    def __init__(self) -> None:
        _watch_imports()
        with _lock:
            if not _patches:
                for name in _imported:
                    _install(name)
            _patches.add(self)
            table.set_patched(True)

    def undo(self) -> None:
        with _lock:
            _patches.discard(self)
            table.set_patched(bool(_patches))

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
        if hook := frontends.load(name).hook:
            hook.install()
    except (AttributeError, ImportError) as error:  # which must not break the program's import
        message = f"tvmops cannot patch this version of {name}: {error}"
        warnings.warn(message, RuntimeWarning, stacklevel=2)
