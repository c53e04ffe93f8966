"""Indexes, features and statistics, prepared once for all runs and ranks."""

import hashlib
import json
import os
import sys
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from filelock import FileLock
from tqdm import tqdm

from torchnerv.errors import UserError
from torchnerv.utils.atomic import replacing
from torchnerv.utils.cache import cache_folder

T = TypeVar("T")
_VERSION = 1  # of everything in the cache. Another leaves the old entries unused.


def _digest(settings: Any, files: Iterable[Path]) -> str:
    digest = hashlib.sha256(json.dumps([_VERSION, settings]).encode())
    for file in files:
        status = file.stat()
        digest.update(os.fsencode(f"{file}\0{status.st_size}\0{status.st_mtime_ns}\0"))
    return digest.hexdigest()[:32]


def prepared(
    name: str, settings: Any, files: Iterable[Path], prepare: Callable[[Path], dict[str, Any]]
) -> tuple[dict[str, np.ndarray], Path]:
    """The arrays that `prepare` returned, and the folder that it may have written more to.

    It runs again only if `settings` or one of `files` has changed. Of several processes one runs
    it, while the others wait. An entry appears whole or not at all.
    """
    entry = cache_folder() / f"{name}-{_digest(settings, files)}"
    if not entry.exists():
        try:
            entry.parent.mkdir(parents=True, exist_ok=True)
            lock = FileLock(entry.with_suffix(".lock")).acquire()
        except OSError as error:
            raise UserError(f"cannot write to the cache ({error}): set TORCHNERV_CACHE") from error
        with lock:
            if not entry.exists():
                with replacing(entry, sole_writer=True) as partial:
                    partial.mkdir()
                    np.savez(partial / "index.npz", **prepare(partial))
    with np.load(entry / "index.npz") as arrays:
        return dict(arrays), entry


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
