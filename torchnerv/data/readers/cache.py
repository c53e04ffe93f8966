"""Indexes, features and statistics, prepared once for all runs and ranks."""

import errno
import hashlib
import io
import json
import os
import shutil
import sys
import zlib
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from filelock import FileLock
from tqdm import tqdm

from torchnerv.errors import UserError
from torchnerv.utils.atomic import partial_of, replacing
from torchnerv.utils.cache import cache_folder

T = TypeVar("T")
_VERSION = 1  # of everything in the cache. Another leaves the old entries unused.
_INDEX, _CHECKSUMS = "index.npz", "checksums.json"
_BLOCK_BYTES, _CHECKED_BLOCKS = 2**20, 256  # every process checks an entry when it starts
_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS)


def _digest(settings: Any, files: Iterable[Path]) -> str:
    digest = hashlib.sha256(json.dumps([_VERSION, settings]).encode())
    for file in files:
        status = file.stat()
        digest.update(os.fsencode(f"{file}\0{status.st_size}\0{status.st_mtime_ns}\0"))
    return digest.hexdigest()[:32]


def _checksum(file: Path) -> list[int]:
    """Return a file's size and CRC. Of a large file, evenly spread blocks stand for the rest."""
    size, crc = file.stat().st_size, 0
    starts = range(0, size, _BLOCK_BYTES)
    with file.open("rb") as stream:
        for start in [*starts[: -1 : len(starts) // _CHECKED_BLOCKS + 1], *starts[-1:]]:
            stream.seek(start)
            crc = zlib.crc32(stream.read(_BLOCK_BYTES), crc)
    return [size, crc]


def _arrays(entry: Path) -> dict[str, np.ndarray] | None:
    """Return the arrays of an entry, or None if it is absent or damaged."""
    try:
        if (entry / _CHECKSUMS).exists():  # the first release wrote none
            checksums = json.loads((entry / _CHECKSUMS).read_bytes())
            if any(_checksum(entry / name) != value for name, value in checksums.items()):
                return None
        # Read last, or an entry that is removed meanwhile would pass for one without checksums.
        stored = io.BytesIO((entry / _INDEX).read_bytes())
    except (FileNotFoundError, NotADirectoryError, ValueError):
        return None
    try:
        with np.load(stored) as arrays:
            return dict(arrays) if arrays.zip.testzip() is None else None
    except MemoryError:
        raise
    except Exception:  # a damaged archive fails in many ways, and no disk is involved here
        return None


def _unwritable(error: OSError) -> UserError:
    return UserError(
        f"cannot use the cache ({error}): set TORCHNERV_CACHE to a writable folder with room"
    )


def _write(entry: Path, prepare: Callable[[Path], dict[str, Any]]) -> None:
    try:
        if entry.exists():  # it must vanish at once, since readers take no lock
            shutil.rmtree(partial_of(entry), ignore_errors=True)
            shutil.rmtree(entry.rename(partial_of(entry)))
    except OSError as error:
        raise _unwritable(error) from error
    try:
        with replacing(entry, sole_writer=True) as partial:
            partial.mkdir()
            np.savez(partial / _INDEX, **prepare(partial))
            checksums = {file.name: _checksum(file) for file in partial.iterdir()}
            (partial / _CHECKSUMS).write_text(json.dumps(checksums))
    except OSError as error:
        if error.errno in _NO_ROOM:
            raise _unwritable(error) from error
        raise


def prepared(
    name: str, settings: Any, files: Iterable[Path], prepare: Callable[[Path], dict[str, Any]]
) -> tuple[dict[str, np.ndarray], Path]:
    """Return the arrays that `prepare` returned, and the folder that it may have written more to.

    It runs again only if `settings` or one of `files` has changed, or if the entry is damaged. Of
    several processes one runs it, while the others wait. An entry appears whole or not at all.
    """
    key = f"{name}-{_digest(settings, files)}"
    try:
        entry = cache_folder() / key
        if (arrays := _arrays(entry)) is not None:
            return arrays, entry
        entry.parent.mkdir(parents=True, exist_ok=True)
        lock = FileLock(entry.with_suffix(".lock")).acquire()
    except OSError as error:
        raise _unwritable(error) from error
    with lock:
        if (arrays := _arrays(entry)) is None:
            _write(entry, prepare)
            with np.load(entry / _INDEX) as written:
                arrays = dict(written)
    return arrays, entry


def packed(values: list[Any]) -> np.ndarray:
    """Plain values for an entry. An array of strings would give each the room of the longest."""
    return np.frombuffer(json.dumps(values).encode(), np.uint8)


def unpacked(array: np.ndarray) -> list[Any]:
    return json.loads(array.tobytes())


def progress(
    items: Iterable[T], doing: str, total: int | None = None, unit: str = "utterances"
) -> Iterable[T]:
    """A bar on standard error, for work that lasts over a second."""
    interval = 0.25 if sys.stderr.isatty() else 10  # a log file gets few lines
    return tqdm(items, doing, total, unit=f" {unit}", delay=1, mininterval=interval)
