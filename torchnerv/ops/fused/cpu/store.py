"""Turns generated source into a kernel. Numba caches machine code only for source in a file."""

import hashlib
import os
import sys
import tempfile
from functools import cache
from pathlib import Path
from types import ModuleType

from torchnerv.ops.cpu import kernel
from torchnerv.utils.atomic import replacing
from torchnerv.utils.cache import cache_folder


def _written(path: Path, source: str) -> Path:
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        with replacing(path) as partial:
            partial.write_text(source, "utf-8")
            os.utime(partial, (0, 0))  # Numba's cache then outlives another rank's writing it too
    return path


@cache
def _temporary() -> tempfile.TemporaryDirectory[str]:
    return tempfile.TemporaryDirectory()


@cache
def load(source: str) -> kernel.Kernel:
    """It is `source` that runs. The file only names the cache, and serves tracebacks."""
    digest = hashlib.sha256((kernel.fingerprint(Path(__file__).parent) + source).encode())
    module = ModuleType(name := f"torchnerv_cell_{digest.hexdigest()[:24]}")
    try:
        path = _written(cache_folder() / "kernels" / name / "cell.py", source)
    except OSError as error:
        kernel.warn_of_no_cache(error, "TORCHNERV_CACHE")
        path = _written(Path(_temporary().name, name, "cell.py"), source)
    sys.modules[name] = module
    exec(compile(source, path, "exec"), vars(module))
    return module.kernel
