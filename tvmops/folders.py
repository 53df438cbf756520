"""Where logs and binaries live."""

import os
from pathlib import Path

from tvmops.errors import TvmopsError

PACKAGE = Path(__file__).parent
SHIPPED_LOGS = PACKAGE / "tuning_logs"


def log_dir() -> Path:
    return _folder("TVMOPS_LOG_DIR", "user_data_path")


def cache_dir() -> Path:
    return _folder("TVMOPS_CACHE_DIR", "user_cache_path")


def _folder(variable: str, default: str) -> Path:
    import platformdirs  # a tenth of `import tvmops`, if it were at the top

    folder = os.environ.get(variable) or getattr(platformdirs.PlatformDirs("tvmops"), default)
    try:
        return Path(folder).expanduser().absolute()
    except RuntimeError:
        raise TvmopsError(f"{variable} is {folder}, but that user has no home folder") from None
