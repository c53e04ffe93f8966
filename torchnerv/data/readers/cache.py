"""Indexes, features and statistics, prepared once for all runs and ranks."""

import errno
import hashlib
import json
import os
import secrets
import shutil
import sys
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from filelock import FileLock
from tqdm import tqdm

from torchnerv.data.readers.eviction import INDEX, STATE_DIGITS, Lease, evict
from torchnerv.errors import UserError
from torchnerv.utils.atomic import partial_of, replacing
from torchnerv.utils.cache import cache_folder

T = TypeVar("T")
_VERSION = 2  # of everything in the cache. Another leaves the old entries unused.
_CHECKSUMS = "checksums.json"
_BLOCK_BYTES, _CHECKED_BLOCKS = 2**20, 256  # every process checks an entry when it starts
_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS)


class Index(dict[str, np.ndarray]):
    """An entry's arrays by name. Whoever reads the entry's other files later keeps its `lease`."""

    lease: Lease


def _digest(settings: Any, files: Iterable[Path], version: Any) -> str:
    """Return the digits of an entry's name: what it is made of, and then in which state."""
    subject = hashlib.sha256(json.dumps([_VERSION, settings]).encode())
    state = hashlib.sha256(json.dumps(version).encode())
    for file in files:
        status = file.stat()
        subject.update(os.fsencode(file) + b"\0")
        # `cp -p`, `tar` and `rsync` can replace a file and keep its size and its modification time.
        state.update(f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns} ".encode())
    return subject.hexdigest()[:STATE_DIGITS] + state.hexdigest()[:STATE_DIGITS]


def _checksum(file: Path) -> list[int]:
    """Return a file's size and CRC. Of a large file, evenly spread blocks stand for the rest."""
    size, crc = file.stat().st_size, 0
    starts = range(0, size, _BLOCK_BYTES)
    with file.open("rb") as stream:
        for start in [*starts[: -1 : len(starts) // _CHECKED_BLOCKS + 1], *starts[-1:]]:
            stream.seek(start)
            crc = zlib.crc32(stream.read(_BLOCK_BYTES), crc)
    return [size, crc]


def _index(entry: Path, lease: Lease) -> Index:
    with np.load(entry / INDEX) as arrays:
        index = Index(arrays)
    index.lease = lease
    return index


def _arrays(entry: Path) -> Index | None:
    """Return the arrays of an entry, or None if it is absent or damaged."""
    lease = Lease(entry)
    try:
        checksums = json.loads((entry / _CHECKSUMS).read_bytes())
        if any(_checksum(entry / name) != value for name, value in checksums.items()):
            return None
        return _index(entry, lease)
    except (FileNotFoundError, NotADirectoryError, ValueError):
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
            np.savez(partial / INDEX, **prepare(partial))
            checksums = {file.name: _checksum(file) for file in partial.iterdir()}
            (partial / _CHECKSUMS).write_text(json.dumps(checksums))
    except OSError as error:
        if error.errno in _NO_ROOM:
            raise _unwritable(error) from error
        raise


def prepared(
    name: str,
    settings: Any,
    files: Iterable[Path],
    prepare: Callable[[Path], dict[str, Any]],
    version: Any = None,
) -> tuple[Index, Path]:
    """Return the arrays that `prepare` returned, and the folder that it may have written more to.

    It runs again only if `settings`, `version` or one of `files` has changed, or if the entry is
    damaged. Of several processes one runs it, while the others wait. An entry appears whole or not
    at all, and takes the place of those that differ only in `version` or the files' contents.
    """
    key = f"{name}-{_digest(settings, files, version)}"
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
            arrays = _index(entry, Lease(entry))
    evict(entry.parent)
    return arrays, entry


@contextmanager
def scratch_folder() -> Iterator[Path]:
    """Yield an empty folder in the cache, from which files can be moved into an entry."""
    with ExitStack() as stack:
        try:
            entry = cache_folder() / f"scratch-{secrets.token_hex(STATE_DIGITS)}"
            entry.parent.mkdir(parents=True, exist_ok=True)
            stack.callback(entry.with_suffix(".lock").unlink, missing_ok=True)
            stack.enter_context(FileLock(entry.with_suffix(".lock")))
            (folder := partial_of(entry)).mkdir()
        except OSError as error:
            raise _unwritable(error) from error
        stack.callback(shutil.rmtree, folder, ignore_errors=True)
        yield folder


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
