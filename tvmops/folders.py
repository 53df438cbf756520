"""Where logs and binaries live."""

import os
from pathlib import Path

import platformdirs

PACKAGE = Path(__file__).parent
SHIPPED_LOGS = PACKAGE / "tuning_logs"


def log_dir() -> Path:
    return _folder("TVMOPS_LOG_DIR", platformdirs.user_data_path("tvmops"))


def cache_dir() -> Path:
    return _folder("TVMOPS_CACHE_DIR", platformdirs.user_cache_path("tvmops"))


def _folder(variable: str, default: Path) -> Path:
    return Path(os.environ.get(variable) or default).expanduser().absolute()
