"""Where prepared data and generated kernels are kept."""

import os
from pathlib import Path


def cache_folder() -> Path:
    user = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "torchnerv")
    return Path(os.environ.get("TORCHNERV_CACHE") or user).expanduser().absolute()
