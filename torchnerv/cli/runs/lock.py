"""Keeps two runs from writing one folder at the same time."""

import os
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from lightning import Trainer

from torchnerv.cli.launch import ranks
from torchnerv.cli.overrides import in_one_line
from torchnerv.errors import UserError


def _lock(folder: Path, held: ExitStack) -> None:
    """Lock the folder itself, which leaves no file. The system lets go if the process dies."""
    if sys.platform == "win32":
        return
    import fcntl

    descriptor = os.open(folder, os.O_RDONLY)
    held.callback(os.close, descriptor)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        raise UserError(
            f"another run is writing {folder} right now: wait for it, or choose another output_dir"
        ) from None
    except OSError:
        return  # the file system has no locks
    held.callback(fcntl.flock, descriptor, fcntl.LOCK_UN)  # also for workers that were forked


def _remove_if_empty(folders: list[Path]) -> None:
    with suppress(OSError):
        for folder in folders:
            folder.rmdir()


def _take(folder: Path, held: ExitStack) -> None:
    new = [path for path in (folder, *folder.parents) if not path.exists()]
    folder.mkdir(parents=True, exist_ok=True)
    _lock(folder, held)
    held.callback(_remove_if_empty, new)  # a command that is refused leaves nothing behind


@contextmanager
def locked(folder: str, trainer: Trainer) -> Iterator[str]:
    """Have rank 0 lock its folder, and yield that on every rank.

    Raises:
        UserError: On every rank, if another run holds the folder or it cannot be made.
    """
    with ExitStack() as held:
        refusal = None
        try:
            if trainer.is_global_zero:
                _take(Path(folder), held)
        except (UserError, OSError) as error:
            refusal = in_one_line(error)
        folder, refusal = ranks.all_gather(trainer, (folder, refusal))[0]
        if refusal:
            raise UserError(refusal)
        yield folder
