"""Where prepared data and compiled kernels are kept."""

import os
from pathlib import Path


def cache_folder() -> Path:
    """Return the folder that `TORCHNERV_CACHE` names, or else `torchnerv` in the user's cache.

    Raises:
        OSError: It would lie in the home folder of a user who has none, as in some containers.
    """
    user = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "torchnerv")
    try:
        return Path(os.environ.get("TORCHNERV_CACHE") or user).expanduser().absolute()
    except RuntimeError as error:
        raise OSError("there is no home folder") from error
