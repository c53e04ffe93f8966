"""Finding the files that the user means, and reading lists of things from them."""

import glob
import gzip
import os
import re
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path

from torchnerv.errors import UserError

Paths = str | os.PathLike[str] | Sequence[str | os.PathLike[str]]

SPECIFIER = re.compile(r"(ark|scp)(?:,[a-z]+)*:(.*)", re.DOTALL)
"""Kaldi's way to say, in front of a path, whether it is an archive or a script."""


def expand(paths: Paths) -> list[Path]:
    """The files of a path, a glob or a list of those. A glob's come in order: `2` before `10`."""
    if not isinstance(paths, str | os.PathLike):
        return [file for path in paths for file in expand(path)]
    path = Path(paths).expanduser()
    names = [path] if path.exists() else glob.glob(str(path), recursive=True)  # noqa: PTH207
    if not (files := [Path(name).absolute() for name in names if Path(name).is_file()]):
        hint = ", but a folder: name its files, as with *" if path.is_dir() else ""
        raise UserError(f"there is no file {path}{hint}")
    return sorted(files, key=lambda file: re.sub(r"\d+", lambda n: n[0].zfill(20), str(file)))


def hidden(name: str) -> bool:
    return name.startswith(".") or name == "__MACOSX"


def files_below(folder: Path) -> list[str]:
    """At any depth and through links, without hidden ones. Text, since there may be millions."""
    files = []
    for place, below, names in os.walk(folder, followlinks=True):
        below[:] = [name for name in below if not hidden(name)]
        files += [f"{place}{os.sep}{name}" for name in names if not hidden(name)]
    return sorted(files)


def kind(file: Path) -> str:
    """The suffix in lower case, apart from `.gz`."""
    return Path(file.name.lower().removesuffix(".gz")).suffix


def gzipped(file: Path) -> bool:
    return file.suffix.lower() == ".gz"


def lines(file: Path, encoding: str = "utf-8") -> Iterator[tuple[int, str]]:
    """The lines that are not blank, stripped, with their numbers."""
    try:
        with (gzip.open if gzipped(file) else open)(file, "rt", encoding=encoding) as stream:
            for number, line in enumerate(stream, 1):
                if text := line.removeprefix("\ufeff").strip():
                    yield number, text
    except UnicodeError as error:
        raise UserError(f"{file} is not {encoding} text: save it as UTF-8") from error
    except (EOFError, gzip.BadGzipFile, zlib.error) as error:
        raise UserError(f"{file} is cut off, or is not gzipped") from error


class Referents:
    """Numbers the files that scripts name.

    As in Kaldi and HTK, a relative name is tried in the working folder, and then beside the script.
    """

    def __init__(self) -> None:
        self.files: list[Path] = []
        self._numbers: dict[tuple[Path, str], int] = {}

    def number(self, name: str, script: Path, line: int) -> int:
        if (script, name) not in self._numbers:
            spellings = (name, name.replace("\\", "/"))
            places = (folder / s for s in spellings for folder in (Path.cwd(), script.parent))
            if (found := next(filter(os.path.isfile, places), None)) is None:
                raise UserError(f"{script}, line {line}: there is no file {name}")
            self._numbers[script, name] = len(self.files)
            self.files.append(found)
        return self._numbers[script, name]
