"""HTK parameter files, and the script files that list them.

All numbers are big-endian. A header of 12 bytes gives the number of samples, their period in units
of 100 ns, the bytes of each, and the kind of parameter with its qualifiers. With `_C`, the first
four samples' room holds two float vectors A and B, and a 16-bit value v stands for (v + B) / A.
With `_K`, two last bytes hold all after the header, read as one number, modulo 36897.
"""

import os
import re
import struct
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from torchnerv.data.readers.cache import prepared, progress
from torchnerv.data.readers.files import Paths, Referents, expand, kind, lines
from torchnerv.data.readers.table import Arrays, Table
from torchnerv.errors import UserError

SCRIPTS = (".scp", ".script", ".list", ".lst", ".flist", ".txt")

_HEADER = struct.Struct(">iihH")
_COMPRESSED, _CHECKSUMMED, _QUANTISED, _BASE = 0o2000, 0o10000, 0o40000, 0o77
_OF_INTEGERS = {0: "WAVEFORM", 5: "IREFC", 10: "DISCRETE"}
_MODULUS = 36897
_ENTRY = re.compile(r"(?:([^=]*?)\s*=\s*)?(.+?)(?:\[\s*(\d+)\s*,\s*(\d+)\s*\])?")


class _Header(NamedTuple):
    frames: int
    period: int
    frame_bytes: int
    flags: int


def _header(stream: BinaryIO, file: Path) -> _Header:
    samples, period, frame_bytes, flags = _HEADER.unpack(stream.read(12).ljust(12, b"\0"))
    size = os.fstat(stream.fileno()).st_size
    frames = samples - 4 if flags & _COMPRESSED else samples
    if (base := _OF_INTEGERS.get(flags & _BASE)) and size == 12 + samples * frame_bytes:
        raise UserError(f"{file} holds HTK's {base}, not features")
    if (
        frames < 0
        or frame_bytes <= 0
        or frame_bytes % (2 if flags & _COMPRESSED else 4)
        or flags & _QUANTISED
        or size != 12 + samples * frame_bytes + (2 if flags & _CHECKSUMMED else 0)
    ):
        raise UserError(f"{file} is cut off, or is no file of big-endian HTK features")
    return _Header(frames, period, frame_bytes, flags)


def is_htk(file: Path) -> bool:
    try:
        with file.open("rb") as stream:
            return _header(stream, file) is not None
    except UserError:
        return False


def key_of(name: str) -> str:
    """HTK matches features and labels by their file names, without folder and extension."""
    return PurePosixPath(name.replace("\\", "/")).stem


def entry_of(line: str) -> tuple[str, str, int, int]:
    """A script line's key, file, first row and rows, which are -1 for all."""
    match = _ENTRY.fullmatch(line.strip("\"'"))
    logical, name, first, last = match.groups() if match else (None, line, None, None)
    rows = -1 if first is None else max(0, int(last or 0) - int(first) + 1)
    return key_of(logical or name), name, int(first or 0), rows


class HtkReader(Table):
    """Reads HTK's features as float32, compressed and checksummed ones too.

    Args:
        path: Parameter files, or scripts (named as in `SCRIPTS`) with a line `file` or
            `key=file[first,last]` for each utterance. A key is a name without folder and extension.
        field: The name of the blocks' one field.

    Attributes:
        frame_period: Of the first utterance, in HTK's units of 100 ns.
    """

    def __init__(self, path: Paths, field: str = "inputs") -> None:
        self.field, self._referents, given = field, Referents(), expand(path)
        listed = [entry for file in given for entry in self._entries(file)]
        self._files, keys = self._referents.files, [key for key, *_ in listed]
        self._places = np.array([place for _, *place in listed], np.int64).reshape(-1, 3)
        inputs = list(dict.fromkeys([*given, *self._files]))
        frames, periods = prepared("htk", None, inputs, self._prepare)[0].values()
        number, first, rows = self._places.T
        for i in np.flatnonzero((rows == 0) | (first + rows > frames[number]))[:1]:
            raise UserError(
                f"{path}: the range of {keys[i]!r} is not within the {frames[number[i]]} frames "
                f"of {self._files[number[i]]}"
            )
        super().__init__(path, keys, np.where(rows < 0, frames[number], rows), inputs)
        self.frame_period = int(periods[0])

    def _entries(self, file: Path) -> Iterator[tuple[str, int, int, int]]:
        if kind(file) not in SCRIPTS:
            yield file.stem, self._referents.number(str(file), file, 0), 0, -1
            return
        for number, line in lines(file):
            key, name, first, rows = entry_of(line)
            yield key, self._referents.number(name, file, number), first, rows

    def _prepare(self, folder: Path) -> dict[str, Any]:
        headers = np.zeros((len(self._files), 2), np.int64)
        for i, file in enumerate(progress(self._files, "Indexing")):
            with file.open("rb") as stream:
                headers[i] = _header(stream, file)[:2]
        return {"frames": headers[:, 0], "periods": headers[:, 1]}

    def read_rows(self, index: int, start: int, stop: int) -> Arrays:
        number, first, _ = self._places[index].tolist()
        with (file := self._files[number]).open("rb") as stream:
            header = _header(stream, file)
            scales = stream.read(4 * header.frame_bytes if header.flags & _COMPRESSED else 0)
            stream.seek((first + start) * header.frame_bytes, os.SEEK_CUR)
            values = stream.read((stop - start) * header.frame_bytes)
            checked = header.flags & _CHECKSUMMED and stop - start == header.frames
            if checked and int.from_bytes(scales + values) % _MODULUS != int.from_bytes(
                stream.read()
            ):
                raise UserError(f"{file} is damaged: its checksum does not match")
        if not scales:
            rows = np.frombuffer(values, ">f4").astype(np.float32)
            return {self.field: rows.reshape(-1, header.frame_bytes // 4)}
        a, b = np.frombuffer(scales, ">f4").reshape(2, -1)
        return {self.field: (np.frombuffer(values, ">i2").reshape(-1, len(a)) + b) / a}
