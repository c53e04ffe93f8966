"""Keeping the cache of prepared data within its limit, without removing what a reader is using.

An entry is a folder named `KIND-` and 32 hexadecimal digits. The first 16 stand for its settings
and the names of its files, and the others for the state that those files were in.
"""

import os
import re
import secrets
import shutil
import sys
import weakref
from contextlib import suppress
from pathlib import Path
from typing import Any

from filelock import FileLock

from torchnerv.utils.atomic import partial_of

MAX_BYTES = 20 * 2**30
"""The size of all entries, past which those that have gone unused longest are removed."""

INDEX = "index.npz"
STATE_DIGITS = 16

_ENTRY = re.compile(r"[a-z0-9]+-[0-9a-f]{32}")


def _lock(descriptor: int, *, alone: bool) -> None:
    """Lock an open file until it is closed. On Windows, an open file itself keeps its folder."""
    if sys.platform != "win32":
        import fcntl

        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB if alone else fcntl.LOCK_SH)


class Lease:
    """Keeps every process from removing an entry, for as long as this object or a copy lives."""

    def __init__(self, entry: Path) -> None:
        self._entry = entry
        with suppress(OSError):  # where nothing can be locked, nothing is removed either
            descriptor = os.open(entry / INDEX, os.O_RDONLY)
            weakref.finalize(self, os.close, descriptor)
            _lock(descriptor, alone=False)
            os.utime(entry)

    def __reduce__(self) -> Any:
        return Lease, (self._entry,)


def _remove(entry: Path) -> bool:
    """Remove an entry unless it is being read or written, and say whether it is gone."""
    try:
        with FileLock(lock := entry.with_suffix(".lock"), timeout=0):
            if entry.exists():
                with (entry / INDEX).open("r+b") as index:
                    _lock(index.fileno(), alone=True)
                    if sys.platform == "win32":
                        index.close()
                    # It vanishes at once. Whatever is left under this name goes the next time.
                    other = entry.name[:-STATE_DIGITS] + secrets.token_hex(STATE_DIGITS // 2)
                    removed = entry.rename(partial_of(entry.with_name(other)))
                shutil.rmtree(removed, ignore_errors=True)
            with suppress(OSError):
                lock.unlink()
    except OSError:
        return False
    return True


def _remove_abandoned(partial: Path) -> None:
    """Remove what a killed process was writing. A living one holds the entry's lock."""
    with suppress(OSError), FileLock(partial.with_suffix(".lock"), timeout=0):
        shutil.rmtree(partial)


def evict(cache: Path) -> None:
    """Remove entries whose files have changed since, and the least recently used past the limit.

    The limit is `MAX_BYTES`, or twice the largest entry if that is more, so that the features of a
    large corpus do not have to go for the sake of a small one's.
    """
    entries = []
    for path in cache.iterdir():
        with suppress(OSError):  # another process may be removing it
            if _ENTRY.fullmatch(path.name) and (path / INDEX).is_file():
                size = sum(file.stat().st_size for file in path.iterdir())
                entries.append((path.stat().st_mtime_ns, size, path))
            elif _ENTRY.fullmatch(path.stem) and path.suffix == ".partial":
                _remove_abandoned(path)
    room = max(MAX_BYTES, 2 * max((size for _, size, _ in entries), default=0))
    seen = set[str]()
    for _, size, entry in sorted(entries, reverse=True):
        subject = entry.name[:-STATE_DIGITS]
        if subject in seen and _remove(entry):
            continue
        seen.add(subject)
        if (room := room - size) < 0:
            _remove(entry)
