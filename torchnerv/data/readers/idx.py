"""The IDX files of MNIST and its successors."""

import gzip
import math
import os
import re
import zlib
from pathlib import Path

import numpy as np

from torchnerv.data.readers.files import gzipped
from torchnerv.data.readers.images import ImagesInMemory, Size
from torchnerv.errors import UserError

_TYPES = {0x08: "u1", 0x09: "i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}
_NAME = re.compile(r"(?!\.)(.*)(images|labels)[-_.]idx\d[-_.]ubyte(\.gz)?", re.IGNORECASE)
_MAX_CLASSES = 2**16


def read_idx(file: Path) -> np.ndarray:
    try:
        with (gzip.open if gzipped(file) else open)(file, "rb") as stream:
            contents = stream.read()
    except (EOFError, gzip.BadGzipFile, zlib.error) as error:
        raise UserError(f"{file} is cut off, or is not gzipped") from error
    if len(contents) < 4 or contents[:2] != b"\0\0" or contents[2] not in _TYPES:
        raise UserError(f"{file} is no IDX file. If it is gzipped, its name must end in .gz")
    dtype, start = np.dtype(_TYPES[contents[2]]), 4 + 4 * contents[3]
    shape = [int.from_bytes(contents[at : at + 4]) for at in range(4, start, 4)]
    if len(contents) != (needed := start + dtype.itemsize * math.prod(shape)):
        raise UserError(f"{file} holds {len(contents):,} bytes, but its header says {needed:,}")
    return np.frombuffer(contents, dtype, offset=start).reshape(shape)


def idx_files(folder: Path, kind: str) -> dict[str, Path]:
    """A folder's files of `"images"` or `"labels"`, by what their names begin with."""
    named = ((_NAME.fullmatch(file.name), file) for file in sorted(folder.iterdir()))
    return {
        m[1].lower(): file for m, file in named if m and m[2].lower() == kind and file.is_file()
    }


class IdxReader(ImagesInMemory):
    """Reads IDX images `[N, H, W]` or `[N, H, W, C]` of bytes, and labels. Both may be gzipped.

    Args:
        labels: By default the file beside `images` that has `labels` in place of `images`.
        classes: The labels as text, in the order of their ids. By default 0 to the highest.
        size, channels: By default the file's.
    """

    def __init__(
        self,
        images: str | os.PathLike[str],
        labels: str | os.PathLike[str] | None = None,
        *,
        classes: list[str] | None = None,
        size: Size = None,
        channels: int | None = None,
    ) -> None:
        pixels = read_idx(file := Path(images).expanduser())
        if pixels.dtype != np.uint8 or pixels.ndim not in (3, 4):
            raise UserError(
                f"{file} holds {pixels.dtype} {list(pixels.shape)}, not images of bytes"
            )
        if labels is None and (name := _NAME.fullmatch(file.name)):
            labels = idx_files(file.parent, "labels").get(name[1].lower())
        if labels is None:
            raise UserError(f"{file} has no labels beside it, named like train-labels-idx1-ubyte")
        ids = read_idx(Path(labels).expanduser())
        if ids.dtype.kind == "f" or ids.ndim != 1 or int(ids.max(initial=0)) >= _MAX_CLASSES:
            raise UserError(f"{labels} must hold a class under {_MAX_CLASSES:,} for each image")
        classes = classes or [str(i) for i in range(int(ids.max(initial=0)) + 1)]
        named = {name: place for place, name in enumerate(classes)}
        if unknown := [i for i in np.unique(ids).tolist() if str(i) not in named]:
            raise UserError(f"{labels} has the class {unknown[0]}, which training did not have")
        ids = np.array([named[str(i)] for i in ids.tolist()], np.int64)
        planes = pixels[:, None] if pixels.ndim == 3 else pixels.transpose(0, 3, 1, 2)
        super().__init__(file, planes, ids, classes, size, channels)
