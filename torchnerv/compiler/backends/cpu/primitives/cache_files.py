"""Files of machine code, which are either exactly as they were written or count as absent."""

import hashlib
import os
import time
import warnings
from contextlib import suppress
from pathlib import Path

from torchnerv.utils.atomic import replacing
from torchnerv.utils.cache import cache_folder

MAX_BYTES = 256 * 2**20
"""The size of a folder's kernels, past which those that have gone unused longest are removed."""

_ABANDONED_AFTER = 3600  # seconds, for the partial file of a process that was killed
_CHECKSUM_BYTES = hashlib.sha256().digest_size
_PRUNES_PER_FILL = 64
_unpruned: dict[Path, int] = {}
"""The bytes that this process has written to a folder since it last pruned it."""
_warned = False


def _folder() -> Path:
    return cache_folder() / "kernels"


def _warn_once(error: OSError) -> None:
    global _warned
    if not _warned:
        _warned = True
        warnings.warn(
            f"torchnerv cannot keep its compiled kernels, so each process compiles them ({error}). "
            "Set TORCHNERV_CACHE to a writable folder with free space.",
            stacklevel=1,
        )


def _checksum(name: str, contents: bytes) -> bytes:
    """Hash the name too, so that one kernel's file cannot pass for another's."""
    return hashlib.sha256(name.encode() + contents).digest()


def read(name: str) -> bytes | None:
    """Return what was written under `name`, or None if there is no undamaged copy."""
    try:
        stored = (file := _folder() / name).read_bytes()
    except OSError:
        return None
    checksum, contents = stored[:_CHECKSUM_BYTES], stored[_CHECKSUM_BYTES:]
    if checksum != _checksum(name, contents):
        return None
    with suppress(OSError):  # the folder may be read-only
        os.utime(file)
    return contents


def _prune(folder: Path) -> None:
    """Remove abandoned partial files, and the least recently used kernels past `MAX_BYTES`."""
    kernels = []
    for file in folder.iterdir():
        with suppress(OSError):  # another process may be pruning too
            status = file.stat()
            if file.suffix == ".o":
                kernels.append((status.st_mtime_ns, status.st_size, file))
            elif file.suffix == ".partial" and time.time() - status.st_mtime > _ABANDONED_AFTER:
                file.unlink()
    total = 0
    for _, size, file in sorted(kernels, reverse=True):
        if (total := total + size) > MAX_BYTES:
            with suppress(OSError):
                file.unlink()


def _prune_if_due(folder: Path, written: int) -> None:
    """Prune at a process's first write and then seldom, since it looks at every file."""
    _unpruned[folder] = _unpruned.get(folder, MAX_BYTES) + written
    if _unpruned[folder] * _PRUNES_PER_FILL >= MAX_BYTES:
        _unpruned[folder] = 0
        _prune(folder)


def write(name: str, contents: bytes) -> None:
    """Keep `contents`, or warn if that cannot be done."""
    try:
        (folder := _folder()).mkdir(parents=True, exist_ok=True)
        with replacing(folder / name) as partial:
            partial.write_bytes(_checksum(name, contents) + contents)
        _prune_if_due(folder, len(contents))
    except OSError as error:
        _warn_once(error)
