"""NumPy's `.npy` and `.npz` files."""

import math
import mmap
import os
import struct
import zipfile
import zlib
from collections.abc import Iterator
from functools import lru_cache
from pathlib import Path
from typing import IO, Any

import numpy as np

from torchnerv.data.readers.cache import packed, prepared, progress, unpacked
from torchnerv.data.readers.files import Paths, expand
from torchnerv.data.readers.table import Arrays, Table
from torchnerv.errors import UserError

_OPEN_FILES = 2
_MAPPED_BYTES = 2**20  # a smaller file is quicker to read than to map


def _header(stream: IO[bytes]) -> tuple[tuple[int, ...], bool, np.dtype]:
    read = np.lib.format
    old = read.read_magic(stream) == (1, 0)
    return (read.read_array_header_1_0 if old else read.read_array_header_2_0)(stream)


class NumpyReader(Table):
    """Reads each NumPy array as a block, in its own dtype. An array of no axes is one row.

    Files of 1 MiB and more are memory-mapped, also an `.npz`, unless that is compressed.

    Args:
        path: A `.npy` is one block, and its key is the file's name without the extension. Each
            array of an `.npz` is a block under its own name.
        field: The name of the blocks' one field.
        array: Take only this array from each `.npz`, under the file's name.

    Raises:
        UserError: A file is cut off, is no NumPy file, holds other things than numbers, or lacks
            `array`.

    Example:
        >>> np.savez("features.npz", first=np.zeros((5, 3)), second=np.zeros((2, 3)))
        >>> [block["inputs"].shape for block in NumpyReader("features.npz")]
        [(5, 3), (2, 3)]
    """

    _file_bytes: list[int] | None = None

    def __init__(self, path: Paths, field: str = "inputs", *, array: str | None = None) -> None:
        self.field, self._array, self.files = field, array, expand(path)
        index, _ = prepared("numpy", array, self.files, self._prepare)
        self._places, self._forms = index["places"], unpacked(index["forms"])
        super().__init__(path, unpacked(index["keys"]), self._places[:, 2], self.files)
        self._file_bytes = [file.stat().st_size for file in self.files]
        self._open_anew()

    @property
    def seekable(self) -> bool:
        """Whether any rows can be read without the rest of their array, as none is compressed."""
        return bool((self._places[:, 1] >= 0).all())

    def _open_anew(self) -> None:
        self._mapped = lru_cache(_OPEN_FILES)(_map)
        self._zipped = lru_cache(_OPEN_FILES)(zipfile.ZipFile)
        self._unpacked = lru_cache(1)(_unpack)  # a long one is asked for in parts

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | dict.fromkeys(("_mapped", "_zipped", "_unpacked"))

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        self._open_anew()

    def _members(self, file: Path) -> Iterator[tuple[str, int, int, IO[bytes]]]:
        """Each array's key, offset (-1 if compressed) and bytes, and a stream at its start."""
        with file.open("rb") as raw:
            if file.suffix.lower() != ".npz":
                yield file.stem, 0, file.stat().st_size, raw
                return
            archive = zipfile.ZipFile(raw)
            members = {m.filename.removesuffix(".npy"): m for m in archive.infolist()}
            if self._array is not None and self._array not in members:
                raise UserError(f"{file} has no array {self._array!r}, but {list(members)[:8]}")
            for key, member in (
                {file.stem: members[self._array]} if self._array else members
            ).items():
                raw.seek(member.header_offset + 26)  # the lengths of its name and extra field
                offset = member.header_offset + 30 + sum(struct.unpack("<HH", raw.read(4)))
                stored = member.compress_type == zipfile.ZIP_STORED
                with archive.open(member) as stream:
                    yield key, offset if stored else -1, member.file_size, stream

    def _entries(self) -> Iterator[tuple[str, int, int, int, tuple[Any, ...]]]:
        for number, file in enumerate(self.files):
            try:
                for key, offset, size, stream in self._members(file):
                    shape, fortran, dtype = _header(stream)
                    if dtype.kind not in "biufc":
                        raise UserError(f"{file}: {key!r} holds {dtype}, not numbers")
                    if stream.tell() + dtype.itemsize * math.prod(shape) > size:
                        raise UserError(f"{file}: {key!r} is cut off")
                    start = offset if offset < 0 else offset + stream.tell()
                    rows = shape[0] if shape else 1
                    yield key, number, start, rows, (dtype.str, shape[1:], "F" if fortran else "C")
            except UserError:
                raise
            except (ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
                raise UserError(f"{file} is cut off, or is no NumPy file") from error

    def _prepare(self, folder: Path) -> dict[str, Any]:
        keys, places = [], []
        forms: dict[tuple[Any, ...], int] = {}
        for key, *place, form in progress(self._entries(), "Indexing"):
            keys.append(key)
            places.append([*place, forms.setdefault(form, len(forms))])
        table = np.array(places, np.int64).reshape(-1, 4)
        return {"keys": packed(keys), "places": table, "forms": packed(list(forms))}

    def read_rows(self, index: int, start: int, stop: int) -> Arrays:
        number, offset, rows, form = self._places[index].tolist()
        (dtype, shape, order), file = self._forms[form], self.files[number]
        if offset >= 0:
            contents = self._mapped(file)
            if self._file_bytes is not None and len(contents) != self._file_bytes[number]:
                raise UserError(f"{file} has changed while it was in use: make its reader anew")
            array: Any = np.ndarray((rows, *shape), dtype, contents, offset, order=order)
            return {self.field: array[start:stop]}
        try:
            array = self._unpacked(self._zipped(file), self._array or self.keys[index])
        except (ValueError, zipfile.BadZipFile, zlib.error) as error:
            raise UserError(f"{file}: {self.keys[index]!r} is damaged") from error
        return {self.field: array[start:stop]}


def _unpack(archive: zipfile.ZipFile, name: str) -> np.ndarray:
    with archive.open(f"{name}.npy") as stream:
        array = np.atleast_1d(np.lib.format.read_array(stream))
    array.flags.writeable = False
    return array


def _map(file: Path) -> mmap.mmap | bytes:
    with file.open("rb", buffering=0) as stream:
        if os.fstat(stream.fileno()).st_size < _MAPPED_BYTES:
            return stream.read()
        return mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ)
