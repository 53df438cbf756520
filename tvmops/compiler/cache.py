"""Binaries on disk, named by a hash of what built them.

Loading a truncated library kills the process, so each file ends with a checksum, which the dynamic
loader ignores.
"""

import contextlib
import hashlib
import tempfile
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from tvmops import folders
from tvmops.errors import TvmopsError

Loaded = TypeVar("Loaded")

_DIGEST_LENGTH = 16
_LEAST_ROOM = 4 << 20  # bytes, which any one build fits in

_rebuilt: set[Path] = set()


@dataclass(frozen=True)
class Binary:
    path: Path
    source_hash: str


def digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:_DIGEST_LENGTH]


def digest_files(files: Iterable[Path]) -> str:
    return digest(b"".join(file.read_bytes() for file in sorted(files)))


def path_for(name: str, recipe: object) -> Path:
    return folders.cache_dir() / f"{name}-{digest(repr(recipe).encode())}.so"


def find(path: Path) -> Binary | None:
    try:
        content = path.read_bytes()
    except OSError:
        return None
    body, checksum = content[:-_DIGEST_LENGTH], content[-_DIGEST_LENGTH:]
    if digest(body).encode() != checksum:
        return None
    return Binary(path, body[-_DIGEST_LENGTH:].decode())


def content_of(path: Path) -> bytes:
    """What `publish` was given to write."""
    return path.read_bytes()[: -2 * _DIGEST_LENGTH]


def publish(path: Path, source_hash: str, write: Callable[[Path], object]) -> Binary:
    """Have `write` make the file, then rename it into place, so that no reader sees a part."""
    with _scratch_in(path.parent) as scratch:
        draft = scratch / path.name
        write(draft)
        body = draft.read_bytes() + source_hash.encode()
        draft.write_bytes(body + digest(body).encode())
        draft.replace(path)
    return Binary(path, source_hash)


def require_room() -> None:
    """A compiler that meets a full disk fails like any other, so this tells the two apart."""
    with _scratch_in(folders.cache_dir()) as scratch:
        (scratch / "room").write_bytes(bytes(_LEAST_ROOM))


def loaded(load: Callable[[Path], Loaded], path: Path, rebuild: Callable[[], Path]) -> Loaded:
    """A binary from another host may need a library that this one lacks. It is rebuilt once."""
    try:
        return load(path)
    except (OSError, TvmopsError) as error:
        if path in _rebuilt:
            raise
        _rebuilt.add(path)
        try:
            path = rebuild()
        except TvmopsError as cause:
            raise TvmopsError(f"{error}, and {cause}") from error
    return load(path)


@contextlib.contextmanager
def _scratch_in(folder: Path) -> Iterator[Path]:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder) as scratch:
            yield Path(scratch)
    except OSError as error:
        raise TvmopsError(
            f"cannot write to the cache {folder} ({error.strerror}); "
            "set TVMOPS_CACHE_DIR to a folder that can be written"
        ) from error
