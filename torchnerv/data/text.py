"""Plain text from a file or a folder."""

import os
import sysconfig
from pathlib import Path

from torchnerv.errors import UserError

MAX_BYTES = 2**30
"""The text is held in memory, at up to 12 bytes a character while it is read."""


def _files(path: Path, pattern: str) -> list[Path]:
    if not path.exists():
        raise UserError(f"data.path: there is no file or folder {path}")
    if not path.is_dir():
        return [path]
    if not pattern or Path(pattern).is_absolute():
        raise UserError(f"data.pattern matches names within data.path, like *.txt, got {pattern!r}")
    runs = [checkpoint.parents[1] for checkpoint in path.rglob("checkpoints/last.ckpt")]
    visible = [
        file
        for file in path.rglob(pattern)
        if file.is_file()
        and not any(part.startswith(".") for part in file.relative_to(path).parts)
        and not any(file.is_relative_to(run) for run in runs if run != path)
    ]
    if not visible:
        raise UserError(f"data.path: {path} has no file that matches data.pattern={pattern}")
    return sorted(visible)


def _read(file: Path, encoding: str) -> str:
    try:
        return file.read_text(encoding).removeprefix("\ufeff")
    except UnicodeDecodeError as error:
        raise UserError(
            f"{file} is not {encoding} at byte offset {error.start}: set data.encoding (such as "
            "latin-1 or utf-16), or in a folder choose files with data.pattern"
        ) from error
    except LookupError as error:
        raise UserError(f"data.encoding: {error}") from error


def read_text(
    path: str | os.PathLike[str] | None, encoding: str = "utf-8", pattern: str = "*"
) -> str:
    """Read a text file, or all of a folder's files in the order of their names.

    Args:
        path: With None, the top-level modules of the running Python's standard library.
        encoding: The files' encoding.
        pattern: Which files of a folder and its subfolders to read. Hidden ones never are, nor
            those of a run folder.

    Returns:
        The text, with `\\n` line ends.

    Raises:
        UserError: There is no such file, a file is not in that encoding, or the text is over 1 GiB.

    Example:
        >>> _ = Path("book.txt").write_text("Once upon a time")
        >>> read_text("book.txt")
        'Once upon a time'
    """
    if path is None:
        files, encoding = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py")), "utf-8"
    else:
        files = _files(Path(path).expanduser(), pattern)
    if (size := sum(file.stat().st_size for file in files)) > MAX_BYTES:
        raise UserError(
            f"data.path: {path} has {size:,} bytes of text, and the limit is {MAX_BYTES:,}"
        )
    texts = [text for file in files if (text := _read(file, encoding))]
    # A file's last line must not run into the next file's first.
    return "".join(
        [text if text.endswith("\n") else text + "\n" for text in texts[:-1]] + texts[-1:]
    )
