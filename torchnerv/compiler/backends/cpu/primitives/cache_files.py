"""Files of machine code, which are either exactly as they were written or count as absent."""

import hashlib
import os
import time
import warnings
from contextlib import suppress
from pathlib import Path

from torchnerv.utils.atomic import replacing
from torchnerv.utils.cache import cache_folder, cache_is_named

MAX_BYTES = 256 * 2**20
"""The size of a folder's kernels, past which those that have gone unused longest are removed."""

_ABANDONED_AFTER = 3600  # seconds, for the partial file of a process that was killed
_CHECKSUM_BYTES = hashlib.sha256().digest_size
_warned = False


def folders() -> list[Path]:
    """Return the folders for kernels, the preferred one first.

    That is torchnerv's cache. Where `NUMBA_CACHE_DIR` is set, it takes the place of the default
    cache, and stands behind one that `TORCHNERV_CACHE` names.
    """
    numbas = [Path(named, "torchnerv")] if (named := os.environ.get("NUMBA_CACHE_DIR")) else []
    return [cache_folder() / "kernels", *numbas] if cache_is_named() or not numbas else numbas


def warn_of_no_cache(error: Exception, variable: str = "TORCHNERV_CACHE") -> None:
    """Say that kernels cannot be kept, once in a process."""
    global _warned
    if not _warned:
        _warned = True
        warnings.warn(
            f"torchnerv cannot keep its compiled kernels, so each process compiles them ({error}). "
            f"Set {variable} to a writable folder with free space.",
            stacklevel=1,
        )


def _checksum(name: str, contents: bytes) -> bytes:
    """Hash the name too, so that one kernel's file cannot pass for another's."""
    return hashlib.sha256(name.encode() + contents).digest()


def read(name: str) -> bytes | None:
    """Return what was written under `name`, or None if no folder has an undamaged copy."""
    with suppress(OSError):  # there may be no home folder
        for folder in folders():
            with suppress(OSError):
                stored = (folder / name).read_bytes()
                checksum, contents = stored[:_CHECKSUM_BYTES], stored[_CHECKSUM_BYTES:]
                if checksum == _checksum(name, contents):
                    with suppress(OSError):  # the folder may be read-only
                        os.utime(folder / name)
                    return contents
    return None


def _prune(folder: Path) -> None:
    """Remove abandoned partial files, and the least recently used kernels past `MAX_BYTES`."""
    kernels = []
    for file in folder.iterdir():
        with suppress(OSError):  # another process may be pruning too
            status = file.stat()
            if file.suffix in (".nbc", ".o"):
                kernels.append((status.st_mtime_ns, status.st_size, file))
            elif file.suffix == ".partial" and time.time() - status.st_mtime > _ABANDONED_AFTER:
                file.unlink()
    total = 0
    for _, size, file in sorted(kernels, reverse=True):
        if (total := total + size) > MAX_BYTES:
            with suppress(OSError):
                file.unlink()


def write(name: str, contents: bytes) -> None:
    """Keep `contents` in the first folder that takes it, and warn if none does."""
    failures = []
    try:
        for folder in folders():
            try:
                folder.mkdir(parents=True, exist_ok=True)
                with replacing(folder / name) as partial:
                    partial.write_bytes(_checksum(name, contents) + contents)
                _prune(folder)
                return
            except OSError as error:
                failures.append(OSError(f"{folder}: {error.strerror}"))
    except OSError as error:
        failures.append(error)
    warn_of_no_cache(failures[0])
