"""Game records, from files, folders and tar archives, as the events of their main lines."""

import gzip
import lzma
import re
import tarfile
import zlib
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from torchnerv.data.readers.files import gzipped, kind
from torchnerv.errors import UserError
from torchnerv.go.rules import BLACK, MOVE, NOWHERE, SET_UP, WHITE
from torchnerv.models.go_points import SIZE
from torchnerv.utils import extras

MAX_BYTES = 2**28  # of one record file, which may hold many games

_SET_UP = {"AB": BLACK, "AW": WHITE, "AE": 0}
_MOVES = {"B": BLACK, "W": WHITE}
_DOUBLE_BYTE = {
    **dict.fromkeys(("shiftjis", "sjis", "cp932", "windows31j"), "cp932"),
    **dict.fromkeys(("gb2312", "gbk", "gb18030", "cp936"), "gb18030"),
    **dict.fromkeys(("big5", "cp950"), "cp950"),
}
_OPENING = re.compile(rb"\(\s*;")
_ROOT = re.compile(  # a variation opens in the same way, but has none of these properties
    rb"\(\s*;(?:\s*[A-Za-z]+(?:\s*\[[^\]]*\])+)*?\s*(?:GM|FF|SZ|CA|AP|PB|PW)\s*\["
)
_SECOND_BYTE_AT_THE_END = re.compile(rb"(?<=[\x81-\xfe])\\(?=\]\s*(?:[;()]|[A-Z]+\s*\[))")


def is_record(path: Path) -> bool:
    return kind(path) == ".sgf" and not path.name.startswith(".")


def _whole(name: str, stream: Any) -> tuple[str, bytes]:
    if len(contents := stream.read(MAX_BYTES + 1)) > MAX_BYTES:
        raise UserError(f"{name} is over the limit of {MAX_BYTES:,} bytes: split it")
    return name, contents


def records(file: Path) -> Iterator[tuple[str, bytes]]:
    """The name and contents of a record file, or of those in an archive. Nothing is unpacked."""
    try:
        if kind(file) == ".sgf":
            with (gzip.open if gzipped(file) else open)(file, "rb") as stream:
                yield _whole(str(file), stream)
            return
        with tarfile.open(file) as archive:
            for member in archive:
                if member.isfile() and is_record(Path(member.name)):
                    inner: Any = archive.extractfile(member)
                    unzipped = gzip.open(inner) if gzipped(Path(member.name)) else inner  # noqa: SIM115
                    yield _whole(f"{file}: {member.name}", unzipped)
    except (EOFError, gzip.BadGzipFile, lzma.LZMAError, tarfile.TarError, zlib.error) as error:
        raise UserError(f"{file} is cut off, or is neither .sgf nor a tar archive") from error


def _transcoded(contents: bytes) -> bytes:
    """In these encodings, the second byte of a character can look like a bracket or an escape."""
    declared = re.search(rb"CA\s*\[\s*([\w-]+)", contents)
    name = re.sub("[_-]", "", declared[1].decode().lower()) if declared else ""
    for encoding in (_DOUBLE_BYTE.get(name, "utf-8"), "utf-8"):  # many declare what they are not
        with suppress(UnicodeError):
            return contents.decode(encoding).encode()
    # Taken for an escape, such a byte would make the next move part of a comment.
    return _SECOND_BYTE_AT_THE_END.sub(b"", contents)


def games(contents: bytes) -> Iterator[Any]:
    """The tree of each game, or the `ValueError` of one that cannot be parsed."""
    grammar, contents = extras.require("sgfmill.sgf_grammar", "go"), _transcoded(contents)
    try:
        yield from grammar.parse_sgf_collection(contents)
        return
    except ValueError:
        start = 0  # one bad game need not cost the others
    while True:
        tokens, end = grammar.tokenise(contents, start)
        if start and not tokens:
            return
        if not tokens or tokens.count(("D", b"(")) != tokens.count(("D", b")")):
            opening = _OPENING.search(contents, start)
            following = _ROOT.search(contents, opening.end()) if opening else None
            until = f"byte {following.start():,}" if following else "the file's end"
            yield ValueError(f"no whole game can be read from byte {start:,} to {until}")
            if following is None:
                return
            start = following.start()
            continue
        try:
            yield grammar.parse_sgf_game(contents[start:end])
        except ValueError as error:
            yield error
        start = end


@cache
def _properties() -> Any:
    return extras.require("sgfmill.sgf_properties", "go")


@cache
def _point(value: bytes) -> int:
    try:
        place = _properties().interpret_go_point(value.strip(), SIZE)
    except ValueError:
        raise ValueError(f"the move {value[:20].decode('latin-1')!r} is not on the board") from None
    return NOWHERE if place is None else place[0] * SIZE + place[1]


def _points(name: str, values: list[bytes]) -> list[int]:
    try:
        places = _properties().Presenter(SIZE, "UTF-8").interpret(name, values)
    except ValueError:
        raise ValueError(f"{name} has a point that is not on the board") from None
    return sorted(row * SIZE + column for row, column in places)


def events(tree: Any) -> np.ndarray:
    """For `rules.replay`. Only the size, the set-up and the moves are looked at."""
    if isinstance(tree, ValueError):
        raise tree
    root, found = tree.sequence[0], []
    if root.get("GM", [b""])[0].strip() not in (b"", b"1"):
        raise ValueError("it is not a game of Go")
    size = root.get("SZ", [b""])[0].strip().decode("latin-1")
    if size not in ("", f"{SIZE}", f"{SIZE}:{SIZE}"):
        raise ValueError(f"its board size is {size[:20]}, not {SIZE}")
    for node in extras.require("sgfmill.sgf_grammar", "go").main_sequence_iter(tree):
        for name in sorted(node.keys() & _SET_UP.keys()) if node.keys() - _MOVES.keys() else ():
            found += [(SET_UP, _SET_UP[name], point) for point in _points(name, node[name])]
        for name, values in node.items():
            if name in _MOVES:
                found += [(MOVE, _MOVES[name], _point(value)) for value in values]
    return np.array(found, np.int64).reshape(-1, 3)
