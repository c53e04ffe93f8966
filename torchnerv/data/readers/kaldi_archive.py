"""Where the entries of a Kaldi archive lie, and how large they are. Nothing is decoded here.

An entry is a key, a space and an object. A binary object starts with `\\0B`. Kaldi's own readers
cannot tell an offset, and take an archive that is cut off for one that has ended.
"""

import os
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np

from torchnerv.errors import UserError

_MAX_KEY = 4096
_VALUE_BYTES = {"FM": 4, "DM": 8, "FV": 4, "DV": 8, "CM": 1, "CM2": 2, "CM3": 1, "integers": 5}


class Header(NamedTuple):
    kind: str  # Kaldi's token, "integers", or "text" and one of matrix, vector and integers
    rows: int
    columns: int
    end: int  # the offset after the object


class Damaged(ValueError):
    pass


def _binary(stream: BinaryIO, start: int) -> Header:
    head = stream.read(20)
    kind = "integers" if head[:1] == b"\4" else head.partition(b" ")[0].decode("latin-1")
    if kind == "integers":  # a count, and every value after its size
        (rows,), columns, before = struct.unpack_from("<xi", head), 1, 5
    elif kind in ("FM", "DM"):
        (rows, columns), before = struct.unpack_from("<3xxixi", head), 13
    elif kind in ("FV", "DV"):
        (rows,), columns, before = struct.unpack_from("<3xxi", head), 1, 8
    elif kind in ("CM", "CM2", "CM3"):  # a minimum and a range, and in CM each column's quantiles
        rows, columns = struct.unpack_from("<8xii", head, len(kind) + 1)
        before = len(kind) + 17 + (8 * columns if kind == "CM" else 0)
    else:
        raise Damaged("is cut off, or is neither a matrix nor a vector")
    return Header(kind, rows, columns, start + before + rows * columns * _VALUE_BYTES[kind])


def _text(stream: BinaryIO) -> Header:
    line = stream.readline()
    if line.lstrip().startswith((b"RIFF", b"fLaC", b"NIST_1A")):
        raise Damaged("is audio: give its feats.scp, or list the recordings in a CSV manifest")
    if b"\r" in line.rstrip() and line.isascii():
        raise Damaged("has lines that end in a bare carriage return, which Kaldi cannot read")
    if not line.lstrip().startswith(b"["):
        if odd := [word for word in line.split() if not word.removeprefix(b"-").isdigit()]:
            raise Damaged(f"has {odd[0][:20].decode('latin-1')!r} where Kaldi has numbers")
        return Header("text integers", len(line.split()), 1, stream.tell())
    kind, widths = "text vector" if b"]" in line else "text matrix", []
    while True:
        widths.append(len(line.replace(b"[", b" ").replace(b"]", b" ").split()))
        if b"]" in line:
            break
        if not (line := stream.readline()):
            raise Damaged("is cut off")
    if kind == "text vector":
        return Header(kind, widths[0], 1, stream.tell())
    return Header(kind, len(widths) - widths.count(0), max(widths), stream.tell())


def read_header(stream: BinaryIO, offset: int, where: str) -> Header:
    """Of the object at `offset`. `where` names it in an error."""
    size = os.fstat(stream.fileno()).st_size
    try:
        if offset >= size:
            raise Damaged("is cut off")
        stream.seek(offset)
        if stream.read(2) == b"\0B":
            header = _binary(stream, offset + 2)
        else:
            stream.seek(offset)
            header = _text(stream)
        if header.end > size or min(header.rows, header.columns) < 0:
            raise Damaged("is cut off")
    except (Damaged, struct.error) as error:
        raise UserError(
            f"{where} {error if isinstance(error, Damaged) else 'is cut off'}"
        ) from None
    return header


def excerpt(file: Path, offset: int, header: Header, start: int, stop: int) -> bytes:
    """A binary object of those rows of the one at `offset`. Only they are read."""
    whole = np.memmap(file, np.uint8, "r", offset, header.end - offset)
    count_at = {"integers": 3, "CM": 13, "CM2": 14, "CM3": 14}.get(header.kind, 6)
    values = header.rows * header.columns * _VALUE_BYTES[header.kind]
    head, body = bytearray(whole[:-values]), whole[-values:]
    struct.pack_into("<i", head, count_at, stop - start)
    if header.kind == "CM":  # stored column by column
        return bytes(head) + body.reshape(header.columns, -1)[:, start:stop].tobytes()
    return bytes(head) + body.reshape(header.rows, -1)[start:stop].tobytes()


def entries(file: Path, name: object, start: int = 0) -> Iterator[tuple[str, int, Header]]:
    """Each key, with its object's offset and header. `name` is the file's in an error."""
    with file.open("rb") as stream:
        at = stream.seek(start) + (3 if stream.read(3) == "\ufeff".encode() else 0)
        while stream.seek(at) >= 0 and (ahead := stream.read(_MAX_KEY)):
            if ahead[:1].isspace():
                at += len(ahead) - len(ahead.lstrip())
                continue
            word = ahead.split(None, 1)[0]
            if not (key := word.decode(errors="replace")).isprintable() or "\ufffd" in key:
                raise UserError(f"{name} is no Kaldi archive: there is no UTF-8 key at byte {at}")
            offset = at + len(word) + (ahead[len(word) : len(word) + 1] in b" \t")
            header = read_header(stream, offset, f"{name}: {key[:100]!r}")
            yield key, offset, header
            at = header.end
