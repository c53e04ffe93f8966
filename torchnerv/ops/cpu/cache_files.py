"""Files of machine code, which are either exactly as they were written or count as absent."""

import hashlib
import warnings
from contextlib import suppress
from pathlib import Path

from numba import config

from torchnerv.utils.atomic import replacing
from torchnerv.utils.cache import cache_folder, cache_is_named

_CHECKSUM_BYTES = hashlib.sha256().digest_size
_warned = False


def folders() -> list[Path]:
    """Return the folders for kernels, the preferred one first.

    That is torchnerv's cache. Where `NUMBA_CACHE_DIR` is set, it takes the place of the default
    cache, and stands behind one that `TORCHNERV_CACHE` names.
    """
    numbas = [Path(config.CACHE_DIR, "torchnerv")] if config.CACHE_DIR else []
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
                    return contents
    return None


def write(name: str, contents: bytes) -> None:
    """Keep `contents` in the first folder that takes it, and warn if none does."""
    failures = []
    try:
        for folder in folders():
            try:
                folder.mkdir(parents=True, exist_ok=True)
                with replacing(folder / name) as partial:
                    partial.write_bytes(_checksum(name, contents) + contents)
                return
            except OSError as error:
                failures.append(OSError(f"{folder}: {error.strerror}"))
    except OSError as error:
        failures.append(error)
    warn_of_no_cache(failures[0])
