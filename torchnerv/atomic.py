"""Files that are whole or absent."""

import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


def move_into_place(partial: Path, path: Path) -> None:
    """Its contents reach the disk first, or a power cut could leave the name without them."""
    with partial.open("r+b") as stream:
        os.fsync(stream.fileno())
    partial.replace(path)


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A sibling to write, which becomes `path` if all goes well and is removed otherwise."""
    partial = path.with_name(f".{secrets.token_hex(8)}.partial")
    try:
        yield partial
        move_into_place(partial, path)
    finally:
        partial.unlink(missing_ok=True)
