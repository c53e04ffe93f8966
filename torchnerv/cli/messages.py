"""What a command says on standard error: its notes, and its errors in one line."""

import os
import re
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager

from hydra.errors import HydraException
from omegaconf.errors import OmegaConfBaseException

from torchnerv.cli.overrides import in_one_line
from torchnerv.errors import UserError

LOST_RANK = "another rank has stopped"

# torch.distributed raises these as plain RuntimeErrors.
_CLOSED = re.compile("Connection (closed|reset) by peer|Broken pipe|remote process exited")


def note(message: str) -> None:
    """Tell the user something, apart from the command's result on standard output."""
    print(message, file=sys.stderr, flush=True)


def raised_in(error: BaseException, package: str) -> bool:
    """Whether the error was raised by the code of that package, and not only passed through it."""
    *_, (frame, _) = traceback.walk_tb(error.__traceback__)
    return frame.f_globals.get("__name__", "").partition(".")[0] == package


def explain(error: Exception) -> str | None:
    """Return one line for an error that the user can cure, and None for a fault in the code."""
    if isinstance(error, UserError | OSError | HydraException | OmegaConfBaseException):
        return in_one_line(error)
    if isinstance(error, RuntimeError) and (closed := _CLOSED.search(str(error))):
        return (
            f"{LOST_RANK} ({closed[0]}). The last checkpoint is intact: repeat the command with "
            "its output_dir to go on"
        )
    return None


@contextmanager
def short_errors(debugging: bool) -> Iterator[None]:
    """Exit with one line at an error that can be explained, unless the traceback is wanted."""
    try:
        yield
    except BrokenPipeError:  # as under `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except Exception as error:
        if debugging or (line := explain(error)) is None:
            raise
        sys.exit(f"error: {line}")
