"""Kaldi archives and scripts, decoded by `kaldi-native-io`."""

import tempfile
import warnings
from collections.abc import Iterable
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from torchnerv.data.readers.files import Paths
from torchnerv.data.readers.kaldi_archive import Header, excerpt, read_header
from torchnerv.data.readers.kaldi_index import Place, index_of
from torchnerv.data.readers.table import Arrays, Table
from torchnerv.errors import UserError
from torchnerv.utils import extras
from torchnerv.utils.atomic import replacing

_VECTORS = ("FV", "DV", "text vector")
_WASTED_ROWS = 1024  # that may be decoded beside those wanted


def _library() -> Any:
    return extras.require("kaldi_native_io", "kaldi")


class KaldiReader(Table):
    """Reads Kaldi's matrices and vectors as float32, and integer ones, like alignments, as int64.

    Args:
        path: Archives (binary, text or compressed; gzipped if they end in `.gz`) and `.scp` files.
            `ark:` or `scp:` in front says which, whatever the name.
        field: The name of the blocks' one field.
        allow_pipes: Run entries that end in `|` in a shell, whenever a reader is made.
    """

    def __init__(self, path: Paths, field: str = "inputs", *, allow_pipes: bool = False) -> None:
        _library()
        index = index_of(path, allow_pipes)
        self.field, self._places, self._files = field, index.places, index.files
        self._lease = index.lease
        super().__init__(path, index.keys, index.places[:, 3], index.inputs)

    def read_rows(self, index: int, start: int, stop: int) -> Arrays:
        place = Place(*self._places[index].tolist())
        file = self._files[place.file]
        where = f"{self.source if place.file < 0 else file}: {self.keys[index]!r}"
        with file.open("rb") as stream:
            header = read_header(stream, place.offset, where)
        if place.first_row + place.rows > header.rows or place.counted not in (-1, header.rows):
            raise UserError(
                f"{where} has {header.rows} rows, not {place.rows}: utt2num_frames is out of date, "
                "or the file changed while it was in use"
            )
        try:
            rows = _decode(
                file, place.offset, header, place.first_row + start, place.first_row + stop
            )
        except (RuntimeError, UnicodeError) as error:
            raise UserError(f"{where} cannot be decoded") from error
        if place.columns > 0 and rows.ndim == 2:
            rows = rows[:, place.first_column : place.first_column + place.columns]
        return {self.field: rows}


def _whole(file: Path, offset: int, kind: str) -> np.ndarray:
    # The path is absolute and a number follows it, so the library never takes it for a pipe.
    kaldi, name = _library(), f"{file}:{offset}"
    if kind.endswith("integers"):
        return np.array(kaldi.read_int32_vector(name), np.int64)
    return (kaldi.FloatVector if kind in _VECTORS else kaldi.FloatMatrix).read(name).numpy()


def _decode(file: Path, offset: int, header: Header, start: int, stop: int) -> np.ndarray:
    if header.rows == 0 and header.kind.endswith("integers"):
        return np.empty(0, np.int64)
    if (
        start == stop
        or header.rows - (stop - start) < _WASTED_ROWS
        or header.kind.startswith("text")
    ):
        return _whole(file, offset, header.kind)[start:stop]
    # For a range, the library would read an hour's recording whole. It reads only from files.
    contents = excerpt(file, offset, header, start, stop)
    try:
        with tempfile.TemporaryDirectory() as folder:
            (part := Path(folder, "part")).write_bytes(contents)
            return _whole(part, 0, header.kind)
    except OSError:
        _warn_of_no_room()
        return _whole(file, offset, header.kind)[start:stop]


@cache
def _warn_of_no_room() -> None:
    warnings.warn(
        "torchnerv cannot write a temporary file, so it reads long Kaldi matrices whole, which is "
        "slow. Set TMPDIR to a writable folder with free space.",
        stacklevel=1,
    )


def write_archive(path: Path, matrices: Iterable[tuple[str, np.ndarray]]) -> None:
    """A binary archive of float32 matrices, which appears whole or not at all."""
    with replacing(path.absolute()) as partial:
        try:
            with _library().FloatMatrixWriter(f"ark:{partial}") as writer:
                for key, matrix in matrices:
                    if key.split() != [key]:
                        raise UserError(f"{key!r} has a space, which a Kaldi key cannot")
                    rows = matrix if len(matrix) else np.empty((0, 0))  # Kaldi's only empty one
                    writer.write(key, np.ascontiguousarray(rows, np.float32))
        except RuntimeError as error:
            if "kaldi_native_io" not in str(error):
                raise
            raise UserError(f"cannot write {path}: is the disk full, or read-only?") from error
