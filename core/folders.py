"""Where Lanewise keeps what it could work out again."""

import os
from pathlib import Path


def cache_folder() -> Path:
    if folder := os.environ.get("LANEWISE_CACHE_DIR"):
        return Path(folder)
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "lanewise"
