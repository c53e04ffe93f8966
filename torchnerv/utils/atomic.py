"""Files and folders that are whole or absent."""

import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path


def move_into_place(partial: Path, path: Path) -> None:
    """Rename a file or a folder of files, once its contents have reached the disk.

    In the other order, a power cut could leave the name without the contents.
    """
    for file in partial.iterdir() if partial.is_dir() else [partial]:
        with file.open("r+b") as stream:
            os.fsync(stream.fileno())
    partial.replace(path)


def partial_of(path: Path) -> Path:
    """Return where the sole writer of `path` puts it while it is not yet whole."""
    return path.with_name(f"{path.name}.partial")


def _remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path, ignore_errors=True)
    else:
        with suppress(OSError):  # the error that led here says more
            path.unlink()


@contextmanager
def replacing(path: Path, sole_writer: bool = False) -> Iterator[Path]:
    """Yield a sibling to write, which becomes `path` if all goes well and is removed otherwise.

    Args:
        path: A file, or a folder that does not exist yet.
        sole_writer: No other process writes `path` meanwhile. The sibling then has a fixed name,
            so that what a killed process left behind is cleared away.
    """
    partial = partial_of(path if sole_writer else path.with_name(f".{secrets.token_hex(8)}"))
    _remove(partial)
    try:
        yield partial
        move_into_place(partial, path)
    finally:
        _remove(partial)
